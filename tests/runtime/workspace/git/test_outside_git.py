"""Which git directory outside a workspace a cell gets, and the translation of its index."""

import subprocess

import pytest

from outgate.runtime.workspace.change import Change, Withhold
from outgate.runtime.workspace.git import index as git_index
from outgate.runtime.workspace.git.outside_git import NotShared, SubdirectoryIndex, find_repository

pytestmark = pytest.mark.needs("git")

REPOSITORY = """
git init -q {} main; cd main; mkdir -p src/deep empty; touch a src/b src/deep/c src.txt z
git add -A; git -c user.name=A -c user.email=a@example.com commit -qm x; git worktree add -q ../linked
"""


def shell(directory, script):
    return subprocess.check_output(["sh", "-ec", script], cwd=directory, text=True)


def find(workspace):
    return find_repository(workspace, lambda _: False)


@pytest.fixture
def top(tmp_path):
    shell(tmp_path, REPOSITORY.format("") + "mkdir ../mine")
    return tmp_path


@pytest.mark.parametrize(
    "planted",
    [
        "echo gitdir: ../main/.git > .git",
        "ln -s ../main/.git .git",
        "echo gitdir: ../main/.git/worktrees/linked > .git",
        "ln -s ../linked/.git .git",
        # An earlier cell had the parent directory, and forged a work tree's record there.
        "mkdir -p ../worktrees/x; cd ../worktrees/x; touch HEAD; echo ../../main/.git > commondir; "
        "echo ../../mine/.git > gitdir; echo gitdir: $PWD > ../../mine/.git",
    ],
)
def test_a_planted_git_file_leads_to_no_other_repository(top, planted):
    assert find(top / "linked").common == top / "main/.git"
    shell(top / "mine", planted)
    with pytest.raises(NotShared, match="does not name it"):
        find(top / "mine")


def test_a_repository_above_must_track_the_workspace(top):
    assert find(top / "main") is None
    assert find(top / "main/src/deep").top == top / "main"
    with pytest.raises(NotShared, match="tracks no file"):
        find(top / "main/empty")


def test_a_repository_of_the_home_is_not_shared(top, monkeypatch):
    monkeypatch.setenv("HOME", str(top / "main"))
    with pytest.raises(NotShared, match="holds your home"):
        find(top / "main/src")


@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_the_index_there_and_back(tmp_path, options, version):
    shell(tmp_path, REPOSITORY.format(options) + f"git update-index --index-version {version}")
    main = tmp_path / "main"
    shell(main, "git update-index --skip-worktree z src/b; touch src/later; git add -N src/later")
    index, listing = SubdirectoryIndex(find(main / "src")), "git ls-files -t --stage; git status --short"
    (tmp_path / "cells").write_bytes(content := index.for_cell(index.read()))
    (tmp_path / "back").write_bytes(index.screen([Change.holding("index", content)])["index"].content)
    in_cell = shell(main, "GIT_INDEX_FILE=../cells git ls-files -t").splitlines()
    assert in_cell == ["S a", "S src.txt", "S src/b", "H src/deep/c", "H src/later", "S z"]
    assert shell(main, f"export GIT_INDEX_FILE=../back; {listing}") == shell(main, listing)


def test_a_damaged_or_long_index_is_refused(top, monkeypatch):
    index = SubdirectoryIndex(find(top / "main/src"))
    content = index.read()
    for damaged in (
        b"",
        content[:100],
        content[:8] + b"\xff" * 4 + content[12:],
        b"DIRC\0\0\0\x09" + content,
    ):
        assert isinstance(index.screen([Change.holding("index", damaged)])["index"], Withhold)
    monkeypatch.setattr(git_index, "LONGEST_INDEX", len(content))
    assert find(top / "main/src")
    monkeypatch.setattr(git_index, "LONGEST_INDEX", len(content) - 1)
    with pytest.raises(NotShared, match="it is over"):
        find(top / "main/src")
