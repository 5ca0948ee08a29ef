"""The forms in which an origin may say a value back, and where they are in some bytes.

Encoders escape either every character or only some punctuation. So a form is a text whose letters and digits
stand for themselves, and whose other characters may each be spelled in several ways. Its longest run of
letters and digits is looked for first, which is fast, and only then the whole of it.
"""

import base64
import re
from collections.abc import Iterator
from functools import cached_property
from string import ascii_letters, digits

SHORTEST = 4  # anything shorter is in all honest text
_OPENING = 2  # the bytes of a form that bear on what is held back
REACH_STEP = 256
_PLAIN = frozenset(ascii_letters + digits)
_TOKEN_BYTES = (ascii_letters + digits + "-._~+/=" + "%\\&#; ").encode()  # and those of escapes
_LINE_BYTES = bytes(byte for byte in range(256) if byte not in b"\r\n")
_NAMED = {
    '"': ('\\"', "&quot;"),
    "'": ("\\'", "&apos;", "&#039;"),
    "\\": ("\\\\",),
    "/": ("\\/",),
    "\t": ("\\t",),
    " ": ("+",),
    "&": ("&amp;",),
    "<": ("&lt;",),
    ">": ("&gt;",),
}
_URL_SAFE = {"+": "-", "/": "_"}
_BYTE_ESCAPES = ("{:02x}", "{:02X}", "%{:02x}", "%{:02X}", "\\x{:02x}", "\\u{:04x}", "\\u{:04X}")


class _Form:
    def __init__(self, text: str, *, literal: bool = False, base64: bool = False) -> None:
        self._text, self._literal, self._base64 = text, literal, base64
        self.anchor = _bytes(text if literal else max(re.split("[^A-Za-z0-9]", text), key=len))
        self.longest = len(_bytes(text))
        if not literal:
            self.longest += sum(len(self._spellings(char)[0]) - 1 for char in text if char not in _PLAIN)
        first, second = (self._spellings(char) for char in text[:_OPENING])
        self.openings = {(one + two)[:_OPENING] for one in first for two in second}

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        choices = (b"|".join(map(re.escape, self._spellings(char))) for char in self._text)
        return re.compile(b"".join(b"(?:%s)" % choice for choice in choices))

    def _spellings(self, char: str) -> list[bytes]:
        """Longest first, so that a match takes in all of an escape."""
        if self._literal or char in _PLAIN:
            return [_bytes(char)]
        chars = (char, _URL_SAFE.get(char, char)) if self._base64 else (char,)
        return sorted({_bytes(way) for each in chars for way in _escapes(each)}, key=len, reverse=True)


class Echo:
    """Every form of the `texts`, which all give away the secret `name`."""

    def __init__(self, name: str, *texts: str) -> None:
        self.name = name
        self._forms = [form for text in texts if len(text) >= SHORTEST for form in _forms_of(text)]
        self._openings = {opening for form in self._forms for opening in form.openings}
        self._first_bytes = {opening[0] for opening in self._openings}
        longest = max((form.longest for form in self._forms), default=0)
        self.reach = (longest // REACH_STEP + 1) * REACH_STEP  # no form is this long
        whole = b"".join(map(_bytes, texts))
        self._alphabet = _LINE_BYTES if whole.translate(None, _TOKEN_BYTES) else _TOKEN_BYTES
        if whole.translate(None, _LINE_BYTES):
            self._alphabet = bytes(range(256))

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        for form in self._forms:
            if (anchor := data.find(form.anchor)) >= 0:
                start = max(anchor - form.longest, 0)
                while found := form.pattern.search(data, start):
                    yield found.span()
                    start = found.start() + 1

    def settled(self, data: bytes) -> int:
        """How many of the first bytes cannot be the start of a form that goes on in later data.

        It compares only a form's opening. If it compared more, a client that can have its guesses sent back
        would learn the value a byte at a time, from which of them are held back.
        """
        tail = data[-self.reach :]
        start = len(data) - len(tail) + len(tail.rstrip(self._alphabet))
        if start == len(data):
            return start
        found = (at for opening in self._openings if (at := data.find(opening, start)) >= 0)
        return min(found, default=len(data) - (data[-1] in self._first_bytes))


def aligned_base64(raw: bytes, shift: int) -> str:
    """The base64 of `raw` after `shift` other bytes: the characters that no other byte has a part in."""
    encoded = base64.b64encode(bytes(shift) + raw).decode()
    return encoded[(shift * 8 + 5) // 6 : (shift + len(raw)) * 8 // 6]


def _forms_of(text: str) -> Iterator[_Form]:
    raw = _bytes(text)
    yield _Form(text)
    for shift in range(3):
        yield _Form(aligned_base64(raw, shift), base64=True)
    escaped = {"".join(map(escape.format, raw)) for escape in _BYTE_ESCAPES}
    for form in escaped:
        yield _Form(form, literal=True)
    yield _Form(raw.hex(" "), literal=True)  # S3 quotes a request so when its signature is wrong


def _escapes(char: str) -> Iterator[str]:
    yield char
    yield from _NAMED.get(char, ())
    yield f"&#{ord(char)};"
    raw, units = _bytes(char), char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    for case in (str.lower, str.upper):
        for mark in ("%", "%25", "\\x"):
            yield "".join(mark + case(f"{byte:02x}") for byte in raw)
        yield "".join("\\u" + case(unit) for unit in units)
        yield f"&#x{case(f'{ord(char):x}')};"


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
