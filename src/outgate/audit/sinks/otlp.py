"""Sends events as OTLP/HTTP logs, in the JSON encoding, where a 64-bit integer is a string.

A partial success is never retried. It counts the rejected records without naming them, so all of that
request's events go to the dead letters; otherwise the rejected ones would be lost.
"""

import itertools
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import orjson

from outgate.audit.events import Event
from outgate.audit.formats import render, severity
from outgate.audit.sinks.http import PostingTransport, Refused
from outgate.audit.sinks.transport import Rejected

# This is indexed by syslog severity, from 0 to 7.
_SEVERITIES = (
    (21, "FATAL"),
    (19, "ERROR3"),
    (18, "ERROR2"),
    (17, "ERROR"),
    (13, "WARN"),
    (10, "INFO2"),
    (9, "INFO"),
    (5, "DEBUG"),
)
_ATTRIBUTES = {
    "log.record.uid": "id",
    "server.address": "host",
    "server.port": "port",
    "http.request.method": "method",
    "http.response.status_code": "status",
    **{f"outgate.{name}": name for name in ("stream", "seq", "kind", "session", "verdict", "reason")},
}
# OTLP forbids retrying after these statuses. Collectors answer 500 to data that they cannot pass on.
_REFUSING = (400, 413, 422, 500)


class OtlpTransport(PostingTransport):
    def _post(self, events: Sequence[Event]) -> list[Rejected]:
        resources = [
            {
                "resource": {"attributes": _attributes({"service.name": "outgate", "host.name": machine})},
                "scopeLogs": [{"scope": {"name": "outgate"}, "logRecords": list(map(self._record, group))}],
            }
            for machine, group in itertools.groupby(events, lambda event: event.get("machine"))
        ]
        body = orjson.dumps({"resourceLogs": resources})
        reply = self._client.post(body, {"content-type": "application/json"})
        answer = reply.json()
        if not reply.ok:
            raise self._failure(reply, _REFUSING, answer.get("message"))
        if reply.body.lstrip().startswith(b"<"):
            raise self._failure(reply, (), "but with a web page; check `url`")
        partial = answer.get("partialSuccess")
        if not isinstance(partial, dict) or not (count := _count(partial.get("rejectedLogRecords"))):
            return []
        cause = self._client.cause(reply, partial.get("errorMessage") or "records were rejected")
        if count >= len(events):
            raise Refused(cause)
        cause += f"; it rejected {count} of these {len(events)} events without saying which"
        return [Rejected(event, cause) for event in events]

    def _record(self, event: Event) -> dict[str, Any]:
        number, text = _SEVERITIES[severity(event)]
        return {
            "timeUnixNano": str(_nanoseconds(event["time"])),
            "observedTimeUnixNano": str(time.time_ns()),
            "severityNumber": number,
            "severityText": text,
            "body": {"stringValue": render(event, self._settings.format).decode()},
            "attributes": _attributes({key: event.get(name) for key, name in _ATTRIBUTES.items()}),
        }


def _attributes(values: dict[str, object]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in values.items() if value is not None]


def _value(value: object) -> dict[str, str]:
    if type(value) is int and abs(value) < 1 << 63:
        return {"intValue": str(value)}
    return {"stringValue": str(value).encode(errors="backslashreplace").decode()}


def _nanoseconds(text: str) -> int:
    """Convert a time to nanoseconds since 1970, or to 0, which in OTLP means unknown."""
    try:
        return max(0, round(datetime.fromisoformat(text).timestamp() * 1000)) * 1_000_000
    except ValueError:
        return 0


def _count(value: object) -> int:
    try:
        return max(0, int(str(value)))
    except ValueError:
        return 0
