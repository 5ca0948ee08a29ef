"""The command's stdin, stdout and stderr: pipes and a terminal in the guest, pumped to the host's."""

from __future__ import annotations

import fcntl
import os
import sys
import termios

from .pumps import Pumps, Sink, Source, wait
from .wire import CHUNK, MODES, NUMBER, STDIN, TAKEN, TERMINAL, Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Plan

EXTPROC = 0o200000  # lines are edited and echoed elsewhere
_PAGE = 4096
_CAREFUL_BYTES = 256 * 1024


class Input(Sink):
    """The command's stdin. Only what it has read counts as taken, so the caller keeps the rest."""

    def __init__(self, channel: Channel) -> None:
        self.far, near = _pipe()
        fcntl.fcntl(near, fcntl.F_SETPIPE_SZ, _PAGE)  # one slot, so that writable means empty
        super().__init__(channel, STDIN, near)
        self._careful = _CAREFUL_BYTES

    def pump(self) -> None:
        if self.pending:
            try:  # noqa: SIM105
                self.pending = self.pending[self.write() :]
            except BlockingIOError:
                pass
            return
        if 0 < self._careful <= self.owed:
            fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, 2 * CHUNK)
        self._careful -= self.owed
        self.settle()

    def end(self) -> None:
        os.close(self.descriptor)

    def finish(self) -> None:
        if self.owed:
            unread = int.from_bytes(fcntl.ioctl(self.far, termios.FIONREAD, bytes(4)), sys.byteorder)
            count, self.owed = max(0, self.owed - len(self.pending) - unread), 0
            self.channel.send(TAKEN, NUMBER.pack(count), STDIN)


class Keyboard(Sink):
    """The terminal's input. When the host edits lines, the EOF key counts only if it is read alone."""

    def __init__(self, channel: Channel, master: int, far: int) -> None:
        super().__init__(channel, TERMINAL, master)
        self._far = far

    def waits(self) -> bool:
        ends = self.pending and self.pending[:1] == self._end_key()
        return bool(self.owed) and not (ends and wait([self._far], [], 0)[0])

    def write(self) -> int:
        key = self._end_key()
        return os.write(self.descriptor, (self.pending.partition(key)[0] or key) if key else self.pending)

    def _end_key(self) -> bytes:
        _, _, _, local, _, _, keys = termios.tcgetattr(self.descriptor)
        return bytes(keys[termios.VEOF]) if local & EXTPROC and local & termios.ICANON else b""


class Screen(Source):
    def __init__(self, channel: Channel, master: int, modes: bytes) -> None:
        super().__init__(channel, TERMINAL, master)
        self._modes = modes

    def pump(self) -> None:
        self.tell_modes()  # first, so that a prompt for a password shows only once echo is off
        super().pump()

    def tell_modes(self) -> None:
        before, self._modes = self._modes, fcntl.ioctl(self.descriptor, termios.TCGETS, self._modes)
        if self._modes != before:
            self.channel.send(MODES, self._modes)


class Streams(Pumps):
    def __init__(self, channel: Channel, plan: Plan) -> None:
        super().__init__(channel)
        self.screen: Screen | None = None
        self._input: Input | None = None
        self._far: dict[int, int] = {}
        if terminal := plan["terminal"]:
            master, far = os.openpty()
            os.fchown(far, plan["command"]["uid"], plan["command"]["gid"])
            fcntl.ioctl(far, termios.TCSETS, terminal[0])
            fcntl.ioctl(far, termios.TIOCSWINSZ, terminal[1])
            self.sources[TERMINAL] = self.screen = Screen(channel, master, terminal[0])
            self.sinks[TERMINAL], self._far[TERMINAL] = Keyboard(channel, master, far), far
        for stream in set(plan["streams"]) - {TERMINAL}:
            if stream == STDIN:
                self.sinks[STDIN] = self._input = Input(channel)
                self._far[STDIN] = self._input.far
            else:
                near, self._far[stream] = _pipe()
                self.sources[stream] = Source(channel, stream, near)
        self.ends = [self._far[stream] for stream in plan["streams"]]

    def drain(self) -> None:
        """Wait until the host has taken all output. Call this once no process is left."""
        if self._input:
            self._input.finish()
        self.sinks.clear()
        for descriptor in self._far.values():
            os.close(descriptor)
        while not all(source.ended for source in self.sources.values()):
            self.turn([], None)


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    os.fchmod(ends[0], 0o666)  # so that the command can reopen it, as /dev/stdout does
    return ends
