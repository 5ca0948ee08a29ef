"""Tunnels: bytes moved between two sockets unread, with half-close kept.

No more is read than the limits have room for, so a tunnel that waits for them holds nothing.

What holds a tunnel's bytes between one socket and the other: a kernel pipe, or else a buffer.
"""

import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from outgate.base.net import reset_on_close
from outgate.policy.model import Reason
from outgate.proxy.admitted import Admitted
from outgate.proxy.denial import Refusal
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transport.poller import READ, WRITE, Poller
from outgate.sessions.limits.meters import OverLimit
from outgate.sessions.limits.throttle import Throttle

MOST_AT_ONCE = _PIPE_SIZE = 512 * 1024
_COPY_SIZE = 64 * 1024
_MAX_PIPES = 64  # past this, stalled tunnels hold small buffers and no further descriptors


class SpliceBuffer(Protocol):
    held: int

    def empty(self, target: socket.socket) -> None:
        """Pass on as much as the socket takes. Raises BlockingIOError if that is nothing."""


class Buffer:
    __slots__ = ("_data", "held")

    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self.held = len(data)

    def empty(self, target: socket.socket) -> None:
        self.held -= target.send(self._data[-self.held :])


class Pipe:
    __slots__ = ("_read", "_write", "held")

    def __init__(self) -> None:
        self._read, self._write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.held = 0
        with suppress(OSError):  # a user's share of pipe memory is limited; the default size works too
            fcntl.fcntl(self._write, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    def fill(self, source: socket.socket, most: int) -> int:
        try:
            self.held = os.splice(source.fileno(), self._write, most, None, None, os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        return self.held

    def empty(self, target: socket.socket) -> None:
        self.held -= os.splice(self._read, target.fileno(), self.held, None, None, os.SPLICE_F_NONBLOCK)

    def close(self) -> None:
        os.close(self._read)
        os.close(self._write)


class SpliceBuffers:
    """Lends pipes to tunnels while they have bytes in flight, so an idle tunnel holds none."""

    def __init__(self) -> None:
        self._spare: list[Pipe] = []
        self._may_make = _MAX_PIPES if hasattr(os, "splice") else 0

    def take_from(self, source: socket.socket, most: int) -> SpliceBuffer | None:
        """Up to `most` bytes that the socket has, or None at the end of its stream. Raises as `recv` does."""
        if not self._spare and self._may_make:
            with suppress(OSError):  # out of descriptors
                self._spare.append(Pipe())
                self._may_make -= 1
        if self._spare and self._spare[-1].fill(source, most):
            return self._spare.pop()
        # Also when splice found nothing: it never passes an urgent byte, so a peer could spin the loop.
        data = source.recv(min(most, _COPY_SIZE))
        return Buffer(data) if data else None

    def give_back(self, splice_buffer: SpliceBuffer) -> None:
        if not isinstance(splice_buffer, Pipe):
            return
        if splice_buffer.held:  # what is left in it must never reach another tunnel
            splice_buffer.close()
            self._may_make += 1
        else:
            self._spare.append(splice_buffer)

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()


class Splicer:
    """What all tunnels share."""

    def __init__(self, poller: Poller, timeouts: Timeouts) -> None:
        self.poller = poller
        self.clock = poller.loop.time
        self.timeouts = timeouts
        self.splice_buffers = SpliceBuffers()


class _Side:
    """One socket, and the state of the bytes that come from it."""

    __slots__ = ("early", "finished", "flow", "sock", "splice_buffer", "waiting", "watched")

    def __init__(self, sock: socket.socket, flow: Throttle) -> None:
        self.sock = sock
        self.flow = flow
        self.early = b""  # read by the door, and not yet debited
        self.waiting = False  # for room under the limits
        self.splice_buffer: SpliceBuffer | None = None  # read, and not yet taken by the other side
        self.finished = False
        self.watched = 0


class Tunnel:
    __slots__ = ("_active", "_admitted", "_client", "_closed", "_origin", "_splicer")

    def __init__(
        self,
        splicer: Splicer,
        admitted: Admitted,
        client: socket.socket,
        origin: socket.socket,
        closed: Callable[["Tunnel"], None],
    ) -> None:
        self._splicer = splicer
        self._admitted = admitted
        self._client, self._origin = _Side(client, admitted.permit.up), _Side(origin, admitted.permit.down)
        self._closed = closed
        self._active = splicer.clock()

    def start(self, early: bytes) -> None:
        """Begin, with the bytes that the door already read from the client."""
        self._client.early = early
        self._settle()

    def sweep(self, now: float) -> None:
        timeouts = self._splicer.timeouts
        patience = (
            timeouts.half_closed if self._client.finished or self._origin.finished else timeouts.silence
        )
        if now - self._active > patience:
            self.cut(Refusal.because(Reason.UPSTREAM_ERROR, f"The tunnel was silent for {patience:g} s."))

    def drain(self) -> None:
        """A tunnel cannot be asked to finish."""

    def cut(self, problem: Refusal) -> None:
        if not self._admitted.ended:
            reset_on_close(self._client.sock)
            reset_on_close(self._origin.sock)
            self._close(problem)

    def _ready(self, side: _Side, events: int) -> None:
        if self._admitted.ended:
            return
        self._active = self._splicer.clock()
        other = self._origin if side is self._client else self._client
        try:
            if events & WRITE and other.splice_buffer:
                self._pass_on(other, side)
            if events & READ and not (side.finished or side.splice_buffer or side.waiting):
                self._take(side, other)
            self._settle()
        except Exception as error:
            self.cut(Refusal.of(error))

    def _take(self, source: _Side, target: _Side) -> None:
        try:
            if room := self._slots(source, MOST_AT_ONCE):
                source.splice_buffer = self._splicer.splice_buffers.take_from(source.sock, room)
            elif source.waiting:
                return
        except BlockingIOError:
            return
        except OSError:  # reset: nothing more can be sent to it either
            target.finished = True
        if source.splice_buffer is not None:
            self._count(source, source.splice_buffer.held)
            self._pass_on(source, target)
            return
        source.finished = True
        if not target.finished:
            _shut(target.sock)

    def _slots(self, source: _Side, want: int) -> int:
        """What may be read now. It is 0 if the side is now `waiting`, or has nothing left to send."""
        try:
            room = source.flow.room(want, self._resume_up if source is self._client else self._resume_down)
        except OverLimit as over:
            # A transfer that ends on its budget's last byte is whole.
            if source.early or source.sock.recv(1, socket.MSG_PEEK):
                self._admitted.note(over.decision)
                raise
            return 0
        source.waiting = not room
        return room

    def _resume_up(self) -> None:
        self._resume(self._client)

    def _resume_down(self) -> None:
        self._resume(self._origin)

    def _resume(self, side: _Side) -> None:
        side.waiting = False
        self._ready(side, 0 if side.early else READ)

    def _send_early(self, client: _Side) -> None:
        while client.early and not (client.splice_buffer or client.waiting or client.finished):
            if room := self._slots(client, len(client.early)):
                client.splice_buffer, client.early = Buffer(client.early[:room]), client.early[room:]
                self._count(client, room)
                self._pass_on(client, self._origin)

    def _count(self, source: _Side, size: int) -> None:
        source.flow.take(size)
        if source is self._client:
            self._admitted.bytes_up += size
        else:
            self._admitted.bytes_down += size

    def _pass_on(self, source: _Side, target: _Side) -> None:
        if source.splice_buffer is None:
            return
        try:
            source.splice_buffer.empty(target.sock)
        except BlockingIOError:
            return
        except OSError:  # the target is gone, but what it sent before is still delivered
            source.finished = True
        if source.finished or not source.splice_buffer.held:
            self._splicer.splice_buffers.give_back(source.splice_buffer)
            source.splice_buffer = None

    def _settle(self) -> None:
        client, origin = self._client, self._origin
        if client.early:
            self._send_early(client)
        if client.finished and origin.finished:
            self._close(None)
            return
        for side, other in ((client, origin), (origin, client)):
            wanted = 0 if side.finished or side.splice_buffer or side.waiting else READ
            if other.splice_buffer:
                wanted |= WRITE
            if wanted == side.watched:
                continue
            if wanted:
                self._splicer.poller.watch(side.sock.fileno(), wanted, self._ready, side)
            else:
                self._splicer.poller.forget(side.sock.fileno())
            side.watched = wanted

    def _close(self, problem: Refusal | None) -> None:
        self._admitted.end(problem)
        for side in (self._client, self._origin):
            if side.watched:
                self._splicer.poller.forget(side.sock.fileno())
            if side.splice_buffer is not None:
                self._splicer.splice_buffers.give_back(side.splice_buffer)
                side.splice_buffer = None
            side.sock.close()
        self._closed(self)


def _shut(sock: socket.socket) -> None:
    try:
        sock.shutdown(socket.SHUT_WR)
    except OSError:
        return  # the peer is gone, which its own side finds out
