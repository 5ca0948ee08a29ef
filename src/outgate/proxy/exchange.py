"""One inspected request and its response: runs the addon's hooks, finds an origin, and ends it.

Nothing is dialled until `requestheaders` has left a passage on the flow, and nothing reaches the client until
`responseheaders` has put the status on it. A hook that raises, hangs or decides nothing is a denial.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from mitmproxy import http

from outgate.policy.verdicts import Reason
from outgate.proxy.addon import Outgate, head_size
from outgate.proxy.case import Case
from outgate.proxy.interims import expects_continue
from outgate.proxy.legs import ClientLeg, Hangup, Leg, Unprocessed, answer
from outgate.proxy.messages import BadMessage, size_of
from outgate.proxy.origins import Origins
from outgate.proxy.refusal import Refusal
from outgate.proxy.relay import Relay
from outgate.proxy.spool import Spools
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transfer import Transfer
from outgate.proxy.waiting import LEFT

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})


class Exchange(Transfer):
    _last_word: http.Response | None = None  # a refusal, in the journal, that waits for the body's end
    _last_word_due = 0.0

    def __init__(
        self,
        flow: http.HTTPFlow,
        case: Case,
        client: ClientLeg,
        addon: Outgate,
        origins: Origins,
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
        if self.case.passage is None and self._last_word is None:
            gone = Refusal.because(Reason.INVALID_REQUEST, "The client left before the decision.")
            self._addon.refuse(self.flow, Refusal(LEFT) if "approval" in self.case.subject else gone)
        self._close()
        self._client.abort(at_once=False)

    def on_response(self, response: http.Response, ended: bool) -> None:
        assert self._origin is not None
        self._active = self._loop.time()
        if response.status_code < 200 and response.status_code != 101:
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
        if (passage := self.case.passage) is None:
            raise RuntimeError("The addon neither allowed nor refused a request.")
        self._passage = passage
        self._guard_leaks()
        await self._send_request()

    async def _send_request(self) -> None:
        request, tls = self.flow.request, self.flow.request.data.scheme == b"https"
        size = head_size(request)
        await self._passage.toll.up.pay(size)
        fresh = self._retried or (self._passage.approved and self._is_irreversible())
        origin = None if fresh else self._origins.reuse(self._passage, tls)
        self._reused = origin is not None
        self._origin = origin = origin or await self._origins.connect(self._passage, tls)
        origin.listener = self
        self._count_up(size)
        origin.send_request(request, self._bodiless)
        if not self._up.received and expects_continue(request):
            self._hints().invite_after(self._timeouts.expect)
        self._up.open(origin, self._passage.toll.up, self._resume_up)

    async def _judge_response(self, response: http.Response, ended: bool) -> None:
        assert self._down is not None and self._origin is not None and self.flow.response is not None
        # Filters go first, or a secret echoed in a Location would be looked up and journalled.
        if self.case.filters:
            self._filter(response, ended)
        if self._intake is not None:
            self._intake.release()
        await self._hook(self._addon.responseheaders)
        if self._over:
            return
        if self.flow.response is not response:
            self._replace_with(self.flow.response)
            return
        if self._passage.status is None:
            raise RuntimeError("The addon neither passed nor refused a response.")
        size, toll = size_of(response.headers.fields), self._passage.toll
        await toll.down.pay(size + len(response.data.reason))
        self._client.send_response(response, ended)
        self._answering = True
        self._count_down(size)
        if response.status_code == 101:
            self._up = self._messages_up()
            self._guard_leaks(websocket=True)
            self._up.open(self._origin, toll.up, self._resume_up)
        self._down.open(self._client, toll.down, self._resume_down)
        self._settle()

    async def _hook(self, hook: Callable[[http.HTTPFlow], Coroutine[Any, Any, None]]) -> None:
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
        return (duties := self._passage.decision.duties) is not None and duties.approvers > 1

    def _may_retry(self, cause: Exception) -> bool:
        """An origin may close a kept connection just as a request sets out on it."""
        if self._retried or self._down is not None or (self._interims and self._interims.count):
            return False
        return isinstance(cause, Unprocessed) or (self._reused and self.flow.request.method in _IDEMPOTENT)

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
                self._close_websocket(response.raw_content or b"", why)
                self._close()
                self._client.finish()  # it lingers, or a client that is still sending would lose the reason
        finally:
            if not self._over:
                self._close()
                self._client.abort(at_once=at_once)

    def _turn_down(self, response: http.Response) -> None:
        if response.status_code >= 300 or self._up.received:
            self._replace_with(response)
            return
        # A 2xx tells no client to stop sending, and git hangs on one that comes before its pack has left.
        self._last_word, self._last_word_due = response, self._loop.time() + self._timeouts.drain
        self._up.abandon()
        self._hints().invite()

    def _replace_with(self, response: http.Response) -> None:
        self._close()
        answer(self._client, response, head_only=self.flow.request.method == "HEAD")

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
        if passage := self.case.passage:
            passage.end()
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
