"""What a step may do to a response on its way to the client. `RequestContext.filter_response` adds one."""

from outgate.proxy.http.messages import Field, HttpResponse


class ResponseFilter:
    """A filter that changes nothing, for subclasses to override. An exception in one cuts the response."""

    keeps_length = False  # it gives out as many bytes as it takes, so a Content-Length stays true
    decoded = True  # read after `head`; if no filter that wants the body has it, the body keeps its coding

    def head(self, response: HttpResponse) -> None:
        """Edit the status line or the headers, or raise a Refusal. Also called for each 1xx."""

    def wants_body(self, response: HttpResponse) -> bool:
        """Return whether to filter the body that follows `head`, or after a 101 the origin's messages."""
        return False

    def body(self, data: bytes) -> bytes:
        """Filter decoded bytes. It may hold some back, which delays them until the origin sends more."""
        return data

    def end(self) -> bytes:
        """Return what was held back. On a WebSocket this is called at the end of each message."""
        return b""

    def trailers(self, fields: tuple[Field, ...]) -> tuple[Field, ...]:
        """Filter the trailers. This is called whether or not the filter wants the body."""
        return fields

    def control(self, payload: bytes) -> bytes:
        """Filter the payload of a WebSocket's ping, pong or close, which may come inside a message."""
        return payload


class Chain(ResponseFilter):
    """The filters that want a body, each fed by the one before."""

    def __init__(self, filters: tuple[ResponseFilter, ...]) -> None:
        self._filters = filters

    def body(self, data: bytes) -> bytes:
        for filter in self._filters:
            data = filter.body(data)
        return data

    def end(self) -> bytes:
        data = b""
        for filter in self._filters:
            data = (filter.body(data) if data else b"") + filter.end()
        return data

    def control(self, payload: bytes) -> bytes:
        for filter in self._filters:
            payload = filter.control(payload)
        return payload
