"""One set of watched sockets under the event loop, shared by tunnels and by connections that are opening.

The loop's own watchers cost several system calls for each wait. They also stop for good at a socket's first
error, which would lose the bytes that a peer sent just before it reset.
"""

import asyncio
import select
import selectors
import socket
from collections.abc import Callable, Collection
from typing import Any

READ, WRITE = select.POLLIN, select.POLLOUT  # epoll's are the same
_EVENTS_PER_TURN = 256

type _First = asyncio.Future[socket.socket | None]


class Poller:
    def __init__(self) -> None:
        self._kernel = select.epoll() if hasattr(select, "epoll") else Portable()
        self._watchers: dict[int, tuple[Callable[[Any, int], None], Any]] = {}
        self.loop = asyncio.get_running_loop()
        self.loop.add_reader(self._kernel.fileno(), self._dispatch)

    def close(self) -> None:
        self.loop.remove_reader(self._kernel.fileno())
        self._kernel.close()

    def watch[T](self, descriptor: int, events: int, ready: Callable[[T, int], None], subject: T) -> None:
        """`ready` must not raise. After an error or a hang-up it is told of both READ and WRITE."""
        if descriptor in self._watchers:
            self._kernel.modify(descriptor, events)
        else:
            self._kernel.register(descriptor, events)
        self._watchers[descriptor] = ready, subject

    def forget(self, descriptor: int) -> None:
        """Stop watching a socket. Call this before the socket is closed."""
        if self._watchers.pop(descriptor, None):
            self._kernel.unregister(descriptor)

    async def first_ready(
        self, socks: Collection[socket.socket], seconds: float, *, to_write: bool = False
    ) -> socket.socket | None:
        """Wait until one of the sockets is ready, with fewer system calls than the loop's own watchers."""
        first: _First = self.loop.create_future()
        timer = self.loop.call_later(seconds, _settle, (first, None), 0)
        try:
            for sock in socks:
                self.watch(sock.fileno(), WRITE if to_write else READ, _settle, (first, sock))
            return await first
        finally:
            timer.cancel()
            for sock in socks:
                self.forget(sock.fileno())

    def _dispatch(self) -> None:
        for descriptor, events in self._kernel.poll(0, _EVENTS_PER_TURN):
            if watcher := self._watchers.get(descriptor):  # an earlier one may have closed it
                ready, subject = watcher
                ready(subject, READ | WRITE if events > READ | WRITE else events)


def _settle(wait: tuple[_First, socket.socket | None], _: int) -> None:
    first, sock = wait
    if not first.done():
        first.set_result(sock)


class Portable:
    """The part of epoll that the poller needs, on a system that has kqueue instead."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno, self.close = self._selector.fileno, self._selector.close
        self.unregister = self._selector.unregister

    def register(self, descriptor: int, events: int) -> None:
        self._selector.register(descriptor, _TO_SELECTOR[events])

    def modify(self, descriptor: int, events: int) -> None:
        self._selector.modify(descriptor, _TO_SELECTOR[events])

    def poll(self, seconds: float, most: int) -> list[tuple[int, int]]:
        return [(key.fd, _FROM_SELECTOR[events]) for key, events in self._selector.select(seconds) if events]


_TO_SELECTOR = {
    READ: selectors.EVENT_READ,
    WRITE: selectors.EVENT_WRITE,
    READ | WRITE: selectors.EVENT_READ | selectors.EVENT_WRITE,
}
_FROM_SELECTOR = {theirs: ours for ours, theirs in _TO_SELECTOR.items()}
