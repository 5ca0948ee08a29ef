"""Reads the tables in docs/reference/bounds.md."""

import re
from pathlib import Path
from typing import NamedTuple

from outgate.base.units import parse_duration, parse_size

_FIGURE = re.compile(r"(?<![\w.])(\d+(?:,\d{3})*(?:\.\d+)?)(?: ([KMG]iB|s|min|hours?|days?|years)\b)?")


class Line(NamedTuple):
    name: str
    figures: tuple[float, ...]
    past: str


def read_page():
    text = (Path(__file__).parents[2] / "docs/reference/bounds.md").read_text()
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:2] == "| "
    ]
    return [
        Line(name, tuple(_amount(*found) for found in _FIGURE.findall(value)), past)
        for name, value, *_, past in rows
        if name != "what"
    ]


def _amount(number, unit):
    number = number.replace(",", "")
    if unit == "years":
        return float(number) * 365 * 86400
    if not unit:
        return float(number)
    return (parse_size if unit.endswith("B") else parse_duration)(number + unit)
