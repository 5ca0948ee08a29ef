"""Combines the workers' metrics into one answer to /metrics.

It uses fresh figures from every worker that reports in time. Counters are summed, and include the last
figures of workers that have died.
"""

import time
from collections.abc import Callable, Mapping

from outgate.gateway.workers.ipc import FIRST, Child, Command, Report, Scraped

type _Families = dict[str, dict[str, float]]  # by their HELP and TYPE lines, then by series

_GAUGES: dict[str, Callable[[float, float], float]] = {
    "outgate_open_connections": float.__add__,
    "outgate_approvals_pending": float.__add__,
    "process_resident_memory_bytes": float.__add__,
    "process_virtual_memory_bytes": float.__add__,
    "outgate_policy_current": min,
    "outgate_journal_available": min,
    "outgate_store_available": min,
    "outgate_baseline_usable": min,
    "process_start_time_seconds": min,
}  # Any other gauge takes the highest value.
_OWN = """\
# HELP outgate_workers Workers that are serving.
# TYPE outgate_workers gauge
outgate_workers {}
# HELP outgate_worker_deaths_total Workers that ended unasked, or could not start.
# TYPE outgate_worker_deaths_total counter
outgate_worker_deaths_total {}
"""


class Totals:
    def __init__(self) -> None:
        self._reports: dict[int, bytes] = {}  # by index
        self._retired: _Families = {}
        self._deaths = 0

    def note(self, index: int, metrics: bytes) -> None:
        self._reports[index] = metrics

    def retire(self, index: int) -> None:
        self._deaths += 1
        families = _parse(self._reports.pop(index, b""))
        # A sink's counts are on disk, so the next exporter goes on from them.
        kept = [head for head in families if not head.endswith("gauge") and " outgate_sink_" not in head]
        _merge(self._retired, {head: families[head] for head in kept})

    def render(self, serving: int) -> bytes:
        total: _Families = {}
        for families in (*map(_parse, self._reports.values()), self._retired):
            _merge(total, families)
        lines = []
        for head, series in total.items():
            lines += [head, *(f"{name} {value!r}" for name, value in series.items())]
        return "\n".join([*lines, _OWN.format(serving, self._deaths)]).encode()


def _parse(metrics: bytes) -> _Families:
    families: _Families = {}
    for family in metrics.decode().split("# HELP ")[1:]:
        text, kind, *lines = family.splitlines()
        samples = (line.rpartition(" ") for line in lines)
        families[f"# HELP {text}\n{kind}"] = {name: float(value) for name, _, value in samples}
    return families


def _merge(total: _Families, families: _Families) -> None:
    for head, series in families.items():
        join = _GAUGES.get(head.split()[2], max) if head.endswith("gauge") else float.__add__
        known = total.setdefault(head, {})
        for name, value in series.items():
            known[name] = join(known[name], value) if name in known else value


_TIMEOUT_SECONDS = 2


class Scrapes:
    def __init__(self, children: Mapping[int, Child]) -> None:
        self._children = children
        self._totals = Totals()
        self._awaited: set[int] = set()
        self._answer_by: float | None = None

    def begin(self) -> None:
        """Scrapes that overlap get one answer."""
        if self._answer_by is None:
            self._answer_by = time.monotonic() + _TIMEOUT_SECONDS
            self._awaited = {index for index, child in self._children.items() if child.ready}
            for index in self._awaited:
                self._children[index].send(Command.REPORT)

    def note(self, index: int, report: Report) -> None:
        self._totals.note(index, report.metrics)
        if report.asked:
            self._awaited.discard(index)

    def retire(self, index: int) -> None:
        self._totals.retire(index)
        self._awaited.discard(index)

    def answer_if_due(self) -> None:
        if self._answer_by is None or (self._awaited and time.monotonic() < self._answer_by):
            return
        self._answer_by = None
        if first := self._children.get(FIRST):
            first.send(Scraped(self._totals.render(sum(one.ready for one in self._children.values()))))
