"""Moves a body from one leg to the other in bounded memory, at the pace of the target and of the limits.

A `StagedRelay` passes the body through a stage, such as a decoder or a held body, which can give out far more
than has just come in. A stage is asked for its next piece only once the last has been sent, so a
decompression bomb costs no more memory than one piece.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from outgate.proxy.http.messages import Field, Leg, passable_trailers, size_of
from outgate.sessions.limits.throttle import Throttle


class Relay:
    """One direction of an exchange. Every method that sends may raise OverLimit.

    The source is paused until the relay is opened, and while the target or a limit is behind.
    """

    __slots__ = (
        "_count",
        "_flow",
        "_held",
        "_keep",
        "_kept",
        "_sent",
        "_source",
        "_target",
        "_trailers",
        "_unpaid",
        "_waiting",
        "_wake",
        "done",
        "received",
    )

    _flow: Throttle
    _wake: Callable[[], None]

    def __init__(self, source: Leg, ended: bool, count: Callable[[int], None], keep: int = 0) -> None:
        """Up to `keep` bytes of what it has sent are kept, so that it can start again on another target."""
        self.received = ended  # the source has sent all of it
        self.done = ended  # the target has been given all of it, or never will be
        self._source = source
        self._target: Leg | None = None
        self._count = count
        self._keep = keep
        self._kept = bytearray()
        self._waiting = bytearray()
        self._sent = 0
        self._trailers: tuple[Field, ...] | None = None
        self._unpaid = 0  # of the trailers
        self._held = False

    @property
    def begun(self) -> bool:
        return self._sent > 0 or bool(self._waiting)

    @property
    def delivered(self) -> bool:
        """Whether nothing waits for the target any more."""
        return self.done and not (self._target is not None and self._target.congested)

    def open(self, target: Leg, flow: Throttle, wake: Callable[[], None]) -> None:
        """`wake` is called when `flow` has room again, and must `flush`."""
        self._target, self._flow, self._wake = target, flow, wake
        self._unpaid = size_of(self._trailers or ())
        self.flush()

    def rewind(self) -> bool:
        """Let go of the target and wait for another, unless too much has been sent to send it again."""
        if self._sent > self._keep:
            return False
        self._target, self._sent = None, 0
        self._waiting, self._kept = self._kept + self._waiting, bytearray()
        self.done &= self._trailers is None
        self.pace()
        return True

    def abandon(self) -> None:
        """The target wants no more. What the source still sends is dropped."""
        self._target, self.done, self._waiting = None, True, bytearray()
        self.pace()

    def release(self) -> None:
        """Drop the references to the exchange, so that it is freed without the garbage collector."""
        self._count, self._wake = lambda _: None, lambda: None

    def body(self, data: bytes) -> None:
        if self.done:
            return
        target, size = self._target, len(data)
        if target is not None and not self._waiting and self._flow.available(size, self._wake) == size:
            self._send(target, data)
            self.pace()
        else:
            self._waiting += data
            self.flush()

    def end(self, trailers: tuple[Field, ...]) -> None:
        self.received, self._trailers = True, passable_trailers(trailers)
        self._unpaid = size_of(self._trailers)
        self.flush()

    def flush(self) -> None:
        """Send as much of what waits as the limits allow."""
        target, waiting = self._target, self._waiting
        if target is not None and not self.done:
            while waiting and (room := self._flow.available(len(waiting), self._wake)):
                data = bytes(waiting[:room])
                del waiting[:room]
                self._send(target, data)
            if not waiting and self._trailers is not None:
                self._send_end(target, self._trailers)
        self.pace()

    def drained(self) -> None:
        """Go on, as the target has caught up."""
        self.pace()

    def pace(self) -> None:
        waiting = bool(self._waiting) or (self._target is not None and self._target.congested)
        if (held := waiting and not (self.done or self.received)) != self._held:
            self._held = held
            self._source.hold(held)

    def _send(self, target: Leg, data: bytes) -> None:
        self._flow.take(len(data))
        target.send_body(data)
        self._count(len(data))
        self._sent += len(data)
        if self._sent <= self._keep:
            self._kept += data

    def _send_end(self, target: Leg, trailers: tuple[Field, ...]) -> None:
        while self._unpaid and (room := self._flow.available(self._unpaid, self._wake)):
            self._flow.take(room)
            self._unpaid -= room
        if not self._unpaid:
            target.send_end(trailers)
            self._count(size_of(trailers))
            self.done = True


PIECE = 64 * 1024
_PIECES_A_TURN = 32  # of the event loop, or a fast reader of a bomb would stall every other client


class Stage(Protocol):
    @property
    def full(self) -> bool:
        """Whether its source should wait."""

    def put(self, data: bytes) -> None: ...

    def take(self) -> bytes | None:
        """Return the next piece, which may be empty, or None until more is put or a full stage wakes."""

    def finish(self, trailers: tuple[Field, ...]) -> tuple[bytes, tuple[Field, ...]]:
        """Return the last piece and the trailers, once the source has ended and all else was taken."""


class _Piped:
    """Two stages, the second fed by the first."""

    def __init__(self, first: Stage, second: Stage) -> None:
        self._first = first
        self._second = second

    @property
    def full(self) -> bool:
        return self._first.full or self._second.full

    def put(self, data: bytes) -> None:
        self._first.put(data)

    def take(self) -> bytes | None:
        if (piece := self._second.take()) is None and (piece := self._first.take()):
            self._second.put(piece)
            return self._second.take() or b""
        return piece

    def finish(self, trailers: tuple[Field, ...]) -> tuple[bytes, tuple[Field, ...]]:
        last, trailers = self._first.finish(trailers)
        self._second.put(last)
        rest = b"".join(iter(self._second.take, None))
        last, trailers = self._second.finish(trailers)
        return rest + last, trailers


def with_stage(relay: Relay, stage: Stage) -> Relay:
    """Return `relay`, which has not been opened, with `stage` as the last that its bytes pass."""
    if not isinstance(relay, StagedRelay):
        return StagedRelay(relay, stage)
    relay._stage = _Piped(relay._stage, stage)
    return relay


class StagedRelay(Relay):
    __slots__ = ("_ending", "_next_turn", "_pumping", "_stage")

    def __init__(self, plain: Relay, stage: Stage) -> None:
        """Take the place of a relay that has not been opened."""
        assert plain._target is None and not plain.done
        super().__init__(plain._source, False, plain._count, plain._keep)
        self.received, self._held, self._ending = plain.received, plain._held, plain._trailers
        self._stage = stage
        self._next_turn: asyncio.Handle | None = None
        self._pumping = False
        if plain._waiting:
            stage.put(bytes(plain._waiting))

    def body(self, data: bytes) -> None:
        if not self.done:
            self._stage.put(data)
            self.flush()

    def end(self, trailers: tuple[Field, ...]) -> None:
        self.received, self._ending = True, passable_trailers(trailers)
        self.flush()

    def flush(self) -> None:
        self._pumping = True
        try:
            super().flush()
            if (target := self._target) is not None and self._next_turn is None:
                self._pump(target)
        finally:
            self._pumping = False
        self.pace()

    def drained(self) -> None:
        self.flush()

    def pace(self) -> None:
        if self._pumping:
            return
        behind = self._waiting or self._stage.full or (self._target is not None and self._target.congested)
        if (held := bool(behind) and not (self.done or self.received)) != self._held:
            self._held = held
            self._source.hold(held)

    def nudge(self) -> None:
        """Put an empty piece in. What comes of it is sent later, as the caller is another exchange."""
        if not self.done:
            self._stage.put(b"")
            if self._target is not None and self._next_turn is None:
                self._next_turn = asyncio.get_running_loop().call_soon(self._go_on)

    def interject(self, data: bytes) -> None:
        """Send the gateway's own last bytes, unless the limits have let only a part of a piece out."""
        if self._target is not None and not self._waiting and not self.done:
            self._target.send_body(data)

    def close(self) -> None:
        self._target = None
        if self._next_turn is not None:
            self._next_turn.cancel()

    def _pump(self, target: Leg) -> None:
        for _ in range(_PIECES_A_TURN):
            if self.done or self._waiting or target.congested or self._trailers is not None:
                return
            if (piece := self._stage.take()) is None:
                if self._ending is None or self._stage.full:
                    return
                piece, self._trailers = self._stage.finish(self._ending)
                self._unpaid = size_of(self._trailers)
            self._waiting += piece
            super().flush()
        self._next_turn = asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        self._next_turn = None
        self._wake()
