"""The parent: it keeps the workers running, and carries their messages. It reads no client's bytes.

It has one thread and no event loop, so that it can fork a replacement at any time.

What is done once for all workers: reading the policies, binding, and giving up the capabilities.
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
    Failed,
    Joined,
    Left,
    Message,
    News,
    Order,
    Reloaded,
    Report,
    SecretValues,
    Word,
)
from outgate.gateway.workers.metrics import Scrapes
from outgate.gateway.workers.shared_limits import SharedCounters
from outgate.gateway.workers.worker import SIGNALS, Inheritance, WorkerOptions, live

log = logging.getLogger("outgate")

_TURN_MILLISECONDS = 100
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
_HEALTHY_SECONDS = 10  # one that served this long starts the pauses afresh
_TRIES = 5
_CLOSING_SECONDS = 30  # after the draining


class Parent:
    def __init__(self, inherited: Inheritance, options: WorkerOptions, workers: int) -> None:
        self._inherited = inherited
        self._options = options
        self._workers = workers
        self._children: dict[int, Child] = {}  # by place
        self._due = {FIRST: 0.0}  # it makes the keys and the store, and meets a fault in them alone
        self._failures: Counter[int] = Counter()  # in a row, by place
        self._scrapes = Scrapes(self._children)
        self._signals, self._wake = socket.socketpair()
        self._listing = ExitStack()
        self._listed = False
        self._stop_by: float | None = None
        self._error: OutgateError | None = None

    def run(self) -> None:
        """Returns when every worker has ended."""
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
                    child.wait_for_word(time.monotonic() - began)
                self._reap()
                self._scrapes.answer_if_due()
            signal.set_wakeup_fd(-1)
        if self._error:
            raise self._error

    def _start_due(self) -> None:
        for place in [place for place, due in self._due.items() if due <= time.monotonic()]:
            if self._due.pop(place, None) is not None:
                try:
                    self._fork(place)
                except OSError as error:
                    self._lost(place, f"No process can be made ({error.strerror}).", started=False)

    def _fork(self, place: int) -> None:
        ours, theirs = socket.socketpair()
        parent = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            if (pid := os.fork()) == 0:
                for sock in (ours, self._signals, self._wake, *(one.link for one in self._children.values())):
                    sock.close()
                live(self._inherited, self._options, place, theirs, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            theirs.close()
        self._tell_all(Joined(place))
        self._children[place] = Child(place, pid, ours)

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._signals, select.POLLIN)
        for child in self._children.values():
            if not child.hung_up:
                poll.register(child.link, select.POLLIN | (select.POLLOUT if child.unsent else 0))
        ready = dict(poll.poll(_TURN_MILLISECONDS))
        for number in self._signals.recv(256) if self._signals.fileno() in ready else ():
            if number == signal.SIGHUP:
                self._tell_all(Order.RELOAD)
            elif number != signal.SIGCHLD:
                if self._stop_by is None:
                    log.info("Stopping; open traffic has %g s to finish.", self._options.drain_seconds)
                self._stop()
        for child in self._children.values():
            if child.link.fileno() in ready:
                child.flush()
                for message in child.receive():
                    self._hear(child, message)

    def _hear(self, child: Child, message: Message) -> None:
        match message:
            case Word.READY:
                child.ready = True
                self._welcome(child)
            case Word.SCRAPE:
                self._scrapes.begin()
            case Report():
                self._scrapes.note(child.place, message)
            case Failed(cause):
                child.cause = cause
            case Reloaded(policies):
                self._inherited.policies.restore(policies)
            case News(to_all=False):
                if first := self._children.get(FIRST):
                    first.send(message)
            case News() | SecretValues():
                for other in self._children.values():
                    if other is not child:
                        other.send(message)

    def _welcome(self, child: Child) -> None:
        if self._stop_by is not None:
            return
        if self._listed:
            log.info("Worker %d serves again, as process %d.", child.place + 1, child.pid)
        elif sum(one.ready for one in self._children.values()) == self._workers:
            self._listing.enter_context(self._inherited.entry)
            self._listed = True
            self._inherited.policies.doubt()  # for replacements
            pids = ", ".join(str(one.pid) for one in self._children.values())
            log.info("%d workers serve, as processes %s.", self._workers, pids)
            self._children[FIRST].send(Order.ANNOUNCE)
        elif child.place == FIRST:
            self._due = dict.fromkeys(range(FIRST + 1, self._workers), 0.0)

    def _reap(self) -> None:
        for place, child in list(self._children.items()):
            if (status := child.status()) is None:
                if time.monotonic() > (self._stop_by or math.inf):
                    child.kill("It did not stop in time.")
                continue
            del self._children[place]
            with child.link:
                while messages := child.receive():
                    for message in messages:
                        if message is not Word.READY:
                            self._hear(child, message)
            self._inherited.counters.vacate(place)
            self._tell_all(Left(place))
            if self._stop_by is None:
                if child.ready and time.monotonic() - child.born > _HEALTHY_SECONDS:
                    del self._failures[place]
                self._lost(place, child.fate(status), started=child.ready)
            else:
                if status and not self._error:
                    self._error = OutgateError(
                        f"Worker {place + 1} did not stop cleanly. {child.fate(status)}"
                    )
                self._close_if_last()

    def _lost(self, place: int, cause: str, *, started: bool) -> None:
        self._scrapes.retire(place)
        self._failures[place] += 1
        failures, serving = self._failures[place], any(one.ready for one in self._children.values())
        what = f"Worker {place + 1} {'has died' if started else 'cannot start'}. {cause}"
        if not self._listed or not (started or serving or failures <= _TRIES):
            self._error = OutgateError(f"No worker is left. {what}" if self._listed else what)
            self._stop()
            return
        pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
        log.warning("%s Another starts in %g s.", what, pause)
        self._due[place] = time.monotonic() + pause

    def _stop(self) -> None:
        if self._stop_by is None:
            self._stop_by = time.monotonic() + self._options.drain_seconds + _CLOSING_SECONDS
            self._due.clear()
            self._inherited.listeners.close()  # or clients would queue where nobody accepts
        self._tell_all(Order.STOP)
        self._close_if_last()

    def _close_if_last(self) -> None:
        if list(self._children) == [FIRST]:
            self._children[FIRST].send(Order.CLOSE)

    def _tell_all(self, message: Message) -> None:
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
            Parent(
                Inheritance(settings, policies, listeners, entry, SharedCounters(workers)), options, workers
            ).run()
