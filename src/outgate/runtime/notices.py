"""The `notice` messages that may come between `opened` and `report`, for the person at the terminal."""

import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from outgate import cell_protocol
from outgate.errors import OutgateError

_LARGEST = 32 << 10


class Notices:
    def __init__(self, link: socket.socket) -> None:
        self.on_end: Callable[[], None] = lambda: None  # called if one says that the session has ended
        self._link = link
        self._reading = threading.Lock()
        self._finished = False

    def start(self, say: Callable[[str], None]) -> None:
        """Only once the cell has started, as a process with threads cannot change its namespaces."""
        threading.Thread(target=self._pass_on, args=(say,), daemon=True).start()

    def finish(self, seconds: float) -> None:
        """Wait until the link's next message is not a notice."""
        with self._reading:
            self._finished = True
            self._link.settimeout(seconds)
            while self.take() is not None:
                pass

    def _pass_on(self, say: Callable[[str], None]) -> None:
        try:
            with suppress(OSError, ValueError):  # the link was dropped
                self._read_all(say)
        finally:
            if not self._finished:  # a revocation would now go unheard
                self.on_end()

    def _read_all(self, say: Callable[[str], None]) -> None:
        readable = select.poll()
        readable.register(self._link, select.POLLIN)
        while readable.poll():
            with self._reading:
                text = None if self._finished else self.take()
            if text is None:
                return
            with suppress(OSError, ValueError):  # stderr is closed
                # The terminal may be raw, and the cell in the middle of a line.
                say(f"\r\noutgate: {text}\r" if os.isatty(2) else f"outgate: {text}")

    def take(self) -> str | None:
        """A notice arrives whole. Anything else is left on the link."""
        waiting, start = self._link.recv(_LARGEST, socket.MSG_PEEK), cell_protocol.HEADER.size
        if len(waiting) < start:
            return None
        try:
            end = start + cell_protocol.body_size(waiting[:start])
            notice = cell_protocol.decode(waiting[start:end], "notice")
            text = str(notice["text"])
        except (OutgateError, KeyError):
            return None
        self._link.recv(end)
        if notice.get("ended"):
            self.on_end()
        return text
