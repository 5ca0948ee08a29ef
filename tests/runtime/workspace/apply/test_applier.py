"""Applying a cell's changes to a host directory, and undoing that."""

import errno
import itertools
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.workspace import host_tree
from outgate.runtime.workspace.apply import writer
from outgate.runtime.workspace.apply.steps import CHANGED, OPEN, REMOVED
from outgate.runtime.workspace.change import Change, Kind, Rewrite, Withhold
from tests.runtime.workspace.apply.applying import Sides, entries, git, next_tick, texts, tree, write

FILES = {"a": "a", "b": "b", "docs/one": "1", "docs/deep/two": "2", "file": "f", "directory/x": "x"}


@pytest.fixture
def sides(tmp_path):
    return Sides(tmp_path)


class Verdicts:
    def __init__(self, verdicts, then=lambda changes: None):
        self.verdicts, self.then, self.seen = verdicts, then, []

    def screen(self, changes):
        self.seen += [change.path for change in changes]
        self.then(changes)
        return self.verdicts


def paths(items):
    return [each.path for each in items]


def change_every_kind(cell):
    write(cell, {"a": "edited", "new/deep/n": "n"})
    (cell / "b").chmod(0o755)
    shutil.rmtree(cell / "docs")
    (cell / "file").unlink()
    write(cell, {"file/inside": "i"})
    shutil.rmtree(cell / "directory")
    (cell / "directory").symlink_to("new")


def test_every_kind_of_change_is_applied_once_undone_and_applied_again(sides):
    sides.start(FILES)
    before = tree(sides.host)
    change_every_kind(sides.cell)
    write(
        sides.cell, {"n" * 255: "long", os.fsdecode(b"odd\xff\n\x1b[2J"): "odd", "-rf": "", "closed/f": "f"}
    )
    (sides.cell / "closed").chmod(0o555)
    os.utime(sides.cell / "a", ns=(5, 1_234_567_890_123))
    with sides.applier() as applier:
        foreseen = applier.preview(sides.changes())
    assert tree(sides.host) == before
    outcome = sides.apply()
    assert outcome.complete
    assert outcome == foreseen
    assert sorted(sides.summary().applied) == sorted(outcome.applied)
    assert tree(sides.host) == tree(sides.cell)
    assert (sides.host / "a").stat().st_mtime_ns == 1_234_567_890_123
    assert sides.apply().applied == []
    assert sides.undo().complete
    assert tree(sides.host) == before
    assert sides.summary().applied == sides.undo().applied == []
    assert sides.apply().complete
    assert tree(sides.host) == tree(sides.cell)


def test_the_host_gets_no_setuid_bit_special_file_or_hard_link(sides):
    sides.start({"shared": "old"})
    os.link(sides.host / "shared", outside := sides.directory / "outside")
    sides.started_ns = next_tick(sides.directory)
    write(sides.cell, {"program": "p", "shared": "new"})
    (sides.cell / "program").chmod(0o6755)
    os.link(sides.cell / "program", sides.cell / "twin")
    os.mkfifo(sides.cell / "fifo")
    assert paths(sides.apply().withheld) == ["fifo"]
    found = entries(sides.host)
    assert {path: (stat.S_IMODE(each.st_mode) >> 9, each.st_nlink) for path, each in found.items()} == {
        "program": (0, 1),
        "twin": (0, 1),
        "shared": (0, 1),
    }
    assert outside.read_text() == "old"
    outside.write_text("edited through the other name")
    sides.undo()
    assert texts(sides.host) == {"shared": "old"}


def test_removing_one_hard_link_is_no_change_of_the_host_to_the_other(sides):
    write(sides.host, {"one": "1"})
    os.link(sides.host / "one", sides.host / "two")
    sides.start()
    for name in ("one", "two"):
        (sides.cell / name).unlink()
        assert sides.apply().complete
    assert tree(sides.host) == {}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_new_entries_belong_to_the_owner_of_the_workspace(sides):
    os.chown(sides.host, 4321, 4322)
    sides.start()
    write(sides.cell, {"d/f": "f"})
    (sides.cell / "link").symlink_to("d")
    sides.apply()
    assert {(each.st_uid, each.st_gid) for each in entries(sides.host).values()} == {(4321, 4322)}


