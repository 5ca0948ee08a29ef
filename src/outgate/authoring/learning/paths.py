"""Generalises written-to paths into patterns. A path with a `*` is never used, so every `*` is ours."""

import re

from outgate.policy.globs import parse_path_pattern

MAX_PATTERNS = 8
_MAX_LENGTH = 200
_PLAIN = re.compile(r"/|(?:/(?!\.+(?:/|\Z))(?:[A-Za-z0-9_.~@:+=,!-]|%2[fF]|%40|%3[aA]|%20)+)+/?")
_IDENTIFIER = re.compile(r"[0-9]+|(?=.*[0-9])(?:[0-9a-fA-F-]{8,}|[A-Za-z0-9_-]{20,})")


def plain(path: str) -> bool:
    """Whether the path, read as a pattern, matches only itself."""
    if len(path) > _MAX_LENGTH or not _PLAIN.fullmatch(path):
        return False
    try:
        return parse_path_pattern(path) == path
    except ValueError:
        return False


class Patterns:
    """The narrowest patterns that fit in MAX_PATTERNS: the paths, or else their parents at some depth."""

    def __init__(self) -> None:
        self._patterns: set[str] = set()
        self._depth: int | None = None  # segments that are kept, once there were too many

    def add(self, path: str) -> None:
        """Add a path, which must be `plain`."""
        first, *rest = path[1:].split("/")
        segments = [first, *("*" if _IDENTIFIER.fullmatch(segment) else segment for segment in rest)]
        self._patterns.add(self._folded("/" + "/".join(segments)))
        while len(self._patterns) > MAX_PATTERNS:
            deepest = max(pattern.removesuffix("/**").count("/") for pattern in self._patterns)
            self._depth = deepest - 1
            self._patterns = set(map(self._folded, self._patterns))

    def listed(self) -> tuple[str, ...]:
        """Return the patterns. An empty result means any path."""
        return () if "/**" in self._patterns else tuple(sorted(self._patterns))

    def _folded(self, pattern: str) -> str:
        segments = pattern.split("/")
        if self._depth is None or len(segments) <= self._depth + 1:
            return pattern
        return "/".join([*segments[: self._depth + 1], "**"])
