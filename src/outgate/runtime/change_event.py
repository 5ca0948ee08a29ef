"""Builds the fields of the journal's `changes` event. A cell chose the paths, so each list is bounded."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from outgate.base.text import printable
from outgate.runtime.workspace.change import Kind, Outcome, shown_path

LIST_BYTES = 2000  # of each list of paths, so that the journal cuts none
_LONGEST_PATH = 300
_ITEM_BYTES = 8
_LISTS = ("added", "modified", "removed", "withheld", "conflicts", "failed")


def event_fields(
    outcomes: Mapping[Path, Outcome], workspace: Path | None, redact: Callable[[str], str] = str
) -> dict[str, object]:
    """Return the counts and the first paths. A path outside the workspace is given in full.

    A path is redacted before it is cut, or the start of a secret would stay.
    """
    paths: dict[str, list[str]] = {name: [] for name in _LISTS}
    for host, outcome in outcomes.items():
        shown = partial(shown_path, host, workspace=workspace)
        for each in outcome.applied:
            if each.kind is not Kind.DIRECTORY:
                paths[each.action].append(shown(each.path))
        paths["withheld"] += [shown(each.path) for each in outcome.withheld]
        paths["conflicts"] += [shown(each.path) for each in outcome.conflicts]
        paths["failed"] += [shown(each.path) for each in outcome.failed + outcome.deferred]
    return {
        "workspace": _shown(str(workspace)) if workspace and workspace.is_absolute() else None,
        "counts": {name: len(own) for name, own in paths.items() if own},
        **{name: _first(own, redact) for name, own in paths.items() if own},
    }


def _first(paths: Iterable[str], redact: Callable[[str], str]) -> list[str]:
    """Return the paths that fit. Shallow ones come first, so that a package's files do not hide the rest."""
    listed, left = [], LIST_BYTES
    for path in sorted(paths, key=lambda path: ("/.git/" in f"/{path}", path.count("/"), path)):
        if (left := left - len(json.dumps(shown := _shown(redact(path)))) - _ITEM_BYTES) < 0:
            break
        listed.append(shown)
    return listed


def _shown(path: str) -> str:
    text, longest = printable(path[: _LONGEST_PATH + 1]), _LONGEST_PATH
    while len(json.dumps(text[:longest])) > 2 * _LONGEST_PATH:
        longest //= 2
    return text if len(text) <= longest else f"{text[:longest]}..."
