"""Decides when changed paths have settled, and which of them must travel together. It does no I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from outgate.runtime.workspace.sync.tree_watch import Seen

QUIET_SECONDS = 0.08  # without a change, after which a path has settled
LONGEST_WAIT = 0.5  # for a path that keeps changing, such as a log
_RETRY_SECONDS, _LONGEST_RETRY = 0.1, 2.0
_MOST_AT_ONCE = 200  # so that a large change does not hold up a later small one


@dataclass(slots=True)
class _Times:
    first: float
    last: float
    seen: Seen = Seen.REPLACED
    not_before: float = 0.0
    delay: float = 0.0


class Pending:
    """The paths that changed on one side and have not reached the other."""

    def __init__(self, *, is_git_directory: bool = False) -> None:
        self._paths: dict[str, _Times] = {}
        self._taken: dict[str, _Times] = {}
        self._is_git_directory = is_git_directory

    @property
    def is_soon_due(self) -> bool:
        """Whether a path waits only to settle, or for one of its first retries."""
        return any(times.delay < _LONGEST_RETRY for times in self._paths.values())

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def note(self, paths: Mapping[str, Seen], now: float) -> None:
        for path, seen in paths.items():
            times = self._paths.setdefault(path, _Times(now, now, seen))
            times.last, times.seen = now, times.seen | seen & ~Seen.NEW

    def seen(self, path: str) -> Seen:
        """Return how a path from the last `take` changed."""
        return self._taken[path].seen

    def was_there(self, path: str) -> bool:
        """Whether a path that waits had an entry before it changed."""
        return path in self._paths and Seen.NEW not in self._paths[path].seen

    def is_early(self, path: str) -> bool:
        """Whether a path from the last `take` has been put back only a few times."""
        return self._taken[path].delay < LONGEST_WAIT / 2

    def is_quiet(self, path: str, now: float) -> bool:
        times = self._paths.get(path) or self._taken.get(path)
        return times is None or now >= times.last + QUIET_SECONDS

    def take(self, now: float, *, all_known: bool = True) -> list[str]:
        """Remove and return the paths that are due.

        A git directory's paths are due together, and only if `all_known`, so no ref precedes its objects.
        """
        due, repositories = [], dict[str, list[str]]()
        for path, times in self._paths.items():
            if (repository := self.git_directory(path)) is not None:
                repositories.setdefault(repository, []).append(path)
            elif _is_due(times, now):
                due.append(path)
        if len(due) > _MOST_AT_ONCE:  # the latest changes are the ones that a user waits for
            due.sort(key=lambda path: (-self._paths[path].last, path))
            del due[_MOST_AT_ONCE:]
        for paths in repositories.values() if all_known else ():
            each = [self._paths[path] for path in paths]
            together = _Times(min(t.first for t in each), max(t.last for t in each))
            if _is_due(together, now) and any(now >= times.not_before for times in each):
                due += paths
        self._taken = {path: self._paths.pop(path) for path in due}
        return sorted(due, key=lambda path: path.split("/"))

    def retry(self, paths: Iterable[str], now: float) -> None:
        """Put back paths that could not travel. Each time they wait longer."""
        for path in paths:
            times = self._paths.setdefault(path, self._taken.get(path) or _Times(now, now))
            times.delay = min(2 * times.delay or _RETRY_SECONDS, _LONGEST_RETRY)
            times.not_before = now + times.delay

    def git_directory(self, path: str) -> str | None:
        """Return the git directory that holds `path`, with a slash at its end unless it is the top."""
        if self._is_git_directory:
            return ""
        above, found, _ = f"/{path}".partition("/.git/")
        return f"{above}{found}"[1:] if found else None


def _is_due(times: _Times, now: float) -> bool:
    return now >= times.not_before and (
        now >= times.last + QUIET_SECONDS or now >= times.first + LONGEST_WAIT
    )
