"""The requests that wait in this gateway. The store is polled for votes only while there is one."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from outgate.errors import OutgateError
from outgate.policy.decision import Decision, refusal
from outgate.policy.hosts import Host
from outgate.policy.verdicts import Reason
from outgate.sessions.approvals import drafting, events
from outgate.sessions.approvals.desk import Desk
from outgate.sessions.approvals.held import NO_STORE, TOO_MANY, Held
from outgate.sessions.approvals.names import StandingNames
from outgate.sessions.approvals.questions import Answer, NotApproved, Question
from outgate.sessions.approvals.records import Approval
from outgate.sessions.approvals.store import ApprovalStore, PendingCaps
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.records import SessionRecord, fingerprint
from outgate.sessions.session import Session

if TYPE_CHECKING:
    from outgate.sessions.roster import Roster

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_NAMES_SECONDS = 0.5
_SWEEP_SECONDS = 30
_FLEET = "fleet"
_LEFT = refusal(Reason.APPROVAL_DENIED, "The client left before the request was approved.")
_STOPPED = refusal(Reason.APPROVAL_DENIED, "The gateway stopped before the request was approved.")
_UNNEEDED = refusal(Reason.APPROVAL_DENIED, "The policy changed, and now lets the request pass unasked.")

type Listener = Callable[[Approval], None]


class Approvals:
    def __init__(
        self,
        store: ApprovalStore,
        roster: "Roster",
        record: events.Record,
        holder: str,
        is_running: Callable[[str], bool],
        caps: PendingCaps,
        *,
        shared: str | None = None,
        fleet: bool = False,
        redact: Callable[[str], str] = str,
    ) -> None:
        """Processes with the same `shared` name have one `default`. So has a `fleet`, but for loopback."""
        self.desk = Desk(store, is_running, roster.clock)
        self.listeners: list[Listener] = []  # told of each new request; none may block
        self._store = store
        self._roster = roster
        self._record = record
        self._redact = redact
        self._holder = holder
        self._caps = caps
        self._held: dict[Held, asyncio.Task[None]] = {}
        self._polling: asyncio.Task[None] | None = None
        self._stopped = False
        self._here = shared or holder
        self._everywhere = _FLEET if fleet else self._here
        self._names = StandingNames(store, roster.clock)

    async def ask(self, question: Question) -> Answer:
        """Raises NotApproved. Cancelling it withdraws the request."""
        session, now = question.session, self._roster.clock()
        owner = drafting.owner_of(
            session, self._here if drafting.is_from_loopback(question) else self._everywhere
        )
        approval = drafting.draft(question, self._holder, owner, self._lineage(session), now, self._redact)
        try:
            standing = await self._store.standing([approval.covers], now)
        except StoreUnavailable:
            raise NotApproved(NO_STORE) from None
        if standing:
            self._names.learn(session, standing[0])
            return Answer(standing[0].id, standing[0].approved_by)
        held = self._hold(approval, session)
        try:
            result = await asyncio.shield(held.result)
        except asyncio.CancelledError:
            held.end(_LEFT)
            raise
        if isinstance(result, Decision):
            raise NotApproved(result)
        self._names.learn(session, held.approval)
        return result

    def excuse(self, id: str) -> None:
        """Withdraw a request that needs no approval any more."""
        for held in self._held:
            if held.approval.id == id:
                held.end(_UNNEEDED)

    def waits(self, id: str) -> bool:
        """Safe to call from any thread."""
        return any(held.approval.id == id and not held.result.done() for held in list(self._held))

    def waited(self) -> list[float]:
        """For how many seconds each request has waited."""
        now = self._roster.clock()
        return [max(0, now - held.approval.asked_at) for held in self._held if not held.result.done()]

    def covers_name(self, session: Session, host: Host | str) -> bool:
        """Whether a standing approval is known for that name."""
        return self._names.cover(session, host)

    async def remember(self, session: Session, key: str) -> None:
        """What cannot be stored is forgotten, and so is asked about again."""
        now, lineage = self._roster.clock(), self._lineage(session)
        until = lineage[0].expires_at if lineage else now + drafting.DEFAULT_SECONDS
        with suppress(StoreUnavailable):
            await self._store.mark(drafting.owner_of(session, self._here), fingerprint(key), now, until)

    async def remembers(self, session: Session, key: str) -> bool:
        owner = drafting.owner_of(session, self._here)
        try:
            return await self._store.marked(owner, fingerprint(key), self._roster.clock())
        except StoreUnavailable:
            return False

    async def sweep(self) -> None:
        with suppress(StoreUnavailable, OutgateError):  # or the register: nobody is known to be dead
            await self.desk.sweep(self._record)

    async def follow(self) -> None:
        owners = {f"default@{place}" for place in (self._here, self._everywhere)}
        swept_at = time.monotonic()
        while True:
            await asyncio.sleep(_NAMES_SECONDS)
            with suppress(StoreUnavailable):
                await self._names.catch_up(self._roster.session, owners)
            if time.monotonic() - swept_at >= _SWEEP_SECONDS:
                swept_at = time.monotonic()
                await self.sweep()

    def stop(self) -> None:
        """Deny what waits, and whatever would."""
        self._stopped = True
        for held in self._held:
            held.end(_STOPPED)

    async def close(self) -> None:
        self.stop()
        if self._polling is not None:
            self._polling.cancel()
        await asyncio.gather(*self._held.values(), return_exceptions=True)

    def _hold(self, approval: Approval, session: Session) -> Held:
        if why := _STOPPED if self._stopped else session.barred:
            raise NotApproved(why)
        # The store has the last word on the caps. This keeps a flood from queueing for its writer.
        own = sum(held.session is session for held in self._held)
        if own >= self._caps.session or len(self._held) >= self._caps.total:
            raise NotApproved(TOO_MANY)
        held = Held(approval, session, self._store, self._record)
        self._held[held] = task = asyncio.create_task(held.see_through(self._caps, self._announce))
        task.add_done_callback(partial(self._held.pop, held))
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        return held

    def _announce(self, approval: Approval) -> None:
        for listener in list(self.listeners):
            try:
                listener(approval)
            except Exception:
                log.exception("A request for approval could not be announced.")

    async def _poll(self) -> None:
        while self._held:
            await asyncio.sleep(POLL_SECONDS)
            waiting = [held for held in self._held if held.stored]
            try:
                await self._look(waiting)
            except Exception as error:
                if not isinstance(error, StoreUnavailable):
                    log.exception("The approvals could not be read, so their requests were refused.")
                for held in waiting:
                    held.end(NO_STORE)

    async def _look(self, waiting: list[Held]) -> None:
        stored = {one.id: one for one in await self._store.get([held.approval.id for held in waiting])}
        covers = {held.approval.covers for held in waiting}
        standing = {one.covers: one for one in await self._store.standing(covers, self._roster.clock())}
        for held in waiting:
            if (approval := stored.get(held.approval.id)) is None or held.session.barred:
                held.end(held.session.barred or NO_STORE)
            else:
                held.learn(approval, standing.get(approval.covers))

    def _lineage(self, session: Session | None) -> list[SessionRecord]:
        if session is None or (live := self._roster.live.get(session.id)) is None:
            return []
        return [live.record, *self._lineage(session.parent)]
