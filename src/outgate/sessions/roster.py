"""The live sessions of this process, kept in step with the store and with the clock.

Every gateway holds every live session in memory, so the store is never asked about a client. While the store
cannot be read a revocation could be missed, so its sessions are refused, unless there is a grace period.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from outgate.errors import OutgateError
from outgate.policy.decision import Decision, refusal
from outgate.policy.guard import Guard
from outgate.policy.rules import Policy
from outgate.policy.snapshots import with_grants
from outgate.policy.verdicts import Reason
from outgate.sessions.baselines import Baselines
from outgate.sessions.compiled import Compiled
from outgate.sessions.contact import Contact
from outgate.sessions.deadlines import Deadlines
from outgate.sessions.errors import LostPlace, StoreUnavailable
from outgate.sessions.identity import Sessions
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.session import Session
from outgate.sessions.store import SessionStore
from outgate.watchdog import essential, essential_task

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 5
_KEEP_ENDED_SECONDS = 24 * 3600
_PURGE_SECONDS = 600
_NO_STORE = refusal(Reason.STORE_UNAVAILABLE, "The gateway cannot read its session store.")
_HALTED = refusal(Reason.INTERNAL_ERROR, "The gateway has failed and is stopping.")
_LOST = "The session store had lost a change to it."
_ENDED = {
    Ending.REVOKED: refusal(Reason.NO_SESSION, "The session was revoked."),
    Ending.EXPIRED: refusal(Reason.NO_SESSION, "The session has expired."),
    Ending.PARENT_ENDED: refusal(Reason.NO_SESSION, "The session's parent has ended."),
}

type Announce = Callable[[SessionRecord, Mapping[str, object]], None]  # writes a `session` event


@dataclass(slots=True)
class Live:
    record: SessionRecord
    snapshot: Policy  # without the grants
    session: Session


class Roster:
    def __init__(
        self,
        store: SessionStore,
        sessions: Sessions,
        guard: Guard,
        announce: Announce,
        *,
        dry_run: bool = False,
        baselines: Baselines | None = None,
        clock: Callable[[], float] = time.time,
        grace: float | None = None,
    ) -> None:
        """`grace` is given in a fleet, where `default` too needs the store."""
        self.live: dict[str, Live] = {}
        self.creators: Counter[str] = Counter()  # of the live sessions
        self.contact = Contact(self.sync, self._bar_all, grace or 0)
        sessions.catch_up = self.contact.catch_up
        self._in_fleet = grace is not None
        self.store = store
        self.announce = announce
        self.clock = clock
        self.baselines = baselines
        self._sessions = sessions
        self._guard = guard
        self._dry_run = dry_run
        self._cursor = 0
        self._rewound = False
        self._halted = False
        self._syncing = asyncio.Lock()
        self._compiled = Compiled(store)
        self._synced_at = clock()
        self._deadlines = Deadlines(clock)
        # Ended here, until `sync` meets that ending. An older record must not bring one back meanwhile.
        self._ended: dict[str, Ending] = {}

    @property
    def available(self) -> bool:
        return self.contact.available

    def session(self, id: str) -> Session | None:
        """A live one, or `default`."""
        return (
            live.session
            if (live := self.live.get(id))
            else self._sessions.default
            if id == "default"
            else None
        )

    def remember(self, key: str, policy: Policy) -> None:
        """Spare `sync` the compiling of a snapshot that is about to be stored."""
        self._compiled.remember(key, policy)

    async def sync(self) -> None:
        """Take in what has changed in the store. Traffic meets all of it at once, endings aside."""
        async with self._syncing:
            began = self.clock()
            try:
                records, cursor = await self._changes(self._cursor)  # first, as it tells of a restored store
                if self._cursor and began - self._synced_at > _KEEP_ENDED_SECONDS / 2:
                    # An ending may have been purged unseen, and a fleet's log may no longer show a loss.
                    raise LostPlace(rewound=self._in_fleet)
            except LostPlace as lost:
                self._rewound |= lost.rewound and bool(self._cursor)
                self._cursor = 0
                records, cursor = await self._changes(0)
            current = {record.id: record for record in records if record.ending is None}
            self.retire(records)
            if self._cursor == 0:
                self._start_over(current)
            policies = await self._policies(current, cursor)
            for record in sorted(current.values(), key=lambda record: record.depth):
                self._apply(record, policies)
            for record in records:
                if record.ending is not None:
                    self._ended.pop(record.id, None)
            if self._cursor == 0:
                self._ended = {id: ending for id, ending in self._ended.items() if id in current}
            self._cursor, self._synced_at, self._rewound = cursor, began, False
        self.run_out()

    async def follow(self) -> None:
        """Until cancelled. The clock has a loop of its own, so a slow store delays no expiry."""
        loops = (
            essential_task("Following the session store", self._follow_store()),
            essential_task("Tidying the session store", self._tidy_store()),
        )
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                self.run_out()
                self.contact.review()
        finally:
            for loop in loops:
                loop.cancel()

    def halt(self) -> None:
        """Refuse every session and `default` for good, and cut what is open."""
        self._halted = True
        self._bar_all()

    def run_out(self) -> None:
        """End the sessions and grants whose time has come."""
        with essential("Expiring sessions"):  # each deadline is reported only once
            self._run_out()

    def _run_out(self) -> None:
        for id in self._deadlines.due():
            if (live := self.live.get(id)) is None:
                continue
            if self._deadlines.passed(id, live.record.expires_at):
                self._drop(id, Ending.EXPIRED)
                self._ended[id] = Ending.EXPIRED
            elif (policy := self._granted(live.record, live.snapshot)).digest != live.session.policy.digest:
                live.session.replace_policy(policy)
                self.announce(live.record, {"action": "grant_lapsed", "policy": policy.digest})

    async def store_expiries(self) -> None:
        """And endings that the store lost. Every gateway tries; the one that succeeds writes the event."""
        for id, ending in list(self._ended.items()):
            if id in self._ended:
                fields = {} if ending is Ending.EXPIRED else {"actor": "gateway", "detail": _LOST}
                self.announce_ended(await self.store.end(id, ending, self.clock()), fields)

    def retire(self, records: Iterable[SessionRecord]) -> None:
        """Cut off those that the store has ended, without waiting for a `sync`."""
        for record in sorted(records, key=lambda record: record.depth):
            if record.ending is not None and record.id in self.live:
                self._drop(record.id, record.ending)
                self._ended[record.id] = record.ending

    def announce_ended(self, records: Iterable[SessionRecord], fields: Mapping[str, object]) -> None:
        for record in records:
            self.announce(record, {"action": record.ending, **fields})

    async def _follow_store(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.contact.poll()

    async def _tidy_store(self) -> None:
        next_purge = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self.store_expiries()
                if time.monotonic() >= next_purge:
                    next_purge = time.monotonic() + _PURGE_SECONDS
                    await self.store.purge(self.clock() - _KEEP_ENDED_SECONDS)
            except StoreUnavailable:
                continue

    def _bar_all(self) -> None:
        roots = [live.session for live in self.live.values() if live.record.parent is None]
        default = self._sessions.default if self._in_fleet or self._halted else None
        for session in filter(None, (*roots, default)):
            session.bar(self._refusal())

    def _refusal(self) -> Decision | None:
        return _HALTED if self._halted else _NO_STORE if self.contact.refusing else None

    def _start_over(self, current: Mapping[str, SessionRecord]) -> None:
        """Meet the whole of the store. One that has lost writes must not undo an ending or a narrowing."""
        for id, record in current.items() if self._rewound else ():
            # Every session that was made before the last sync is known here, unless it has ended.
            known = self.live.get(id)
            if known is None:
                undone = record.created_at < self._synced_at
            else:
                undone = record.revision <= known.record.revision and record != known.record
            if undone:
                self._drop(id, Ending.REVOKED)
                self._ended[id] = Ending.REVOKED
        missing = self.live.keys() - current.keys()
        for id in missing:
            self._drop(id, Ending.REVOKED)
        if missing or self._rewound:
            log.warning(
                "The session store was read anew. Sessions that it has lost, or lost a change to, end."
            )

    async def _changes(self, cursor: int) -> tuple[Sequence[SessionRecord], int]:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS if cursor else None):
                return await self.store.changes(cursor)
        except TimeoutError:
            raise StoreUnavailable("The session store does not answer.") from None

    async def _policies(self, current: dict[str, SessionRecord], cursor: int) -> dict[str, Policy]:
        """Their snapshots, compiled. A large one takes seconds, which a revocation must not wait for.

        So sessions that end meanwhile are cut off, and taken out of `current`.
        """
        keys = {key for record in current.values() for key in (record.policy, record.ceiling) if key}
        if not keys:
            return {}
        compiling = asyncio.create_task(self._compiled.fetch(keys))
        try:
            while not (await asyncio.wait([compiling], timeout=POLL_SECONDS))[0]:
                ended = [record for record in (await self._changes(cursor))[0] if record.ending]
                self.retire(ended)
                for record in ended:
                    current.pop(record.id, None)
            return await compiling
        finally:
            compiling.cancel()

    def _apply(self, record: SessionRecord, policies: Mapping[str, Policy]) -> None:
        parent = self.live.get(record.parent) if record.parent else None
        if record.id in self._ended or (record.parent and parent is None):
            return
        self._deadlines.set(record.id, (record.expires_at, *(grant.expires_at for grant in record.grants)))
        snapshot = policies[record.policy]
        policy = self._granted(record, snapshot)
        if live := self.live.get(record.id):
            if record != live.record:
                live.record, live.snapshot = record, snapshot
                live.session.replace_policy(policy)
            return
        session = Session(
            record.id,
            policy,
            self._guard,
            dry_run=self._dry_run,
            ceiling=policies[record.ceiling] if record.ceiling else None,
            parent=parent.session if parent else None,
            labels=record.labels,
            baselines=self.baselines,
        )
        if why := self._refusal():
            session.bar(why)
        self.live[record.id] = Live(record, snapshot, session)
        self.creators[record.created_by] += 1
        self._sessions.add(record, session)

    def _granted(self, record: SessionRecord, snapshot: Policy) -> Policy:
        passed = self._deadlines.passed
        if hosts := [grant.host for grant in record.grants if not passed(record.id, grant.expires_at)]:
            with suppress(OutgateError):  # what another release accepted and this one does not opens nothing
                return with_grants(snapshot, hosts)
        return snapshot

    def _drop(self, id: str, ending: Ending) -> None:
        if (live := self.live.get(id)) is None:
            return
        with essential("Ending a session"):  # one that is half ended would not be met again
            for session in live.session.family():
                self._sessions.remove(record := self.live.pop(session.id).record)
                self.creators[record.created_by] -= 1
                if not self.creators[record.created_by]:
                    del self.creators[record.created_by]
                self._deadlines.forget(session.id)
            live.session.bar(_ENDED[ending])
            if live.session.parent is not None:
                live.session.parent.children.discard(live.session)
