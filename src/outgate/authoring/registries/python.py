"""Finds the indexes of pip and uv. Each tool's built-in default is read from its own help."""

import ast
import os
import re
from pathlib import Path
from typing import Any

from outgate.authoring.registries.survey import QueryFailed, Survey, ask, installed, read_toml, upwards

_SIMPLE = r"/\+?simple/?$"  # an index keeps its files beside this directory
_FILES = (
    "An index may keep its files elsewhere, which cannot be known offline: `outgate policy learn` finds it."
)


def pip(survey: Survey) -> None:
    program = installed("pip", "pip3")
    listed = dict(re.findall(r"^([^=\n]+)=(.*)$", ask(program, "config", "list"), re.MULTILINE))

    def setting(name: str) -> list[str]:
        keys = (f"{section}.{name}" for section in (":env:", "install", "global"))
        return next((ast.literal_eval(listed[key]).split() for key in keys if key in listed), [])

    for name in ("index-url", "extra-index-url"):
        for url in setting(name):
            survey.add(url, f"pip's {name}", cut=_SIMPLE)
    for url in setting("find-links"):
        survey.add(url, "pip's find-links", cut=r"/[^/]*\.html?$")
    if not setting("index-url"):
        survey.add(_default(ask(program, "install", "--help"), "--index-url"), "pip's default", cut=_SIMPLE)
    survey.notes.append(_FILES)


def uv(survey: Survey) -> None:
    defaults = [os.environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")]
    extras = [url for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL") for url in os.environ.get(name, "").split()]
    for settings in _uv_settings():
        for table in (settings, settings.get("pip", {})):
            defaults += (index["url"] for index in table.get("index", ()) if index.get("default"))
            defaults.append(table.get("index-url"))
            extras += (index["url"] for index in table.get("index", ()) if not index.get("default"))
            extras += table.get("extra-index-url", ())
    for url in extras:
        survey.add(re.sub(r"^[\w.-]+=", "", url), "an index of uv", cut=_SIMPLE)
    default = next(filter(None, defaults), None) or _default(ask("uv", "help", "add"), "--default-index <")
    survey.add(re.sub(r"^[\w.-]+=", "", default), "uv's default index", cut=_SIMPLE)
    survey.notes.append(_FILES)


def _uv_settings() -> list[dict[str, Any]]:
    """Return uv's settings: the nearest project's, the user's and the system's."""
    projects = (
        read_toml(directory / "uv.toml") or read_toml(directory / "pyproject.toml").get("tool", {}).get("uv")
        for directory in upwards()
    )
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [
        next(filter(None, projects), {}),
        read_toml(user / "uv/uv.toml"),
        read_toml(Path("/etc/uv/uv.toml")),
    ]


def _default(help_text: str, option: str) -> str:
    found = re.search(rf"^ +(?:-\w, )?{option}[^\n]*?\n?[^\n]*?(https?://[^\s)>]+)", help_text, re.MULTILINE)
    if found is None:
        raise QueryFailed("No index is set, and the tool's help does not name its default.")
    return found[1]
