"""POSTs events as lines. The signature also covers a timestamp, so that a receiver can refuse replays."""

import hmac
import time
from collections.abc import Sequence

from outgate.audit.events import Event
from outgate.audit.formats import Format, render
from outgate.audit.sinks.http import PostingTransport
from outgate.audit.sinks.transport import Rejected


class NdjsonTransport(PostingTransport):
    def _post(self, events: Sequence[Event]) -> list[Rejected]:
        format = self._settings.format
        body = b"".join(render(event, format) + b"\n" for event in events)
        headers = {
            "content-type": "text/plain; charset=utf-8" if format == Format.CEF else "application/x-ndjson"
        }
        if self._settings.hmac:
            now = str(int(time.time()))
            key = self._settings.hmac.encode(errors="surrogateescape")
            signature = hmac.digest(key, f"{now}.".encode() + body, "sha256").hex()
            headers |= {"x-outgate-timestamp": now, "x-outgate-signature": f"sha256={signature}"}
        reply = self._client.post(body, headers)
        if not reply.ok:
            raise self._failure(reply, refusing=(400, 413, 422))
        return []
