import errno
import os
from pathlib import PurePosixPath as P

import pytest

from outgate.runtime.files import mounts
from outgate.runtime.spec import CannotStart, Copies, Files, User
from outgate.runtime.workspace.contract.inputs import stage


@pytest.fixture
def work(tmp_path):
    for name in ("work/src/main.py", "work/src/keys/id", "work/out/old", "work/notes", "outside"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path / "work"


@pytest.fixture
def staged(shared_lab, tmp_path, work):
    scratch, at = tmp_path / "scratch", tmp_path / "at"

    def staging(inputs, writable=(), outputs=(), hidden=()):
        copies = Copies(*(tuple(map(P, paths)) for paths in (inputs, writable, outputs)))
        stage(Files(work, copies, hidden=hidden), User(os.getuid(), os.getgid()), scratch, at, {})
        return at

    for directory in (scratch, at):
        directory.mkdir()
    yield staging
    for directory in (scratch, at):
        mounts.unmount(directory)


def listing(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def is_writable(path):
    try:
        path.write_text("changed")
    except OSError as error:
        assert error.errno == errno.EROFS
        return False
    return True


def test_only_inputs_are_there_and_only_writable_paths_take_writes(staged, work):
    os.mkfifo(work / "src/pipe")
    at = staged(["src"], ["out"], ["out/a/b"], hidden=(work / "src/keys",))
    assert listing(at) == ["out", "out/a", "src", "src/main.py"]
    assert (at / "src/main.py").read_text() == "work/src/main.py"
    assert [is_writable(at / name) for name in ("new", "src/main.py", "out/old")] == [False, False, True]
    assert (work / "out/old").read_text() == "work/out/old"


def test_a_writable_directory_inside_an_input_starts_empty(staged):
    at = staged([".", "src/main.py"], ["out"])
    assert listing(at) == ["notes", "out", "src", "src/keys", "src/keys/id", "src/main.py"]
    assert [is_writable(at / name) for name in ("notes", "out/new")] == [False, True]


def test_an_input_inside_a_writable_directory_stays_read_only(staged):
    at = staged(["notes", "src/keys"], ["."])
    names = ("notes", "src/keys/id", "src/new", "new")
    assert [is_writable(at / name) for name in names] == [False, False, True, True]


def test_links_bring_nothing_from_outside(staged, work):
    (work / "alias").symlink_to("notes")
    (work / "src/link").symlink_to("../../outside")
    at = staged(["alias", "src"])
    assert (at / "alias").read_text() == "work/notes"
    assert os.readlink(at / "src/link") == "../../outside"


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("up/outside", "outside the workspace"),
        ("absent", "No such file"),
        ("loop", "cannot be copied"),
        ("pipe", "no file or directory"),
        ("keys/id", "hidden"),
    ],
)
def test_a_bad_input_stops_the_run(staged, work, path, words):
    for name, target in {"up": "..", "loop": "loop", "keys": "src/keys"}.items():
        (work / name).symlink_to(target)
    os.mkfifo(work / "pipe")
    with pytest.raises(CannotStart, match=words):
        staged([path], hidden=(work / "src/keys",))


def test_no_mount_lands_behind_a_link(staged, work, tmp_path):
    (work / "src/link").symlink_to(tmp_path)
    with pytest.raises(CannotStart, match="cannot be copied"):
        staged(["src"], ["src/link/made"])
    assert not (tmp_path / "made").exists()
