"""Computes every interpretation that an origin might give to a request's method and path.

Servers and their reverse proxies decode, split and normalise a path in different ways and orders. Path
traversal and other parser-differential attacks use that to get past a rule. So the interpretations of a path
are all the results of applying `_STEPS` in any sequence.

The work is bounded. A path with too many interpretations is unreadable, and callers must assume that it could
be any path.
"""

import re
import unicodedata
from collections.abc import Callable
from string import ascii_letters, digits, hexdigits
from urllib.parse import unquote_plus

from outgate.policy.model import Request

MAX_INTERPRETATIONS = 128
MAX_INTERPRETATION_BYTES = 64 * 1024  # for all of a request's interpretations together

_NOT_PLAIN = re.compile(rb"[^!-~]|[%\\;#?]|//|/\.\.?(?:/|\Z)")
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")
_WIDE_ESCAPE = re.compile(rb"%[uU]([0-9A-Fa-f]{4})")
_OVERLONG = re.compile(rb"(?:[\xc0\xc1]|\xe0[\x80\x81]|\xf0\x80[\x80\x81])[\x80-\xbf]")
_PADDING = bytes(range(0x21))
_METHOD_PARAMETER = re.compile(
    r"(?:[_.]method|\$httpmethod|x[-_](?:http[-_])?method(?:[-_]override)?)(?:\[.*)?"
)


def _decoder(decoded: set[int]) -> Callable[[bytes], bytes]:
    """Return a function that decodes the escapes of these bytes, and writes other escapes in upper case."""
    table = {}
    for pair in (bytes((high, low)) for high in hexdigits.encode() for low in hexdigits.encode()):
        byte = int(pair, 16)
        table[pair] = bytes((byte,)) if byte in decoded else b"%" + pair.upper()

    def decode(path: bytes) -> bytes:
        parts = _ESCAPE.split(path)
        parts[1::2] = map(table.__getitem__, parts[1::2])
        return b"".join(parts)

    return lambda path: decode(path) if b"%" in path else path


_BYTES = set(range(256))
_ALPHANUMERIC = set((ascii_letters + digits).encode())
# One spelling for what ordinary clients write both ways, such as @ and %40. These escapes decide no routing.
_respell = _decoder(_BYTES - _ALPHANUMERIC - set(b"/\\;?#%.*") - set(range(0x20)))


def _remove_dot_segments(path: bytes) -> bytes:
    if b"/." not in path:
        return path
    segments = path.split(b"/")[1:]
    kept: list[bytes] = []
    for segment in segments:
        if segment == b"..":
            del kept[-1:]
        elif segment != b".":
            kept.append(segment)
    if segments[-1] in (b".", b".."):
        kept.append(b"")
    return b"/" + b"/".join(kept)


def _narrow(path: bytes) -> bytes:
    """Convert look-alikes that some servers read as ASCII: %u002e, overlong UTF-8 and full-width forms."""
    path = _WIDE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)).encode(errors="replace"), path)
    if path.isascii():
        return path
    path = _OVERLONG.sub(lambda found: bytes(((found[0][-2] & 1) << 6 | found[0][-1] & 0x3F,)), path)
    text = path.decode(errors="surrogateescape")
    # One character at a time, since normalising a run of combining marks takes quadratic time.
    forms = {ord(character): unicodedata.normalize("NFKC", character) for character in set(text)}
    narrow = {code: form for code, form in forms.items() if form.isascii()}
    return text.translate(narrow).encode(errors="surrogateescape")


def _replacer(pattern: bytes, replacement: bytes) -> Callable[[bytes], bytes]:
    compiled = re.compile(pattern, re.DOTALL)
    return lambda path: compiled.sub(replacement, path)


