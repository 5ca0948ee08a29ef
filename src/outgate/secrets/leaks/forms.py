"""The encoded forms of a secret value that the leak guard searches for, in data and in host names."""

import base64
import html
import json
from collections.abc import Iterator
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple

from outgate.secrets.leaks.escapes import outcomes
from outgate.secrets.redaction import aligned_base64, folded, utf8

SHORTEST = 8  # a shorter form would match innocent text

_BASE64 = (ascii_uppercase + ascii_lowercase + digits + "+/").encode()
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class Form(NamedTuple):
    """One literal to search for."""

    text: bytes
    caseless: bool = False
    # In base64 the characters on either side hold the value's first and last bits, and must be among these.
    # Without them a guess that lacks those bits would match.
    before: bytes = b""
    after: bytes = b""

    def span(self, data: bytes, end: int) -> tuple[int, int] | None:
        """Return the span of the whole value if this form's text ends at `end`, or else None."""
        start = end - len(self.text)
        if start < bool(self.before) or end + bool(self.after) > len(data):
            return None
        if (data[start:end].lower() if self.caseless else data[start:end]) != self.text:
            return None
        if (self.before and data[start - 1] not in self.before) or (
            self.after and data[end] not in self.after
        ):
            return None
        return start - bool(self.before), end + bool(self.after)


def data_forms(value: str) -> set[Form]:
    """Return the forms to search for in data, both as it is and after `unescaped`."""
    raw = utf8(value)
    spellings = raw, raw.replace(b" ", b"+"), json.dumps(value)[1:-1].encode(), utf8(html.escape(value))
    texts = {raw}.union(*map(outcomes, spellings))
    forms = {*map(Form, texts), Form(raw.hex().encode(), caseless=True), *_base64_forms(raw)}
    return {form for form in forms if len(form.text) >= SHORTEST}


def host_forms(value: str) -> set[Form]:
    """Return the forms to search for in a host name after `folded`.

    DNS ignores case, and a long value must be split by dots, since a label has at most 63 characters.
    """
    raw = utf8(value)
    texts = [raw, raw.hex().encode(), *(aligned_base64(raw, shift).encode() for shift in range(3))]
    for shift in range(5):
        texts.append(base64.b32encode(bytes(shift) + raw)[(shift * 8 + 4) // 5 : (shift + len(raw)) * 8 // 5])
    return {Form(text) for text in map(folded, texts) if len(text) >= SHORTEST}


def _base64_forms(raw: bytes) -> Iterator[Form]:
    for shift in range(3):
        text = aligned_base64(raw, shift).encode()
        first, last = -shift * 8 % 6, (shift + len(raw)) * 8 % 6  # the value's bits in its neighbours
        before = _BASE64[raw[0] >> (8 - first) :: 1 << first] if first else b""
        high = (raw[-1] & ((1 << last) - 1)) << (6 - last)
        after = _BASE64[high : high + (1 << (6 - last))] if last else b""
        before, after = before + before.translate(_URL_SAFE), after + after.translate(_URL_SAFE)
        yield Form(text, False, before, after)
        yield Form(text.translate(_URL_SAFE), False, before, after)
