"""Opens the store, and the parts that live on it: sessions, budgets and approvals."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from outgate.audit.events import Kind
from outgate.audit.layout import list_segments
from outgate.audit.recorder import Recorder
from outgate.audit.session_history import session_history
from outgate.control.approval_notices import LogNotices
from outgate.errors import OutgateError
from outgate.proxy.room import carried
from outgate.registry import is_running
from outgate.sessions.approvals import Approvals
from outgate.sessions.approvals.store import PendingCaps
from outgate.sessions.budgets import Budgets
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.identity import Sessions
from outgate.sessions.lifecycle import Lifecycle
from outgate.sessions.roster import Roster
from outgate.sessions.sqlite.revocations import RevocationLog
from outgate.sessions.sqlite.store import SqliteStore
from outgate.sessions.store import Store
from outgate.settings import Settings
from outgate.wiring.listeners import Listeners
from outgate.wiring.policies import Policies
from outgate.wiring.stack import Stack

if TYPE_CHECKING:
    from outgate.fleet import Fleet


class Stored:
    fleet: "Fleet | None" = None
    sessions: Sessions
    roster: Roster
    lifecycle: Lifecycle
    budgets: Budgets
    approvals: Approvals

    def __init__(self, settings: Settings, policies: Policies, recorder: Recorder, stack: Stack) -> None:
        self._settings = settings
        self._policies = policies
        self._recorder = recorder
        self._stack = stack

    async def open(self, listeners: Listeners, id: str, gateway_id: str) -> None:
        """`id` is this process's. The workers of one gateway have the same `gateway_id`."""
        store = await self._open_store(listeners, id)
        await self._open_sessions(store)
        await self._open_approvals(store, id, gateway_id)

    async def _open_store(self, listeners: Listeners, id: str) -> Store:
        state, config = self._settings.state, self._settings.config
        if self._settings.listen is not None:
            state.mark_fleet(config.store is not None)
        if config.store is None:
            store = SqliteStore(state)
            self._stack.push_async_callback(store.close)
            return store
        from outgate.fleet import Fleet

        self.fleet = Fleet(config.store, id, self._policies.guard, listeners.endpoints, config.advertise)
        return (await self._stack.enter_async_context(self.fleet)).store

    async def _open_sessions(self, store: Store) -> None:
        settings, policies = self._settings, self._policies
        grace = settings.config.store.grace if settings.config.store else None
        note = partial(self._recorder.note, Kind.SESSION)
        caps = replace(settings.caps, requests=carried(settings.caps.requests))  # each may dial its origin
        self.budgets = Budgets(store.ledger, note, caps, store.clock)
        self._stack.push_async_callback(self.budgets.close)
        self._stack.background(self.budgets.follow())
        self.sessions = Sessions(policies.default, settings.allow_from)
        self.roster = Roster(
            store.sessions,
            self.sessions,
            policies.guard,
            self._recorder.session_event,
            dry_run=settings.dry_run,
            baselines=policies.baselines,
            clock=store.clock,
            grace=grace,
            revocations=self._open_revocations(store),
        )
        if grace:
            self.budgets.grant_grace(lambda: not self.roster.available)
        self.lifecycle = Lifecycle(self.roster, settings.caps.sessions)
        try:
            await self.roster.sync()
        except StoreUnavailable as error:
            fix = "" if self.fleet else " Restore it, or move it away to start with no sessions."
            raise OutgateError(f"{error}{fix}") from None
        self._stack.background(self.roster.follow())

    def _open_revocations(self, store: Store) -> RevocationLog:
        folder = self._settings.state.audit
        has_history = len(list_segments(folder).segments) > 1  # one stream is this gateway's
        path = folder / ("fleet-revocations.db" if self.fleet else "revocations.db")  # one for each store
        revocations = RevocationLog(
            path, partial(session_history, folder) if has_history else None, store.clock
        )
        self._stack.push_async_callback(revocations.close)
        return revocations

    async def _open_approvals(self, store: Store, holder: str, gateway_id: str) -> None:
        state, config = self._settings.state, self._settings.config.approvals
        self.approvals = Approvals(
            store.approvals,
            self.roster,
            self._recorder.approval,
            holder,
            self.fleet.is_running if self.fleet else partial(is_running, state),
            config.caps if config else PendingCaps(),
            shared=gateway_id,
            fleet=bool(self.fleet),
            redact=self._recorder.redact,
        )
        if self.fleet:
            self.fleet.on_death = self.approvals.sweep
        if self._settings.listen is not None:
            self.approvals.listeners.append(LogNotices(state))
        if config and config.webhook:
            from outgate.control.webhook import Webhook

            webhook = Webhook(config.webhook, self.approvals.waits)
            self._stack.callback(webhook.close)
            self.approvals.listeners.append(webhook.announce)
        await self.approvals.sweep()
        self._stack.background(self.approvals.follow())
