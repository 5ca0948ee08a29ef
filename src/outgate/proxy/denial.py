"""A refusal, and how it is told to a client: status, `X-Outgate-Reason`, RFC 9209 and RFC 9457.

A refusal in the form that an AWS client shows. It would hide a problem's body, or fail to parse it.
"""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from html import escape
from http import HTTPStatus

import orjson

from outgate.policy.decision import Decision, refusal
from outgate.policy.hosts import InvalidHost
from outgate.policy.model import Reason
from outgate.proxy.http.messages import BadMessage, Field
from outgate.sessions.limits.meters import OverLimit

log = logging.getLogger(__name__)

type Fields = dict[str, object]
type Reply = tuple[int, str, bytes]  # status, content type and body


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    proxy_error: str  # from RFC 9209's registry
    retry: bool = False
    retry_after: int | None = None  # seconds


_DENIED = Answer(403, "http_request_denied")
_GUARDED = Answer(403, "destination_ip_prohibited")
_UNDECIDED = Answer(503, "proxy_internal_error", retry=True)
_ANSWERS = {
    Reason.INVALID_REQUEST: Answer(400, "http_request_error"),
    Reason.PRIVATE_ADDRESS: _GUARDED,
    Reason.METADATA_ADDRESS: _GUARDED,
    Reason.REDIRECT_BLOCKED: _GUARDED,
    Reason.RATE_LIMITED: Answer(429, "http_request_denied", retry=True, retry_after=1),
    Reason.NO_SESSION: Answer(407, "http_request_denied"),
    Reason.AUDIT_UNAVAILABLE: _UNDECIDED,
    Reason.STORE_UNAVAILABLE: _UNDECIDED,
    Reason.SECRET_UNAVAILABLE: _UNDECIDED,
    Reason.INTERNAL_ERROR: _UNDECIDED,
}
_SUBJECT = ("host", "port", "method", "path")


class Refusal(Exception):
    """Why traffic stops. `event` and `subject` are set once it is in the journal."""

    def __init__(self, decision: Decision, answer: Answer | None = None, reply: Reply | None = None) -> None:
        super().__init__(decision.detail)
        self.decision = decision
        self.answer = answer or _ANSWERS.get(decision.reason, _DENIED)
        self.reply = reply  # for a client that would not show a problem
        self.address: str | None = None  # that the guard refused; for the journal, never for the client
        self.event: str | None = None
        self.subject: Mapping[str, object] = {}

    @classmethod
    def because(cls, reason: Reason, detail: str) -> "Refusal":
        return cls(refusal(reason, detail))

    @classmethod
    def upstream(cls, detail: str, proxy_error: str) -> "Refusal":
        status = 504 if proxy_error.endswith("timeout") else 502
        retry = proxy_error != "tls_certificate_error"
        return cls(refusal(Reason.UPSTREAM_ERROR, detail), Answer(status, proxy_error, retry))

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """The one place where errors become refusals. One that nobody foresaw is a denial too."""
        if isinstance(error, Refusal):
            return error.with_traceback(None)  # which would make a cycle with the frame that keeps it
        if isinstance(error, OverLimit):
            over = cls(error.decision)
            if error.wait is not None:
                over.answer = replace(over.answer, retry_after=max(math.ceil(error.wait), 1))
            return over
        if isinstance(error, InvalidHost):
            return cls.because(Reason.INVALID_HOST, f"The host is invalid: {error}.")
        if isinstance(error, BadMessage):
            return cls.because(Reason.INVALID_REQUEST, f"The request is invalid: {error}.")
        log.error("Traffic was refused because of a fault in the gateway.", exc_info=error)
        return cls.because(Reason.INTERNAL_ERROR, "The gateway failed while handling this; see its log.")

    @property
    def status(self) -> int:
        return self.reply[0] if self.reply else self.answer.status

    def phrase(self) -> bytes:
        """The status line's text. It names the reason, since clients hide the body of a refused CONNECT."""
        return f"{HTTPStatus(self.status).phrase} (outgate: {self.decision.reason})".encode()

    def body(self) -> bytes:
        if self.reply:
            return self.reply[2]
        problem = {
            "type": f"urn:outgate:reason:{self.decision.reason}",
            "title": "Refused by the egress gateway",
            "status": self.answer.status,
            "detail": self.decision.detail.encode(errors="backslashreplace").decode(),
            "reason": self.decision.reason,
            **{name: self.subject[name] for name in _SUBJECT if self.subject.get(name) is not None},
            "retry": self.answer.retry,
            "event": self.event,
        }
        return orjson.dumps(problem, option=orjson.OPT_APPEND_NEWLINE)

    def headers(self, body: bytes) -> list[tuple[bytes, bytes]]:
        # Only our own constants go into a header; whatever a client sent stays in the JSON body.
        reason = self.decision.reason.encode()
        headers = [
            (b"X-Outgate-Reason", reason),
            (
                b"Proxy-Status",
                b'outgate; error=%s; details="%s"' % (self.answer.proxy_error.encode(), reason),
            ),
            (b"Content-Type", self.reply[1].encode() if self.reply else b"application/problem+json"),
            (b"Content-Length", b"%d" % len(body)),
            (b"Cache-Control", b"no-store"),
            (b"X-Content-Type-Options", b"nosniff"),
        ]
        if self.answer.retry_after is not None:
            headers.append((b"Retry-After", b"%d" % self.answer.retry_after))
        if self.answer.status == 407:
            headers.append((b"Proxy-Authenticate", b'Basic realm="outgate"'))
        return headers

    def closing_response(self) -> bytes:
        """The whole HTTP/1.1 response, for a connection that ends with it."""
        body = self.body()
        lines = [b"HTTP/1.1 %d %s" % (self.status, self.phrase())]
        lines += [b"%s: %s" % header for header in self.headers(body)]
        return b"\r\n".join([*lines, b"Connection: close", b"", body])


_SERVICE = re.compile(rb"AWS4-HMAC-SHA256 Credential=[^/]*/\d{8}/[^/]*/([a-z0-9-]+)/aws4_request")
_FORM = b"application/x-www-form-urlencoded"
_WRAPPED = "<ErrorResponse>{}</ErrorResponse>"
_XML = {
    b"s3": "{}",
    b"ec2": "<Response><Errors>{}</Errors></Response>",
    b"route53": _WRAPPED,
    b"cloudfront": _WRAPPED,
}


def reply(fields: tuple[Field, ...], refusal: Refusal) -> Reply | None:
    """`fields` are the request's as they came. None unless an AWS client signed it."""
    headers = {name.lower(): value for name, value in fields}
    if not (signed := _SERVICE.match(headers.get(b"authorization", b""))):
        return None
    status, code = refusal.answer.status, refusal.decision.reason.value
    detail = refusal.decision.detail.encode(errors="backslashreplace").decode()
    message = f"Refused by the egress gateway: {detail}"
    if headers.get(b"smithy-protocol") == b"rpc-v2-cbor":
        texts = (text.encode() for text in ("__type", code, "message", message))
        # A map of two pairs, each text with a length of four bytes (RFC 8949).
        return status, "application/cbor", b"\xa2" + b"".join(b"\x7a" + len(t).to_bytes(4) + t for t in texts)
    queried = headers.get(b"content-type", b"").startswith(_FORM)
    if envelope := _XML.get(signed[1].partition(b"-")[0], _WRAPPED if queried else None):
        error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        return status, "text/xml", envelope.format(error).encode()
    return status, "application/json", orjson.dumps({"__type": code, "code": code, "message": message})
