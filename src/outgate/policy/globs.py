"""Path patterns.

`*` stays within one segment, `**` crosses segments, `/**/` also matches a single slash, and `[.]` is a
literal dot. Matching never backtracks, so no path can cause a regular-expression denial of service (ReDoS).
It keeps the set of path positions reached so far as the bits of one integer, and takes time in proportion to
the pattern's length times the path's.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from urllib.parse import quote

from outgate.policy.normalization import lenient_forms, path_interpretations
from outgate.policy.regex_paths import LITERAL_DOT

_TOKENS = re.compile(rb"(?<=/)\*\*/|\*\*?|[^*]+")
_AMBIGUOUS = re.compile(rb"[\\;\x00-\x1f]|\A//|/\.\.?(?:/|\Z)")
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))
_FEW = 8


def percent_encoded(text: str) -> str:
    """Percent-encode a path as a client would send it."""
    return quote(text, safe=_PRINTABLE, errors="surrogateescape")


def parse_path_pattern(text: str) -> str:
    """Validate a pattern and return it in ASCII. Raises ValueError with the cause and the fix."""
    if text.startswith("**"):
        text = "/" + text
    if not text.startswith("/"):
        raise ValueError("a path starts with a slash; write one like /v1/**, or /**/name for any depth")
    if re.search(r"[\s,]/", text):
        raise ValueError('it looks like several paths; write a list like ["/a/**", "/b"]')
    if re.search(r"\*\*\*|[{}]|\.\+|\$\Z|/:\w", text):
        raise ValueError("the only wildcards are * and **; use those, or percent-encode the character")
    pattern = text if text.isascii() and " " not in text and text.isprintable() else percent_encoded(text)
    interpretations = _interpretations(pattern)
    if interpretations is None:
        raise ValueError("it is too long or too heavily encoded; write it plainly")
    for interpretation in interpretations:
        if b"?" in interpretation or b"#" in interpretation:
            raise ValueError("rules do not match queries or fragments; remove everything from the ? or #")
        if _AMBIGUOUS.search(interpretation):
            raise ValueError(
                "origins disagree on dot segments, a leading //, semicolons, backslashes and control "
                "characters; write the path without them"
            )
        if interpretation.count(b"*") > pattern.count("*"):
            raise ValueError("an encoded * cannot be told from a wildcard; write * in its place")
    return pattern


def _interpretations(pattern: str) -> list[bytes] | None:
    return path_interpretations(pattern.replace(LITERAL_DOT, ".").encode())


class PrefixIndex[T]:
    """Finds the entries whose key is a prefix of a path, at a cost that does not grow with their number."""

    __slots__ = ("_entries", "_lengths")

    def __init__(self, entries: Iterable[tuple[bytes, T]]) -> None:
        self._entries: dict[bytes, list[T]] = {}
        for prefix, entry in entries:
            self._entries.setdefault(prefix, []).append(entry)
        self._lengths = sorted(set(map(len, self._entries)), reverse=True)

    def find(self, path: bytes) -> Iterator[T]:
        for length in self._lengths:
            if length <= len(path):
                yield from self._entries.get(path[:length], ())


class Glob:
    """One compiled pattern. `prefix` is its text before the first wildcard."""

    __slots__ = ("_tokens", "prefix")

    def __init__(self, pattern: bytes) -> None:
        self.prefix = pattern.partition(b"*")[0]
        self._tokens: list[bytes] = _TOKENS.findall(pattern, len(self.prefix))

    @property
    def literal(self) -> bool:
        return not self._tokens

    def matches(self, path: bytes) -> bool:
        if not path.startswith(self.prefix):
            return False
        if not self._tokens:
            return path == self.prefix
        return self._tokens == [b"**"] or self._fits(path[len(self.prefix) :])

    def covers(self, other: "Glob") -> bool:
        """Return whether this glob matches every path that `other` does.

        It may wrongly say no, but never yes.
        """
        if other.literal:
            return self.matches(other.prefix)
        if self.literal or not other.prefix.startswith(self.prefix):
            return False
        if b"*" not in self._tokens[-1] and not other._tokens[-1].endswith(self._tokens[-1]):
            return False
        theirs = _steps([other.prefix[len(self.prefix) :], *other._tokens])
        reached = {0}
        for step in _steps(self._tokens):
            later = range(min(reached), len(theirs))
            if step == b"**":
                reached.update(at + 1 for at in later)
            elif step == b"**/":
                reached.update(at + 1 for at in later if theirs[at].endswith(b"/"))
            elif step == b"*":
                for at in later:
                    if at in reached and theirs[at] not in (b"/", b"**", b"**/"):
                        reached.add(at + 1)
            elif not (reached := {at + 1 for at in reached if theirs[at : at + 1] == [step]}):
                return False
        return len(theirs) in reached

    def _fits(self, rest: bytes) -> bool:
        backwards = rest[::-1]  # so that bit i stands for rest[i]
        end = 1 << len(rest)
        slashes = _positions(backwards, ord("/"))
        others = (end - 1) ^ slashes
        reached = 1
        for token in self._tokens:
            if token == b"*":
                reached |= ((reached & others) + others) ^ others  # the carry runs to the next slash
            elif token == b"**":
                reached = 2 * end - (reached & -reached)
            elif token == b"**/":
                reached |= (-(reached & -reached) & slashes) << 1
            elif token in rest:
                for byte in token:
                    reached = (reached & _positions(backwards, byte)) << 1
            else:
                return False
            if not reached:
                return False
        return reached >= end


class PathSet:
    """A rule's `paths`.

    A pattern also stands for its own interpretations, so /@scope%2f* matches what it names.
    """

    __slots__ = ("_index", "everything", "globs")

    def __init__(self, patterns: Iterable[str], *, lenient: bool) -> None:
        forms = {form for pattern in patterns for form in _interpretations(pattern) or ()}
        if lenient:
            forms = {form for path in forms for form in lenient_forms(path)}
        self.everything = b"/**" in forms
        self.globs = [Glob(form) for form in forms]
        self._index = PrefixIndex((glob.prefix, glob) for glob in self.globs) if len(forms) > _FEW else None

    def matches(self, path: bytes) -> bool:
        for glob in self.globs if self._index is None else self._index.find(path):
            if glob.matches(path):
                return True
        return False

    def covers(self, other: Glob) -> bool:
        globs = self.globs if self._index is None else self._index.find(other.prefix)
        return any(glob.covers(other) for glob in globs)


def _steps(tokens: list[bytes]) -> list[bytes]:
    """Split tokens into single wildcards and single bytes."""
    return [step for token in tokens for step in ([token] if b"*" in token else re.findall(rb"(?s).", token))]


def _positions(backwards: bytes, byte: int) -> int:
    return int(backwards.translate(_marks(byte)) or b"0", 2)


@cache
def _marks(byte: int) -> bytes:
    return b"0" * byte + b"1" + b"0" * (255 - byte)
