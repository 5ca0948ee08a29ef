"""Finds known values and token formats in bytes, without I/O.

Every form of every value is a literal in one Hyperscan database, so the cost of a search does not grow with
their number. Only a whole value matches, and a search tells its caller nothing of a part of one.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from outgate.secrets.leaks.escapes import Unescaper, unescaped
from outgate.secrets.leaks.forms import Form, data_forms, host_forms
from outgate.secrets.leaks.tokens import FORMATS, REACH, TokenFormat
from outgate.secrets.redaction import folded

if TYPE_CHECKING:
    import hyperscan

_LITERAL = 256  # the end of a longer form is searched for, and then all of it is compared


class Leak(NamedTuple):
    """Names the secret or token format that was found. It never holds the value."""

    name: str  # of the secret, or of the token format
    known: bool


class Literals:
    """A Hyperscan database of encoded forms, each mapped to the values that it reveals."""

    def __init__(self, forms: Mapping[Form, set[str]]) -> None:
        import hyperscan

        self._forms = list(forms.items())
        self.reach = max((len(form.text) for form in forms), default=0) + 2
        self._database = hyperscan.Database()
        if forms:
            self._database.compile(
                [form.text[-_LITERAL:].rpartition(b"\0")[2] or b"\1" for form in forms],
                ids=list(range(len(forms))),
                flags=[hyperscan.HS_FLAG_CASELESS * form.caseless for form in forms],
                literal=True,
            )

    def find(self, data: bytes) -> list[tuple[str, int, int]]:
        """Return each value that occurs in `data`, with its start and end."""
        ends: list[tuple[int, int]] = []
        if self._forms:
            self._database.scan(data, lambda id, _start, end, _flags, _context: ends.append((id, end)))
        found = []
        for id, end in ends:
            form, values = self._forms[id]
            if span := form.span(data, end):
                found += [(value, *span) for value in values]
        return found


class ValueMatcher:
    """Searches for one fixed set of values. It is compiled on first use."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = frozenset(values)

    def __bool__(self) -> bool:
        return bool(self._values)

    @cached_property
    def in_data(self) -> Literals:
        return Literals(_by_form((value, data_forms(value)) for value in self._values))

    @cached_property
    def _in_hosts(self) -> Literals:
        return Literals(_by_form((value, host_forms(value)) for value in self._values))

    def search(self, data: bytes) -> set[str]:
        found = self.in_data.find(data)
        if (plain := unescaped(data)) != data:
            found += self.in_data.find(plain)
        return {value for value, _, _ in found}

    def search_host(self, name: bytes) -> set[str]:
        return {value for value, _, _ in self._in_hosts.find(folded(name))}

    def spans(self, data: bytes) -> list[tuple[str, int, int]]:
        """Return the span of each value in any form, including the forms that it has in a host name."""
        found = self.in_data.find(data)
        if (plain := unescaped(data)) != data and (escaped := self.in_data.find(plain)):
            found += _located(escaped, _unescaped_sizes(data))
        if in_names := self._in_hosts.find(folded(data)):
            kept = [at for at in range(len(data)) if data[at : at + 1].isalnum()]
            found += [(value, kept[start], kept[end - 1] + 1) for value, start, end in in_names]
        return found


class ValueStream:
    """Keeps the tail of a stream, so that a value split across chunks is still found."""

    __slots__ = ("_plain_tail", "_tail", "_unescaper")

    def __init__(self) -> None:
        self._tail = self._plain_tail = b""
        self._unescaper = Unescaper()

    def feed(self, matcher: ValueMatcher, piece: bytes) -> set[str]:
        """Return the values that `piece` completes. The next piece may report the same value again."""
        literals = matcher.in_data
        data, plain = self._tail + piece, self._plain_tail + self._unescaper.feed(piece)
        self._tail, self._plain_tail = data[-literals.reach :], plain[-literals.reach :]
        found = literals.find(data) + literals.find(plain + self._unescaper.rest)
        return {value for value, _, _ in found}


class TokenMatcher:
    """Searches for token formats. An instance has one scratch space, so only one thread may use it."""

    @cached_property
    def _scratch(self) -> "hyperscan.Scratch":
        import hyperscan

        return hyperscan.Scratch(_token_database())

    def spans(self, data: bytes, after: int = 0) -> list[tuple[TokenFormat, int, int]]:
        ids: list[int] = []
        _token_database().scan(data, lambda id, *_: ids.append(id), scratch=self._scratch)
        return [(FORMATS[id], *span) for id in ids for span in FORMATS[id].spans(data, after)]


class TokenStream:
    """Keeps the tail of a stream, so that a token split across chunks is still found."""

    __slots__ = ("_tail",)

    def __init__(self) -> None:
        self._tail = b""

    def feed(self, matcher: TokenMatcher, piece: bytes) -> set[TokenFormat]:
        seen, data = len(self._tail), self._tail + piece
        self._tail = data[-REACH:]
        return {format for format, _, _ in matcher.spans(data, seen)}


@cache
def _token_database() -> "hyperscan.Database":
    import hyperscan

    database = hyperscan.Database()
    patterns = [format.pattern for format in FORMATS]
    database.compile(patterns, ids=list(range(len(patterns))), flags=hyperscan.HS_FLAG_SINGLEMATCH)
    return database


def _by_form(forms_by_value: Iterable[tuple[str, set[Form]]]) -> dict[Form, set[str]]:
    values: dict[Form, set[str]] = {}
    for value, forms in forms_by_value:
        for form in forms:
            values.setdefault(form, set()).add(value)
    return values


def _unescaped_sizes(data: bytes) -> list[int]:
    """Return, for each prefix of `data`, how many unescaped bytes that prefix yields."""
    unescaper, sizes = Unescaper(), [0]
    for at in range(len(data)):
        sizes.append(sizes[-1] + len(unescaper.feed(data[at : at + 1])))
    sizes[-1] += len(unescaper.rest)
    return sizes


def _located(found: list[tuple[str, int, int]], sizes: list[int]) -> Iterator[tuple[str, int, int]]:
    for value, start, end in found:
        # A byte that shows an escape to be none settles several at once, so the start may have to go back.
        first = bisect_left(sizes, start)
        if sizes[first] > start:
            first = bisect_left(sizes, sizes[first - 1])
        yield value, first, bisect_left(sizes, end)
