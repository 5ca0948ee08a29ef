"""TLS ClientHellos built byte by byte: valid ones, and ambiguous ones that parsers could disagree on."""

import contextlib
import ssl

from outgate.proxy.client.client_hello import MAX_CLIENT_HELLO


def sized(width, data):
    return len(data).to_bytes(width) + data


def extension(kind, data):
    return kind.to_bytes(2) + sized(2, data)


def sni(*names, kind=b"\0"):
    return extension(0, sized(2, b"".join(kind + sized(2, name) for name in names)))


def message(*extensions, tail=b""):
    start = b"\3\3" + bytes(32) + sized(1, b"") + sized(2, b"\x13\1") + sized(1, b"\0")
    return b"\1" + sized(3, start + (sized(2, b"".join(extensions)) if extensions else b"") + tail)


def records(data, size=1 << 14):
    return b"".join(b"\x16\3\1" + sized(2, data[at : at + size]) for at in range(0, len(data), size))


def hello(*extensions):
    return records(message(*extensions))


DECOY_ECH = extension(0xFE0D, b"\0\0\1\0\1\7" + sized(2, bytes(32)) + sized(2, sni(b"canary.test")))
NAMED = sni(b"origin.test")


def real_hello(name):
    outgoing = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name)
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


BAD = {
    "two extensions": hello(NAMED, sni(b"canary.test")),
    "the same name twice": hello(NAMED, NAMED),
    "two names in one extension": hello(sni(b"origin.test", b"canary.test")),
    "an empty list": hello(sni()),
    "an empty extension": hello(extension(0, b"")),
    "another kind of name": hello(sni(b"origin.test", kind=b"\1")),
    "a name that is not ASCII": hello(sni("örigin.test".encode())),
    "bytes after the name": hello(extension(0, NAMED[4:] + b"x")),
    "a name after the extensions": records(message(NAMED, tail=sni(b"canary.test"))),
    "a second hello in the record": records(message(NAMED) + message(sni(b"canary.test"))),
    "a cut extension": hello(NAMED, b"\0"),
    "another message": records(b"\2" + message(NAMED)[1:]),
    "an empty record": b"\x16\3\1\0\0" + hello(NAMED),
    "an alert between records": records(message(NAMED)[:9]) + b"\x15\3\3\0\2\1\0",
    "too long": hello(NAMED, extension(21, bytes(MAX_CLIENT_HELLO))),
}
