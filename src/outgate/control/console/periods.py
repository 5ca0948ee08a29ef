"""Counts over the last five minutes, hour and day, in a fixed number of steps."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum


class Period(StrEnum):
    MINUTES = "5m"
    HOUR = "1h"
    DAY = "24h"


STEPS = 60
STEP_SECONDS = {Period.MINUTES: 5, Period.HOUR: 60, Period.DAY: 1440}


class Series:
    def __init__(self) -> None:
        self._steps: dict[int, dict[int, dict[str, int]]] = {width: {} for width in STEP_SECONDS.values()}

    def add(self, second: int, counts: Mapping[str, int]) -> None:
        for width, steps in self._steps.items():
            step = steps.setdefault(second // width, {})
            for name, count in counts.items():
                step[name] = step.get(name, 0) + count
            if len(steps) > STEPS:
                del steps[min(steps)]

    def steps(self, period: Period, now: float) -> dict[int, Mapping[str, int]]:
        """Return the counts by the second at which each step starts. The last step is still under way."""
        width, numbers = STEP_SECONDS[period], _numbers(period, now)
        return {number * width: self._steps[width].get(number, {}) for number in numbers}

    def total(self, period: Period, now: float) -> Counter[str]:
        numbers, total = _numbers(period, now), Counter[str]()
        for number, step in self._steps[STEP_SECONDS[period]].items():
            if number in numbers:
                total.update(step)
        return total


def _numbers(period: Period, now: float) -> range:
    last = int(now) // STEP_SECONDS[period]
    return range(last - STEPS + 1, last + 1)
