"""A gateway that is one of several on the same listeners.

A worker's process, from the fork to its exit. It takes orders from the parent, and no signals.

A terminal or a service manager signals the whole group, and a worker that heard both would stop twice.
"""

import asyncio
import gc
import logging
import os
import pickle
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import NoReturn

import uvloop

from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import Registration
from outgate.base.linux import die_with_parent
from outgate.gateway.data_plane import Upstream, own_addresses
from outgate.gateway.gateway import Gateway
from outgate.gateway.settings import Settings
from outgate.gateway.startup import Listeners, Policies
from outgate.gateway.workers import replication
from outgate.gateway.workers.ipc import (
    FIRST,
    Decoder,
    Failed,
    Joined,
    Left,
    Message,
    News,
    Order,
    Reloaded,
    Report,
    Scraped,
    SecretValues,
    Word,
    encode,
)
from outgate.gateway.workers.replication import SecretReplication
from outgate.gateway.workers.shared_limits import Row, SharedCounters, SharedLimits
from outgate.sessions.session import Session

_TELL_SECONDS = 0.1
_REPORT_EVERY = 10  # tellings
_FORGET_EVERY = 300


@dataclass(frozen=True)
class Inheritance:
    """What the parent makes once, and every worker has from the fork."""

    settings: Settings
    policies: Policies
    listeners: Listeners
    entry: Registration
    counters: SharedCounters


class Worker(Gateway):
    _secret_replication: SecretReplication

    def __init__(self, inherited: Inheritance, place: int, send: Callable[[Message], None]) -> None:
        settings = inherited.settings
        if place != FIRST:
            self.delivers = False
            findings = replication.without_counting(settings.config.findings)
            settings = replace(settings, config=replace(settings.config, findings=findings))
            inherited.listeners.give_up_admin()
        super().__init__(settings, policies=inherited.policies)
        self._inherited = inherited
        self._place = place
        self._send = send
        self._shared_limits = SharedLimits(settings.caps, inherited.counters, place)
        self._event_replication = replication.EventReplication()
        self._digests = self.policies.digests()
        self._open_elsewhere: dict[int, Counter[str]] = {}  # by place and session
        self._faults_elsewhere: dict[int, list[str]] = {}  # by place
        self._scrapes: list[asyncio.Future[bytes]] = []

    def hear(self, message: Message) -> None:
        """Call it only once the worker has started."""
        match message:
            case Order.RELOAD:
                self.reload()
            case Order.REPORT:
                self._report(asked=True)
            case Scraped(metrics):
                scrapes, self._scrapes = self._scrapes, []
                for scrape in scrapes:
                    if not scrape.done():
                        scrape.set_result(metrics)
            case News(place, content, True):
                takings, refusals = pickle.loads(content)
                self._shared_limits.hear(place, takings)
                self.recorder.rates.hear(refusals, time.monotonic())
            case News(place, content, False):
                seen, standing = pickle.loads(content)
                if self.recorder.watcher is not None:
                    replication.show(seen, self.recorder.watcher, self.registry.session)
                if standing is not None:
                    self._open_elsewhere[place], self._faults_elsewhere[place] = standing
            case SecretValues(content):
                self._secret_replication.hear(content)
            case Joined():
                self._shared_limits.repeat()
                self._secret_replication.repeat()
            case Left(place):
                self._shared_limits.vacate(place)
                self._open_elsewhere.pop(place, None)
                self._faults_elsewhere.pop(place, None)

    async def scrape(self) -> bytes:
        self._scrapes.append(scrape := asyncio.get_running_loop().create_future())
        self._send(Word.SCRAPE)
        metrics: bytes = await scrape
        return metrics

    def faults(self) -> list[str]:
        """An unwell worker goes on taking its share of the clients, so its faults are the gateway's."""
        others = (cause for causes in self._faults_elsewhere.values() for cause in causes)
        return list(dict.fromkeys((*super().faults(), *others)))

    def connections(self, session: Session) -> int:
        return super().connections(session) + sum(one[session.id] for one in self._open_elsewhere.values())

    def _bind(self) -> Listeners:
        return self._inherited.listeners

    def _entries(self) -> tuple[Registration, Registration]:
        return Registration(self._settings.state, None, None), self._inherited.entry

    def _import_data_path(self) -> Upstream:
        """A lone gateway knows its own queries when they come back. Another worker would pass them on."""
        upstream, at = super()._import_data_path(), self.dns
        if at is None:
            return upstream
        own = own_addresses() if at.address.is_unspecified else [at.address]
        others = [one for one in upstream.name_servers if one.port != at.port or one.address not in own]
        return replace(upstream, name_servers=others)

    async def _listen(self, listeners: Listeners) -> None:
        self.limiter.count_with(self._shared_limits)
        self.recorder.rates.untold = Counter()
        if self._place != FIRST and self.recorder.watcher is not None:
            self.recorder.watcher.pass_on = self._event_replication.add
        await self.load()
        self._secret_replication = SecretReplication(
            self._path.recent_secrets, lambda told: self._send(SecretValues(told))
        )
        self._path.proxy_server.room.shared_count = self._inherited.counters.count(
            Row.CONNECTIONS, self._place
        )
        await super()._listen(listeners)
        self._stack.background(self._keep_telling())

    async def _keep_telling(self) -> None:
        for turn in count(1):
            await asyncio.sleep(_TELL_SECONDS)
            self._tell()
            if turn % _REPORT_EVERY == 0:
                self._report(asked=False)
            if turn % _FORGET_EVERY == 0:
                self._shared_limits.forget_ended(self.registry.session)

    def _tell(self) -> None:
        if any(news := (self._shared_limits.tell(), self.recorder.rates.tell())):
            self._send(News(self._place, pickle.dumps(news), to_all=True))
        if (digests := self.policies.digests()) != self._digests:
            self._digests = digests
            self._send(Reloaded(self.policies.saved()))
        if seen := self._event_replication.tell():
            self._send(News(self._place, pickle.dumps((seen, None)), to_all=False))

    def _report(self, *, asked: bool) -> None:
        self._tell()
        if self._place != FIRST:
            sessions = filter(None, (self.default, *(live.session for live in self.registry.live.values())))
            traffic = Counter({one.id: len(one.traffic) for one in sessions if one.traffic})
            self._send(News(self._place, pickle.dumps(([], (traffic, self.faults()))), to_all=False))
        self._send(Report(self.metrics(), asked))


