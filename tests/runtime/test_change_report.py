"""The count at the end of a run, on stderr, in the result and in the Markdown summary."""

from pathlib import Path

from outgate.base.state_dir import StateDir
from outgate.cli.run.summary import markdown
from outgate.runtime.change_report import report_outcomes
from outgate.runtime.result import MOST_LISTED_CHANGES, RunResult
from outgate.runtime.spec import WorkspaceMode
from outgate.runtime.summary import changed
from outgate.runtime.workspace.change import Action, Applied, Conflict, Kind, Outcome, Skipped

WORKSPACE = Path("/project")


def result_of(outcomes):
    changes = report_outcomes(WorkspaceMode.COPY, outcomes, WORKSPACE)
    changes.kept = True
    return RunResult(0, "run-1", "s-1", changes=changes)


def test_files_are_counted_and_what_was_not_applied_is_named():
    applied = [
        Applied("src", Action.ADDED, Kind.DIRECTORY),
        Applied("src/a.py", Action.ADDED, Kind.FILE),
        Applied("old", Action.REMOVED, Kind.LINK),
        Applied(".git/index", Action.MODIFIED, Kind.FILE),
    ]
    result = result_of(
        {
            WORKSPACE: Outcome(applied, withheld=[Skipped("a`|\x1b/.envrc", "the host would run it")]),
            Path("/data"): Outcome(conflicts=[Conflict("db", "the host changed it too", "db.cell")]),
        }
    )
    lines = changed(result, StateDir(Path("/my state")), quiet=True)
    assert lines[0].endswith("/.envrc: the host would run it")
    assert "\x1b" not in lines[0]
    assert lines[1:] == [
        "outgate: conflict in /data/db: the host changed it too; the cell's version is db.cell",
        "outgate: changed 2 files (1 added, 1 removed) and 1 in .git; 2 more not applied; "
        "see: outgate changes diff run-1 --state-dir '/my state'",
    ]
    assert RunResult.from_json(result.to_json()) == result
    page = markdown(result, "sh", {}, whole=True)
    assert "In `copy` mode it changed 2 files (1 added, 1 removed)" in page
    assert "| `a%60%7C%1B/.envrc` | withheld |" in page


def test_quiet_leaves_out_a_count_that_needs_no_action():
    result = result_of({WORKSPACE: Outcome([Applied("a", Action.MODIFIED, Kind.FILE)])})
    state = StateDir.locate(None)
    assert changed(result, state, quiet=True) == []
    assert changed(result, state, quiet=False) == [
        "outgate: changed 1 file (1 modified); see: outgate changes diff run-1"
    ]


def test_a_flood_of_withheld_paths_is_counted_and_not_listed():
    flood = [Skipped(f"hooks/{number}", "no") for number in range(MOST_LISTED_CHANGES + 5)]
    result = result_of({WORKSPACE: Outcome(withheld=flood, failed=[Skipped("big", "the disk is full")])})
    assert (len(result.changes.unapplied), result.changes.unlisted_unapplied) == (MOST_LISTED_CHANGES, 6)
    lines = changed(result, StateDir.locate(None), quiet=False)
    assert (len(lines), lines[0]) == (12, "outgate: could not apply big: the disk is full")
