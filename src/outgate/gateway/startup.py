"""Opens the journal, with the courier that delivers it and the pruner that bounds it.

A gateway's sockets, and the files that must be read while it still has its privileges.

What a gateway judges by before it has a session: the guard, baselines, its own policy and a shadow.

Opens the CA: the operator's if the config gives one, else the state directory's own.

Opens the store, and the parts that live on it: sessions, budgets and approvals.
"""

import asyncio
import pickle
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from outgate.audit.events import Kind
from outgate.audit.journal.checkpoints import open_signing_key
from outgate.audit.journal.files import list_segments
from outgate.audit.journal.writer import Journal
from outgate.audit.recorder import Recorder
from outgate.audit.session_history import session_history
from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import Registration, is_running
from outgate.base.net import Endpoint, bind, bind_udp_and_tcp
from outgate.ca.client_env import publish_given
from outgate.ca.leaf import Authority
from outgate.ca.trust import upstream_roots
from outgate.control.approval_notices import LogNotices
from outgate.gateway.reload import (
    CaReloader,
    PolicyFileWatcher,
    PolicyReloader,
    ReloadableBaselines,
    ShadowReloader,
)
from outgate.gateway.settings import Settings
from outgate.gateway.tasks import Stack
from outgate.policy.address_guard import Guard
from outgate.policy.loader import load_policy
from outgate.proxy.listener.slots import carried
from outgate.secrets.catalog import Catalog
from outgate.sessions.approvals import Approvals
from outgate.sessions.approvals.store import PendingCaps
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.identity import Sessions
from outgate.sessions.lifecycle import Lifecycle
from outgate.sessions.limits.limiter import Limiter
from outgate.sessions.registry import SessionRegistry
from outgate.sessions.session import Session
from outgate.sessions.sqlite.revocations import RevocationLog
from outgate.sessions.sqlite.store import SqliteStore
from outgate.sessions.store import Store

if TYPE_CHECKING:
    from outgate.audit.shadow import Shadow
    from outgate.audit.sinks.exporter import ExporterLink
    from outgate.gateway.fleet import Fleet
    from outgate.proxy.listener.tls import ListenerCertificate


async def open_journal(
    settings: Settings, stack: Stack, *, delivers: bool = True
) -> tuple[Journal, "ExporterLink | None"]:
    state, config = settings.state, settings.config
    signing_key = open_signing_key(state, config.audit_key)
    exporter = None
    if config.sinks and delivers:
        from outgate.audit.sinks.exporter import ExporterLink

        exporter = ExporterLink(state, config.sinks, serving=settings.listen is not None)
        stack.push_async_callback(exporter.close)  # after the journal's last line
    journal = Journal(state.audit, segment_bytes=config.journal.segment_bytes, key=signing_key)
    stack.callback(journal.close)
    if exporter:
        exporter.start(journal.stream)
    if config.journal.limited:
        from outgate.audit.retention.pruner import Pruner

        pruner = Pruner(journal, state, config.journal, [sink.name for sink in config.sinks])
        stack.push_async_callback(asyncio.to_thread, pruner.close)
        await asyncio.to_thread(pruner.start)
    return journal, exporter


class Listeners:
    dns: tuple[socket.socket, socket.socket] | None = None  # UDP and TCP
    tls_proxy: socket.socket | None = None
    certificate: "ListenerCertificate | None" = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.roots = upstream_roots(settings.upstream_ca)  # now, before a cell can write to their files
        with ExitStack() as stack:
            keep = stack.enter_context
            self.proxy = keep(bind(settings.listen, "--listen")) if settings.listen else None
            if settings.dns:
                udp, tcp = bind_udp_and_tcp(settings.dns, "--dns")
                self.dns = keep(udp), keep(tcp)
            self.admin = keep(bind(settings.admin, "--admin")) if settings.admin else None
            if secure := settings.config.listen_tls if self.proxy else None:
                from outgate.proxy.listener.tls import ListenerCertificate

                self.certificate = ListenerCertificate(secure)
                self.tls_proxy = keep(bind(secure.listen, "`listen_tls`"))
            self.close: Callable[[], None] = stack.pop_all().close
        self.proxy_at, self.dns_at, self.admin_at, self.tls_proxy_at = (
            Endpoint.of(sock) if sock else None
            for sock in (self.proxy, self.dns[0] if self.dns else None, self.admin, self.tls_proxy)
        )
        self.endpoints = list(filter(None, (self.proxy_at, self.dns_at, self.admin_at, self.tls_proxy_at)))
        secure_at = self.tls_proxy_at
        self.tls_proxy_url = self.certificate.url(secure_at) if self.certificate and secure_at else None

    def give_up_admin(self) -> None:
        """In a worker that leaves the API to another."""
        if self.admin:
            self.admin.close()
            self.admin = None

    def registration(self) -> Registration:
        """The entry by which client commands find them."""
        entry = Registration(
            self._settings.state,
            self.proxy_at,
            self.dns_at,
            self.admin_at,
            tls=self._settings.config.admin_tls is not None,
            takes_cells=self.proxy is not None and sys.platform == "linux",
        )
        entry.tls_proxy, entry.tls_proxy_url = self.tls_proxy_at, self.tls_proxy_url
        return entry