def test_a_sparse_file_of_a_terabyte_stays_sparse(sides):
    sides.start()
    with open(sides.cell / "sparse", "wb") as file:
        file.seek(1 << 39)
        file.write(b"middle")
        file.truncate(1 << 40)
    sides.screens = [Verdicts({}, lambda changes: changes[0].open().close())]
    assert sides.apply().complete
    with open(sides.host / "sparse", "rb") as file:
        assert os.pread(file.fileno(), 8, (1 << 39) - 1) == b"\0middle\0"
        status = os.fstat(file.fileno())
    assert (status.st_size, status.st_blocks < 1000) == (1 << 40, True)


def test_a_tree_deeper_than_the_longest_path_is_made_and_removed(sides):
    sides.start()
    path = "/".join(["deep"] * 1100)
    with sides.applier() as applier:
        assert len(applier.apply([Change.holding(f"{path}/f", b"bottom")]).applied) == 1101
        assert subprocess.check_output(["find", sides.host, "-type", "f", "-printf", "%d %s"]) == b"1101 6"
        assert len(applier.apply([Change("deep", Kind.REMOVAL)]).applied) == 1101
        too_long = applier.apply([Change.holding("n" * 256, b""), Change.holding("fine", b"")])
    assert paths(too_long.failed) == ["n" * 256]
    assert os.listdir(sides.host) == ["fine"]


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x", "", "a//b", "a\0b"])
def test_a_path_that_leaves_the_directory_is_refused(sides, path):
    sides.start()
    with sides.applier() as applier, pytest.raises(ValueError, match="leaves its directory"):
        applier.apply([Change.holding(path, b"")])


def test_no_link_on_the_host_is_followed_even_if_it_appears_after_the_screening(sides):
    sides.start({"d/f": "f", "d/gone": "g", "d/sub/f": "f", "control/f": "f"})
    write(outside := sides.directory / "outside", {"f": "outside", "gone": "outside"})
    (outside / "sub").mkdir()
    write(sides.cell, {"d/sub/new": "cell", "d/f": "cell", "d/new": "cell", "control/f": "cell"})
    (sides.cell / "d/gone").unlink()

    def swap(_):
        (sides.host / "d").rename(sides.host / "moved")
        (sides.host / "d").symlink_to("../outside")
        (sides.host / "inner").symlink_to("moved")

    sides.screens = [Verdicts({}, swap)]
    sides.apply()
    assert texts(outside) == {"f": "outside", "gone": "outside"}
    assert (sides.host / "control/f").read_text() == "cell"
    with closing(host_tree.HostTree(sides.host)) as host:
        assert host.status("moved/sub/f")
        assert host.status("inner/sub/f") is None
        assert host.status("inner/f") is None


@pytest.mark.parametrize("size", [4, 2 << 20])
def test_the_bytes_that_were_screened_are_the_bytes_that_are_written(sides, size):
    sides.start()
    write(sides.cell, {"f": "g" * size})

    def read_then_swap(changes):
        assert changes[0].read(size) == b"g" * size
        before = (sides.cell / "f").stat()
        write(sides.cell, {"f": "e" * size})
        os.utime(sides.cell / "f", ns=(before.st_atime_ns, before.st_mtime_ns))

    sides.screens = [Verdicts({}, read_then_swap)]
    sides.apply()
    assert texts(sides.host) == {"f": "g" * size}


def test_a_file_that_the_cell_is_still_writing_waits(sides):
    sides.start()
    write(sides.cell, {"log": "half"})
    listed = sides.changes()
    write(sides.cell, {"log": "half and more"})
    with sides.applier() as applier:
        assert paths(applier.apply(listed).deferred) == ["log"]
    assert tree(sides.host) == {}
    assert sides.apply().complete
    assert sides.summary().complete


def test_screens_see_each_removal_and_only_a_named_path_passes_them(sides):
    sides.start(FILES)
    shutil.rmtree(sides.cell / "docs")
    write(sides.cell, {"hooks/run": "r", "hooks/other": "o", "config": "good bad", "mask": "m", "a": "new"})
    first = Verdicts(
        {"docs/deep/two": Withhold("kept"), "hooks": Withhold("runs"), "config": Rewrite(b"good", "partly")}
    )
    second = Verdicts({"mask": Withhold("a mask", final=True)})
    sides.screens = [first, second]
    withheld = ["config", "docs/deep/two", "hooks", "hooks/other", "hooks/run", "mask"]
    assert paths(sides.apply().withheld) == paths(sides.summary().withheld) == withheld
    assert second.seen == ["a", "config", "docs", "docs/deep", "docs/one", "mask"]
    expected = {**FILES, "a": "new", "config": "good"}
    del expected["docs/one"]
    assert texts(sides.host) == expected
    sides.apply(only=["hooks", "docs"], named=["hooks", "docs"])
    assert texts(sides.host) == expected
    named = ["hooks/run", "config", "mask"]
    assert paths(sides.apply(only=named, named=named).withheld) == ["mask"]
    assert texts(sides.host) == {**expected, "hooks/run": "r", "config": "good bad"}


