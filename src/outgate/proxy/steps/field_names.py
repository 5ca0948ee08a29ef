"""Lists the names of a held body's fields for the approver. No value is kept.

A list that may be incomplete ends in MORE, so that padding cannot hide a field unnoticed.
"""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import chain
from urllib.parse import unquote_plus

import orjson

from outgate.audit.redaction import Redact
from outgate.proxy.body.body_buffer import HeldBody
from outgate.proxy.http.messages import HttpRequest

MORE = "…"
_MOST = 64
_LONGEST = 100
_DEPTH = 4
_READ = 1024 * 1024
_VISITS = 10_000
_PART_HEAD = 2048

_is_form_name = re.compile(r"[\w.\-\[\]$:@ ]*").fullmatch
_find_boundary = re.compile(r'boundary=(?:"([^"]{1,70})"|([^\s;"]{1,70}))', re.IGNORECASE).search
_BOUNDARIES = re.compile(r"boundary[\s*\d]*=", re.IGNORECASE)
_PART_NAMES = re.compile(rb"(?<!file)name[\s*\d]*=", re.IGNORECASE)
_find_part_name = re.compile(
    rb'^content-disposition:[^\n]*?;[ \t]*name=(?:"([^"\r\n]*)"|([^\s;"]+))', re.IGNORECASE | re.MULTILINE
).search


async def field_names(request: HttpRequest, body: HeldBody, redact: Redact = str) -> tuple[str, ...]:
    """Return the names. Each is redacted before it is cut, or the start of a credential would remain."""
    if not body.size:
        return ()
    if request.header(b"content-encoding", "identity").lower() != "identity":
        return (MORE,)
    kind = request.header(b"content-type")
    if kind.lower().startswith("multipart/") and (boundary := _find_boundary(kind)):
        delimiter = b"\n--" + (boundary[1] or boundary[2]).encode(errors="surrogateescape")
        names = [redact(name) async for name in _parts(body, delimiter)]
        # Parsers differ on which of two boundaries counts.
        return _bounded([*names, MORE] if len(_BOUNDARIES.findall(kind)) > 1 else names)
    data = body.read(_READ)
    is_form = kind.lower().startswith("application/x-www-form-urlencoded")
    # Whatever its stated type: `curl -d` calls JSON a form, and many origins read it as JSON all the same.
    if data.lstrip().startswith((b"{", b"[")):
        # Others read the form that a JSON string can hold. Its names are not shown, as they may be values.
        hidden = [MORE] if is_form and b"=" in data else []
        return _bounded(chain(_members(data, redact), hidden)) if body.size <= _READ else (MORE,)
    if is_form:
        return _bounded(_form(data, body.size <= _READ, redact))
    return (MORE,) if "json" in kind.lower() else ()


def _bounded(names: Iterable[str]) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for name in names:
        if len(found) == _MOST and name not in found:
            return (*found, MORE)
        found[name if len(name) <= _LONGEST else name[: _LONGEST - 1] + MORE] = None
    return tuple(sorted(found, key=MORE.__eq__))


def _members(data: bytes, redact: Redact) -> Iterator[str]:
    """Yield outer names first, and inner ones as `outer.inner`. An array's items count as the array."""
    try:
        queue: deque[tuple[str, int, object]] = deque([("", 1, orjson.loads(data))])
    except orjson.JSONDecodeError:
        yield MORE
        return
    whole = True
    for _ in range(_VISITS):
        if not queue:
            break
        prefix, depth, value = queue.popleft()
        if isinstance(value, list):
            queue += ((prefix, depth, item) for item in value if isinstance(item, dict | list))
        elif isinstance(value, dict) and depth > _DEPTH:
            whole &= not value
        elif isinstance(value, dict):
            for key, inner in value.items():
                yield (name := (prefix + redact(key))[: _LONGEST + 1])
                if isinstance(inner, dict | list):
                    queue.append((name + ".", depth + 1, inner))
    if queue or not whole:
        yield MORE


def _form(data: bytes, whole: bool, redact: Redact) -> Iterator[str]:
    pairs = data.split(b"&", _VISITS)
    for pair in pairs:
        raw, equals, value = pair.partition(b"=")
        name = unquote_plus(redact(raw.decode(errors="replace"))[: 3 * _LONGEST])
        # Free text and padded base64 are values, although they may hold an equals sign.
        if equals and _is_form_name(name) and (len(pairs) > 1 or value.strip(b"=\r\n")):
            yield name
        elif pair:
            whole = False
    if not whole or len(pairs) > _VISITS:
        yield MORE


async def _parts(body: HeldBody, delimiter: bytes) -> AsyncIterator[str]:
    parts = 0
    for start in range(0, body.size, _READ):
        # Each window starts a byte early and ends a head late, so no part's head is split.
        window = body.read(_READ + _PART_HEAD, start - 1) if start else b"\n" + body.read(_READ + _PART_HEAD)
        at = -1
        while 0 <= (at := window.find(delimiter, at + 1)) < _READ:
            if (parts := parts + 1) > 4 * _MOST:
                yield MORE
                return
            head = window[at + len(delimiter) : at + _PART_HEAD].partition(b"\r\n\r\n")[0]
            if name := _find_part_name(head := head.partition(b"\n\n")[0]):
                yield (name[1] or name[2] or b"").decode(errors="replace")
                if len(_PART_NAMES.findall(head)) > 1:  # one may be a decoy, as in a file's name
                    yield MORE
            elif not head.startswith(b"--"):
                yield MORE
        await asyncio.sleep(0)