_merge_slashes = _replacer(rb"//+", b"/")
_STEPS: tuple[Callable[[bytes], bytes], ...] = (
    _decoder(_ALPHANUMERIC | set(b".")),
    _decoder(_BYTES - set(b"/")),
    _decoder(_BYTES),
    _narrow,
    _remove_dot_segments,
    _replacer(rb"\\", b"/"),
    _merge_slashes,
    _replacer(rb"\A//+[^/]*/?", b"/"),  # a URL parser takes //x/admin for the host x
    _replacer(rb";[^/]*", b""),
    _replacer(rb";.*", b""),
    _replacer(rb"[?#].*", b""),
    _replacer(rb"\x00.*", b""),
    _replacer(rb"[\t\r\n]", b""),
    lambda path: b"/".join(segment.strip(_PADDING) for segment in path.split(b"/")),
)


def path_interpretations(*paths: bytes) -> list[bytes] | None:
    """Return the interpretations of paths that start with a slash, or None if they are unreadable."""
    size = sum(map(len, paths))
    if size > MAX_INTERPRETATION_BYTES:
        return None
    if len(paths) == 1 and not _NOT_PLAIN.search(paths[0]):
        return list(paths)
    interpretations = list(dict.fromkeys(map(_respell, paths)))
    seen = set(interpretations)
    for path in interpretations:  # grows while it is walked
        for step in _STEPS:
            changed = step(path)
            if changed != path and (candidate := _respell(changed)) not in seen:
                seen.add(candidate)
                interpretations.append(candidate)
                size += len(candidate)
        if len(interpretations) > MAX_INTERPRETATIONS or size > MAX_INTERPRETATION_BYTES:
            return None
    return interpretations


def lenient_forms(path: bytes) -> tuple[bytes, ...]:
    """Return the path in lower case, and also without the dots and spaces that Windows drops."""
    if not path.isascii():
        path = path.decode(errors="surrogateescape").upper().casefold().encode(errors="surrogateescape")
    path = path.lower().replace(b"+", b" ")
    if b"./" in path or b" " in path or path.endswith(b"."):
        return path, _merge_slashes(b"/".join(segment.rstrip(b". ") for segment in path.split(b"/")))
    return (path,)


class Interpretations:
    """One request's interpretations. Each kind is computed once, and only if a rule needs it."""

    __slots__ = ("_lenient", "_methods", "_paths", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        self._methods: set[str] | None = None
        self._paths: list[bytes] | None = None
        self._lenient: list[bytes] | None = None

    def methods(self) -> set[str]:
        """Return the method, and every method that an override header or query parameter names."""
        if self._methods is None:
            request = self.request
            self._methods = {request.method, request.method.upper()}
            if request.method_overrides or request.path_overrides or "?" in request.target:
                self._methods.update(_overriding_methods(request))
        return self._methods

    def paths(self) -> list[bytes]:
        """Return the path's interpretations, or an empty list if it is unreadable."""
        if self._paths is None:
            self._paths = _request_paths(self.request) or []
        return self._paths

    def lenient_paths(self) -> list[bytes]:
        """Return the lenient forms that deny rules match, with and without a final slash.

        The list is empty if the path is unreadable.
        """
        if self._lenient is None:
            forms: list[bytes] = []
            for path in self.paths():
                for form in lenient_forms(path):
                    bare = form.rstrip(b"/")
                    forms += form, bare, bare + b"/"
            self._lenient = list(dict.fromkeys(forms))
        return self._lenient


def _request_paths(request: Request) -> list[bytes] | None:
    if request.target == "*" and not request.path_overrides:
        return [b"*"]
    paths = []
    for target in (request.target, *request.path_overrides):
        if not target.startswith("/"):
            return None
        try:
            paths.append(target.partition("?")[0].encode("latin-1"))
        except UnicodeEncodeError:
            return None
    return path_interpretations(*paths)


def _overriding_methods(request: Request) -> set[str]:
    values = list(request.method_overrides)
    for target in (request.target, *request.path_overrides):
        query = target.partition("?")[2]
        if "%" in query or "method" in query.lower():
            for parameter in re.split("[&;]", query):
                name, _, value = parameter.partition("=")
                if _METHOD_PARAMETER.fullmatch(unquote_plus(name).partition("\0")[0].strip().lower()):
                    values.append(unquote_plus(value.partition("#")[0]))
    return {method.strip().upper() for value in values for method in value.split(",")} - {""}
