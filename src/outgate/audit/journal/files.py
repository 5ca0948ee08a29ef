"""The files in the journal's folder, and reading lines from them.

<stream>-<seq of its first line>.jsonl   a segment
<stream>.lock                            there until the stream is closed or recovered
<stream>.part                            a file being prepared; it is renamed into place

Who may write a stream.

Its writer holds an exclusive flock on the lock file, which is locked before it gets its name and removed when
the stream is closed. So a lock file that nobody holds marks the stream of a process that died.

Where each stream starts, now that retention has removed its first segments.

The only record is the `pruned` events themselves, so it is chained and signed like all else. Each is synced
before its segments go, and written again before the segment that holds it goes. After a crash an account
may cover segments that are still there.
"""

import fcntl
import io
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from outgate.audit.events import Action, Event, reports
from outgate.audit.journal.encoding import MAX_LINE, decode

SEGMENT_BYTES = 16 << 20

_STREAM = r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{8}"
_SEGMENT_NAME = re.compile(rf"({_STREAM})-([0-9]{{12}})\.jsonl")
_LOCK_NAME = re.compile(rf"({_STREAM})\.lock")
_CHUNK = 64 << 10


def new_stream_name(now: str) -> str:
    return f"{now[:19].replace('-', '').replace(':', '')}Z-{secrets.token_hex(4)}"


def stream_start(name: str) -> str:
    """The second in which the stream began, as text that sorts before the times of its events."""
    return f"{name[:4]}-{name[4:6]}-{name[6:11]}:{name[11:13]}:{name[13:15]}"


def segment_path(directory: Path, stream: str, first_seq: int) -> Path:
    return directory / f"{stream}-{first_seq:012}.jsonl"


def lock_path(directory: Path, stream: str) -> Path:
    return directory / f"{stream}.lock"


def scratch_path(directory: Path, stream: str) -> Path:
    return directory / f"{stream}.part"


def unclosed_streams(directory: Path) -> list[str]:
    return sorted(match[1] for name in os.listdir(directory) if (match := _LOCK_NAME.fullmatch(name)))


@dataclass(frozen=True)
class Listing:
    segments: dict[str, list[int]] = field(default_factory=dict)  # each stream's first seqs, in order
    strays: list[str] = field(default_factory=list)  # .jsonl files that are not named as segments are


def list_segments(directory: Path) -> Listing:
    listing = Listing()
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return listing
    for name in names:
        if match := _SEGMENT_NAME.fullmatch(name):
            listing.segments.setdefault(match[1], []).append(int(match[2]))
        elif name.endswith(".jsonl"):
            listing.strays.append(name)
    return listing


def read_lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    """The lines from `offset` on. The last may be partial; one beyond MAX_LINE comes in pieces."""
    for block in read_blocks(path, offset):
        yield from io.BytesIO(block)


def read_blocks(path: Path, offset: int = 0) -> Iterator[bytes]:
    """The same, many whole lines at a time.

    Every read starts at the start of a line, as a writer may take back a partial one. No descriptor is held
    between reads, so any number of streams can be merged.
    """
    size = _CHUNK
    while chunk := _read(path, offset, size):
        if whole := chunk.rfind(b"\n") + 1:
            yield chunk[:whole]
            offset, size = offset + whole, _CHUNK
        elif len(chunk) == size < MAX_LINE:
            size = MAX_LINE
        else:
            yield chunk
            if is_partial(chunk):
                return
            offset += len(chunk)


def is_partial(line: bytes) -> bool:
    return not line.endswith(b"\n") and len(line) < MAX_LINE


def last_event(path: Path) -> Event | None:
    """The last whole event of a segment, found from its end if possible."""
    return decode(line) if (line := last_line(path)) else None


def last_line(path: Path) -> bytes | None:
    """The line of that event."""
    for offset in (max(path.stat().st_size - 4096, 0), 0):
        found = None
        for line in read_lines(path, offset):
            if not is_partial(line) and decode(line):
                found = line
        if found:
            return found
    return None


