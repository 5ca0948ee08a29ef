"""The bodies of one exchange: a relay each way between its two legs, and what steps have put in them."""

import asyncio

from mitmproxy import http

from outgate.caps import Caps
from outgate.proxy import filtering
from outgate.proxy.case import Case
from outgate.proxy.filters import Chain
from outgate.proxy.frames import Frames, JudgedFrames
from outgate.proxy.intake import Intake
from outgate.proxy.interims import Interims
from outgate.proxy.legs import ClientLeg, Leg, OriginLeg
from outgate.proxy.messages import BadMessage, Field
from outgate.proxy.passage import Passage
from outgate.proxy.relay import Relay
from outgate.proxy.spool import HeldBody, Share, Spools
from outgate.proxy.staged import StagedRelay, with_stage
from outgate.proxy.timeouts import Timeouts

_MAX_RESENT = 64 * 1024


class Transfer:
    _passage: Passage
    # Few exchanges have any of these.
    _interims: Interims | None = None
    _intake: Intake | None = None
    _window: Share | None = None  # of the response's decoder
    _leak_window: Share | None = None  # of the leak guard's decoders
    _judged: JudgedFrames | None = None  # the client's WebSocket messages
    _origin_frames: Frames | None = None

    def __init__(self, case: Case, client: ClientLeg, spools: Spools, timeouts: Timeouts) -> None:
        self.case = case
        self._client = client
        self._spools = spools
        self._timeouts = timeouts
        self._loop = asyncio.get_running_loop()
        self._bodiless = case.request.data.content == b""
        self._up = Relay(client, self._bodiless, self._count_up, _MAX_RESENT)
        self._down: Relay | None = None
        self._origin: OriginLeg | None = None
        self._active = self._loop.time()

    @property
    def caps(self) -> Caps:
        return self._spools.caps

    def client_left(self) -> bool:
        return self._client.left()

    def request_body(self) -> Intake:
        if self._intake is None:
            self._intake = Intake(
                self.case.request, self._up, self._new_body(), self._hints().invite, self._timeouts.body
            )
            self._up = self._intake.relay
        return self._intake

    def nudge(self) -> None:
        if isinstance(down := self._down, StagedRelay):
            down.nudge()

    def on_body(self, leg: Leg, data: bytes) -> None:
        self._active = self._loop.time()
        try:
            self._relay_from(leg).body(data)
        except Exception as error:
            self.on_failure(leg, error)

    def on_end(self, leg: Leg, trailers: tuple[Field, ...]) -> None:
        try:
            self._relay_from(leg).end(trailers)
        except Exception as error:
            self.on_failure(leg, error)
        self._settle()

    def on_drained(self, leg: Leg) -> None:
        source = self._origin if leg is self._client else self._client
        if source is not None and (relay := self._down if leg is self._client else self._up):
            try:
                relay.drained()
            except Exception as error:
                self.on_failure(source, error)
        self._settle()

    def on_failure(self, leg: Leg, cause: Exception) -> None:
        raise NotImplementedError

    def _settle(self) -> None:
        """End the exchange if all has been delivered."""
        raise NotImplementedError

    def _filter(self, response: http.Response, ended: bool) -> None:
        assert self._down is not None
        if stage := filtering.begin(self.case.filters, response, ended, self._reserve):
            self._down = StagedRelay(self._down, stage)
            if isinstance(stage, Frames):
                self._origin_frames = stage

    def _guard_leaks(self, *, websocket: bool = False) -> None:
        """Make the leak guard the last stage of what the client sends, before that relay is opened."""
        if self.case.leak_stage is not None and not self._up.done:
            self._leak_window = self._spools.share(self.case.session)
            self._up = with_stage(self._up, self.case.leak_stage(self._leak_window, websocket))

    def _messages_up(self) -> Relay:
        """The relay for what the client sends once the request has become a WebSocket."""
        case, plain = self.case, Relay(self._client, False, self._count_up)
        filters = Chain(case.message_filters)
        if case.message_judge is not None:
            self._judged = JudgedFrames(filters, *case.message_judge, self._new_body, self._resume_judged)
            return StagedRelay(plain, self._judged)
        return StagedRelay(plain, Frames(filters, masked=True)) if case.message_filters else plain

    def _close_websocket(self, message: bytes, reason: str) -> None:
        """Tell the client of a WebSocket whose messages are judged why it ends."""
        assert self._origin_frames is not None and isinstance(self._down, StagedRelay)
        self._down.interject(self._origin_frames.closing(message, reason))

    def _resume_judged(self) -> None:
        if self._judged is not None:
            self._resume_up()

    def _new_body(self) -> HeldBody:
        return HeldBody(self._spools.share(self.case.session))

    def _let_go(self) -> None:
        self._stop_expecting()
        self._up.release()
        if self._intake is not None:
            self._intake.close()
        if self._window is not None:
            self._window.close()
        if self._leak_window is not None:
            self._leak_window.close()
        self.case.leak_stage = None  # it refers to the case
        if isinstance(self._up, StagedRelay):
            self._up.close()
        if self._judged is not None:
            self._judged.close()
            self._judged = None

    def _hints(self) -> Interims:
        if self._interims is None:
            self._interims = Interims(self._client, self.case)
        return self._interims

    def _stop_expecting(self) -> None:
        if self._interims is not None:
            self._interims.stop()

    def _reserve(self, size: int) -> None:
        self._window = self._spools.share(self.case.session)
        self._window.grow_to(size)

    def _relay_from(self, leg: Leg) -> Relay:
        if leg is self._client:
            return self._up
        if self._down is None:
            raise BadMessage("its body came before its head")
        return self._down

    def _resume_up(self) -> None:
        self._resume(self._client)

    def _resume_down(self) -> None:
        if self._origin is not None:
            self._resume(self._origin)

    def _resume(self, source: Leg) -> None:
        """The limits have room again for what came from `source`."""
        self._active = self._loop.time()
        try:
            self._relay_from(source).flush()
        except Exception as error:
            self.on_failure(source, error)
        self._settle()

    def _count_up(self, size: int) -> None:
        self._passage.bytes_up += size

    def _count_down(self, size: int) -> None:
        self._passage.bytes_down += size
