"""The leak guard: its unescaping, its search, and its readers of bodies and WebSocket messages."""

import base64
import gzip
import zlib

from outgate.proxy.http.messages import BadMessage
from outgate.proxy.steps.leak_readers import BodyReader, MessageReader
from outgate.secrets.leaks.escapes import Unescaper, unescaped
from outgate.secrets.leaks.guard import LeakGuard
from tests.fuzz.target import however_split, splittings, target

_VALUE = b"tok/4Zq9+Lm7"
_GUARD = LeakGuard()
_GUARD.add("KEY", _VALUE.decode())
_HEADS = [
    (),
    ((b"content-type", b"application/x-git-receive-pack-request"),),
    ((b"content-encoding", b"aws-chunked"),),
    ((b"content-encoding", b"gzip, aws-chunked"),),
]
_ZIPPED = gzip.compress(_VALUE * 9, mtime=0)


@target(
    b"a" + _VALUE,
    b"%74ok%252F4Zq9\\u002bLm\\r\\n7%2",
    base64.encodebytes(bytes(52) + _VALUE),
    words=b"% %25 %5C \\ \\u00 \\x \\n \r\n 2f",
)
def leak_search(data):
    known = {leak for leak in _GUARD.search(data) if leak.known}
    for pieces in splittings(data):
        unescaper, stream = Unescaper(), _GUARD.stream()
        assert b"".join(map(unescaper.feed, pieces)) + unescaper.rest == unescaped(data)
        assert known <= set().union(*map(stream.feed, pieces))
    assert known or _VALUE not in data
    text = data.decode(errors="replace")
    assert not any(leak.known for leak in _GUARD.search(_GUARD.redact(text).encode()))
    return bool(known)


def _searched(make, pieces):
    streams = []

    def new_search():
        streams.append(stream := bytearray())
        return stream.extend

    reader = make(new_search)
    try:
        for piece in pieces:
            for _ in reader.read(piece):
                if sum(map(len, streams)) > 1 << 20:
                    return None
    except BadMessage:
        return None
    return streams


@target(
    b"\0--b\r\n" + _ZIPPED + b"\r\n--b--",
    b"\1PACK\x31" + zlib.compress(b"a") + b"\x32" + zlib.compress(_VALUE),
    b"\x023;chunk-signature=00\r\nabc\r\n1\r\nd\r\n0\r\nx-amz-checksum-crc32:AA==\r\n\r\n",
    b"\3%x\r\n%s\r\n0\r\n\r\n" % (len(_ZIPPED), _ZIPPED),
    words=b"\x1f\x8b\x08 \x78\x9c \r\n ;",
)
def leak_body(data):
    head, body = _HEADS[data[0] % len(_HEADS) if data else 0], data[1:]
    layers = []
    for pieces in splittings(body):
        if streams := _searched(lambda search: BodyReader(head, search), pieces):
            assert streams[0] == body
            layers.append(streams[:-1])  # what a damaged file gives before its fault depends on the pieces
    assert all(each == layers[0] for each in layers)
    return bool(layers)


@target(
    b"\x81\x82abcd\x09\x0b\x89\x81\0\0\0\0p",
    b"\x41\x83\0\0\0\0\xf2\x48\xcd\x80\x84\0\0\0\0\xc9\xc9\x07\x00",  # RFC 7692's "Hello", in two fragments
    words=b"\0\0\0\0 \xc1 \x80 \xfe \xff",
)
def leak_messages(data):
    return bool(however_split(lambda pieces: _searched(MessageReader, pieces), data))
