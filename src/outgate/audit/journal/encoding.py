"""Encodes an event as a line of the journal, and decodes it.

A line is one JSON object in printable ASCII and a newline, which stops log injection and terminal escape
injection. Encoding never fails: a field that is too long is truncated and named in the event's `cut`.
"""

import json
import math
from collections.abc import Mapping
from hashlib import sha256
from itertools import islice

import orjson

from outgate.audit.events import FORMAT_VERSION, Event
from outgate.base.errors import OutgateError

MAX_FIELD = 2048  # characters
MAX_LINE = 2 << 20  # bytes; more than _MAX_FIELDS fields can fill at 12 bytes a character
NO_PREVIOUS_LINE = "0" * 64

_MAX_FIELDS = 64
_MAX_NAME = 64
_MAX_DEPTH = 4
_ITEM_COST = 8  # what each list or mapping item costs of MAX_FIELD, besides its text
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATACLASS
_REQUIRED_TEXTS = ("stream", "time", "kind", "id", "prev")


def line_hash(line: bytes) -> str:
    """Return the hash that the next line stores in `prev`."""
    return sha256(line).hexdigest()


def encode(event: Event) -> bytes:
    """Return the line to store for an event, with oversized fields truncated."""
    try:
        line = orjson.dumps(event, str, _OPTIONS)
        if len(line) <= MAX_FIELD and _is_printable(line):
            return line
    except orjson.JSONEncodeError:  # a lone surrogate, a huge integer, deep nesting
        pass
    return dump(_bounded(event))


def dump(event: Event) -> bytes:
    """Return the line for an event that holds only JSON values, without truncating anything."""
    line = orjson.dumps(event, option=_OPTIONS)
    return line if _is_printable(line) else json.dumps(event, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Event | None:
    """Return the event in a line, or None if the line is damaged."""
    try:
        event = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    if type(event) is not dict or type(version := event.get("v")) is not int:
        return None
    if version > FORMAT_VERSION:
        raise OutgateError(
            f"The journal holds format version {version}, and this Outgate reads only version "
            f"{FORMAT_VERSION}; upgrade Outgate to read it."
        )
    if version < 1 or type(event.get("seq")) is not int or "session" not in event:
        return None
    for name in _REQUIRED_TEXTS:
        if type(event.get(name)) is not str:
            return None
    return event


def _is_printable(line: bytes) -> bool:
    # orjson escapes C0 controls, but not DEL, C1 controls, U+2028 or bidi overrides.
    return line.isascii() and 0x7F not in line


def _bounded(event: Event) -> Event:
    bounded: Event = {}
    cut: list[str] = []
    for key, value in islice(event.items(), _MAX_FIELDS):
        name = _text(key)[:_MAX_NAME]
        field = _Field()
        bounded[name] = field.fit(value, _MAX_DEPTH)
        if field.cut:
            cut.append(name)
    if len(event) > _MAX_FIELDS:
        cut.append("*")
    if cut:
        bounded["cut"] = cut
    return bounded


class _Field:
    """Copies one value as plain JSON values, up to the size bound of a field."""

    def __init__(self) -> None:
        self.remaining = MAX_FIELD
        self.cut = False

    def fit(self, value: object, depth: int) -> object:
        if value is None or (isinstance(value, int) and -(2**63) <= value < 2**64):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None
        if not isinstance(value, Mapping | list | tuple):
            return self._fit_text(value)
        fitted = []
        for key, item in value.items() if isinstance(value, Mapping) else (("", item) for item in value):
            self.remaining -= _ITEM_COST
            if self.remaining <= 0 or depth == 0:
                self.cut = True
                break
            fitted.append((self._fit_text(key), self.fit(item, depth - 1)))
        return dict(fitted) if isinstance(value, Mapping) else [item for _, item in fitted]

    def _fit_text(self, value: object) -> str:
        text = _text(value)
        if len(text) > self.remaining:
            text = text[: max(self.remaining - 3, 0)] + "..."
            self.cut = True
        self.remaining -= len(text)
        return text


def _text(value: object) -> str:
    try:
        text = str(value)
    except Exception:  # such as an integer with too many digits
        text = f"<{type(value).__name__}>"
    # Strict JSON parsers reject a lone surrogate even when it is escaped, so write it as plain text.
    return text[: MAX_FIELD + 1].encode(errors="backslashreplace").decode()
