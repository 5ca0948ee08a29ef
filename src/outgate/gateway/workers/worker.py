"""A worker: one of several gateway processes on the same listeners, from the fork to its exit.

A worker takes commands from the master and ignores signals. A terminal or a service manager signals the whole
process group, and a worker that acted on both would stop twice.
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
    Command,
    Decoder,
    Failed,
    Joined,
    Left,
    Message,
    Relayed,
    Reloaded,
    Report,
    Scraped,
    SecretValues,
    WorkerEvent,
    encode,
)
from outgate.gateway.workers.replication import SecretReplication
from outgate.gateway.workers.shared_limits import Row, SharedCounters, SharedLimits
from outgate.sessions.session import Session

_REPLICATE_SECONDS = 0.1
_REPORT_EVERY = 10  # replication rounds
_FORGET_EVERY = 300


@dataclass(frozen=True)
class Inherited:
    """What the master makes once, and every worker inherits through the fork."""

    settings: Settings
    policies: Policies
    listeners: Listeners
    entry: Registration
    counters: SharedCounters


class Worker(Gateway):
    _secret_replication: SecretReplication

    def __init__(self, inherited: Inherited, index: int, send: Callable[[Message], None]) -> None:
        settings = inherited.settings
        if index != FIRST:
            findings = replication.without_counting(settings.config.findings)
            settings = replace(settings, config=replace(settings.config, findings=findings))
            inherited.listeners.close_admin()
        super().__init__(settings, policies=inherited.policies, exports=index == FIRST)
        self._inherited = inherited
        self._place = index
        self._send = send
        self._shared_limits = SharedLimits(settings.caps, inherited.counters, index)
        self._event_replication = replication.EventReplication()
        self._digests = self.policies.digests()
        self._open_elsewhere: dict[int, Counter[str]] = {}  # by index and session
        self._faults_elsewhere: dict[int, list[str]] = {}  # by index
        self._scrapes: list[asyncio.Future[bytes]] = []

    def handle(self, message: Message) -> None:
        """Act on a message from the master. Call this only once the worker has started."""
        match message:
            case Command.RELOAD:
                self.reload()
            case Command.REPORT:
                self._report(asked=True)
            case Scraped(metrics):
                scrapes, self._scrapes = self._scrapes, []
                for scrape in scrapes:
                    if not scrape.done():
                        scrape.set_result(metrics)
            case Relayed(index, content, True):
                updates, refusals = pickle.loads(content)
                self._shared_limits.apply(index, updates)
                self.recorder.rates.apply_updates(refusals, time.monotonic())
            case Relayed(index, content, False):
                seen, status = pickle.loads(content)
                if self.recorder.watcher is not None:
                    replication.apply_events(seen, self.recorder.watcher, self.registry.session)
                if status is not None:
                    self._open_elsewhere[index], self._faults_elsewhere[index] = status
            case SecretValues(content):
                self._secret_replication.apply(content)
            case Joined():
                self._shared_limits.repeat()
                self._secret_replication.repeat()
            case Left(index):
                self._shared_limits.release_worker(index)
                self._open_elsewhere.pop(index, None)
                self._faults_elsewhere.pop(index, None)

    async def scrape(self) -> bytes:
        self._scrapes.append(scrape := asyncio.get_running_loop().create_future())
        self._send(WorkerEvent.SCRAPE)
        metrics: bytes = await scrape
        return metrics

    def faults(self) -> list[str]:
        """Include the other workers' faults, since a faulty worker still accepts its share of the clients."""
        others = (cause for causes in self._faults_elsewhere.values() for cause in causes)
        return list(dict.fromkeys((*super().faults(), *others)))

    def connections(self, session: Session) -> int:
        return super().connections(session) + sum(one[session.id] for one in self._open_elsewhere.values())

    def _bind(self) -> Listeners:
        return self._inherited.listeners

    def _entries(self) -> tuple[Registration, Registration]:
        return Registration(self._settings.state, None, None), self._inherited.entry

    def _import_data_path(self) -> Upstream:
        """Leave the gateway's own DNS listener out of its upstreams.

        A single process recognises its own queries when they loop back, but another worker would forward them
        again.
        """
        upstream, at = super()._import_data_path(), self.dns
        if at is None:
            return upstream
        own = own_addresses() if at.address.is_unspecified else [at.address]
        others = [one for one in upstream.name_servers if one.port != at.port or one.address not in own]
        return replace(upstream, name_servers=others)

    async def _listen(self, listeners: Listeners) -> None:
        self.limiter.count_with(self._shared_limits)
        self.recorder.rates.unshared = Counter()
        if self._place != FIRST and self.recorder.watcher is not None:
            self.recorder.watcher.forward = self._event_replication.add
        await self.load()
        self._secret_replication = SecretReplication(
            self._path.recent_secrets, lambda content: self._send(SecretValues(content))
        )
        self._path.proxy_server.slots.shared_count = self._inherited.counters.count(
            Row.CONNECTIONS, self._place
        )
        await super()._listen(listeners)
        self._stack.background(self._replicate_forever())

    async def _replicate_forever(self) -> None:
        for turn in count(1):
            await asyncio.sleep(_REPLICATE_SECONDS)
            self._replicate()
            if turn % _REPORT_EVERY == 0:
                self._report(asked=False)
            if turn % _FORGET_EVERY == 0:
                self._shared_limits.forget_ended(self.registry.session)

    def _replicate(self) -> None:
        if any(updates := (self._shared_limits.take_updates(), self.recorder.rates.take_updates())):
            self._send(Relayed(self._place, pickle.dumps(updates), to_all=True))
        if (digests := self.policies.digests()) != self._digests:
            self._digests = digests
            self._send(Reloaded(self.policies.saved()))
        if seen := self._event_replication.take_events():
            self._send(Relayed(self._place, pickle.dumps((seen, None)), to_all=False))

    def _report(self, *, asked: bool) -> None:
        self._replicate()
        if self._place != FIRST:
            sessions = filter(None, (self.default, *(live.session for live in self.registry.live.values())))
            traffic = Counter({one.id: len(one.traffic) for one in sessions if one.traffic})
            self._send(Relayed(self._place, pickle.dumps(([], (traffic, self.faults()))), to_all=False))
        self._send(Report(self.metrics(), asked))


