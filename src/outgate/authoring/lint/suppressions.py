"""Reads `# lint: accept CODE why` from a rule's first line or the comment lines right above it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_ACCEPT = re.compile(r"(?:^|\s)#\s*lint:\s*accept\b\s*([\w-]*(?:\s*,\s*[\w-]+)*)", re.IGNORECASE)
_SUGGESTION = re.compile(r"\s*#\s*- ")


class Acceptance(NamedTuple):
    line: int  # of the comment
    target: int  # the line that it speaks of
    code: str


def acceptances(text: str) -> Iterator[Acceptance]:
    waiting: list[tuple[int, str]] = []
    for number, line in enumerate(text.split("\n"), 1):
        if _SUGGESTION.match(line):  # a rule that is commented out takes its comments with it
            waiting.clear()
            continue
        if found := _ACCEPT.search(line):
            waiting += ((number, code.strip().lower()) for code in found[1].split(","))
        if not line.lstrip().startswith("#"):
            yield from (Acceptance(at, number, code) for at, code in waiting)
            waiting.clear()
    yield from (Acceptance(at, at, code) for at, code in waiting)
