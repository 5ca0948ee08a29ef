"""Readers of single values in the config file. Each takes a node and `what`, the value's name in an error."""

import os
import re
from contextlib import suppress
from pathlib import Path

from outgate.base.net import Endpoint
from outgate.base.units import parse_count, parse_size
from outgate.base.yaml import Node, shown
from outgate.policy.hosts import IPNetwork, parse_network

SECRET_SOURCES = ("env", "file")

_MAX_SECRET_BYTES = 64 << 10
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def path(node: Node, what: str) -> Path:
    """Read a path. It is relative to the config file, wherever the gateway is started."""
    text = node.text(what)
    if not text.isprintable():
        raise node.error(f"{what} cannot be {shown(text)}; write a file's path")
    return Path(node.file).absolute().parent / os.path.expanduser(text.replace("\\", "/"))


def paths(node: Node, what: str) -> tuple[Path, ...]:
    return tuple(path(entry, what) for entry in node.items())


def endpoint(node: Node, what: str, default_port: int | None = None) -> Endpoint:
    try:
        return Endpoint.parse(node.text(what), default_port)
    except ValueError as error:
        raise node.error(f"{what} {error}") from None


def endpoint_or_off(node: Node, what: str) -> Endpoint | None:
    return None if node.text(what).lower() in ("off", "false", "no") else endpoint(node, what)


def networks(node: Node, what: str) -> tuple[IPNetwork, ...]:
    found = []
    for entry in node.items():
        for text in entry.text(what).split(","):
            try:
                found.append(parse_network(text.strip()))
            except ValueError as error:
                raise entry.error(f"{what} cannot take {shown(text)}: {error}") from None
    return tuple(found)


def count(node: Node, what: str) -> int:
    text = node.text(what)
    with suppress(ValueError):
        if number := parse_count(text):
            return number
    raise node.error(f"{what} cannot be {shown(text)}; write a whole number above 0, such as 1000")


def size(node: Node, what: str) -> int:
    text = node.text(what)
    try:
        return parse_size(text)
    except ValueError as error:
        raise node.error(f"{what} cannot be {shown(text)}: {error}") from None


def secret(node: Node, what: str) -> str:
    """Read the value that `{env: NAME}` or `{file: PATH}` points at. The caller checks other keys.

    No error quotes what is there, since a secret is easily pasted where its source belongs.
    """
    given = node.value if isinstance(node.value, dict) else {}
    if ("env" in given) == ("file" in given):
        raise node.error(f"{what} needs one source; write `env: VARIABLE` or `file: PATH`")
    source = given.get("env") or given["file"]
    value = _variable(source, what) if "env" in given else _file(source, what)
    if not value.strip():
        raise source.error(f"the source of {what} is not set, or is empty; put the value there")
    return value.strip()


def _variable(node: Node, what: str) -> str:
    if not _VARIABLE.fullmatch(name := node.text("`env`")):
        raise node.error(f"`env` of {what} takes a variable's name, without $; write one like CI_TOKEN")
    return os.environ.get(name, "")


def _file(node: Node, what: str) -> str:
    try:
        with path(node, "`file`").open("rb") as file:
            content = file.read(_MAX_SECRET_BYTES + 1)
        if len(content) > _MAX_SECRET_BYTES:
            raise node.error(f"the file of {what} is over 64 KiB; name one that holds only the value")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise node.error(f"the file of {what} cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise node.error(f"the file of {what} is not text; save it as UTF-8") from None
