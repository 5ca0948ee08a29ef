"""`--rw`: more directories, and single files, shared as the workspace is."""

import os
import subprocess

import pytest

from outgate.runtime.spec import CannotStart, Files
from outgate.runtime.workspace import read_write

FILES = {
    "work/own": "",
    "lib/old": "old\n",
    "lib/.envrc": "trusted\n",
    "cache/fixed": "fixed\n",
    "cache/entries/old": "",
    "notes.txt": "first\n",
    "untouched.txt": "same\n",
    "private.txt": "not shared\n",
}
SCRIPT = """
    cd "$0"; cat notes.txt; ls
    echo new > lib/new; rm lib/old; echo entry > cache/entries/new; echo second >> notes.txt
    for path in lib/.envrc lib/.mcp.json cache/fixed beside.txt; do (echo planted > $path) 2>/dev/null; done
    chmod u+s notes.txt 2>/dev/null; true
"""


def tree(top):
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


def sharing(top, *names):
    return [word for name in names for word in ("--rw", top / name)]


@pytest.mark.parametrize("mode", ["live", "sync"])
def test_directories_and_files_are_shared_and_protected_as_the_workspace_is(cell, runtime, mode):
    top = cell.directory(FILES)
    flags = [f"--workspace-mode={mode}", "--ro", top / "cache"]
    flags += sharing(top, "lib", "cache/entries", "notes.txt", "untouched.txt")
    done = cell("sh", "-c", SCRIPT, top, flags=[*flags, "--workspace", top / "work"])
    if runtime.is_vm and mode == "live":
        assert done.returncode == 125 and "choose another --workspace-mode" in done.stderr
        return
    assert done.stdout.split() == ["first", "cache", "lib", "notes.txt", "untouched.txt", "work"], done.stderr
    changed = {"lib/new": "new\n", "cache/entries/new": "entry\n", "notes.txt": "first\nsecond\n"}
    assert tree(top) == {name: text for name, text in (FILES | changed).items() if name != "lib/old"}
    assert (top / "notes.txt").stat().st_mode & 0o7777 == 0o644
    assert {path.stat().st_uid for path in top.rglob("*")} == {top.stat().st_uid}


@pytest.mark.parametrize("mode", ["live", "copy"])
def test_no_workspace_is_needed(cell, mode):
    top = cell.directory(FILES)
    flags = [f"--workspace-mode={mode}", *sharing(top, "lib")]
    done = cell("sh", "-c", f"pwd > {top}/lib/old", flags=flags)
    assert (done.returncode, (top / "lib/old").read_text()) == (0, "/workspace\n"), done.stderr


def test_the_workspaces_refusals_hold(cell):
    top = cell.directory({"home/.gitconfig": "", "hidden/in/file": ""})
    (top / "lib").mkdir()
    (top / "lib/out").symlink_to(top)
    for flags, said in (
        (sharing(top, "."), "your whole home directory"),
        (sharing(top, "home/.gitconfig"), "the host runs or trusts"),
        (["--rw", "/proc/sys"], "it has its own"),
        ([*sharing(top, "hidden/in"), "--hide", top / "hidden"], "hidden from cells"),
        ([*sharing(top, "lib"), "--workspace-mode=live", "--disk=1GiB"], "disk limit cannot be enforced"),
        ([*sharing(top, "lib"), "--summary", top / "lib/summary.md"], "the cell could forge it"),
        ([*sharing(top, "lib"), "--result", top / "lib/out/result.json"], "a cell may have made"),
    ):
        done = cell("echo", "started", flags=flags, env={"HOME": str(top / "home")})
        assert done.stdout == "" and said in done.stderr, done.stderr


def test_a_set_id_bit_is_cleared_after_the_run(cell):
    top = cell.directory({"tool": ""})
    flags = ["--workspace-mode=live", *sharing(top, "tool")]
    process = cell.start("sh", "-c", "echo ready; cat", flags=flags, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    (top / "tool").chmod(0o6755)  # as a cell could if its filter of system calls failed
    assert cell.finish(process).returncode == 0
    assert (top / "tool").stat().st_mode & 0o7777 == 0o755


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = (
        ".gitconfig .envrc .claude/settings.json policy.yaml key repo/.husky/pre-commit repo/src/a.py tool"
    )
    for name in (*names.split(), "repo/.claude/worktrees/task/.git", "repo/shared.config"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    subprocess.run(["git", "init", "-q", tmp_path / "repo"], check=True)
    with (tmp_path / "repo/.git/config").open("a") as config:
        config.write("[core]\nhooksPath = .husky/_\n[include]\npath = ../shared.config\n")
    os.link(tmp_path / "key", tmp_path / "twin")
    (tmp_path / "linked").touch()
    (tmp_path / ".mcp.json").symlink_to("linked")
    (tmp_path / "tool").chmod(0o4755)

    def check(name, **more):
        trusted = {"protected": (tmp_path / "policy.yaml",), "hidden": (tmp_path / "key",)}
        read_write.check(Files(read_write=(tmp_path / name,), **trusted, **more))

    return check


@pytest.mark.needs("git")
@pytest.mark.parametrize(
    "name",
    [
        *(
            ".gitconfig",
            ".envrc",
            ".claude",
            ".claude/settings.json",
            "policy.yaml",
            "twin",
            "linked",
            "tool",
        ),
        *("repo/.git/hooks", "repo/.git/config", "repo/.husky", "repo/.husky/pre-commit"),
        *("repo/shared.config", "repo/.claude/worktrees/task/.git", read_write.__file__),
    ],
)
def test_what_the_host_trusts_or_hides_cannot_be_named(project, name):
    with pytest.raises(CannotStart, match="--rw cannot share"):
        project(name)


@pytest.mark.needs("git")
def test_ordinary_paths_pass_unless_a_read_only_flag_contradicts_them(project, tmp_path):
    for name in ("repo", "repo/.git", "repo/src", "repo/src/a.py", "repo/.claude/worktrees/task"):
        project(name)
    project("repo/src", read_only=(tmp_path / "repo",))
    for more in ({}, {"workspace": tmp_path / "repo"}):
        with pytest.raises(CannotStart, match="keep one of the two flags"):
            project("repo/src/a.py" if more else "repo/src", read_only=(tmp_path / "repo/src",), **more)
