"""Finds cargo's registries. Stable cargo cannot print its settings, so its files are read directly."""

import json
import os
import re
from pathlib import Path
from typing import Any

from outgate.authoring.registries.survey import Survey, read_settings, read_toml, upwards

_DEFAULT = "crates-io"  # cargo's name for its built-in source
_TEMPLATE = r"/[^/]*\{"  # where a `dl` starts to vary


def cargo(survey: Survey) -> None:
    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    tables = _tables([*(directory / ".cargo" for directory in upwards()), home])
    indexes = {
        name: url
        for name, table in tables.items()
        if (url := table.get("index") or table.get("registry")) and "replace-with" not in table
    }
    for name, url in indexes.items():
        survey.add(url, f"cargo's registry {name}", preset="cargo" if url.startswith("sparse+") else "git")
    cached = _cached(home)
    hosts = {found.place.host.text for found in survey.found}
    if "replace-with" not in tables.get(_DEFAULT, {}):
        # The built-in registry is in no setting, but the cache has it once cargo has used it.
        others = sorted({host for host, _ in cached} - hosts)
        for host in others:
            survey.add(f"https://{host}", "an index in cargo's cache")
        if not others:
            survey.problems.append(
                "Cargo has not used its built-in registry here, so that host is not known."
            )
        hosts.update(others)
    for host, downloads in cached:
        if host in hosts:
            survey.add(downloads, f"`dl` of the index at {host}", cut=_TEMPLATE)
    survey.notes.append(
        "An index names its download host when it is fetched: `outgate policy learn` finds it."
    )


def _tables(directories: list[Path]) -> dict[str, dict[str, Any]]:
    """Return registries and sources by name. The nearest file wins, and a variable wins over files."""
    tables: dict[str, dict[str, Any]] = {}
    for directory in reversed(directories):
        settings = read_toml(directory / "config") or read_toml(directory / "config.toml")
        for kind in ("registries", "source"):
            for name, table in settings.get(kind, {}).items():
                tables.setdefault(name, {}).update(table)
    for variable, url in os.environ.items():
        if found := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable):
            tables.setdefault(found[1].lower().replace("_", "-"), {})["index"] = url
    return tables


def _cached(home: Path) -> list[tuple[str, str]]:
    """Return the host and `dl` of each sparse index in cargo's cache, whose directories are HOST-HASH."""
    return [
        (path.parent.name.rpartition("-")[0], json.loads(read_settings(path) or b"")["dl"])
        for path in sorted(home.glob("registry/index/*/config.json"))
    ]
