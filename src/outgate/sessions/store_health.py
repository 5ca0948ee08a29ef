"""Tracks whether this process can read its store, and refuses traffic when it cannot."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from outgate.sessions.errors import StoreUnavailable

log = logging.getLogger(__name__)

_CATCH_UP_GAP_SECONDS = 0.02
_CATCH_UP_SECONDS = 2


class StoreHealth:
    def __init__(self, sync: Callable[[], Awaitable[None]], refuse: Callable[[], None], grace: float) -> None:
        """`refuse` is called whenever `refusing` changes."""
        self.available = True
        self.refusing = False
        self._sync = sync
        self._refuse = refuse
        self._grace = grace
        self._synced_at = time.monotonic()
        self._next: asyncio.Task[None] | None = None
        self._caught_up_at = 0.0
        self._lock = asyncio.Lock()
        self._polled = False

    async def poll(self) -> None:
        self._polled = True
        try:
            try:
                await self._sync()
            except StoreUnavailable:  # retry once, since a snapshot may have been purged during the read
                await self._sync()
        except Exception as error:
            self._failed(error)
        else:
            if not self.available:
                log.warning("The session store works again.")
            self.available, self._synced_at = True, time.monotonic()
        self.review()

    def overdue(self) -> None:
        """Count the store as unavailable while a slow read goes on, since a revocation could be missed."""
        if self._polled:  # the first read precedes all traffic
            self._failed(StoreUnavailable("The session store is slow to answer."))
            self.review()

    def review(self) -> None:
        """Start or stop refusing traffic.

        Call it often, so that the grace period ends even while a poll hangs.
        """
        refusing = not self.available and time.monotonic() - self._synced_at >= self._grace
        if refusing != self.refusing:
            if refusing and self._grace:
                log.error("The grace period is over, so traffic is refused until the session store works.")
            self.refusing = refusing
            self._refuse()

    async def catch_up(self) -> None:
        """Wait for a sync that begins after this call.

        Callers share it, so bad tokens cannot flood the store.
        """
        if self.available:
            self._next = self._next or asyncio.Task(self._sync_soon(), loop=asyncio.get_running_loop())
            await asyncio.wait([self._next], timeout=_CATCH_UP_SECONDS)

    def _failed(self, error: Exception) -> None:
        if self.available:
            then = f"go on for up to {self._grace:g} s" if self._grace else "are refused"
            log.error("%s Its sessions %s.", error, then, exc_info=not isinstance(error, StoreUnavailable))
        self.available = False

    async def _sync_soon(self) -> None:
        async with self._lock:
            await asyncio.sleep(max(self._caught_up_at + _CATCH_UP_GAP_SECONDS - time.monotonic(), 0))
            self._next, self._caught_up_at = None, time.monotonic()
            with suppress(Exception):  # the next poll hits the same error and reports it
                await self._sync()
