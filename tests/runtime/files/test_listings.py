import os
import time
from pathlib import Path

import pytest

from outgate.runtime.files import listings as module
from outgate.runtime.files.listings import Listings
from outgate.runtime.files.mount_table import read_mounts
from outgate.runtime.workspace.protection.survey import Inventory


@pytest.fixture
def reads(monkeypatch):
    """Record each directory that is read, on whatever file system the tests have."""
    seen, read = [], module._read

    def recording(descriptor, **options):
        seen.append(Path(f"/proc/self/fd/{descriptor}").readlink().name)
        return read(descriptor, **options)

    monkeypatch.setattr(module, "_read", recording)
    monkeypatch.setattr(module, "_RELIABLE", {each.kind for each in read_mounts()})
    return seen


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(module, "_SETTLED_NS", 0)


def make(top, *paths):
    """Make files, and return once the file system's clock has moved on."""
    for path in paths:
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).touch()
    made = time.time_ns()
    (clock := top.parent / f"{top.name}.clock").touch()
    while clock.stat().st_ctime_ns <= made:
        clock.touch()


def inventory(top, listings, hidden=()):
    (found := Inventory()).add_listed(top, hidden, listings)
    return found


def test_a_second_walk_reads_only_what_changed_and_finds_what_a_full_one_does(tmp_path, reads, settled):
    make(tmp_path, "a/file", "b/.envrc", "c/d/file", "hidden/.envrc", "lib/site-packages/x.py", "old/file")
    listings, hidden = Listings(), [tmp_path / "hidden"]
    inventory(tmp_path, listings, hidden)
    reads.clear()
    before = (tmp_path / "c/d").stat()
    make(tmp_path, "c/d/.git/HEAD", "c/d/.git/commondir", "c/d/.mcp.json")
    os.utime(tmp_path / "c/d", ns=(before.st_atime_ns, before.st_mtime_ns))

    found = inventory(tmp_path, listings, hidden)

    assert sorted(reads) == [".git", "d"]
    assert tmp_path / "c/d" in found.work_trees
    (full := Inventory()).add_all(tmp_path, hidden)
    assert found == full


def test_a_directory_that_was_swapped_is_read_again(tmp_path, reads, settled):
    make(tmp_path, "a/inner/file", "b/inner/.envrc")
    listings = Listings()
    inventory(tmp_path, listings)
    (tmp_path / "a").rename(tmp_path / "c")
    (tmp_path / "b").rename(tmp_path / "a")
    (tmp_path / "b").symlink_to("a")

    assert listings.of(f"{tmp_path}/a/inner").files == [".envrc"]
    with pytest.raises(NotADirectoryError):
        listings.of(f"{tmp_path}/b")


def test_a_directory_that_may_change_again_within_one_tick_is_read_again(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: tmp_path.stat().st_ctime_ns + 10**9)
    listings = Listings()

    assert listings.of(str(tmp_path)).files == listings.of(str(tmp_path)).files == []
    assert len(reads) == 2


def test_no_listing_is_reused_on_an_unknown_file_system(tmp_path, reads, settled, monkeypatch):
    monkeypatch.setattr(module, "_RELIABLE", ())
    make(tmp_path, "file")
    listings = Listings()

    assert listings.of(str(tmp_path)).files == listings.of(str(tmp_path)).files == ["file"]
    assert len(reads) == 2