def _read(path: Path, offset: int, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO by this name must not hang us
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


class StreamLock:
    def __init__(self, directory: Path, stream: str) -> None:
        self._path = lock_path(directory, stream)
        self._scratch = scratch_path(directory, stream)
        self._descriptor, self._inode = self._claim()

    def keep(self) -> None:
        """Put the lock file back, and its folder, if they were removed."""
        try:
            if os.stat(self._path).st_ino == self._inode:
                return
        except FileNotFoundError:
            pass
        old = self._descriptor
        self._descriptor, self._inode = self._claim()
        os.close(old)

    def release(self, *, closed: bool) -> None:
        """Unless the stream was `closed`, the file stays, so that the next process recovers the stream."""
        try:
            if closed:
                self._path.unlink(missing_ok=True)
        finally:
            os.close(self._descriptor)

    def _claim(self) -> tuple[int, int]:
        directory = self._path.parent
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._scratch, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(self._scratch, self._path)
            return descriptor, os.fstat(descriptor).st_ino
        except OSError:
            os.close(descriptor)
            raise


def is_live(directory: Path, stream: str) -> bool:
    """Whether a process is writing the stream."""
    try:
        with lock_path(directory, stream).open("rb") as file:
            return _is_held(file.fileno())
    except FileNotFoundError:
        return False


@contextmanager
def adopt(directory: Path, stream: str) -> Iterator[bool]:
    """True for one process only, if the stream's writer died. The lock file goes if the block succeeds."""
    path = lock_path(directory, stream)
    try:
        descriptor = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        yield False
        return
    try:
        adopted = not _is_held(descriptor)
        if adopted:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # waits only for a probe, or for another's recovery
            adopted = os.fstat(descriptor).st_nlink > 0
        yield adopted
        if adopted:
            path.unlink()
    finally:
        os.close(descriptor)


def _is_held(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared: one probe must not mislead another
    except BlockingIOError:
        return True
    return False


_MARK = b'"action":"pruned"'
_LOOKS = 8


class Account(NamedTuple):
    through: int  # the seq of the last line removed
    hash: str  # of that line, and so the `prev` of the next


def pruned(directory: Path) -> Mapping[str, Account]:
    """The furthest account of each stream. Searches the whole journal."""
    found: dict[str, Account] = {}
    for stream, account in _accounts(directory):
        found[stream] = max(account, found.get(stream, account))
    return found


def account_of(directory: Path, stream: str, seq: int) -> Account | None:
    """An account of `stream` that reaches `seq`, or else its furthest. Searches no more than it must."""
    found = None
    for name, account in _accounts(directory):
        if name == stream:
            if account.through >= seq:
                return account
            found = max(account, found or account)
    return found


def accounts_in(segment: Path) -> Iterator[tuple[str, Account]]:
    """Raises OSError."""
    for block in read_blocks(segment):
        end = 0
        while (mark := block.find(_MARK, end)) >= 0 and (end := block.find(b"\n", mark) + 1):
            if found := account_in(block[block.rfind(b"\n", 0, mark) + 1 : end]):
                yield found


def account_in(line: bytes) -> tuple[str, Account] | None:
    event = decode(line) if _MARK in line else None
    if event and reports(event, Action.PRUNED):  # a session's labels can hold the mark too
        stream, through, hash = (event.get(name) for name in ("pruned_stream", "through", "hash"))
        if isinstance(stream, str) and type(through) is int and isinstance(hash, str):
            return stream, Account(through, hash)
    return None


def _accounts(directory: Path) -> Iterator[tuple[str, Account]]:
    """From the newest segment back. If one goes meanwhile, its accounts have moved to a newer one."""
    searched: dict[Path, tuple[int, int]] = {}
    for _ in range(_LOOKS):
        listed = _segments(directory)
        for path, version in sorted(listed.items(), key=lambda entry: entry[1], reverse=True):
            if searched.get(path) != version:
                searched[path] = version
                with suppress(OSError):  # it is gone, or reading it as events will report it
                    yield from accounts_in(path)
        if all(map(os.path.lexists, listed)):
            return


def _segments(directory: Path) -> dict[Path, tuple[int, int]]:
    """Each with the time of its last change, and its size."""
    found = {}
    for stream, first_seqs in list_segments(directory).segments.items():
        for first_seq in first_seqs:
            path = segment_path(directory, stream, first_seq)
            found[path] = (0, 0)
            with suppress(OSError):
                status = path.stat()
                found[path] = (status.st_mtime_ns, status.st_size)
    return found
