"""The steps "response rules" and "scrub": put a response's head and its streaming body through filters.

Nothing is collected: each piece goes on as soon as the filters give it out, so events never wait here.
"""

from collections.abc import Callable

from outgate.proxy.body.websocket import Frames
from outgate.proxy.http.body_relay import Stage
from outgate.proxy.http.decoding import Decoder, decoder_for
from outgate.proxy.http.filters import Chain, ResponseFilter
from outgate.proxy.http.messages import Field, HttpResponse, plain_name

_DIGESTS = (b"content-md5", b"content-digest", b"repr-digest", b"digest", b"x-amz-checksum-", b"x-amz-crc32")


def begin(
    filters: tuple[ResponseFilter, ...], response: HttpResponse, ended: bool, reserve: Callable[[int], None]
) -> Stage | None:
    """Filter the head, and return the stage for the body. `reserve` must find memory for its decoder."""
    for filter in filters:
        filter.head(response)
    if ended:
        return None
    readers = tuple(filter for filter in filters if filter.wants_body(response))
    if response.status == 101:
        return Frames(Chain(readers)) if readers else None
    decoder = None
    if any(filter.decoded for filter in readers):
        decoder = decoder_for([v for n, v in response.headers if n.lower() == b"content-encoding"])
    if decoder is not None:
        reserve(decoder.window)
        response.remove_header(b"content-encoding")
    if decoder is not None or not all(filter.keeps_length for filter in readers):
        response.remove_header(b"content-length")
        response.headers = tuple(
            field for field in response.headers if not plain_name(field[0]).startswith(_DIGESTS)
        )
    return _Body(decoder or Decoder(), Chain(readers), filters)


class _Body:
    def __init__(self, decoder: Decoder, chain: Chain, filters: tuple[ResponseFilter, ...]) -> None:
        self._decoder = decoder
        self._chain = chain
        self._filters = filters
        self._nudged = False

    @property
    def full(self) -> bool:
        return self._decoder.busy

    def put(self, data: bytes) -> None:
        self._decoder.feed(data)
        self._nudged |= not data

    def take(self) -> bytes | None:
        piece = self._decoder.read()
        if not (piece or self._nudged):
            return piece
        self._nudged = False
        return self._chain.body(piece or b"")

    def finish(self, trailers: tuple[Field, ...]) -> tuple[bytes, tuple[Field, ...]]:
        self._decoder.finish()
        last = self._chain.end()
        for filter in self._filters:
            trailers = filter.trailers(trailers)
        return last, trailers
