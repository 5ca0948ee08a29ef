"""The kernel's inotify interface, which Python lacks."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from outgate.base.linux import call

MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_DIRECTORY = 0x4000, 0x4000_0000
_EXCLUDE_UNLINKED = 0x0400_0000
_CHANGES = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE | _EXCLUDE_UNLINKED
_HEADER = struct.Struct("iIII")


class Event(NamedTuple):
    watch: int
    mask: int
    name: str  # empty if the event is about the watched directory itself


class Inotify:
    def __init__(self) -> None:
        self.descriptor = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, directory: int) -> int:
        """Watch an open directory for changes to its entries, and return the watch's number."""
        return call("inotify_add_watch", self.descriptor, b"/proc/self/fd/%d" % directory, _CHANGES)

    def remove(self, watch: int) -> None:
        with suppress(OSError):  # the kernel removes the watch of a deleted directory itself
            call("inotify_rm_watch", self.descriptor, watch)

    def read(self) -> Iterator[Event]:
        """Yield the events that are waiting, up to one buffer of them."""
        try:
            data = os.read(self.descriptor, 1 << 20)
        except BlockingIOError:
            return
        at = 0
        while at < len(data):
            watch, mask, _, length = _HEADER.unpack_from(data, at)
            at += _HEADER.size + length
            yield Event(watch, mask, os.fsdecode(data[at - length : at].rstrip(b"\0")))

    def close(self) -> None:
        os.close(self.descriptor)
