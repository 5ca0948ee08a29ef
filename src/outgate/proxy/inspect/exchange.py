"""One inspected request and its response: runs the addon's hooks, finds an origin, and ends it.

Nothing is dialled until `requestheaders` has left a passage on the flow, and nothing reaches the client until
`responseheaders` has put the status on it. A hook that raises, hangs or decides nothing is a denial.

The bodies of one exchange: a relay each way between its two legs, and what steps have put in them.

The 1xx responses of one exchange: the origin's, and the gateway's own "100 Continue".
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from outgate.base.capacity import Caps
from outgate.policy.model import Reason
from outgate.proxy.admitted import Admitted
from outgate.proxy.approval_gate import LEFT
from outgate.proxy.denial import Refusal
from outgate.proxy.http.body_buffer import BufferedBody, HeldBody, Share, Spools
from outgate.proxy.http.body_relay import Relay, StagedRelay, with_stage
from outgate.proxy.http.filters import Chain
from outgate.proxy.http.messages import (
    BadMessage,
    ClientLeg,
    Field,
    Hangup,
    HttpRequest,
    HttpResponse,
    Leg,
    OriginLeg,
    Unprocessed,
    answer,
    end_to_end,
    size_of,
)
from outgate.proxy.http.websocket import Frames, JudgedFrames
from outgate.proxy.inspect import response_filtering
from outgate.proxy.inspect.checks import Flow, Outgate, head_size
from outgate.proxy.inspect.context import Case
from outgate.proxy.inspect.pool import UpstreamPool
from outgate.proxy.timeouts import Timeouts

_MOST = 100
_CONTINUE = HttpResponse(100, b"Continue")


def expects_continue(request: HttpRequest) -> bool:
    return request.header(b"expect").lower() == "100-continue"


class InterimResponses:
    def __init__(self, client: ClientLeg, case: Case) -> None:
        self.count = 0
        self._client = client
        self._case = case
        self._continued = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def uninvited(self) -> bool:
        """The client waited for "100 Continue", and never got it."""
        return self._timer is not None and not self._continued

    def invite(self) -> None:
        if not self._continued and expects_continue(self._case.request):
            self._continued = True
            self._client.send_response(_CONTINUE, False)

    def invite_after(self, seconds: float) -> None:
        """Many origins never answer an `Expect`."""
        self._timer = asyncio.get_running_loop().call_later(seconds, self._time_up)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def pass_on(self, response: HttpResponse) -> None:
        admitted = self._case.admitted
        assert admitted is not None
        self.count += 1
        if self.count > _MOST:
            raise Refusal.upstream(f"The origin sent more than {_MOST} 1xx responses.", "http_protocol_error")
        if response.status == 100 and self._continued:
            return
        self._continued |= response.status == 100
        for filter in self._case.filters:
            filter.head(response)
        response.headers = end_to_end(response.headers)
        if not admitted.permit.down.pay_now(size_of(response.headers) + len(response.reason)):
            if response.status != 100:  # only a hint, which need not wait for the limits
                return
            response = _CONTINUE
        self._client.send_response(response, False)
        admitted.bytes_down += size_of(response.headers)

    def _time_up(self) -> None:
        self.count += 1
        self.invite()


_MAX_RESENT = 64 * 1024


class Transfer:
    _admitted: Admitted
    # Few exchanges have any of these.
    _interims: InterimResponses | None = None
    _buffered: BufferedBody | None = None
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
        self._bodiless = not case.request.has_body
        self._up = Relay(client, self._bodiless, self._count_up, _MAX_RESENT)
        self._down: Relay | None = None
        self._origin: OriginLeg | None = None
        self._active = self._loop.time()

    @property
    def caps(self) -> Caps:
        return self._spools.caps

    def client_left(self) -> bool:
        return self._client.left()

    def request_body(self) -> BufferedBody:
        if self._buffered is None:
            self._buffered = BufferedBody(
                self.case.request, self._up, self._new_body(), self._hints().invite, self._timeouts.body
            )
            self._up = self._buffered.relay
        return self._buffered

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

    def _filter(self, response: HttpResponse, ended: bool) -> None:
        assert self._down is not None
        if stage := response_filtering.begin(self.case.filters, response, ended, self._reserve):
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
        if self._buffered is not None:
            self._buffered.close()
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

    def _hints(self) -> InterimResponses:
        if self._interims is None:
            self._interims = InterimResponses(self._client, self.case)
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
        self._admitted.bytes_up += size

    def _count_down(self, size: int) -> None:
        self._admitted.bytes_down += size


_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE"})


class Exchange(Transfer):
    _last_word: HttpResponse | None = None  # a refusal, in the journal, that waits for the body's end
    _last_word_due = 0.0

    def __init__(
        self,
        flow: Flow,
        case: Case,
        client: ClientLeg,
        addon: Outgate,
        origins: UpstreamPool,
        spools: Spools,
        timeouts: Timeouts,
        finished: Callable[["Exchange"], None],
    ) -> None:
        super().__init__(case, client, spools, timeouts)
        self.flow = flow
        self._addon = addon
        self._origins = origins
        self._finished = finished
        self._task: asyncio.Task[None] | None = None
        self._deciding_since: float | None = None
        self._over = self._answering = self._reused = self._retried = False

    def start(self) -> None:
        self._client.listener = self.case.bearer = self
        self._run(self._judge_request())

    def sweep(self, now: float) -> None:
        if self.case.waiting:  # under a time limit of its own
            self._active = self._deciding_since = now
            return
        if self._last_word is not None:
            if now > self._last_word_due:
                self._close()
                self._client.abort(at_once=True)  # an answer now would hang the client
            return
        timeouts = self._timeouts
        half_closed = self._client.half_closed or (self._down is not None and self._down.done)
        patience = timeouts.half_closed if half_closed else timeouts.silence
        if self._deciding_since is not None and now - self._deciding_since > timeouts.decision:
            self.cut(Refusal.because(Reason.INTERNAL_ERROR, "The gateway took too long to decide."))
        elif now - self._active > patience:
            self.cut(Refusal.upstream(f"Nothing was sent for {patience:g} s.", "http_response_timeout"))

    def cut(self, problem: Refusal) -> None:
        """Stop at once. The client is told why, unless its response has already begun."""
        self._stop(problem, at_once=True)

    def leave(self) -> None:
        """The client is gone."""
        if self._over:
            return
        if self.case.admitted is None and self._last_word is None:
            gone = Refusal.because(Reason.INVALID_REQUEST, "The client left before the decision.")
            self._addon.refuse(self.flow, Refusal(LEFT) if "approval" in self.case.subject else gone)
        self._close()
        self._client.abort(at_once=False)

    def on_response(self, response: HttpResponse, ended: bool) -> None:
        assert self._origin is not None
        self._active = self._loop.time()
        if response.status < 200 and response.status != 101:
            try:
                self._hints().pass_on(response)
            except Exception as error:
                self.cut(_refusal_for(error, from_client=False))
            return
        self._stop_expecting()
        self.flow.response = response
        self._down = Relay(self._origin, ended, self._count_down)
        self._run(self._judge_response(response, ended))

    def on_failure(self, leg: Leg, cause: Exception) -> None:
        hangup = isinstance(cause, Hangup)
        if leg is self._client and hangup:
            self.leave()
        elif hangup and self._down is not None and self._down.received:
            self._up.abandon()  # the origin has answered in full, and wants no more of the body
            self._settle()
        elif hangup and self._may_retry(cause) and self._up.rewind():
            leg.abort(at_once=True)
            self._stop_expecting()
            self._origin, self._retried = None, True
            self._run(self._send_request())
        else:
            self._stop(_refusal_for(cause, from_client=leg is self._client), at_once=False)

    async def _judge_request(self) -> None:
        await self._hook(self._addon.requestheaders)
        if self._over:  # cut by something that one of its own steps set off
            return
        if self.flow.response is not None:
            self._turn_down(self.flow.response)
            return
        if (admitted := self.case.admitted) is None:
            raise RuntimeError("The addon neither allowed nor refused a request.")
        self._admitted = admitted
        self._guard_leaks()
        await self._send_request()

    async def _send_request(self) -> None:
        request, tls = self.flow.request, self.flow.request.scheme == b"https"
        size = head_size(request)
        await self._admitted.permit.up.pay(size)
        fresh = self._retried or (self._admitted.approved and self._is_irreversible())
        origin = None if fresh else self._origins.reuse(self._admitted, tls)
        self._reused = origin is not None
        self._origin = origin = origin or await self._origins.connect(self._admitted, tls)
        origin.listener = self
        self._count_up(size)
        origin.send_request(request, self._bodiless)
        if not self._up.received and expects_continue(request):
            self._hints().invite_after(self._timeouts.expect)
        self._up.open(origin, self._admitted.permit.up, self._resume_up)

    async def _judge_response(self, response: HttpResponse, ended: bool) -> None:
        assert self._down is not None and self._origin is not None and self.flow.response is not None
        # Filters go first, or a secret echoed in a Location would be looked up and journalled.
        if self.case.filters:
            self._filter(response, ended)
        if self._buffered is not None:
            self._buffered.release()
        await self._hook(self._addon.responseheaders)
        if self._over:
            return
        if self.flow.response is not response:
            self._replace_with(self.flow.response)
            return
        if self._admitted.status is None:
            raise RuntimeError("The addon neither passed nor refused a response.")
        size, permit = size_of(response.headers), self._admitted.permit
        await permit.down.pay(size + len(response.reason))
        self._client.send_response(response, ended)
        self._answering = True
        self._count_down(size)
        if response.status == 101:
            self._up = self._messages_up()
            self._guard_leaks(websocket=True)
            self._up.open(self._origin, permit.up, self._resume_up)
        self._down.open(self._client, permit.down, self._resume_down)
        self._settle()

    async def _hook(self, hook: Callable[[Flow], Coroutine[Any, Any, None]]) -> None:
        self._deciding_since = self._loop.time()
        await hook(self.flow)
        self._deciding_since = None

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        # Eager: with a cached name and an open origin, a step finishes without a turn of the loop.
        self._task = None
        task = asyncio.Task(self._guarded(step), loop=self._loop, eager_start=True)
        if not task.done():
            self._task = task

    async def _guarded(self, step: Coroutine[Any, Any, None]) -> None:
        try:
            await step
        except Exception as error:
            self._stop(_refusal_for(error, from_client=self._down is None), at_once=False)

    def _is_irreversible(self) -> bool:
        """Then it is never sent on a kept connection, whose end would have it sent a second time."""
        return (obligations := self._admitted.decision.obligations) is not None and obligations.approvers > 1

    def _may_retry(self, cause: Exception) -> bool:
        """An origin may close a kept connection just as a request sets out on it."""
        if self._retried or self._down is not None or (self._interims and self._interims.count):
            return False
        return isinstance(cause, Unprocessed) or (
            self._reused and self.flow.request.method.upper() in _IDEMPOTENT
        )

    def _settle(self) -> None:
        if self._last_word is not None and self._up.received and not self._over:
            self._replace_with(self._last_word)
        # The legs are let go only once both peers have caught up, so what waits for them stays bounded.
        if self._over or not self._answering or self._down is None or not self._down.delivered:
            return
        never_asked_for = self._interims is not None and self._interims.uninvited and not self._up.begun
        if self._up.delivered or never_asked_for:
            assert self._origin is not None
            self._origin.finish()
            self._origin = None
            self._close()
            self._client.finish()

    def _stop(self, problem: Refusal, *, at_once: bool) -> None:
        if self._over:
            return
        try:
            response = self._last_word or self._addon.refuse(self.flow, problem)
            if not self._answering:
                self._replace_with(response)
            elif self._judged and not at_once and problem.decision.reason is not Reason.UPSTREAM_ERROR:
                why = f"outgate: {problem.decision.reason}: {problem.decision.detail}"
                self._close_websocket(response.body, why)
                self._close()
                self._client.finish()  # it lingers, or a client that is still sending would lose the reason
        finally:
            if not self._over:
                self._close()
                self._client.abort(at_once=at_once)

    def _turn_down(self, response: HttpResponse) -> None:
        if response.status >= 300 or self._up.received:
            self._replace_with(response)
            return
        # A 2xx tells no client to stop sending, and git hangs on one that comes before its pack has left.
        self._last_word, self._last_word_due = response, self._loop.time() + self._timeouts.drain
        self._up.abandon()
        self._hints().invite()

    def _replace_with(self, response: HttpResponse) -> None:
        self._close()
        answer(self._client, response, head_only=self.flow.request.method.upper() == b"HEAD")

    def _close(self) -> None:
        if self._deciding_since is None and not self._over:  # a hook that is under way may still need it
            del self.case.bearer
        self._over = True
        self._client.listener = None
        if self._task is not None and self._task is not asyncio.current_task(self._loop):
            self._task.cancel()
        self._let_go()
        if self._origin is not None:
            self._origin.abort(at_once=True)
        if admitted := self.case.admitted:
            admitted.end()
        self._origin = self._down = self._task = None
        self._finished(self)


def _refusal_for(cause: Exception, *, from_client: bool) -> Refusal:
    if isinstance(cause, Hangup):
        return Refusal.upstream(
            "The origin ended the connection before its answer was whole.", "connection_terminated"
        )
    if isinstance(cause, BadMessage) and not from_client:
        return Refusal.upstream(f"The origin's response is invalid: {cause}.", "http_protocol_error")
    return Refusal.of(cause)
