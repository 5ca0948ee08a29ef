"""Reads the server name (SNI) from a TLS ClientHello, strictly, as its bytes arrive.

An origin might parse a malformed ClientHello differently, which would allow domain fronting. So every length
must fit exactly, and a second name or a second server_name extension is an error.
"""

import struct

MAX_CLIENT_HELLO = 32 * 1024
HANDSHAKE_RECORD = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_EXTENSION = struct.Struct("!HH")  # its type and length
_PAST_THE_END = "a length in it runs past its end"


class BadClientHello(ValueError):
    pass


class ClientHelloReader:
    def __init__(self) -> None:
        self.server_name: str | None = None
        self._message = bytearray()
        self._offset = 0

    def read(self, received: bytes | bytearray) -> bool:
        """Return whether the bytes `received` so far hold a whole ClientHello, which may span many
        records.
        """
        while len(received) >= self._offset + 5:
            start = self._offset + 5
            size = int.from_bytes(received[start - 2 : start])
            if received[self._offset] != HANDSHAKE_RECORD or received[self._offset + 1] != 3 or not size:
                raise BadClientHello("a record is not part of a TLS handshake")
            if start + size > MAX_CLIENT_HELLO:
                raise BadClientHello(f"it is longer than {MAX_CLIENT_HELLO} bytes")
            if len(received) < start + size:
                return False
            self._message += received[start : start + size]
            self._offset = start + size
            if len(self._message) >= 4 and len(self._message) >= 4 + int.from_bytes(self._message[1:4]):
                self.server_name = _server_name(bytes(self._message))
                return True
        return False


def _server_name(message: bytes) -> str | None:
    if message[0] != _CLIENT_HELLO or _after(message, 1, 3) != len(message):
        raise BadClientHello("the first record holds something other than one ClientHello")
    at = 4 + 2 + 32  # header, version, random
    for width in (1, 2, 1):  # session id, cipher suites, compression methods
        at = _after(message, at, width)
    if at == len(message):
        return None
    if _after(message, at, 2) != len(message):
        raise BadClientHello("bytes follow its extensions")
    names = []
    at, last = at + 2, len(message)
    while at + 4 <= last:
        kind, length = _EXTENSION.unpack_from(message, at)
        at += 4 + length
        if kind == _SERVER_NAME and at <= last:
            names.append(_only_name(message[at - length : at]))
    if at != last:
        raise BadClientHello(_PAST_THE_END)
    if len(names) > 1:
        raise BadClientHello("it names more than one server")
    return names[0] if names else None


def _only_name(extension: bytes) -> str:
    if not _after(extension, 0, 2) == _after(extension, 3, 2) == len(extension) or extension[2] != 0:
        raise BadClientHello("it does not name exactly one server")
    if not extension[5:].isascii():
        raise BadClientHello("its server name is not ASCII")
    return extension[5:].decode()


def _after(data: bytes, at: int, width: int) -> int:
    """Return the end of a field that starts at `at` with a length prefix of `width` bytes."""
    end = at + width + int.from_bytes(data[at : at + width])
    if end > len(data):
        raise BadClientHello(_PAST_THE_END)
    return end
