"""Parses durations, sizes and counts. Every file, flag and API field reads them through this module.

A form that people mean in different ways (`10M`, `5Mb`, `1,500MB`) is refused, never guessed at. A count
cannot be a fraction, so there `1,500` has one meaning. Every ValueError gives the cause and the fix, and
quotes nothing of the input.
"""

import re
from datetime import UTC, datetime
from fractions import Fraction

MAX_AMOUNT = 2**53 - 1  # exact in JSON, in a float and in every store
MAX_SECONDS = 100 * 365 * 86400

_NUMBER = r"([0-9]{1,30}(?:_[0-9]{3}){0,9}(?:\.[0-9]{1,30})?)"
_BARE_NUMBER = re.compile(_NUMBER)
_COUNT = re.compile(r"[0-9]{1,30}(?:_[0-9]{3}){0,9}|[1-9][0-9]{0,2}(?:[_,][0-9]{3}){1,9}")
_QUANTITY = re.compile(_NUMBER + r" *([A-Za-z]*)")
_SPAN = re.compile(_NUMBER + r" *([A-Za-z]+) *")
_SPANS = re.compile(f"(?:{_SPAN.pattern}){{1,5}}")
_BITS = re.compile(r"(?i:[kmgtp]?i?(?:bits?|bps))|[KMGTP]i?b")

_SECONDS = {
    word: seconds
    for seconds, words in {
        Fraction(1, 1000): "ms",
        Fraction(1): "s sec secs second seconds",
        Fraction(60): "m min mins minute minutes",
        Fraction(3600): "h hr hrs hour hours",
        Fraction(86400): "d day days",
        Fraction(604800): "w week weeks",
    }.items()
    for word in words.split()
}
_SIZES = {
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGTP", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("kMGTP", 1)},
    "B": 1,
}
_BYTES = {unit.lower(): size for unit, size in _SIZES.items()} | {"byte": 1, "bytes": 1}
_LARGEST_FIRST = sorted(_SIZES.items(), key=lambda entry: -entry[1])


def parse_duration(text: str, *, bare_seconds: bool = False) -> float:
    """Return the seconds in `90s`, `15m`, `1.5 hours` or `1h30m`.

    With `bare_seconds`, a number without a unit is seconds. That suits a timeout, but not a setting such as
    the journal's `max_age`, where a user who writes 30 may mean days.
    """
    text = text.strip()
    if bare_seconds and _BARE_NUMBER.fullmatch(text):
        text += "s"
    spans = _SPAN.findall(text) if _SPANS.fullmatch(text) else []
    if not spans or any(unit.lower() not in _SECONDS for _, unit in spans):
        raise ValueError("it is not a number with a unit of time; write it like 90s, 15m, 2h or 7d")
    seconds = sum(Fraction(number) * _SECONDS[unit.lower()] for number, unit in spans)
    if seconds > MAX_SECONDS:
        raise ValueError("it is more than 100 years; write a shorter time")
    return float(seconds)


def parse_size(text: str, *, bare_bytes: bool = False) -> int:
    """Return the bytes in `512B`, `20MB` (powers of 1000) or `1.5GiB` (powers of 1024).

    With `bare_bytes`, a count without a unit is bytes.
    """
    if bare_bytes and _COUNT.fullmatch(text.strip()):
        return parse_count(text)
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        raise ValueError("it is not a size; write a number without commas and a unit, like 500MB or 1.5GiB")
    number, unit = match.groups()
    if _BITS.fullmatch(unit):
        raise ValueError("sizes are in bytes, and that reads as bits; write MB or MiB (8 Mbit is 1MB)")
    if re.fullmatch("[KMGTP]I?", unit.upper()):
        prefix = unit[0].upper()
        raise ValueError(f"its unit is ambiguous; write {prefix}B for powers of 1000 or {prefix}iB for 1024")
    if unit.lower() not in _BYTES:
        raise ValueError("it has no known unit; add one of B, kB, MB, GB, TB, KiB, MiB, GiB or TiB")
    return _bounded(int(Fraction(number) * _BYTES[unit.lower()]))


def parse_count(text: str) -> int:
    """Return the whole number in `1500`, `1,500` or `1_500`."""
    if not _COUNT.fullmatch(text := text.strip()):
        raise ValueError("it is not a whole number; write digits only, like 600")
    return _bounded(int(text.replace(",", "")))


def size_text(size: int) -> str:
    """Write a size in the largest unit that holds it exactly, so that `parse_size` gives it back."""
    unit, each = next(entry for entry in _LARGEST_FIRST if size % entry[1] == 0) if size else ("B", 1)
    return f"{size // each}{unit}"


def moment(seconds: float) -> datetime:
    """Return a Unix time as the API gives it: in UTC, to the millisecond."""
    return datetime.fromtimestamp(round(seconds, 3), UTC)


def _bounded(amount: int) -> int:
    if amount > MAX_AMOUNT:
        raise ValueError(f"it is too large to be counted; write at most {MAX_AMOUNT:,}")
    return amount
