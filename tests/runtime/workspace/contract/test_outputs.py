import hashlib
import os
import subprocess
from pathlib import PurePosixPath as P

import pytest

from outgate.runtime.spec import Copies, Files
from outgate.runtime.workspace.contract import outputs
from outgate.runtime.workspace.contract.outputs import (
    HELD_BACK,
    MISSING,
    TOO_LARGE,
    Copied,
    Rejected,
    collect,
)


@pytest.fixture
def made(tmp_path):
    """The cell's directory `out`, with one good file."""
    (tmp_path / "cell/out").mkdir(parents=True)
    (tmp_path / "cell/out/good").write_text("good")
    (tmp_path / "work").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/marker").write_text("private")
    return tmp_path / "cell/out"


@pytest.fixture
def gather(tmp_path, made):
    def gathering(*paths, limit=None, **options):
        files = tuple(P(path) for path in paths if not path.endswith("/"))
        directories = tuple(P(path) for path in paths if path.endswith("/"))
        copies = Copies(outputs=files, output_directories=directories)
        return collect(tmp_path / "cell", Files(tmp_path / "work", copies, **options), limit)

    return gathering


def listing(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_only_declared_files_come_back_and_lose_their_modes(gather, made, tmp_path):
    (made / "undeclared").touch()
    (made / "good").chmod(0o6777)
    result = gather("out/good", "out/absent", limit=4)
    assert result.copied == (Copied("out/good", 4, hashlib.sha256(b"good").hexdigest()),)
    assert result.rejected == (Rejected("out/absent", MISSING),)
    assert listing(tmp_path / "work") == ["out", "out/good"]
    assert (tmp_path / "work/out/good").stat().st_mode & 0o7133 == 0


def test_a_directory_comes_back_whole_and_replaces_without_writing_through(gather, made, tmp_path):
    (made / "a/b").mkdir(parents=True)
    (made / "a/b/c").write_text("deep")
    (tmp_path / "work/out").mkdir()
    os.link(tmp_path / "outside/marker", tmp_path / "work/out/good")
    assert [each.path for each in gather("out/").copied] == ["out/a/b/c", "out/good"]
    assert (tmp_path / "work/out/good").read_text() == "good"
    assert (tmp_path / "outside/marker").read_text() == "private"


def bare_repository(path, _):
    subprocess.run(["git", "init", "-q", "--bare", path], check=True)


def sparse(path, _):
    with path.open("wb") as file:
        file.truncate(1 << 30)


@pytest.mark.parametrize(
    ("make", "declared", "why"),
    [
        (lambda path, outside: path.symlink_to(outside / "marker"), "out/bad", "symbolic link"),
        (lambda path, outside: path.symlink_to(outside), "out/bad/marker", "through a link"),
        (lambda path, outside: path.symlink_to(outside), "out/bad/", "through a link"),
        (lambda path, outside: path.symlink_to(outside), "out/", "symbolic link"),
        (lambda path, outside: path.hardlink_to(outside / "marker"), "out/bad", "hard link"),
        (lambda path, _: os.mkfifo(path), "out/bad", "not a regular file"),
        (lambda path, _: path.mkdir(), "out/bad", "not a regular file"),
        (bare_repository, "out/", "git repository"),
        (sparse, "out/bad", "sparse"),
        (lambda path, _: path.with_name("\x1b[2J").touch(), "out/", "control"),
        (lambda path, _: path.with_name(os.fsdecode(b"\xff")).touch(), "out/", "control"),
        (lambda path, _: path.with_name(".Envrc").touch(), "out/", "protected"),
        (lambda path, _: (path / ("d/" * 70)).mkdir(parents=True), "out/", "levels"),
    ],
)
def test_one_refusal_leaves_the_workspace_as_it_was(gather, made, tmp_path, make, declared, why):
    make(made / "bad", tmp_path / "outside")
    result = gather("out/good", declared)
    assert result.copied == ()
    assert why in result.rejected[0].why
    assert result.rejected[0].path.isprintable()
    assert result.rejected[1:] == (Rejected("out/good", HELD_BACK),)
    assert listing(tmp_path / "work") == []


def test_the_size_limit_is_on_the_total(gather, made):
    (made / "more").write_text("more")
    assert gather("out/", limit=7).rejected[0] == Rejected("out/more", TOO_LARGE)
    assert len(gather("out/", limit=8).copied) == 2


def test_the_number_of_files_is_bounded(gather, made, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_ENTRIES", 1)
    (made / "more").touch()
    assert "entries" in gather("out/").rejected[0].why


@pytest.mark.parametrize(("link", "target"), [("out", "outside"), ("out/good", "outside/marker")])
def test_no_link_in_the_workspace_is_followed(gather, tmp_path, link, target):
    (tmp_path / "work" / link).parent.mkdir(exist_ok=True)
    (tmp_path / "work" / link).symlink_to(tmp_path / target)
    assert "link" in gather("out/good").rejected[0].why
    assert listing(tmp_path / "outside") == ["marker"]
    assert (tmp_path / "outside/marker").read_text() == "private"


@pytest.mark.parametrize("kind", ["protected", "hidden", "read_only"])
def test_closed_paths_are_not_written(gather, tmp_path, kind):
    assert "protected" in gather("out/good", **{kind: (tmp_path / "work/out",)}).rejected[0].why
    assert listing(tmp_path / "work") == []


def test_hooks_that_git_s_config_names_are_not_written(gather, tmp_path):
    for words in (["init", "-q"], ["config", "core.hooksPath", "out"]):
        subprocess.run(["git", *words], cwd=tmp_path / "work", check=True)
    assert "protected" in gather("out/").rejected[0].why
