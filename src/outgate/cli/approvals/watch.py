"""`outgate approvals watch` prompts for one request at a time.

An answer must apply to the request that the person read. A cell can withdraw one request and substitute
another, so when the displayed request ends by itself, the next is shown only after Enter. Type-ahead is
discarded.
"""

import os
import select
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import suppress

from outgate.base.errors import OutgateError
from outgate.base.text import printable
from outgate.cli.approvals.backend import Voting, card_at, checked_reason, result, seconds_of
from outgate.client.models import Approval

_LOOK_SECONDS = 0.4
_ONCE = "y = approve, n = deny, k = skip, q = quit. A reason may follow."
_LASTING = (
    "y = approve once, t 10m = also similar ones for a time, s = also similar ones for the session,\n"
    + ("n = deny, k = skip, q = quit. A reason may follow.")
)
_WORDS = {"yes": "y", "approve": "y", "no": "n", "deny": "n", "skip": "k", "quit": "q", "session": "s"}


class _Quit(Exception):
    pass


def arrivals(voting: Voting, session: str | None) -> Iterator[Approval]:
    """Yield each waiting request once, oldest first, until Ctrl-C."""
    seen: set[str] = set()
    with suppress(KeyboardInterrupt):
        while True:
            waiting = voting.approvals(session=session)
            yield from (one for one in waiting if one.id not in seen)
            seen = {one.id for one in waiting}
            time.sleep(_LOOK_SECONDS)


def prompt_loop(voting: Voting, session: str | None) -> None:
    seen: set[str] = set()
    idle = False
    with suppress(_Quit, KeyboardInterrupt):
        while True:
            waiting = voting.approvals(session=session)
            seen &= {one.id for one in waiting}
            if approval := next((one for one in waiting if one.id not in seen), None):
                seen.add(approval.id)
                idle = False
                _ask(voting, approval)
                continue
            if not idle:
                print("Waiting for requests. q quits.", flush=True)
                idle = True
            _read_line(_LOOK_SECONDS)
    print()


def _ask(voting: Voting, approval: Approval) -> None:
    print(f"\n{card_at(voting, approval)}", flush=True)
    while True:
        termios.tcflush(0, termios.TCIFLUSH)
        print(f"{_LASTING if approval.standing_covers else _ONCE}\n> ", end="", flush=True)
        while (line := _read_line(_LOOK_SECONDS)) is None:
            if (latest := voting.approval(approval.id)).state != "pending":
                _report_ended(latest)
                return
        try:
            if _answer(voting, approval.id, line):
                return
        except OutgateError as error:
            print(printable(str(error)))
            if voting.approval(approval.id).state != "pending":
                return


def _report_ended(approval: Approval) -> None:
    termios.tcflush(0, termios.TCIFLUSH)
    print(f"\n{result(approval)}\nPress Enter to go on.", flush=True)
    _read_line(None)


def _answer(voting: Voting, id: str, line: str) -> bool:
    """Act on a typed line. Return whether this person is done with the request."""
    word, rest = _split(line)
    if word == "t":
        length, _, reason = rest.partition(" ")
        ttl = seconds_of(length, "The time after t")
        print(result(voting.approve(id, reason=checked_reason(reason.strip()), ttl=ttl)))
    elif word in ("y", "s"):
        print(
            result(voting.approve(id, reason=checked_reason(rest), scope="session" if word == "s" else None))
        )
    elif word == "n":
        print(result(voting.deny(id, reason=checked_reason(rest))))
    return word in ("t", "y", "s", "n", "k")


def _split(line: str) -> tuple[str, str]:
    word, _, rest = line.strip().partition(" ")
    return _WORDS.get(word.lower(), word.lower()), rest.strip()


def _read_line(seconds: float | None) -> str | None:
    """Read a line, or return None on a timeout. Raises _Quit for q and Ctrl-D."""
    if not select.select([0], [], [], seconds)[0]:
        return None
    try:
        line = os.read(0, 4096).decode(sys.stdin.encoding, "replace")
    except OSError:  # it has hung up
        raise _Quit from None
    if not line or _split(line)[0] == "q":
        raise _Quit
    return line