log = logging.getLogger("outgate")

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)


@dataclass(frozen=True)
class WorkerOptions:
    """What a gateway does at the turns of its life, as a worker or alone."""

    announce: Callable[[Gateway], None]
    take_leave: Callable[[Gateway], None]
    drain_seconds: float


def live(
    inherited: Inheritance, options: WorkerOptions, place: int, link: socket.socket, parent: int
) -> NoReturn:
    """SIGNALS are blocked when it is called."""
    status = 1
    try:
        die_with_parent()
        signal.set_wakeup_fd(-1)  # the parent's handlers stay, and do nothing
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if os.getppid() == parent:
            status = uvloop.run(_serve(inherited, options, place, link))
    except Exception:
        log.exception("Worker %d failed.", place + 1)
    finally:
        os._exit(status)  # what the parent has yet to undo is not ours


async def _serve(inherited: Inheritance, options: WorkerOptions, place: int, link: socket.socket) -> int:
    reader, writer = await asyncio.open_connection(sock=link)
    worker = Worker(inherited, place, lambda message: writer.write(encode(message)))
    stops: asyncio.Queue[None] = asyncio.Queue()
    closing = asyncio.Event()

    async def obey() -> None:
        decoder = Decoder()
        while data := await reader.read(1 << 20):
            for message in decoder.feed(data):
                if message is Order.STOP:
                    stops.put_nowait(None)
                elif message is Order.CLOSE:
                    closing.set()
                elif message is Order.ANNOUNCE:
                    options.announce(worker)
                else:
                    worker.hear(message)

    if place != FIRST:  # or each would tell of the same reload
        log.setLevel(logging.WARNING)
    try:
        async with worker, asyncio.TaskGroup() as tasks:  # one that cannot obey must not go on serving
            gc.freeze()
            writer.write(encode(Word.READY))
            obeying = tasks.create_task(obey())
            await stops.get()
            await worker.wind_down(options.drain_seconds, stops)
            if place == FIRST:
                await closing.wait()
            obeying.cancel()
    except OutgateError as error:
        writer.write(encode(Failed(str(error))))
        return error.exit_status
    log.setLevel(logging.INFO)
    options.take_leave(worker)
    return 0
