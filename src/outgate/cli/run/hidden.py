"""Turns `--hide` and `--show` into the paths that they name."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import filter as filter_names
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.base.text import printable
from outgate.runtime.files.safe_paths import walk
from outgate.runtime.workspace.masks.finding import read
from outgate.runtime.workspace.masks.formats import is_template
from outgate.runtime.workspace.masks.rewriting import LARGEST_FILE
from outgate.runtime.workspace.masks.tracked import Indexes

MOST_MATCHES = 1000  # of one pattern, since each takes a mount

_WILDCARD = re.compile(r"[*?\[]")


def hidden_paths(given: Sequence[Path], shared: Sequence[Path]) -> list[Path]:
    """Return what the paths and patterns match. `shared` holds the directories that the cell is given."""
    tops = [Path(os.path.realpath(each.expanduser())) for each in shared]
    found, indexes = [], Indexes()
    for pattern in given:
        matches = _matches(pattern.expanduser(), tops)
        if not matches:
            raise OutgateError(
                f"--hide '{printable(str(pattern))}' matches nothing; check its spelling, or leave it out."
            )
        if len(matches) > MOST_MATCHES:
            raise OutgateError(
                f"--hide '{printable(str(pattern))}' matches more than {MOST_MATCHES} paths; "
                "hide the directories that hold them."
            )
        found += [path for path in matches if path == pattern or not _is_committed_template(path, indexes)]
    return found


def _is_committed_template(path: Path, indexes: Indexes) -> bool:
    """Return whether `.env*` has matched a file such as `.env.example`, which git would commit as emptied."""
    content = read(path := Path(os.path.realpath(path)), LARGEST_FILE) if is_template(path.name) else None
    return content is not None and indexes.version_of(path, content, LARGEST_FILE) == content


def refuse_links(shown: Sequence[Path], writable: Sequence[Path]) -> None:
    """Refuse to show a path through a link that an earlier cell could have turned to another file."""
    tops = [os.path.realpath(each.expanduser()) for each in writable]
    for given in shown:
        path = given.expanduser().absolute()
        for link in filter(os.path.islink, (path, *path.parents)):
            if any(map(Path(os.path.realpath(link.parent)).is_relative_to, tops)):
                raise OutgateError(
                    f"--show '{printable(str(given))}' leads through a link that a cell can change; "
                    f"if you mean '{printable(os.path.realpath(path))}', write that."
                )


def _matches(pattern: Path, tops: Sequence[Path]) -> list[Path]:
    parts = pattern.parts
    fixed = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    # A name such as `[id].ts` means itself, but a cell must not disarm `.env*` by making a file of that name.
    found = [pattern] if os.path.exists(pattern) else []
    if fixed == len(parts):
        return found or [path for top in tops if os.path.exists(path := top / pattern)]
    anywhere = len(parts) == 1 or parts[0] == "**"
    bases = (tops or [Path()]) if anywhere else [Path(), *tops]
    for start in dict.fromkeys(Path(os.path.realpath(base.joinpath(*parts[:fixed]))) for base in bases):
        found += _below(start, ("**", *parts) if len(parts) == 1 else parts[fixed:])
    unique = set(found)
    return [path for path in sorted(unique) if unique.isdisjoint(path.parents) and os.path.exists(path)]


def _below(top: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yield the matches below `top`. No link is followed, as a cell could plant one to the whole disk."""
    if parts[0] != "**":
        listing = next(walk(top), None)
        for name in filter_names(listing.entries if listing else (), parts[0]):
            yield from _below(top / name, parts[1:]) if parts[1:] else [top / name]
    elif not parts[1:]:
        yield from _below(top, ("*",))
    elif parts[1] == "**":
        yield from _below(top, parts[1:])
    else:
        for listing in walk(top):
            for path in (listing.path / name for name in filter_names(listing.entries, parts[1])):
                yield from _below(path, parts[2:]) if parts[2:] else [path]