def test_some_paths_are_applied_and_undone_without_the_rest(sides):
    sides.start(FILES)
    change_every_kind(sides.cell)
    assert paths(sides.apply(only=["docs/one", "new/deep/n"]).applied) == [
        "docs/one",
        "new",
        "new/deep",
        "new/deep/n",
    ]
    assert paths(sides.undo("docs").applied) == ["docs/one"]
    assert texts(sides.host) == {**FILES, "new/deep/n": "n"}


def test_when_both_sides_change_a_file_both_versions_are_kept(sides):
    sides.start({"both": "0", "same": "0", "edited": "0", "removed": "0", "swapped": "0"})
    write(sides.host, {"both": "host", "same": "1", "made": "host", "edited": "host", "swapped": "host"})
    (sides.host / "removed").unlink()
    write(sides.cell, {"both": "cell", "same": "1", "made": "cell", "removed": "cell"})
    for name in ("edited", "swapped"):
        (sides.cell / name).unlink()
    write(sides.cell, {"swapped/inside": "cell"})
    conflicts = {each.path: each for each in sides.apply().conflicts}
    assert {path: each.reason for path, each in conflicts.items()} == {
        **dict.fromkeys(["both", "made", "edited", "swapped"], CHANGED),
        "removed": REMOVED,
    }
    hosts = {"both": "host", "same": "1", "made": "host", "edited": "host", "swapped": "host"}
    cells = [conflicts[path].kept_as for path in ("both", "made", "removed")]
    cells.append(f"{conflicts['swapped'].kept_as}/inside")
    assert texts(sides.host) == {**hosts, **dict.fromkeys(cells, "cell")}
    sides.apply()
    write(sides.cell, {"both": "cell again"})
    sides.apply()
    assert texts(sides.host) == {**hosts, **dict.fromkeys(cells, "cell"), cells[0]: "cell again"}
    assert paths(sides.summary().conflicts) == sorted(conflicts)
    sides.undo()
    assert texts(sides.host) == hosts


def test_the_hosts_removal_is_noticed_in_a_subdirectory_and_our_own_writes_are_not_taken_for_one(sides):
    sides.start({"d/removed": "0", "e/old": "0"})
    write(sides.cell, {"e/first": "1", "d/first": "1"})
    sides.apply()
    next_tick(sides.directory)
    (sides.host / "d/removed").unlink()
    write(sides.cell, {"d/removed": "cell", "e/renamed and edited": "cell"})
    with sides.applier() as applier:
        outcome = applier.apply([replace(each, existed=True) for each in sides.changes()])
    assert outcome.conflicts == [("d/removed", REMOVED, "d/removed")]


def test_a_secret_never_has_another_name_where_the_cell_can_read(sides, monkeypatch):
    sides.start({"d/.env": "secret", "d/.npmrc": "secret", "removed": "secret"})
    write(sides.cell, {"d/.env": "mask, edited", "d/.npmrc": "mask, edited"})
    (sides.cell / "removed").unlink()
    write(sides.host, {"d/.npmrc": "secret, changed"})
    sides.screens = [Verdicts(dict.fromkeys(["d/.env", "d/.npmrc"], Rewrite(b"secret, edited")))]
    rename, seen = host_tree.HostTree._rename, set()

    def watched(*arguments):
        seen.update(path for path, text in texts(sides.host).items() if "secret" in text)
        done = rename(*arguments)
        seen.update(path for path, text in texts(sides.host).items() if "secret" in text)
        return done

    monkeypatch.setattr(host_tree.HostTree, "_rename", watched)
    (conflict,) = sides.apply().conflicts
    assert {path for path in seen if not path.startswith(host_tree.PRIVATE)} == {
        "d/.env",
        "d/.npmrc",
        "removed",
    }
    assert texts(sides.host) == {
        "d/.env": "secret, edited",
        "d/.npmrc": "secret, changed",
        conflict.kept_as: "mask, edited",
    }
    assert os.listdir(sides.host) == ["d"]


