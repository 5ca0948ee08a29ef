"""Bounds the kept changes in age, size and number. Each run on a copy does this when it ends.

A run whose changes were all applied is kept only for `undo`, so it goes first, and without a word. Work that
exists nowhere else is named in a warning, and is dropped only by a run that comes a day or more later.
"""

import time
from contextlib import suppress

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.base.text import printable
from outgate.runtime.run_dir import remove_tree
from outgate.runtime.spec import Retention
from outgate.runtime.workspace.copies.kept import DISCARDED, KeptRun, changes_directory

MOST_UNDOABLE_RUNS = 100
GRACE_SECONDS = 24 * 3600  # or `max_age`, if that is shorter


def prune(state: StateDir, retention: Retention, current: str, now: float | None = None) -> list[str]:
    """Drop what is past the bounds, except the run `current`, and return what the user must be told."""
    now = time.time() if now is None else now
    notices: list[str] = []
    for path in changes_directory(state).glob(f"{DISCARDED}*"):
        with suppress(OSError):
            remove_tree(path)
    ended = [run for run in KeptRun.all(state) if run.id == current or _has_ended(run, notices)]
    size = sum(run.record.size for run in ended)
    undoable = sum(not run.record.unapplied for run in ended)
    for run in sorted(ended, key=lambda run: run.record.unapplied):
        if run.id == current:
            continue
        record = run.record
        too_old = now - (record.ended or now) > retention.max_age
        too_many = not record.unapplied and undoable > MOST_UNDOABLE_RUNS
        with suppress(OSError, OutgateError):  # another run is pruning too
            if not (too_old or too_many or size > retention.max_size):
                if record.warned:
                    run.update(warned=None)
                continue
            size -= record.size
            if record.unapplied:
                notices += _drop_unapplied(run, "max_age" if too_old else "max_size", retention, now)
            else:
                undoable -= 1
                run.discard()
    return notices


def _has_ended(run: KeptRun, notices: list[str]) -> bool:
    """Whether the run has ended and is still kept. One that was killed is measured and named, once."""
    if run.record.ended:
        return True
    with suppress(OSError, OutgateError):
        if run.is_running:
            return False
        try:
            changed = any(copy.changes() for copy in run.copies())
        except OutgateError:
            notices.append(f"{_named(run)} was killed while its changes were in memory, and they are lost")
            changed = False
        if changed:
            run.update(killed=True)
            run.settle(unapplied=True)
            run.compact()
            notices.append(f"{_named(run)} was killed, and its changes are kept; see `outgate changes list`")
            return True
        run.discard()
    return False


def _drop_unapplied(run: KeptRun, key: str, retention: Retention, now: float) -> list[str]:
    what, grace = f"the unapplied changes of {_named(run)}", min(GRACE_SECONDS, retention.max_age)
    if run.record.warned is None:
        run.update(warned=now)
    elif now - run.record.warned >= grace:
        run.discard()
        return [f"{what} were dropped, since they were past `changes.{key}`"]
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime((run.record.warned or now) + grace))
    return [f"{what} are past `changes.{key}`, and will be dropped after {when}; apply or discard them"]


def _named(run: KeptRun) -> str:
    return f"{run.id} in {printable(run.record.copies[0].host)}" if run.record.copies else run.id
