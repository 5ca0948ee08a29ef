"""Prints a notice that a request waits for approval, in the terminal of `serve` or of a cell's supervisor.

A cell can print the same words, so a notice only refers the reader to `outgate approvals watch`, which shows
what is really asked.
"""

import logging
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outgate.base import cell_protocol
from outgate.base.state_dir import StateDir
from outgate.base.text import destination, printable
from outgate.sessions.approvals import Approvals
from outgate.sessions.approvals.records import Approval
from outgate.sessions.session import Session

log = logging.getLogger(__name__)

_QUIET_SECONDS = 10


def notice(approval: Approval, state: StateDir) -> str:
    flag = "" if state == StateDir.locate(None) else f" --state-dir {shlex.quote(str(state.path))}"
    what = f"{approval.method or 'A connection to'} {destination(approval.host, approval.port)}"
    return printable(
        f"{what} waits up to {approval.expires_at - approval.asked_at:.0f} s for approval ({approval.id}); "
        f"in another terminal, run `outgate approvals watch{flag}`."
    )


class LogNotices:
    """Logs at most one notice in ten seconds, so that no client can fill the log."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._quiet_until = 0.0

    def __call__(self, approval: Approval) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            log.info("%s", notice(approval, self._state))


@contextmanager
def notifying_supervisor(
    link: socket.socket, approvals: Approvals, session: Session, state: StateDir
) -> Iterator[None]:
    """Send the session's notices over `link`, which must be non-blocking and carry no partial message
    meanwhile.
    """

    def notify(approval: Approval) -> None:
        if approval.session == session.id:
            with suppress(OSError):  # a message this small is sent whole, or not at all
                link.send(cell_protocol.encode("notice", {"text": notice(approval, state)}))

    approvals.listeners.append(notify)
    try:
        yield
    finally:
        approvals.listeners.remove(notify)
