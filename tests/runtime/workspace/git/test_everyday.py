"""Everyday git gives the same in a cell as on the host, with default settings."""

import os
import shutil

import pytest

from tests.runtime.workspace.twins import CONFIG, REPOSITORY, STATE, Twins

RUNTIMES = os.environ.get("TEST_GIT_RUNTIMES", "gvisor namespace-user").split()
FLAGS = [f"--workspace-mode={mode}" for mode in os.environ.get("TEST_GIT_MODE", "").split()]
pytestmark = [pytest.mark.needs("git"), pytest.mark.parametrize("runtime", RUNTIMES, indirect=True)]

LFS = """
[filter "lfs"]
    clean = git-lfs clean -- %f
    smudge = git-lfs smudge -- %f
    process = git-lfs filter-process
    required = true
"""
IN_MAIN = f"mkdir main; cd main\n{REPOSITORY}\n"


def succeed(twins, *steps, flags=(), **options):
    done = twins.compare(steps, *flags, *FLAGS, **options)
    assert set(done.statuses) == {"0"}, done.stderr
    return done


def test_protected_files_that_differ_between_branches_and_the_clearing_of_a_tree(cell, runtime):
    done = succeed(
        Twins(cell, runtime, REPOSITORY),
        "git checkout other && echo x >> a && git commit -am x",
        "git checkout third && git merge --no-edit main",
        "git checkout other && git rebase third",
        "echo x > new && echo y >> b && git stash -u && git stash pop",
        "mkdir junk && touch junk/x && git clean -fd",
        "git mv src lib && git commit -qam moved",
    )
    assert "withheld" not in done.stderr


def test_commands_that_write_the_config(cell, runtime):
    setup = f"mkdir library; cd library\n{REPOSITORY}\ncd ..\n{IN_MAIN}"
    setup += "git submodule add -q ../library lib; git commit -qm lib; git submodule deinit -q lib"
    succeed(
        Twins(cell, runtime, setup, workspace="main"),
        "git branch -m trunk",
        "git remote add origin https://git.example.com/a.git",
        "git update-ref refs/remotes/origin/fix other && git checkout -q --track origin/fix",
        "git checkout -q trunk && git submodule update --init && test -f lib/a",
        "git sparse-checkout set src && test ! -e docs",
    )


def test_huskys_hooks_run_in_the_cell_and_not_on_the_host(cell, runtime):
    twins = Twins(cell, runtime, REPOSITORY)
    without_hooks = "git log --format='%H %s'; git ls-files --stage; cat ran"
    succeed(
        twins,
        "git config core.hooksPath .husky/_ && mkdir -p .husky/_ && echo '*' > .husky/_/.gitignore",
        "printf '#!/bin/sh\\necho hook >> ran' > .husky/_/pre-commit && chmod +x .husky/_/pre-commit",
        "git commit --allow-empty -m hooked && test -s ran",
        seen=STATE,
        afterwards=without_hooks,
    )
    assert twins.on_host("git commit -q --allow-empty -m later; cat ran", twins.workspace) == "hook\n"


@pytest.mark.parametrize(
    "start", ["git init && echo x > a && git add a && git commit -m x", "git clone {} ."]
)
def test_a_repository_is_made_in_an_empty_workspace(cell, runtime, start):
    source = Twins(cell, runtime, "git init -q; echo x > a; git add a; git commit -qm x").reference
    done = Twins(cell, runtime, "").compare([start.format(source)], "--ro", source, *FLAGS)
    assert done.statuses == ["0"]


