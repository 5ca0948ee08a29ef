"""Measures what mitmproxy's layers hold for each client, and keeps the sum within a budget."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from mitmproxy.connection import Client, ConnectionState
from mitmproxy.proxy import events
from mitmproxy.proxy.layer import Layer, NextLayer
from mitmproxy.proxy.layers import ClientTLSLayer, HttpLayer, TCPLayer, WebsocketLayer
from mitmproxy.proxy.layers.http import HttpStream
from mitmproxy.proxy.layers.http._events import ResponseData
from mitmproxy.proxy.layers.http._http1 import Http1Connection
from mitmproxy.proxy.layers.http._http2 import Http2Client, Http2Connection
from mitmproxy.proxy.tunnel import TunnelLayer
from mitmproxy.tcp import TCPMessage
from mitmproxy.websocket import WebSocketMessage

MAX_HELD_BODIES = 64 << 20
MAX_TOTAL = 256 << 20
MAX_HISTORY = 4 << 20  # of one flow's past WebSocket or TCP messages
_OVERHEAD = 4096  # charged for each message and event, so that a flood of empty ones counts too
_PIECE_OVERHEAD = 256


@dataclass
class Backlog:
    """Bytes of one direction that have been read and cannot be passed on yet."""

    size: int = 0
    needs_window: bool = False  # some wait for an HTTP/2 WINDOW_UPDATE


@dataclass
class Usage:
    up: Backlog = field(default_factory=Backlog)
    down: Backlog = field(default_factory=Backlog)
    bodies: int = 0  # held whole for addons
    unparsed: int = 0  # of a head, a chunk's size line or a ClientHello that has not ended
    message: int = 0  # of a WebSocket message that has not ended
    other: int = 0  # past messages, and what sockets have not taken

    @property
    def total(self) -> int:
        return self.up.size + self.down.size + self.bodies + self.unparsed + self.message + self.other


class Holder(Protocol):
    def measure(self) -> Usage: ...

    def cut(self, cause: str) -> None: ...


class MemoryBudget:
    """The bytes that mitmproxy holds for all clients together."""

    def __init__(self) -> None:
        self._usages: dict[Holder, Usage] = {}
        self._bodies = self._total = self._garbage = 0

    @property
    def has_room_for_bodies(self) -> bool:
        return self._bodies <= MAX_HELD_BODIES

    def update(self, holder: Holder) -> Usage:
        """Measure one client. Past the total, the client that holds most is cut, so that others go on."""
        usage = self._record(holder, holder.measure())
        if self._total > MAX_TOTAL:
            for each in list(self._usages):  # a socket drains without an event
                self._record(each, each.measure())
        while self._total > MAX_TOTAL:
            largest = max(self._usages, key=lambda each: self._usages[each].total)
            self.release(largest)
            largest.cut(f"mitmproxy holds over {MAX_TOTAL >> 20} MiB, and most of all for this client")
        return usage

    def release(self, holder: Holder) -> None:
        self._garbage += self._usages.get(holder, Usage()).total
        self._record(holder, Usage())
        del self._usages[holder]

    def _record(self, holder: Holder, usage: Usage) -> Usage:
        before, self._usages[holder] = self._usages.get(holder, Usage()), usage
        self._bodies += usage.bodies - before.bodies
        self._total += usage.total - before.total
        self._garbage += max(0, before.bodies - usage.bodies)
        if self._garbage > MAX_HELD_BODIES:
            # mitmproxy's layers are reference cycles, and the collector counts objects, not their bytes.
            self._garbage = 0
            gc.collect()
        return usage


def measure_layers(top: Layer, client: Client) -> Usage:
    """Count the buffers of `top` and all layers below it. Messages beyond a flow's history are dropped."""
    usage = Usage()
    for layer in _walk(top):
        _count_events(usage, layer._paused_event_queue, client)
        if isinstance(layer, HttpStream):
            usage.bodies += _bodies_of(layer)
        elif isinstance(layer, Http1Connection):
            if layer.state == layer.wait:  # pipelined behind a request that has no answer yet
                (usage.up if layer.conn is client else usage.down).size += len(layer.buf)
            else:
                usage.unparsed += len(layer.buf)
        elif isinstance(layer, Http2Connection):
            _count_http2(usage, layer, client)
        elif isinstance(layer, NextLayer):
            usage.unparsed += sum(len(getattr(event, "data", b"")) for event in layer.events)
        elif isinstance(layer, TunnelLayer):
            _count_events(usage, layer._event_queue, client)
            if isinstance(layer, ClientTLSLayer):
                usage.unparsed += len(layer.recv_buffer)
        elif isinstance(layer, WebsocketLayer) and layer.flow.websocket and hasattr(layer, "server_ws"):
            frames = (*layer.client_ws.frame_buf, *layer.server_ws.frame_buf)
            usage.message += sum(len(frame) + _OVERHEAD for frame in frames)
            usage.other += _trim(layer.flow.websocket.messages)
        elif isinstance(layer, TCPLayer) and layer.flow:
            usage.other += _trim(layer.flow.messages)
    return usage


def _walk(top: Layer) -> Iterator[Layer]:
    pending, seen = [top], set()
    while pending:
        if (layer := pending.pop()) in seen:
            continue
        seen.add(layer)
        yield layer
        if isinstance(layer, HttpLayer):
            pending += (*layer.streams.values(), *layer.connections.values())
        elif child := getattr(layer, "layer" if isinstance(layer, NextLayer) else "child_layer", None):
            pending.append(child)
        else:  # the top layer keeps its child only as a bound method
            pending.append(getattr(layer._handle_event, "__self__", layer))


def _count_events(usage: Usage, queue: Iterable[events.Event], client: Client) -> None:
    for event in queue:
        if isinstance(data := getattr(event, "data", None), bytes):
            down = isinstance(event, ResponseData) or getattr(event, "connection", client) is not client
            (usage.down if down else usage.up).size += len(data) + _PIECE_OVERHEAD


def _count_http2(usage: Usage, layer: Http2Connection, client: Client) -> None:
    if not layer.conn.state & ConnectionState.CAN_WRITE:
        layer.h2_conn.stream_buffers.clear()  # nothing will ever take them
        return
    backlog = usage.down if layer.conn is client else usage.up
    for pieces in layer.h2_conn.stream_buffers.values():
        backlog.size += sum(len(piece.data) + _PIECE_OVERHEAD for piece in pieces)
        backlog.needs_window |= bool(pieces)
    if isinstance(layer, Http2Client):
        for queue in layer.stream_queue.values():
            _count_events(usage, queue, client)


def _bodies_of(stream: HttpStream) -> int:
    flow = getattr(stream, "flow", None)
    messages = (flow.request, flow.response) if flow else ()
    whole = sum(len(message.raw_content or b"") for message in messages if message)
    return whole + len(stream.request_body_buf) + len(stream.response_body_buf)


def _trim(messages: list[WebSocketMessage] | list[TCPMessage]) -> int:
    """Drop the oldest messages, but never the last, which a hook may be reading. Returns the size left."""
    size = 0
    for index in reversed(range(len(messages))):
        if size > MAX_HISTORY:
            del messages[: index + 1]
            break
        size += len(messages[index].content) + _OVERHEAD
    return size
