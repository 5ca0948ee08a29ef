"""Turns what became of a cell's changes into the counts and lists of the run's result."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from outgate.runtime.result import MOST_LISTED_CHANGES, UnappliedChange, WorkspaceChanges
from outgate.runtime.spec import WorkspaceMode
from outgate.runtime.workspace.change import Kind, Outcome, shown_path


def count_changes(mode: WorkspaceMode, actions: Iterable[tuple[str, str]]) -> WorkspaceChanges:
    """Count pairs of a file's path and what was done to it. Git's own files would swamp the others."""
    counts = Counter("git" if "/.git/" in f"/{path}" else action for path, action in actions)
    return WorkspaceChanges(str(mode), counts["added"], counts["modified"], counts["removed"], counts["git"])


def report_outcomes(
    mode: WorkspaceMode, outcomes: Mapping[Path, Outcome], workspace: Path | None
) -> WorkspaceChanges:
    """Join the outcomes of a run's copies. A path outside the workspace is given in full."""
    actions: list[tuple[str, str]] = []
    unapplied: list[UnappliedChange] = []
    for host, outcome in outcomes.items():
        shown = partial(shown_path, host, workspace=workspace)
        actions += [
            (shown(each.path), each.action) for each in outcome.applied if each.kind != Kind.DIRECTORY
        ]
        unapplied += [
            *(
                UnappliedChange(shown(it.path), "failed", it.reason)
                for it in outcome.failed + outcome.deferred
            ),
            *(
                UnappliedChange(shown(it.path), "conflict", it.reason, it.kept_as or None)
                for it in outcome.conflicts
            ),
            *(UnappliedChange(shown(it.path), "withheld", it.reason) for it in outcome.withheld),
        ]
    changes = count_changes(mode, actions)
    changes.unapplied = tuple(unapplied[:MOST_LISTED_CHANGES])
    changes.unlisted_unapplied = len(unapplied) - len(changes.unapplied)
    return changes
