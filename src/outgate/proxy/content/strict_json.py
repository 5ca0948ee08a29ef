"""Parses only JSON that every parser reads alike, at a bounded cost. Anything else is a BadMessage."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NoReturn

import orjson

from outgate.proxy.http.messages import BadMessage, Field, plain_name

MAX_DEPTH = 64
MAX_VALUES = 100_000

_PIECE = 256 * 1024
_STEPS = {ord("{"): 1, ord("["): 1, ord("}"): -1, ord("]"): -1, ord(","): 0}
_NOT_STRUCTURE = bytes(set(range(256)) - set(_STEPS))
_is_json = re.compile(rb'application/json(?:\s*;\s*charset=(?:utf-8|"utf-8"))?', re.IGNORECASE).fullmatch


def check_content_type(fields: tuple[Field, ...]) -> None:
    """Refuse another type or charset, under which a server would read the same bytes differently."""
    types = [value for name, value in fields if plain_name(name) == b"content-type"]
    if len(types) != 1 or not _is_json(types[0]):
        raise BadMessage("its Content-Type is not application/json in UTF-8")


def load(data: bytes, *, max_values: int = MAX_VALUES, max_depth: int = MAX_DEPTH) -> object:
    """Return the value, with each number kept as it was written, in an `orjson.Fragment`."""
    _check_size(data, max_values, max_depth)
    try:
        value = json.loads(
            data.decode(),  # given bytes, json would guess at UTF-16 and skip a byte order mark
            object_pairs_hook=_object,
            parse_int=orjson.Fragment,
            parse_float=orjson.Fragment,
            parse_constant=_no_constant,
        )
        orjson.dumps(value)  # fails on half a surrogate pair, which parsers repair in different ways
    except (ValueError, orjson.JSONEncodeError):
        raise BadMessage("its body is not one JSON value in plain UTF-8") from None
    return value


def _check_size(data: bytes, max_values: int, max_depth: int) -> None:
    structure = bytearray()
    for bare in _outside_strings(data):
        structure += bare.translate(None, _NOT_STRUCTURE)
        if len(structure) > max_values:
            raise BadMessage(f"its JSON has more than {max_values} commas and brackets")
    if max(accumulate(map(_STEPS.__getitem__, structure)), default=0) > max_depth:
        raise BadMessage(f"its JSON is nested more than {max_depth} deep")


def _outside_strings(data: bytes) -> Iterator[bytes]:
    """Yield what is outside strings, in pieces, since other threads run only between calls into C."""
    at = inside = 0
    while at < len(data):
        piece = data[at : at + _PIECE].replace(b"\\\\", b"")
        at += _PIECE + piece.endswith(b"\\")  # the escaped character is in the next piece
        parts = piece.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[inside::2])
        inside = (inside + len(parts) - 1) % 2


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise BadMessage("its JSON has the same key twice in one object")
    return members


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)