@pytest.mark.needs("git-lfs")
def test_the_users_identity_ignore_file_and_lfs(cell, runtime):
    home = {
        ".gitconfig": CONFIG + LFS + '[includeIf "onbranch:third"]\npath = work\n[core]\nautocrlf = input',
        "work": "[user]\nemail = work@example.com",
        ".config/git/ignore": ".env\n",
        ".config/git/attributes": "*.bin filter=lfs -text\n",
    }
    twins = Twins(cell, runtime, REPOSITORY, home=home)
    succeed(
        twins,
        "echo MODE=test > .env; seq 1000 > big.bin; printf 'a\\r\\n' > dos; git add -A; git commit -m x",
        "git checkout third && git cherry-pick main",
        "rm big.bin && git checkout big.bin",
        flags=["--ro", shutil.which("git-lfs")] if runtime.is_vm else [],  # the image has none
    )
    shown = twins.on_host(
        "git log -1 --format='%ae %ce'; git show :big.bin :dos; git ls-files", twins.workspace
    )
    assert shown.startswith("developer@example.com work@example.com\nversion https://git-lfs")
    assert ".env\n" not in shown
    assert twins.on_host("rm big.bin; git checkout -q big.bin; wc -l < big.bin", twins.workspace) == "1000\n"


@pytest.mark.parametrize(
    ("setup", "workspace"),
    [
        ("git worktree add -q ../linked other", "linked"),
        ("cd ..; git init -q outer; cd outer; git submodule add -q ../main inner", "outer/inner"),
    ],
    ids=["linked work tree", "submodule"],
)
def test_a_workspace_whose_git_directory_is_elsewhere(cell, runtime, setup, workspace):
    twins = Twins(cell, runtime, f"{IN_MAIN}{setup}", workspace=workspace)
    succeed(twins, "echo x >> a && git commit -am x", "git checkout third", "git branch -m renamed")
    hooks = twins.on_host("git rev-parse --git-path hooks", twins.workspace).strip()
    plant = "echo x > $(git rev-parse --git-path hooks)/pre-commit && git config core.fsmonitor x"
    done = twins.in_cell(f"{plant} && ! ls ../main/a ../.gitmodules", *FLAGS)
    assert done.returncode == 0, done.stderr
    planted = f"ls {hooks.replace('TOP', str(twins.tops[1]))} | grep -x pre-commit; git config core.fsmonitor"
    assert twins.on_host(planted, twins.workspace) == ""


@pytest.mark.parametrize("top", ["main", "linked"])
def test_a_subdirectory_of_a_repository(cell, runtime, top):
    setup = f"{IN_MAIN}git worktree add -q -b topic ../linked; echo private > ../{top}/notes.log"
    twins = Twins(cell, runtime, setup, workspace=f"{top}/src")
    done = succeed(
        twins,
        "echo x >> c; touch out.log; git commit -am x",
        "git mv deep shallow && git add -A && git commit -m y",
        "echo y >> c && git stash -u && git stash pop && git reset --hard && git reset HEAD~",
        "git add -A :/ && git commit -m z && git gc -q",
        seen="git rev-parse HEAD; git status --porcelain; git ls-files --stage :/",
        afterwards=f"cd ..\n{STATE}",
    )
    assert "withheld" not in done.stderr

    done = twins.compare(
        ["git merge --no-edit other", "git checkout third"],
        *FLAGS,
        seen="git rev-parse HEAD; git status --porcelain; git ls-files --stage :/",
        afterwards=f"cd ..\n{STATE}",
    )
    assert done.statuses == ["0", "0"]
    assert twins.in_cell("ls -A ..", *FLAGS).stdout == ".git\nsrc\n"


def test_a_cell_prunes_no_work_tree_that_it_cannot_see(cell, runtime):
    twins = Twins(cell, runtime, f"{IN_MAIN}git worktree add -q ../linked other", workspace="main")
    assert twins.in_cell("git worktree prune && test ! -e .git/worktrees/linked", *FLAGS).returncode == 0
    assert twins.on_host("git branch --show-current", twins.tops[1] / "linked") == "other\n"


def test_a_lock_of_the_hosts_git_does_not_stop_the_cells(cell, runtime):
    twins = Twins(
        cell, runtime, f"{REPOSITORY}\ntouch .git/index.lock .git/HEAD.lock .git/refs/heads/main.lock"
    )
    done = twins.in_cell("echo x >> a && git commit -qam x && git log -1 --format=%s", *FLAGS)
    assert done.stdout == "x\n", done.stderr
    assert "git on the host has locked it" in done.stderr