def test_a_renamed_file_is_no_conflict_although_the_host_changed_its_directory(sides):
    sides.start({"old": "0"})
    write(sides.host, {"other": "host"})
    (sides.cell / "old").rename(sides.cell / "new")
    with sides.applier() as applier:
        assert applier.apply([replace(each, existed=True) for each in sides.changes()]).complete


@pytest.mark.parametrize("remade", [False, True])
def test_removing_a_directory_spares_what_the_host_put_there(sides, remade):
    write(sides.directory, {"elsewhere/old": "host"})
    sides.start({"docs/one": "1", "docs/deep/two": "2"})
    write(sides.host, {"docs/deep/added": "host"})
    (sides.directory / "elsewhere").rename(sides.host / "docs/moved")
    change = (
        Change("docs", Kind.DIRECTORY, 0o755, names=frozenset()) if remade else Change("docs", Kind.REMOVAL)
    )
    with sides.applier() as applier:
        assert paths(applier.apply([change]).conflicts) == ["docs/deep/added", "docs/moved"]
        assert applier.apply([change]).applied == []
    assert texts(sides.host) == {"docs/deep/added": "host", "docs/moved/old": "host"}


def test_a_file_that_the_host_saves_at_the_last_moment_stays(sides, monkeypatch):
    sides.start({"f": "0"})
    write(sides.cell, {"f": "cell"})
    exchange = host_tree.HostTree._exchange

    def save_first(*arguments):
        monkeypatch.undo()
        write(sides.host, {"saved": "host"})
        (sides.host / "saved").rename(sides.host / "f")
        exchange(*arguments)

    monkeypatch.setattr(host_tree.HostTree, "_exchange", save_first)
    assert paths(sides.apply().deferred) == ["f"]
    assert texts(sides.host) == {"f": "host"}
    assert paths(sides.apply().conflicts) == ["f"]


def test_later_batches_build_on_what_both_sides_agreed(sides):
    sides.start({"f": "0", "back": "0"})
    for content in ("1", "22"):
        write(sides.cell, {"f": content, "new/n": content, "back": "0" if content == "22" else "x"})
        assert sides.apply().complete
    write(sides.host, {"f": "host"})
    assert sides.apply().complete  # the cell has nothing new
    with sides.applier() as applier:
        assert (applier.host_changed("f"), applier.host_changed("new/n")) == (True, False)
        write(sides.cell, {"f": "host"})
        applier.agree("f", next(each for each in sides.changes() if each.path == "f"))
    write(sides.cell, {"f": "333"})
    shutil.rmtree(sides.cell / "new")
    assert sides.apply().complete
    assert texts(sides.host) == {"f": "333", "back": "0"}
    assert paths(sides.summary().applied) == ["f"]
    sides.undo()
    assert texts(sides.host) == {"f": "host", "back": "0"}


def test_undo_leaves_the_later_work_of_the_host(sides):
    sides.start({"edited": "0", "touched": "0", "docs/one": "1", "docs/two": "2"})
    write(sides.cell, {"edited": "cell", "touched": "cell", "new/a": "cell", "new/b": "cell"})
    shutil.rmtree(sides.cell / "docs")
    sides.apply()
    later = {"edited": "host", "docs/two": "host", "new/b": "host", "new/c": "host"}
    write(sides.host, later)
    (sides.host / "touched").touch()
    assert paths(sides.undo().conflicts) == ["docs/two", "edited", "new/b"]
    assert texts(sides.host) == {**later, "touched": "0", "docs/one": "1"}


def test_a_file_that_the_host_has_open_for_writing_is_not_replaced_under_it(sides):
    sides.start({"written": "0", "read": "0", "removed": "0"})
    write(sides.cell, {"written": "cell", "read": "cell"})
    (sides.cell / "removed").unlink()
    with open(sides.host / "written", "a"), open(sides.host / "removed", "a"), open(sides.host / "read"):
        assert sides.apply().deferred == [("removed", OPEN), ("written", OPEN)]
        assert texts(sides.host) == {"written": "0", "read": "cell", "removed": "0"}
    assert sides.apply().complete
    assert tree(sides.host) == tree(sides.cell)


