"""The values of a secret that an origin may still know: the present one, and those it lately replaced."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from outgate.secrets.echoes import Echo

KEPT_SECONDS = 3600  # after it was replaced; longer if it lives longer
KEPT_VALUES = 16
KEPT_OF_WORKERS = 64


class Told(NamedTuple):
    """A value that some worker has used."""

    texts: tuple[str, ...]
    until: float


class Recent:
    tell: Callable[[Told], None] | None = None  # the other workers
    on_told: Callable[[Told], None] | None = None

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.name = name
        self._clock = clock
        self._present: tuple[str, ...] = ()
        self._echoes: dict[tuple[str, ...], Echo] = {}
        self._replaced: dict[tuple[str, ...], float] = {}  # and when; oldest first
        self._expiries: dict[tuple[str, ...], float] = {}  # no earlier than the true ones
        self._told: dict[tuple[str, ...], tuple[Echo, float]] = {}  # and until when; oldest first

    def learn(self, texts: tuple[str, ...], lifetime: float | None = None) -> Echo:
        """`texts` are the parts of the present value, and what is sent for it."""
        if texts != self._present:
            if self._present:
                self._replaced[self._present] = self._clock()
            if self._replaced.pop(texts, None) is None:
                self._echoes[texts] = Echo(self.name, *texts)
            self._present = texts
            self._expiries[texts] = self._clock() + (lifetime or KEPT_SECONDS)
            if self.tell is not None:
                self.hear(told := Told(texts, self._clock() + (lifetime or math.inf) + KEPT_SECONDS))
                self.tell(told)
            self._forget()
        return self._echoes[texts]

    def echoes(self) -> list[Echo]:
        self._forget()
        others = (self._told[one.texts][0] for one in self.told() if one.texts not in self._echoes)
        return [*self._echoes.values(), *others]

    def hear(self, told: Told) -> None:
        if self.on_told is not None:
            self.on_told(told)
        known = self._told.pop(told.texts, None)
        echo, until = known or (Echo(self.name, *told.texts), told.until)
        self._told[told.texts] = echo, max(until, told.until)
        if len(self._told) > KEPT_OF_WORKERS:
            del self._told[next(iter(self._told))]

    def told(self) -> list[Told]:
        return [Told(texts, until) for texts, (_, until) in self._told.items() if self._clock() < until]

    @property
    def crowded(self) -> bool:
        """So many may still be valid that more replacements could push one of them out."""
        now = self._clock()
        return sum(now < expiry for expiry in self._expiries.values()) >= KEPT_VALUES // 2

    def _forget(self) -> None:
        while self._replaced:
            texts, when = next(iter(self._replaced.items()))
            until = max(when + KEPT_SECONDS, self._expiries[texts])
            if len(self._echoes) <= KEPT_VALUES and self._clock() < until:
                return
            del self._replaced[texts], self._echoes[texts], self._expiries[texts]
