"""Git in a directory that is shared live: right where mounts allow it, and loud where they do not."""

import os

import pytest

from outgate.runtime.workspace.live.private_copies import MOST_BYTES
from tests.runtime.workspace.live.test_mount import LIVE, names, on_host, waiting_cell

# A microVM has a copy of every file, so git meets no mount point there.
ON_THE_HOSTS_KERNEL = pytest.mark.parametrize("runtime", ["gvisor", "namespace-user"], indirect=True)


@pytest.fixture
def work(cell):
    directory = cell.directory({".claude/settings.json": "one\n", ".mcp.json": "one\n", "file": "one\n"})
    on_host(
        directory,
        """
        git init -q -b main .; git add -A; git commit -qm one
        git checkout -q -b other; echo two >.claude/settings.json; mkdir .vscode; echo two >.vscode/tasks.json
        git add -A; git commit -qm two
        git checkout -q -b pinned main; echo three >.mcp.json; git add -A; git commit -qm three
        git checkout -q main; git config alias.st status
        printf '#!/bin/sh\necho own hook >&2\n' >.git/hooks/prepare-commit-msg; chmod +x .git/hooks/*-msg
        """,
    )
    cell.own(directory)
    return directory


@ON_THE_HOSTS_KERNEL
def test_everyday_git_is_right_and_the_host_gets_what_is_harmless(cell, runtime, work):
    script = """
        set -e; touch new; git stash -q -u; git stash pop -q; git clean -qfd
        git checkout -q other; echo two >file; git commit -qam four
        git remote add origin https://git.example.com/a.git; git branch -q -u main; git branch -m renamed
        git config core.fsmonitor planted; echo planted >.claude/hook
    """
    done = cell("sh", "-c", script, flags=[*LIVE, work])
    assert done.returncode == 0, done.stderr
    assert on_host(work, "git status --short; git show --format= --name-only") == "file\n", done.stderr
    assert on_host(work, "git config branch.renamed.merge; git remote") == "refs/heads/main\norigin\n"
    assert "planted" not in (work / ".git/config").read_text()
    assert names(work) == [".claude", ".git", ".mcp.json", ".vscode", "file"]
    assert (work / ".vscode").stat().st_mode & 0o7777 == 0o755
    for named in ("own hook", "core.fsmonitor", ".claude/hook"):
        assert named in done.stderr


@ON_THE_HOSTS_KERNEL
def test_a_file_that_git_cannot_replace_fails_the_checkout_and_the_commit(cell, runtime, work):
    script = "git checkout -q pinned; echo $?; echo two >file; git commit -qam stale --no-verify; echo $?"
    done = cell("sh", "-c", script, flags=[*LIVE, work])
    assert done.stdout == "1\n1\n"
    assert ".mcp.json is read-only" in done.stderr
    assert on_host(work, "git log -1 --format=%s pinned") == "three\n"


@ON_THE_HOSTS_KERNEL
def test_a_repository_made_at_the_top_reaches_the_host_without_its_hooks(cell, runtime):
    work = cell.directory()
    script = "set -e; git init -q .; touch file; git add -A; git commit -qm one; echo >.git/hooks/pre-commit"
    done = cell("sh", "-c", script, flags=[*LIVE, work])
    assert done.returncode == 0, done.stderr
    assert on_host(work, "git status --short; git ls-files") == "file\n"
    assert "pre-commit" not in names(work / ".git/hooks")


def test_one_run_does_not_lift_the_mounts_of_another(cell, work):
    first = waiting_cell(cell, work, "first")
    flags = ["--workspace-mode", "copy", "--workspace", work]
    done = cell("git", "remote", "add", "origin", "https://git.example.com/a.git", flags=flags)
    (work / "first").unlink()
    assert "was replaced" not in cell.finish(first).stderr
    assert "live" in done.stderr
    assert on_host(work, "git remote") == ""
    cell("git", "remote", "add", "origin", "https://git.example.com/a.git", flags=flags)
    assert on_host(work, "git remote") == "origin\n"


def test_a_large_protected_directory_stays_read_only(cell):
    work = cell.directory({".claude/file": "", ".codex/file": ""})
    os.truncate(work / ".claude/file", MOST_BYTES + 1)
    os.truncate(work / ".codex/file", MOST_BYTES)
    done = cell(
        "sh", "-c", "for name in .claude .codex; do touch $name/new; echo $?; done", flags=[*LIVE, work]
    )
    assert done.stdout == "1\n0\n", done.stderr