def rows(path):
    with closing(sqlite3.connect(path)) as database:
        return [value for (value,) in database.execute("SELECT * FROM t")]


@pytest.mark.parametrize("host_writes", [False, True])
def test_a_database_and_its_log_are_one_unit(sides, host_writes):
    with closing(sqlite3.connect(sides.host / "app.db")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (v); INSERT INTO t VALUES ('old');")
    sides.start()
    (sides.cell / "app.db").touch()  # an overlay copies a file that is opened for writing
    with closing(sqlite3.connect(sides.cell / "app.db", isolation_level=None)) as cell:
        cell.execute("INSERT INTO t VALUES ('cell')")
        with closing(sqlite3.connect(sides.host / "app.db", isolation_level=None)) as host:
            host.execute("INSERT INTO t VALUES ('host')" if host_writes else "SELECT * FROM t").fetchall()
            outcome = sides.apply()
        assert outcome.applied == []
        if host_writes:
            assert rows(sides.host / "app.db") == ["old", "host"]
            (log,) = (each.kept_as for each in outcome.conflicts if each.path == "app.db-wal")
            assert rows(sides.host / log.removesuffix("-wal")) == ["old", "cell"]
        else:
            assert "app.db-wal" in paths(outcome.deferred)
            assert sides.apply().complete
            assert rows(sides.host / "app.db") == ["old", "cell"]


def apply_and_crash(sides, calls):
    """Apply in a process that dies at its nth call that changes a file. Returns whether it got that far."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def counted(function):
            return lambda *a, **k: os._exit(1) if next(count) == calls else function(*a, **k)

        try:
            for name in ("rename", "unlink", "rmdir", "mkdir", "pwrite", "utime", "symlink"):
                setattr(os, name, counted(getattr(os, name)))
            host_tree.HostTree._rename = counted(host_tree.HostTree._rename)
            sides.apply()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_crash_at_any_point_loses_nothing_on_either_side(tmp_path, goes_on):
    for calls in itertools.count():
        (tmp_path / str(calls)).mkdir()
        sides = Sides(tmp_path / str(calls))
        sides.start(FILES)
        before = tree(sides.host)
        change_every_kind(sides.cell)
        if not apply_and_crash(sides, calls):
            break
        if goes_on:
            assert sides.apply().complete, calls
            assert tree(sides.host) == tree(sides.cell), calls
        assert sides.undo().complete, calls
        assert tree(sides.host) == before, calls
    assert calls > 30


def test_it_works_without_atomic_exchange_and_with_the_state_on_another_disk(sides, monkeypatch):
    sides.start(FILES)
    before = tree(sides.host)
    change_every_kind(sides.cell)
    call = host_tree.call

    def without_flags(function, *arguments):
        if function == "renameat2" and arguments[-1]:
            raise OSError(errno.EINVAL, "no such flag")
        return call(function, *arguments)

    def across_disks(*_, **__):
        raise OSError(errno.EXDEV, "another disk")

    monkeypatch.setattr(host_tree, "call", without_flags)
    monkeypatch.setattr(os, "rename", across_disks)
    assert sides.apply().complete
    assert tree(sides.host) == tree(sides.cell)
    assert sides.undo().complete
    assert tree(sides.host) == before


def test_nothing_is_replaced_or_removed_if_its_original_cannot_be_saved(sides, monkeypatch):
    sides.start({"a": "a", "b": "b"})
    write(sides.cell, {"a": "cell"})
    (sides.cell / "b").unlink()

    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(writer.Originals, "take", full)
    assert sides.apply().failed == [
        (name, "it could not be changed (No space left on device)") for name in "ab"
    ]
    assert texts(sides.host) == {"a": "a", "b": "b"}


def test_appliers_that_share_a_store_apply_each_change_once(sides):
    sides.start()
    write(sides.cell, {f"d{number % 7}/{number}": str(number) for number in range(200)})
    outcomes = []
    threads = [threading.Thread(target=lambda: outcomes.append(sides.apply())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(len(each.applied) for each in outcomes if each.complete) == [0, 0, 207]


def test_a_store_from_a_newer_version_is_refused(sides):
    sides.start()
    sides.apply()
    with closing(sqlite3.connect(sides.store / "versions.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(OutgateError, match="newer Outgate"):
        sides.apply()


@pytest.mark.parametrize("seed", range(15))
def test_random_work_in_batches_reaches_the_host_and_is_undone(sides, seed):
    chance = random.Random(seed)
    sides.start({"a/a/a": "1", "a/b": "2", "b": "3", "c/a": "4"})
    before = tree(sides.host)
    for _ in range(12):
        for _ in range(3):
            path = sides.cell.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))
            with suppress(OSError):
                if chance.random() < 0.6 and os.path.lexists(path):
                    (shutil.rmtree if stat.S_ISDIR(path.lstat().st_mode) else os.unlink)(path)
                makers = [path.mkdir, lambda p=path: p.write_text(str(chance.random())), lambda: None]
                chance.choice([*makers, lambda p=path: p.symlink_to("nowhere/x")])()
        assert sides.apply().complete
        assert tree(sides.host) == tree(sides.cell)
    assert sides.undo().complete
    assert tree(sides.host) == before


def commit(directory, name):
    write(directory, {name: name})
    git(directory, "add", name)
    git(directory, "commit", "-qm", name)
    return git(directory, "rev-parse", "HEAD")


def assert_sound(host):
    git(host, "fsck", "--strict")
    assert [path for path in entries(host / ".git") if "from-cell" in path or path.endswith(".lock")] == []


@pytest.fixture
def repository(sides):
    git(sides.host, "init", "-qb", "main")
    commit(sides.host, "first")
    return sides


@pytest.mark.parametrize("version", ["2", "4"])
def test_a_commit_is_applied_objects_first_although_the_host_refreshed_its_index(
    repository, version, monkeypatch
):
    host, cell, order = repository.host, repository.cell, []
    git(host, "update-index", "--index-version", version)
    repository.start()
    first, made = git(host, "rev-parse", "HEAD"), commit(cell, "second")
    write(cell, {".git/index.lock": "", ".git/objects/pack/tmp_pack_1": ""})
    index = (host / ".git/index").read_bytes()
    os.utime(host / "first", (1, 1))
    git(host, "status")
    assert (host / ".git/index").read_bytes() != index
    write_one = writer.Writer._write
    monkeypatch.setattr(
        writer.Writer, "_write", lambda w, step, i: order.append(step.path) or write_one(w, step, i)
    )
    assert repository.apply().complete
    assert order[-2:] == [".git/refs/heads/main", ".git/index"]
    assert (git(host, "rev-parse", "HEAD"), git(host, "status", "--porcelain")) == (made, "")
    assert_sound(host)
    assert repository.undo().complete
    assert (git(host, "rev-parse", "HEAD"), git(host, "status", "--porcelain")) == (first, "")
    assert_sound(host)


HOST_WORK = {
    "commits": lambda host: commit(host, "hosts"),
    "commits and packs": lambda host: (commit(host, "hosts"), git(host, "gc", "-q")),
    "stages": lambda host: (write(host, {"hosts": "h"}), git(host, "add", "hosts")),
    "switches": lambda host: git(host, "switch", "-qc", "other"),
}


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("work", HOST_WORK)
def test_after_a_conflict_the_repository_is_sound_and_has_both_commits(repository, work, packs):
    repository.start()
    host, made = repository.host, commit(repository.cell, "cells")
    if packs:
        git(repository.cell, "gc", "-q")
    HOST_WORK[work](host)
    head, staged = git(host, "rev-parse", "HEAD", "main"), git(host, "ls-files", "-s")
    for _ in range(2):
        kept = [each.kept_as for each in repository.apply().conflicts if each.kept_as]
        if (work, packs) == ("switches", False):  # the cell's branch is then free to move
            assert git(host, "rev-parse", "HEAD", "main").split() == [head.split()[0], made]
            assert git(host, "ls-files", "-s") == staged
            continue
        assert kept == ["refs/outgate/run1/heads" + ("" if packs else "/main")]
        assert git(host, "rev-parse", "refs/outgate/run1/heads/main") == made
        assert (git(host, "rev-parse", "HEAD", "main"), git(host, "ls-files", "-s")) == (head, staged)
        assert_sound(host)
    assert (host / "cells").exists()


def test_a_commit_that_the_host_packed_is_not_hidden_by_the_cells_ref(repository):
    git(repository.host, "branch", "side")
    repository.start()
    for side in (repository.host, repository.cell):
        made = git(side, "commit-tree", "HEAD^{tree}", "-p", "HEAD", "-m", side.name)
        git(side, "update-ref", "refs/heads/side", made)
    git(repository.host, "pack-refs", "--all")
    assert paths(repository.apply().conflicts) == [".git/refs/heads/side"]
    assert git(repository.host, "log", "-1", "--format=%s", "side") == "host"


def test_a_new_branch_arrives_although_the_host_committed_on_its_own(repository):
    repository.start()
    git(repository.cell, "switch", "-qc", "feature/x")
    made, hosts = commit(repository.cell, "cells"), commit(repository.host, "hosts")
    assert paths(repository.apply().conflicts) == [".git/HEAD", ".git/index"]
    assert git(repository.host, "rev-parse", "feature/x", "HEAD").split() == [made, hosts]
    assert_sound(repository.host)


def test_refs_wait_for_the_hosts_lock_and_for_their_objects(repository):
    repository.start()
    first, made = git(repository.host, "rev-parse", "HEAD"), commit(repository.cell, "second")
    repository.screens = [Verdicts({f".git/objects/{made[:2]}/{made[2:]}": Withhold("no")})]
    assert ".git/refs/heads/main" in paths(repository.apply().withheld)
    repository.screens = []
    (lock := repository.host / ".git/index.lock").touch()
    assert paths(repository.apply().deferred) == [".git/index", ".git/refs/heads/main"]
    assert git(repository.host, "rev-parse", "HEAD") == first
    lock.unlink()
    assert repository.apply().complete
    assert git(repository.host, "reflog", "-1", "--format=%H") == made


def test_the_hosts_objects_are_neither_replaced_nor_pruned(repository):
    repository.start()
    first = git(repository.host, "rev-parse", "HEAD")
    blob = git(repository.host, "rev-parse", "HEAD:first")
    for name in (first, blob):
        (repository.cell / ".git/objects" / name[:2] / name[2:]).unlink()
    write(repository.cell, {f".git/objects/{first[:2]}/{first[2:]}": "forged"})
    repository.apply()
    assert_sound(repository.host)


@pytest.mark.parametrize("host_commits", [False, True])
def test_a_repository_is_removed_whole_or_not_at_all(repository, host_commits):
    repository.start()
    shutil.rmtree(repository.cell / ".git")
    if host_commits:
        commit(repository.host, "hosts")
    before = tree(repository.host)
    assert repository.apply().complete != host_commits
    assert tree(repository.host) == (before if host_commits else tree(repository.cell))
    assert repository.undo().complete
    assert tree(repository.host) == before


def test_undo_leaves_a_commit_that_the_host_has_built_on(repository):
    repository.start()
    commit(repository.cell, "cells")
    repository.apply()
    later = commit(repository.host, "hosts")
    assert ".git/refs/heads/main" in paths(repository.undo().conflicts)
    assert git(repository.host, "rev-parse", "HEAD") == later
    assert_sound(repository.host)


@pytest.mark.parametrize("count", [1, 40])
def test_what_replaces_the_hosts_files_is_on_the_disk_first(sides, monkeypatch, count):
    names = [f"f{number}" for number in range(count)]
    sides.start(dict.fromkeys(names, "old"))
    write(sides.cell, dict.fromkeys(names, "new"))
    seen, call = [], host_tree.call

    def noting(function, *arguments):
        seen.append(function)
        return call(function, *arguments)

    monkeypatch.setattr(host_tree, "call", noting)
    monkeypatch.setattr(
        os, "fsync", lambda file: seen.append("record" if isinstance(file, int) else "content")
    )
    assert sides.apply().complete
    flushes = ["content" if count == 1 else "syncfs", "record"]
    assert [each for each in seen if each != "syscall"] == [*flushes, *["renameat2"] * count]
    seen.clear()
    write(sides.cell, {"added": "new"})
    assert sides.apply().complete
    assert [each for each in seen if each != "syscall"] == ["renameat2"]


def test_nothing_is_replaced_if_the_disk_does_not_take_the_new_content(sides, monkeypatch):
    sides.start({"a": "a"})
    write(sides.cell, {"a": "cell"})

    def failing(_):
        raise OSError(errno.EIO, "failed")

    monkeypatch.setattr(os, "fsync", failing)
    assert paths(sides.apply().failed) == ["a"]
    assert texts(sides.host) == {"a": "a"}