log = logging.getLogger("outgate")

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)


@dataclass(frozen=True)
class WorkerOptions:
    """What a gateway prints when it starts and stops, and how long it drains."""

    announce: Callable[[Gateway], None]
    summarise: Callable[[Gateway], None]
    drain_seconds: float


def run_worker(
    inherited: Inherited, options: WorkerOptions, index: int, link: socket.socket, master: int
) -> NoReturn:
    """Run a worker in a newly forked process. The caller has blocked SIGNALS."""
    status = 1
    try:
        die_with_parent()
        signal.set_wakeup_fd(-1)  # the master's handlers stay, and do nothing
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if os.getppid() == master:
            status = uvloop.run(_serve(inherited, options, index, link))
    except Exception:
        log.exception("Worker %d failed.", index + 1)
    finally:
        os._exit(status)  # This skips the master's cleanup, which is not the worker's to run.


async def _serve(inherited: Inherited, options: WorkerOptions, index: int, link: socket.socket) -> int:
    reader, writer = await asyncio.open_connection(sock=link)
    worker = Worker(inherited, index, lambda message: writer.write(encode(message)))
    stops: asyncio.Queue[None] = asyncio.Queue()
    closing = asyncio.Event()

    async def run_commands() -> None:
        decoder = Decoder()
        while data := await reader.read(1 << 20):
            for message in decoder.feed(data):
                if message is Command.STOP:
                    stops.put_nowait(None)
                elif message is Command.CLOSE:
                    closing.set()
                elif message is Command.ANNOUNCE:
                    options.announce(worker)
                else:
                    worker.handle(message)

    if index != FIRST:  # Otherwise every worker would log the same reload.
        log.setLevel(logging.WARNING)
    try:
        async with worker, asyncio.TaskGroup() as tasks:  # It stops if its commands fail.
            gc.freeze()
            writer.write(encode(WorkerEvent.READY))
            commands = tasks.create_task(run_commands())
            await stops.get()
            await worker.wind_down(options.drain_seconds, stops)
            if index == FIRST:
                await closing.wait()
            commands.cancel()
    except OutgateError as error:
        writer.write(encode(Failed(str(error))))
        return error.exit_status
    log.setLevel(logging.INFO)
    options.summarise(worker)
    return 0
