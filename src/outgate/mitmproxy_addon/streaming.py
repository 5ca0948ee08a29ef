"""Decides which bodies mitmproxy holds whole for addons, and which it passes on as they come.

A body is held until it proves large, or the room for held bodies runs out. mitmproxy would send a streamed
request before its `request` hooks run, so a client could pad its way past `block_list`, interception and the
user's addons. Here those hooks run first, on the head alone.
"""

import re
from typing import cast

from mitmproxy import http
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import HttpStream
from mitmproxy.proxy.layers.http._events import (
    RequestData,
    RequestEndOfMessage,
    RequestProtocolError,
    ResponseData,
    ResponseProtocolError,
)
from mitmproxy.proxy.layers.http._hooks import HttpRequestHook, HttpResponseHeadersHook

from outgate.mitmproxy_addon.buffers import MemoryBudget

MAX_HELD_REQUEST = 16 << 20
MAX_HELD_RESPONSE = 4 << 20
_ALWAYS_HELD = 64 << 10
_ENDLESS = re.compile(r"text/event-stream|application/(grpc|x-ndjson)", re.IGNORECASE)
_READABLE = re.compile(r"text/|[^;]*(json|xml|javascript)", re.IGNORECASE)  # worth keeping for the flow view


def should_stream(response: http.Response) -> bool:
    kind, length = response.headers.get("content-type", ""), response.headers.get("content-length", "")
    if length.isdecimal():
        return int(length) > MAX_HELD_RESPONSE
    return bool(_ENDLESS.match(kind) or not _READABLE.match(kind))


def hold_if_small(message: http.Message) -> None:
    """mitmproxy reads None as False, so a later False is an addon's wish for the whole body."""
    message.stream = message.stream or None  # type: ignore[assignment]


def bound_bodies(hook: commands.StartHook, budget: MemoryBudget) -> None:
    """Take over a stream at its first hook, which comes before any of its body."""
    layer: object = hook.blocking
    if type(layer) is HttpStream:
        layer.__class__ = BoundedStream
        cast(BoundedStream, layer).budget = budget


class BoundedStream(HttpStream):
    """One request and its response, whose bodies are streamed once they are too large to hold."""

    budget: MemoryBudget
    _request_hook_ran = False

    def check_body_size(self, request: bool) -> CommandGenerator[bool]:
        if (yield from super().check_body_size(request)):
            return True
        if self.context.options.stream_large_bodies:  # the user's own threshold
            return False
        if request:
            if self._is_too_large(self.flow.request, len(self.request_body_buf), MAX_HELD_REQUEST):
                yield from self._stream_request()
        elif (response := self.flow.response) and self._is_too_large(
            response, len(self.response_body_buf), MAX_HELD_RESPONSE
        ):
            response.stream, held = True, bytes(self.response_body_buf)
            self.response_body_buf.clear()  # type: ignore[no-untyped-call]
            yield from self.start_response_stream()
            yield from self.server_state(ResponseData(self.stream_id, held))
        return False

    def state_stream_request_body(self, event: RequestData | RequestEndOfMessage) -> CommandGenerator[None]:
        for command in super().state_stream_request_body(event):
            if not (self._request_hook_ran and isinstance(command, HttpRequestHook)):
                yield command

    def state_done(self, _: events.Event) -> CommandGenerator[None]:
        """Drop the rest of an upload that has been answered."""
        yield from ()

    def handle_protocol_error(
        self, event: RequestProtocolError | ResponseProtocolError
    ) -> CommandGenerator[None]:
        """The gateway refuses an upload and hangs up. The client must still get all of that refusal."""
        if not (isinstance(event, ResponseProtocolError) and self.server_state == self.state_done):
            yield from super().handle_protocol_error(event)
        elif self.client_state == self.state_stream_request_body:
            self.client_state = self.state_done
            yield from self.flow_done()
        elif self.flow.live or self.child_layer is not None:
            yield from super().handle_protocol_error(event)

    def _is_too_large(self, message: http.Message, held: int, limit: int) -> bool:
        if not held or message.stream is not None:
            return False
        stated = message.headers.get("content-length", "")
        size = int(stated) if stated.isdecimal() else held
        return size > limit or (held > _ALWAYS_HELD and not self.budget.has_room_for_bodies)

    def _stream_request(self) -> CommandGenerator[None]:
        self.flow.request.stream = self._request_hook_ran = True
        yield HttpRequestHook(self.flow)
        held = bytes(self.request_body_buf)
        self.request_body_buf.clear()  # type: ignore[no-untyped-call]
        if (yield from self.check_killed(True)):
            return
        if self.flow.response is None:
            yield from self.start_request_stream()
            yield from self.client_state(RequestData(self.stream_id, held))
            return
        self.client_state = self.state_done
        yield HttpResponseHeadersHook(self.flow)
        if not (yield from self.check_killed(True)):
            yield from self.send_response()
