"""Tells a supervisor that its cell's session has ended, so that it closes what it holds open for the cell."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outgate import cell_protocol
from outgate.policy.decision import Decision
from outgate.policy.verdicts import Reason
from outgate.sessions.session import Session


class _Watch:
    def __init__(self, link: socket.socket, session: Session, consequence: str) -> None:
        self._link, self._session = link, session
        self._notice = {"text": f"The session has ended, so {consequence}.", "ended": True}

    def recheck(self) -> None:
        barred = self._session.barred
        if barred and barred.reason is Reason.NO_SESSION and self in self._session.idle:
            self._session.idle.discard(self)
            try:
                self._link.send(cell_protocol.encode("notice", self._notice))
            except OSError:  # a supervisor that is not told would keep its published ports open
                self.abort(barred)

    def abort(self, why: Decision) -> None:
        """End the link, which takes the cell's network with it."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)


@contextmanager
def telling_of_end(link: socket.socket, session: Session, consequence: str) -> Iterator[None]:
    session.idle.add(watch := _Watch(link, session, consequence))
    first = asyncio.get_running_loop().call_soon(watch.recheck)  # a short ttl may have run out already
    try:
        yield
    finally:
        first.cancel()
        session.idle.discard(watch)