class Policies:
    default: Session | None = None
    shadow: "Shadow | None" = None
    baselines: ReloadableBaselines | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._read_ns = time.time_ns()
        self.guard = Guard(settings.assume_public)
        if settings.confined_to is not None:
            from outgate.policy.address_guard import Confinement

            self.guard = Confinement(settings.confined_to)
        if settings.config.baseline or settings.config.system_baseline:
            self.baselines = ReloadableBaselines(settings.config)
        self.reloaders: list[PolicyFileWatcher] = []
        config = settings.config
        self.secrets = Catalog(config.secrets, config.hidden_files, config.followed_files)
        if settings.policy is not None:
            settings.refuse_open_relay()
            policy = load_policy(settings.policy)
            self.secrets.check(policy)
            self.default = Session(
                "default", policy, self.guard, dry_run=settings.dry_run, baselines=self.baselines
            )
        if settings.shadow is not None:
            from outgate.audit.shadow import Shadow

            self.shadow = Shadow(Shadow.load(settings.shadow), self.guard)

    @property
    def current(self) -> bool:
        """Whether no file that decides has been rejected."""
        return not any(one.rejected for one in self.reloaders if not isinstance(one, ShadowReloader))

    def digests(self) -> list[str]:
        baselines = self.baselines.by_origin.values() if self.baselines else ()
        return [one.policy.digest for one in (self.default, self.shadow, *baselines) if one]

    def saved(self) -> bytes:
        """Those in force, for `restore` in another process of this gateway."""
        baselines = list(self.baselines.by_origin.values()) if self.baselines else []
        return pickle.dumps(
            (self.default and self.default.policy, self.shadow and self.shadow.policy, baselines)
        )

    def restore(self, saved: bytes) -> None:
        default, shadow, baselines = pickle.loads(saved)
        if self.default:
            self.default.replace_policy(default)
        if self.shadow:
            self.shadow.replace_policy(shadow)
        if self.baselines:
            for baseline in baselines:
                self.baselines.replace(baseline)

    def doubt(self) -> None:
        """Have the files read again whatever their times say: a link may now lead to an older one."""
        self._read_ns = 0

    def start_reloading(self, recorder: Recorder, stack: Stack) -> None:
        settings, read_ns = self._settings, self._read_ns
        if settings.policy is not None and self.default is not None:
            self.reloaders.append(
                PolicyReloader(settings.policy, self.default, recorder, read_ns, self.secrets)
            )
        if settings.shadow is not None and self.shadow is not None:
            recorder.shadow = self.shadow
            self.reloaders.append(ShadowReloader(settings.shadow, self.shadow, recorder, read_ns))
        if self.baselines is not None:
            self.reloaders += self.baselines.reloaders(recorder, read_ns)
        for reloader in self.reloaders:
            stack.background(reloader.run())

    def publish(self, entry: Registration) -> None:
        """Leave beside the entry what client commands must know of them."""
        self.secrets.publish(entry.secrets_file, self.default.policy if self.default else None)
        if self.baselines is not None:
            self.baselines.publish(entry.baselines_file)


def open_authority(settings: Settings, stack: Stack) -> tuple[Authority, Callable[[], None]]:
    """With it comes what to call on SIGHUP."""
    serves = settings.listen is not None  # a run's own gateway has no client that `outgate env` sets up
    if settings.config.ca is None:
        authority = Authority.open(settings.state)
        if serves:
            publish_given(settings.state, None)
        return authority, lambda: None
    reloader = CaReloader(settings.config.ca, settings.state if serves else None)
    stack.background(reloader.run())
    stack.background(reloader.remind())
    return reloader.authority, reloader.request_reload


class Stored:
    fleet: "Fleet | None" = None
    sessions: Sessions
    registry: SessionRegistry
    lifecycle: Lifecycle
    limiter: Limiter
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
        from outgate.gateway.fleet import Fleet

        self.fleet = Fleet(config.store, id, self._policies.guard, listeners.endpoints, config.advertise)
        return (await self._stack.enter_async_context(self.fleet)).store

    async def _open_sessions(self, store: Store) -> None:
        settings, policies = self._settings, self._policies
        grace = settings.config.store.grace if settings.config.store else None
        note = partial(self._recorder.note, Kind.SESSION)
        caps = replace(settings.caps, requests=carried(settings.caps.requests))  # each may dial its origin
        self.limiter = Limiter(store.ledger, note, caps, store.clock)
        self._stack.push_async_callback(self.limiter.close)
        self._stack.background(self.limiter.follow())
        self.sessions = Sessions(policies.default, settings.allow_from)
        self.registry = SessionRegistry(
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
            self.limiter.grant_grace(lambda: not self.registry.available)
        self.lifecycle = Lifecycle(self.registry, settings.caps.sessions)
        try:
            await self.registry.sync()
        except StoreUnavailable as error:
            fix = "" if self.fleet else " Restore it, or move it away to start with no sessions."
            raise OutgateError(f"{error}{fix}") from None
        self._stack.background(self.registry.follow())

    def _open_revocations(self, store: Store) -> RevocationLog:
        directory = self._settings.state.audit
        has_history = len(list_segments(directory).segments) > 1  # one stream is this gateway's
        path = directory / ("fleet-revocations.db" if self.fleet else "revocations.db")  # one for each store
        revocations = RevocationLog(
            path, partial(session_history, directory) if has_history else None, store.clock
        )
        self._stack.push_async_callback(revocations.close)
        return revocations

    async def _open_approvals(self, store: Store, holder: str, gateway_id: str) -> None:
        state, config = self._settings.state, self._settings.config.approvals
        self.approvals = Approvals(
            store.approvals,
            self.registry,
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
