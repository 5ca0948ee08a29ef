"""Stops a gateway when one of its essential tasks fails.

A gateway without one of its background loops may no longer expire, revoke or record, and one that cannot cut
a connection goes on carrying it. So such work runs as `essential`. Its failure is logged, all traffic is
refused, and the block that runs the gateway is cancelled and raises GatewayFailed.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from outgate.base.errors import OutgateError

log = logging.getLogger(__name__)

_EXIT_SECONDS = 15


class GatewayFailed(OutgateError):
    exit_status = 1


class _ThisThread(threading.local):
    watchdog: "Watchdog | None" = None


_this_thread = _ThisThread()


class Watchdog:
    """Watches the essential work of the thread that enters it, and of the threads made for that work."""

    def __init__(self, refuse_traffic: Callable[[], None]) -> None:
        self.fault: str | None = None
        self.closing = False  # the block has ended, and a cancellation would only interrupt its cleanup
        self._refuse_traffic = refuse_traffic
        self._cancelled = False
        self._last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [GatewayFailed.exit_status])
        self._last_resort.daemon = True
        self._first = threading.Lock()

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._outer, _this_thread.watchdog = task, _this_thread.watchdog, self
        return self

    def __exit__(self, *_: object) -> None:
        _this_thread.watchdog = self._outer
        self.closing = True
        self._last_resort.cancel()
        if self._cancelled:
            self._task.uncancel()
        if self.fault:
            raise GatewayFailed(f"{self.fault} The gateway has stopped; start it again, and report the log.")

    def fail(self, fault: str) -> None:
        """Refuse all traffic and stop the gateway.

        Any thread may call this, and only the first call counts.
        """
        if self._first.acquire(blocking=False):
            self.fault = fault
            self._task.get_loop().call_soon_threadsafe(self._stop)
            with suppress(RuntimeError):  # no thread can be made
                self._last_resort.start()  # the cleanup may wait for the very work that has died

    def _stop(self) -> None:
        if not self.closing:
            self._cancelled = self._task.cancel()
        self._refuse_traffic()


@contextmanager
def essential(name: str) -> Iterator[None]:
    """Stop the gateway if the block raises. `name` is the subject of the sentence "... failed."

    Outside a gateway the exception is passed on.
    """
    try:
        yield
    except Exception:
        if (watchdog := _this_thread.watchdog) is None:
            raise
        watchdog.fail(f"{name} failed.")
        log.exception("%s failed, so all traffic is refused and the gateway stops.", name)


def essential_task(name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task whose failure stops the gateway."""

    async def run() -> None:
        with essential(name):
            try:
                await work
            except asyncio.CancelledError as error:
                if task.cancelling():
                    raise
                raise RuntimeError("Something that it awaited was cancelled.") from error

    task = asyncio.Task(run(), loop=asyncio.get_running_loop())
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before its first step
    return task


def essential_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Make a daemon thread whose failure stops the gateway. The caller starts it."""
    watchdog = _this_thread.watchdog

    def run() -> None:
        _this_thread.watchdog = watchdog
        with essential(name):
            work()

    return threading.Thread(target=run, name=name, daemon=True)
