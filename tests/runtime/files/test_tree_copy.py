"""Copying a tree that a cell has made."""

import os
import stat

from outgate.runtime.files.safe_paths import DIRECTORY, opened
from outgate.runtime.files.tree_copy import copy_tree, entries


def test_a_copy_is_no_larger_than_its_original_and_follows_no_link(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "closed").mkdir(parents=True)
    target.mkdir()
    with (source / "closed/sparse").open("wb") as file:
        file.seek(1 << 30)
        file.write(b"middle")
        file.truncate(1 << 31)
    (source / "closed/sparse").chmod(0o4755)
    (source / "again").hardlink_to(source / "closed/sparse")
    (source / "out").symlink_to(tmp_path)
    os.mkfifo(source / "pipe")
    (source / "closed").chmod(0o500)
    with opened(source, DIRECTORY) as top, opened(target, DIRECTORY) as place:
        copy_tree(entries(top), place)
    status, original = (target / "again").stat(), (source / "again").stat()
    assert (status.st_size, status.st_nlink, status.st_mtime_ns) == (1 << 31, 2, original.st_mtime_ns)
    assert (stat.S_IMODE(status.st_mode), status.st_blocks < 100) == (0o755, True)
    with (target / "closed/sparse").open("rb") as file:
        assert os.pread(file.fileno(), 7, 1 << 30) == b"middle\0"
    assert ((target / "out").readlink(), (target / "pipe").is_fifo()) == (tmp_path, True)
    assert stat.S_IMODE((target / "closed").stat().st_mode) == 0o500
