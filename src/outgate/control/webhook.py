"""Announces each request for approval to a chat's incoming webhook, which has no say in any decision.

A thread does the posting, so a slow receiver delays only other announcements. Receivers read `text` in
different markup dialects, and most turn a bare name or URL into a link. So any text that a cell chose is put
in a code span, and is escaped so that it does nothing even outside one.
"""

import logging
import queue
import re
import threading
from collections.abc import Callable
from urllib.parse import quote

import orjson

from outgate.audit.sinks.http import WebClient
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.transport import TryLater
from outgate.base.text import destination
from outgate.sessions.approvals.records import Approval

_LONGEST = 300
_ACTIVE = re.compile(r"[^\w ,.:;/=?'\"%+-]|(?<![^\W_])_|_(?![^\W_])|(?<=/)/")
_JOINING = re.compile(r"[.:](?=\S)")  # makes a name, a URL or an emoji


def message(approval: Approval) -> dict[str, object]:
    where = destination(approval.host, approval.port)
    # Apart and whole, or a long method would push out the end of the name, which says whose it is.
    target = f"{_inert(approval.method or 'CONNECT')} {_inert(where, 3 * len(where))}"
    lines = [
        f"Outgate: a request waits for approval: {target}",
        *([f"Path: {_inert(approval.path)}"] if approval.path else []),
        f"Session {approval.session}, score {approval.score}, cause {_inert(', '.join(approval.causes))}",
        *(f"{_inert(name)}: {_inert(value)}" for name, value in approval.facts.items()),
    ]
    if approval.secret:
        lines.append(f"With the secret {_inert(approval.secret)}")
    if approval.body_size:
        fields = f", fields {_inert(', '.join(approval.body_fields))}" if approval.body_fields else ""
        lines.append(f"Body: {approval.body_size} bytes, SHA-256 {approval.body_sha256}{fields}")
    if approval.intent:
        lines.append(f"The agent says (untrusted): {_inert(approval.intent)}")
    if approval.approvers > 1:
        lines.append(f"It is irreversible, and needs {approval.approvers} different approvers.")
    seconds = round(approval.expires_at - approval.asked_at)
    lines.append(f"Decide within {seconds} s: `outgate approvals approve {approval.id}`, or `deny`.")
    return {
        "text": "\n".join(lines),
        "link_names": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "approval": {  # for programs, which can read the rest from the API
            "version": 1,
            "id": approval.id,
            "session": approval.session,
            "host": approval.host,
            "port": approval.port,
            "score": approval.score,
            "approvers": approval.approvers,
        },
    }


def _inert(text: str, longest: int = _LONGEST) -> str:
    spelled = _ACTIVE.sub(lambda found: _escaped(found[0]), text)
    cut = " (cut)" if len(spelled) > longest else ""
    return "`" + _JOINING.sub(r"[\g<0>]", spelled[:longest]) + "`" + cut


def _escaped(character: str) -> str:
    return f"%{ord(character):02X}" if character.isascii() else quote(character, errors="replace")


log = logging.getLogger(__name__)

PAUSES = (0.5, 2.0, 8.0)  # before each retry
_LONGEST_PAUSE = 30
_BACKLOG = 1024
_JSON = {"content-type": "application/json"}


class Webhook:
    def __init__(self, settings: SinkSettings, waits: Callable[[str], bool]) -> None:
        self._client = WebClient(settings)
        self._waits = waits
        self._queue: queue.Queue[Approval | None] = queue.Queue()
        self._closing = threading.Event()
        self._failing = False
        threading.Thread(target=self._run, name="approval-webhook", daemon=True).start()

    def announce(self, approval: Approval) -> None:
        if self._queue.qsize() < _BACKLOG:
            self._queue.put(approval)

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)

    def _run(self) -> None:
        while (approval := self._queue.get()) is not None:
            try:
                fault = self._deliver(approval)
            except Exception as error:  # its text might hold the URL
                fault = f"it failed with {type(error).__name__}"
            if fault and not self._failing:
                log.warning("The approvals webhook is not announcing requests: %s.", fault)
            self._failing = bool(fault) or (self._failing and fault is None)
        self._client.close()

    def _deliver(self, approval: Approval) -> str | None:
        """Post one announcement.

        Return "" if it arrived, the last fault if not, or None if it was never tried.
        """
        fault, body = None, orjson.dumps(message(approval))
        for pause in (*PAUSES, None):
            # A cell that keeps asking and leaving must not delay the announcements of requests that wait.
            if not self._waits(approval.id) and (fault or not self._queue.empty()):
                break
            try:
                reply = self._client.post(body, _JSON)
            except TryLater as error:
                fault, asked = error.cause, None
            else:
                if reply.ok:
                    return ""
                fault, asked = f"it answered {reply.status}", reply.retry_after
                if reply.status < 500 and reply.status not in (408, 429):
                    return f"{fault}; check its URL"
            if pause is None or self._closing.wait(min(max(pause, asked or 0), _LONGEST_PAUSE)):
                break
        return fault
