"""Sends the host what the command changed in its workspace, by reading the overlay's upper layer.

Removals are sent last, so a transfer that is cut short loses no file that was only moved.
"""

import errno
import os
import stat
import sys

from . import wire
from .pumps import wait
from .root import AFTER, BEFORE, WRITTEN


class Changes:
    def __init__(self, channel: wire.Channel, workspace: str, wanted: list[str]) -> None:
        self._channel = channel
        self._workspace = workspace
        self._wanted = [f"{path}/" if path else "" for path in wanted]
        self._gone: list[str] = []

    def send(self) -> None:
        sys.setrecursionlimit(10_000)  # a path can have 2,048 levels
        if self._wanted and self._look(WRITTEN, ""):
            self._directory("", replaced=False)
        for path in self._gone:
            self._remove(path)
        self._send(wire.DONE)

    def _directory(self, path: str, replaced: bool) -> None:
        """Send a directory.

        `path` is empty or ends in a slash. If `replaced`, none of its old content stays.
        """
        names = set(os.listdir(self._at(AFTER if replaced else WRITTEN, path)))
        if replaced and (before := self._look(BEFORE, path[:-1])) and stat.S_ISDIR(before.st_mode):
            names.update(self._had(path))
        for name in sorted(names):
            inner = f"{path}{name}/"
            if any(inner.startswith(each) or each.startswith(inner) for each in self._wanted):
                try:
                    self._entry(path + name, replaced)
                except OSError:
                    self._describe(wire.UNREADABLE, path + name)

    def _entry(self, path: str, replaced: bool) -> None:
        now, before = self._look(AFTER, path), self._look(BEFORE, path)
        if now is None:
            self._gone += [path] if before else []
            return
        if before and stat.S_ISDIR(before.st_mode) != stat.S_ISDIR(now.st_mode):
            self._remove(path)
        if stat.S_ISDIR(now.st_mode):
            self._describe(wire.DIRECTORY, path, now)
            self._directory(f"{path}/", replaced or self._stands_alone(path))
        elif stat.S_ISREG(now.st_mode):
            self._file(path, now)
        elif stat.S_ISLNK(now.st_mode):
            self._describe(wire.LINK, f"{path}\0{os.readlink(self._at(AFTER, path))}", now)
        elif stat.S_ISFIFO(now.st_mode):
            self._describe(wire.FIFO, path, now)
        elif before and not stat.S_ISDIR(before.st_mode):
            self._gone.append(path)

    def _file(self, path: str, status: os.stat_result) -> None:
        with open(self._at(AFTER, path), "rb", buffering=0) as file:
            self._describe(wire.FILE, path, status)
            sparse, at = status.st_blocks * 512 < status.st_size, 0
            while at < status.st_size:
                start = _next_data(file.fileno(), at, status.st_size) if sparse else at
                if start > at:
                    self._send(wire.HOLE, wire.NUMBER.pack(start - at))
                data = os.pread(file.fileno(), wire.CHUNK, start)
                self._send(wire.BYTES, data)
                at = start + len(data)
            self._send(wire.SEAL)

    def _remove(self, path: str) -> None:
        before = os.lstat(self._at(BEFORE, path))
        if stat.S_ISDIR(before.st_mode):
            for name in self._had(path):
                self._remove(f"{path}/{name}")
        self._describe(wire.REMOVE, path)

    def _had(self, path: str) -> list[str]:
        return os.listdir(self._at(BEFORE, path))

    def _stands_alone(self, path: str) -> bool:
        """Whether the directory was moved here, or made where another had been."""
        marks = os.listxattr(self._at(WRITTEN, path))
        return "trusted.overlay.opaque" in marks or "trusted.overlay.redirect" in marks

    def _at(self, layer: str, path: str) -> str:
        return f"{layer}{self._workspace}/{path}"

    def _look(self, layer: str, path: str) -> os.stat_result | None:
        """Return the status of `path` itself, and not of a file behind a link that was there before."""
        place = self._at(layer, path)
        try:
            status = os.lstat(place)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise
        directory = os.path.dirname(place)
        return status if layer != BEFORE or os.path.realpath(directory) == directory else None

    def _describe(self, kind: int, text: str, status: os.stat_result | None = None) -> None:
        mode, time = (status.st_mode, min(status.st_mtime_ns, 2**63 - 1)) if status else (0, 0)
        self._send(kind, wire.ENTRY.pack(mode, time) + os.fsencode(text))

    def _send(self, kind: int, payload: bytes = b"") -> None:
        self._channel.send(kind, payload)
        while self._channel.unsent:
            wait([], [self._channel.descriptor], None)
            self._channel.flush()


def _next_data(file: int, at: int, size: int) -> int:
    try:
        return os.lseek(file, at, os.SEEK_DATA)
    except OSError:  # there is none
        return size
