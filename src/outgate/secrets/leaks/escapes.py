"""Undoes percent and JSON escapes and line wrapping, so that one literal stands for every such spelling.

The result is only for searching. White space and backslashes are dropped, from the data and the values alike.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

_DROPPED = b"\\\r\n\t "
_HEX = b"0123456789abcdefABCDEF"
_BYTES = {bytes((a, b)): bytes.fromhex(f"{a:c}{b:c}") for a in _HEX for b in _HEX}
_PERCENT = re.compile(rb"%(?:25)?([0-9a-fA-F]{2})")  # also a URL inside a URL
_NUMERIC = re.compile(rb"\\(?:u00(?=[0-7])|x)([0-9a-fA-F]{2})")
_WHITE = re.compile(rb"\\[nrt]")
_LONGEST_ESCAPE = 6


def _replaced(escape: re.Pattern[bytes], data: bytes) -> bytes:
    parts = escape.split(data)
    parts[1::2] = map(_BYTES.__getitem__, parts[1::2])
    return b"".join(parts)


def _without_percent(data: bytes) -> bytes:
    return _replaced(_PERCENT, data) if b"%" in data else data


def _without_numeric(data: bytes) -> bytes:
    return _replaced(_NUMERIC, data) if b"\\" in data else data


def _without_white(data: bytes) -> bytes:
    return (_WHITE.sub(b"", data) if b"\\" in data else data).translate(None, _DROPPED)


class _Pass(NamedTuple):
    undo: Callable[[bytes], bytes]
    unfinished: re.Pattern[bytes]  # the start of an escape, at the end of a piece


_PASSES = (
    _Pass(_without_percent, re.compile(rb"%(?:25)?[0-9a-fA-F]?\Z")),
    _Pass(_without_numeric, re.compile(rb"\\(?:u0?|(?:u00|x)[0-9a-fA-F]?)?\Z")),
    _Pass(_without_white, re.compile(rb"\\\Z")),
)


def unescaped(data: bytes) -> bytes:
    return _without_white(_without_numeric(_without_percent(data)))


def outcomes(value: bytes) -> set[bytes]:
    """Return every result that `unescaped` can give for a value that itself seems to contain escapes."""
    texts = {value}
    for undo, _ in _PASSES:
        texts |= set(map(undo, texts))
    return {text.translate(None, _DROPPED) for text in texts}


class Unescaper:
    """Applies `unescaped` to a stream, whose pieces may end inside an escape."""

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = [b""] * len(_PASSES)

    def feed(self, data: bytes) -> bytes:
        for index, (undo, unfinished) in enumerate(_PASSES):
            data = self._unfinished[index] + data
            found = unfinished.search(data, max(len(data) - _LONGEST_ESCAPE, 0))
            cut = found.start() if found else len(data)
            data, self._unfinished[index] = undo(data[:cut]), data[cut:]
        return data

    @property
    def rest(self) -> bytes:
        """Return the bytes that would follow if the stream ended here."""
        data = b""
        for (undo, _), unfinished in zip(_PASSES, self._unfinished, strict=True):
            data = unfinished + data
            data = data and undo(data)
        return data
