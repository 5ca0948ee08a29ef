"""Waits for a cell to end, and handles signals, the deadline and the last of its output.

A terminating signal is forwarded, and the cell is killed if it is repeated or after a grace period. A signal
that the caller ignores, as `nohup` does, stays ignored.
"""

import contextlib
import math
import os
import select
import signal
import time
from typing import NamedTuple

from outgate.runtime.backend import Booting, Running
from outgate.runtime.stdio import TICK, Streams

GRACE_SECONDS = 10

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED = (signal.SIGUSR1, signal.SIGUSR2)
_ECHO_SECONDS = 0.25  # `timeout` and `sudo` send one signal twice: to the process, and to its group
_LAST_OUTPUT_SECONDS = 2


class Interrupted(BaseException):
    """A signal came before the cell started."""

    def __init__(self, number: int) -> None:
        self.number = number


class Ending(NamedTuple):
    status: int
    seconds: float  # from the command's start
    timed_out: bool
    signal: int | None  # the first that asked the run to end


class Signals:
    """Catches signals. Until `hold` is called a signal raises Interrupted; from then on it is queued."""

    def __init__(self) -> None:
        self._held = False
        self.queue, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, every exit status would be lost
        self._catch(*_ENDING)

    def _catch(self, *numbers: int) -> None:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._caught)

    def hold(self) -> None:
        self._held = True
        self._catch(*_PASSED, signal.SIGTSTP)
        for number in (signal.SIGTTIN, signal.SIGTTOU):  # a stopped supervisor enforces no deadline
            signal.signal(number, signal.SIG_IGN)

    def ignore(self) -> None:
        """Ignore signals while exiting.

        Python drops its handlers then, and a signal would lose the status.
        """
        for number in _ENDING:
            signal.signal(number, signal.SIG_IGN)

    def take(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self.queue, 256)
        return b""

    def _caught(self, number: int, _: object) -> None:
        if not self._held:
            self._held = True
            raise Interrupted(number)


def watch(running: Running, streams: Streams, signals: Signals, seconds: float | None) -> Ending:
    if isinstance(running, Booting):
        _await_boot(running, streams, signals)
    began = time.monotonic()
    deadline = math.inf if seconds is None else began + seconds
    asked, asked_at, timed_out = None, math.inf, False
    while not _wait(running.exited, signals, min(deadline, asked_at + GRACE_SECONDS), streams):
        now, repeated = time.monotonic(), False
        for received in signals.take():
            if received == signal.SIGTSTP:
                _suspend(running, streams)
            elif received in _PASSED:
                running.signal(received)
            elif asked is None:
                asked, asked_at = received, now
                running.signal(received)
            else:
                repeated = now > asked_at + _ECHO_SECONDS
        timed_out = now >= deadline
        if timed_out or repeated or now >= asked_at + GRACE_SECONDS:
            running.kill()
            break
        if streams.terminal:
            streams.terminal.sync()
    try:
        status, at = running.wait(), time.monotonic()
    finally:
        streams.cell_ended()
        _drain(streams, signals, wait_for_reader=asked is None and not timed_out)
    return Ending(status, at - began, timed_out, asked)


def _await_boot(running: Booting, streams: Streams, signals: Signals) -> None:
    """Wait for the boot to end or for a signal, which stays queued."""
    while not _wait(running.booted, signals, math.inf, streams):
        if _wait(signals.queue, signals, 0, streams):
            return


def _drain(streams: Streams, signals: Signals, *, wait_for_reader: bool) -> None:
    """Wait for a slow reader to take all the output, unless the run was told to end."""
    until = math.inf if wait_for_reader else time.monotonic() + _LAST_OUTPUT_SECONDS
    while not _wait(streams.drained, signals, until, streams) and time.monotonic() < until:
        if any(number in _ENDING for number in signals.take()):
            until = min(until, time.monotonic() + _LAST_OUTPUT_SECONDS)


def _wait(descriptor: int, signals: Signals, until: float, streams: Streams) -> bool:
    """Wait for `descriptor`, a signal, the deadline or a terminal tick. Return whether it is readable."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    poll.register(signals.queue, select.POLLIN)
    seconds = min(max(0, until - time.monotonic()), TICK if streams.terminal else 3600)
    return descriptor in dict(poll.poll(1000 * seconds))


def _suspend(running: Running, streams: Streams) -> None:
    if streams.terminal:
        streams.terminal.restore()
    running.signal(signal.SIGSTOP)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    running.signal(signal.SIGCONT)
