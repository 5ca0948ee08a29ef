"""The master process, which keeps the workers running and relays their messages.

It does once what all workers share: it reads the policies, binds the listeners and drops its capabilities. It
reads no client's bytes. It has one thread and no event loop, so that it can fork a replacement at any time.
"""

import gc
import logging
import math
import os
import select
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing

from outgate.base.errors import OutgateError
from outgate.base.linux import drop_capabilities
from outgate.gateway.settings import Settings
from outgate.gateway.startup import Listeners, Policies
from outgate.gateway.workers.ipc import (
    FIRST,
    Child,
    Command,
    Failed,
    Joined,
    Left,
    Message,
    Relayed,
    Reloaded,
    Report,
    SecretValues,
    WorkerEvent,
)
from outgate.gateway.workers.metrics import Scrapes
from outgate.gateway.workers.shared_limits import SharedCounters
from outgate.gateway.workers.worker import SIGNALS, Inherited, WorkerOptions, run_worker

log = logging.getLogger("outgate")

_POLL_MILLISECONDS = 100
_FIRST_PAUSE, _MAX_PAUSE = 0.1, 10
_HEALTHY_SECONDS = 10  # A worker that has served this long resets the backoff.
_TRIES = 5
_CLOSING_SECONDS = 30  # after the draining


