"""Sends events to Splunk's HTTP Event Collector.

It answers 400 both to a bad event and to a wrong index, token or channel. Only `code` tells them apart.
"""

import uuid
from collections.abc import Sequence
from datetime import datetime

import orjson

from outgate.audit.events import Event
from outgate.audit.formats import Format, render
from outgate.audit.sinks.http import PostingTransport, Refused
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.transport import Rejected

_BAD_EVENT_CODES = (6, 12, 13, 15)  # invalid format, no event, blank event, bad indexed fields
_MAX_BODY_BYTES = 1_000_000


class SplunkTransport(PostingTransport):
    def __init__(self, settings: SinkSettings) -> None:
        super().__init__(settings)
        # A token with indexer acknowledgement switched on refuses requests without a channel.
        self._headers = {"content-type": "application/json", "x-splunk-request-channel": str(uuid.uuid4())}
        self._metadata = {
            "source": settings.source,
            "sourcetype": settings.sourcetype or f"outgate:{settings.format}",
            **({"index": settings.index} if settings.index else {}),
        }

    def _post(self, events: Sequence[Event]) -> list[Rejected]:
        body = b"\n".join(map(self._envelope, events))
        if len(body) >= _MAX_BODY_BYTES and len(events) > 1:
            raise Refused("the batch is too large")
        reply = self._client.post(body, self._headers)
        answer = reply.json()
        if reply.ok and "code" in answer:
            return []
        if reply.ok:  # a login page, for example
            raise self._failure(reply, (), "but not as an event collector does; check `url`")
        if reply.status == 400 and answer.get("code") in _BAD_EVENT_CODES:
            at = answer.get("invalid-event-number")
            raise Refused(self._client.cause(reply, answer.get("text")), at if isinstance(at, int) else None)
        raise self._failure(reply, (413,), answer.get("text"))

    def _envelope(self, event: Event) -> bytes:
        line = render(event, self._settings.format)
        envelope: dict[str, object] = {**self._metadata}
        try:
            envelope["time"] = round(datetime.fromisoformat(event["time"]).timestamp(), 3)
        except ValueError:
            envelope["time"] = 0
        if machine := event.get("machine"):
            envelope["host"] = str(machine).encode(errors="replace").decode()
        envelope["event"] = line.decode() if self._settings.format == Format.CEF else orjson.Fragment(line)
        return orjson.dumps(envelope)
