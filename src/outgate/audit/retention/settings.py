"""The `journal` section of the config. Without `max_age` or `max_size`, nothing is ever removed."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from outgate.audit.journal.files import SEGMENT_BYTES
from outgate.base.units import parse_duration, parse_size
from outgate.base.yaml import Node, shown

_SEGMENTS = 16  # `max_size` holds at least this many segments


class WhenFull(StrEnum):
    REFUSE = "refuse"
    DROP = "drop"


@dataclass(frozen=True)
class JournalSettings:
    max_age: float | None = None  # seconds
    max_size: int | None = None
    when_full: WhenFull = WhenFull.REFUSE

    @property
    def limited(self) -> bool:
        return self.max_age is not None or self.max_size is not None

    @property
    def segment_bytes(self) -> int:
        return min(SEGMENT_BYTES, self.max_size // _SEGMENTS) if self.max_size else SEGMENT_BYTES


def read_journal(node: Node, what: str) -> JournalSettings:
    fields = node.fields(what, ("max_age", "max_size", "when_full"))
    age, size, when_full = fields.get("max_age"), fields.get("max_size"), fields.get("when_full")
    if when_full is not None and size is None:
        raise when_full.error("`when_full` has no effect without `max_size`; add a size such as 10GiB")
    return JournalSettings(
        None if age is None else _amount(age, "`max_age`", parse_duration, "1s"),
        None if size is None else _amount(size, "`max_size`", parse_size, "256KiB"),
        WhenFull.REFUSE if when_full is None else when_full.choice("`when_full`", WhenFull),
    )


def _amount[T: (int, float)](node: Node, what: str, parse: Callable[[str], T], least: str) -> T:
    text = node.text(what)
    try:
        amount = parse(text)
    except ValueError as error:
        raise node.error(f"{what} cannot be {shown(text)}: {error}") from None
    if amount < parse(least):
        raise node.error(
            f"{what} cannot be {shown(text)}; write {least} or more, or leave it out for no limit"
        )
    return amount