class Master:
    def __init__(self, inherited: Inherited, options: WorkerOptions, workers: int) -> None:
        self._inherited = inherited
        self._options = options
        self._workers = workers
        self._children: dict[int, Child] = {}  # by index
        self._due = {FIRST: 0.0}  # The first starts alone, since it creates the keys and the store.
        self._failures: Counter[int] = Counter()  # in a row, by index
        self._scrapes = Scrapes(self._children)
        self._signals, self._wake = socket.socketpair()
        self._listing = ExitStack()
        self._listed = False
        self._stop_by: float | None = None
        self._error: OutgateError | None = None

    def run(self) -> None:
        """Run the workers, and return when all of them have ended."""
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno())
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        with self._listing, self._signals, self._wake:
            while self._children or self._due:
                began = time.monotonic()
                self._start_due()
                self._listen()
                for child in self._children.values() if self._stop_by is None else ():
                    child.check_liveness(time.monotonic() - began)
                self._reap()
                self._scrapes.answer_if_due()
            signal.set_wakeup_fd(-1)
        if self._error:
            raise self._error

    def _start_due(self) -> None:
        for index in [index for index, due in self._due.items() if due <= time.monotonic()]:
            if self._due.pop(index, None) is not None:
                try:
                    self._fork(index)
                except OSError as error:
                    self._lost(index, f"No process can be made ({error.strerror}).", started=False)

    def _fork(self, index: int) -> None:
        ours, theirs = socket.socketpair()
        master = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            if (pid := os.fork()) == 0:
                for sock in (ours, self._signals, self._wake, *(one.link for one in self._children.values())):
                    sock.close()
                run_worker(self._inherited, self._options, index, theirs, master)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            theirs.close()
        self._broadcast(Joined(index))
        self._children[index] = Child(index, pid, ours)

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._signals, select.POLLIN)
        for child in self._children.values():
            if not child.hung_up:
                poll.register(child.link, select.POLLIN | (select.POLLOUT if child.unsent else 0))
        ready = dict(poll.poll(_POLL_MILLISECONDS))
        for number in self._signals.recv(256) if self._signals.fileno() in ready else ():
            if number == signal.SIGHUP:
                self._broadcast(Command.RELOAD)
            elif number != signal.SIGCHLD:
                if self._stop_by is None:
                    log.info("Stopping; open traffic has %g s to finish.", self._options.drain_seconds)
                self._stop()
        for child in self._children.values():
            if child.link.fileno() in ready:
                child.flush()
                for message in child.receive():
                    self._handle(child, message)

    def _handle(self, child: Child, message: Message) -> None:
        match message:
            case WorkerEvent.READY:
                child.ready = True
                self._on_ready(child)
            case WorkerEvent.SCRAPE:
                self._scrapes.begin()
            case Report():
                self._scrapes.note(child.index, message)
            case Failed(cause):
                child.cause = cause
            case Reloaded(policies):
                self._inherited.policies.restore(policies)
            case Relayed(to_all=False):
                if first := self._children.get(FIRST):
                    first.send(message)
            case Relayed() | SecretValues():
                for other in self._children.values():
                    if other is not child:
                        other.send(message)

    def _on_ready(self, child: Child) -> None:
        if self._stop_by is not None:
            return
        if self._listed:
            log.info("Worker %d serves again, as process %d.", child.index + 1, child.pid)
        elif sum(one.ready for one in self._children.values()) == self._workers:
            self._listing.enter_context(self._inherited.entry)
            self._listed = True
            self._inherited.policies.force_reread()  # for replacements
            pids = ", ".join(str(one.pid) for one in self._children.values())
            log.info("%d workers serve, as processes %s.", self._workers, pids)
            self._children[FIRST].send(Command.ANNOUNCE)
        elif child.index == FIRST:
            self._due = dict.fromkeys(range(FIRST + 1, self._workers), 0.0)

    def _reap(self) -> None:
        for index, child in list(self._children.items()):
            if (status := child.status()) is None:
                if time.monotonic() > (self._stop_by or math.inf):
                    child.kill("It did not stop in time.")
                continue
            del self._children[index]
            with child.link:
                while messages := child.receive():
                    for message in messages:
                        if message is not WorkerEvent.READY:
                            self._handle(child, message)
            self._inherited.counters.release_worker(index)
            self._broadcast(Left(index))
            if self._stop_by is None:
                if child.ready and time.monotonic() - child.started_at > _HEALTHY_SECONDS:
                    del self._failures[index]
                self._lost(index, child.exit_cause(status), started=child.ready)
            else:
                if status and not self._error:
                    self._error = OutgateError(
                        f"Worker {index + 1} did not stop cleanly. {child.exit_cause(status)}"
                    )
                self._close_if_last()

    def _lost(self, index: int, cause: str, *, started: bool) -> None:
        self._scrapes.retire(index)
        self._failures[index] += 1
        failures, serving = self._failures[index], any(one.ready for one in self._children.values())
        what = f"Worker {index + 1} {'has died' if started else 'cannot start'}. {cause}"
        if not self._listed or not (started or serving or failures <= _TRIES):
            self._error = OutgateError(f"No worker is left. {what}" if self._listed else what)
            self._stop()
            return
        pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _MAX_PAUSE)
        log.warning("%s Another starts in %g s.", what, pause)
        self._due[index] = time.monotonic() + pause

    def _stop(self) -> None:
        if self._stop_by is None:
            self._stop_by = time.monotonic() + self._options.drain_seconds + _CLOSING_SECONDS
            self._due.clear()
            self._inherited.listeners.close()  # or clients would queue where nobody accepts
        self._broadcast(Command.STOP)
        self._close_if_last()

    def _close_if_last(self) -> None:
        if list(self._children) == [FIRST]:
            self._children[FIRST].send(Command.CLOSE)

    def _broadcast(self, message: Message) -> None:
        for child in self._children.values():
            child.send(message)


def run_workers(settings: Settings, policies: Policies, options: WorkerOptions, workers: int) -> None:
    if sys.platform != "linux":
        raise OutgateError("More than one worker needs Linux; leave out --workers.")
    with closing(Listeners(settings)) as listeners:
        drop_capabilities()
        with closing(listeners.registration()) as entry:
            entry.reserve()
            gc.freeze()  # a collection would copy the pages that the workers share
            Master(
                Inherited(settings, policies, listeners, entry, SharedCounters(workers)), options, workers
            ).run()
