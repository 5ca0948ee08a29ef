"""A relay with a stage in its way, which can give out far more than has just come in: a spool, or a decoder.

A stage is asked for its next piece only once the last has left, so a bomb costs no more memory than a piece.
"""

import asyncio
from typing import Protocol

from outgate.proxy.legs import Leg
from outgate.proxy.messages import Field, passable_trailers, size_of
from outgate.proxy.relay import Relay

PIECE = 64 * 1024
_PIECES_A_TURN = 32  # of the event loop, or a fast reader of a bomb would stall every other client


class Stage(Protocol):
    @property
    def full(self) -> bool:
        """Whether its source should wait."""

    def put(self, data: bytes) -> None: ...

    def take(self) -> bytes | None:
        """The next piece, which may be empty. None until more is put or, if it is full, until it wakes."""

    def finish(self, trailers: tuple[Field, ...]) -> tuple[bytes, tuple[Field, ...]]:
        """The last piece and the trailers, once the source has ended and all else was taken."""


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
    """`relay`, which has not been opened, with `stage` as the last that its bytes pass."""
    if not isinstance(relay, StagedRelay):
        return StagedRelay(relay, stage)
    relay._stage = _Piped(relay._stage, stage)
    return relay


class StagedRelay(Relay):
    __slots__ = ("_ending", "_next_turn", "_pumping", "_stage")

    def __init__(self, plain: Relay, stage: Stage) -> None:
        """Takes the place of a relay that has not been opened."""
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
