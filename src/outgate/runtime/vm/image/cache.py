"""Caches the parts of images, each under a digest of its inputs.

One build at a time holds the cache; the next waits, and then finds its parts made. A part enters the cache by
one rename, so a cached part is always complete.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from outgate.runtime.files.safe_paths import opened

_FORMAT = 2  # raise it when the same inputs would give another part
_KEPT = 4  # parts of each kind


def fingerprint(path: Path) -> str:
    """Return a value that changes whenever the file, or anything in the directory, changes."""
    digest = hashlib.sha256()
    below = (parent / name for parent, directories, files in path.walk() for name in (*directories, *files))
    for entry in (path, *sorted(below)):
        facts = entry.lstat()
        digest.update(ascii((entry, facts.st_ino, facts.st_size, facts.st_ctime_ns)).encode())
    return digest.hexdigest()


@contextmanager
def locked(directory: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    with opened(directory, os.O_RDONLY | os.O_DIRECTORY) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def flush(directory: Path) -> None:
    for path in directory.iterdir():
        with opened(path, os.O_RDONLY) as file:
            os.fsync(file)


class Cache:
    """The cache of image parts. Use it only while its directory is `locked`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        for abandoned in directory.glob("*.partial"):
            shutil.rmtree(abandoned, ignore_errors=True)

    def place(self, kind: str, inputs: object) -> Path:
        digest = hashlib.sha256(json.dumps([_FORMAT, inputs]).encode()).hexdigest()
        return self._directory / f"{kind}-{digest[:32]}"

    def make(self, place: Path, fill: Callable[[Path, Path], None]) -> None:
        """Make a part. `fill` gets the part's directory and a scratch directory."""
        with tempfile.TemporaryDirectory(".partial", dir=self._directory) as scratch:
            (part := Path(scratch, "part")).mkdir()
            fill(part, Path(scratch))
            flush(part)
            part.rename(place)

    def keep(self, place: Path) -> None:
        """Mark a part as used, and evict the least recently used parts of its kind."""
        os.utime(place)
        others = set(self._directory.glob(f"{place.name.partition('-')[0]}-*")) - {place}
        for old in sorted(others, key=os.path.getmtime, reverse=True)[_KEPT - 1 :]:
            shutil.rmtree(old.rename(old.with_name(f"{old.name}.partial")))
