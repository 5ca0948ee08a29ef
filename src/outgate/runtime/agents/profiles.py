"""Loads an agent profile and the profiles that it extends. A bare name always means a built-in profile."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from outgate.base.errors import OutgateError
from outgate.base.yaml import Node, decode, read_file, shown, suggest
from outgate.base.yaml_parser import parse_yaml
from outgate.policy.model import Handling
from outgate.policy.rule_parser import read_rule
from outgate.policy.rules import Rule
from outgate.secrets.definitions import NAME, Header

_DIRECTORY = Path(__file__).parent
_MOST_FILES = 8
_SETUP = ("args", "env", "files", "allow")
_TEXTS = ("summary", "program", "install", "marker")
_KEYS = ("version", "extends", *_TEXTS, "places", *_SETUP, "keys", "login")
_FILE = re.compile(r"(~|/etc)(/(?!\.\.?(/|$))[^/\0]{1,200})+")


class Setup(NamedTuple):
    """The settings that an agent gets. A profile has a common set, one for each key, and one for a login."""

    args: tuple[str, ...]
    env: Mapping[str, str]
    files: Mapping[str, str]
    rules: tuple[Rule, ...]

    def plus(self, more: "Setup") -> "Setup":
        env, files = {**self.env, **more.env}, {**self.files, **more.files}
        return Setup(self.args + more.args, env, files, self.rules + more.rules)


class Key(NamedTuple):
    secret: str
    variables: tuple[str, ...]  # of the host; the first that is set has the value
    header: str | None
    hosts: tuple[str, ...]
    setup: Setup


class Login(NamedTuple):
    command: tuple[str, ...]
    stored: str
    setup: Setup


class Profile(NamedTuple):
    name: str
    summary: str = ""
    program: str = ""
    install: str = ""
    marker: str = ""
    places: tuple[str, ...] = ()
    setup: Setup = Setup((), {}, {}, ())
    keys: tuple[Key, ...] = ()
    login: Login | None = None
    sources: tuple[Path, ...] = ()  # its own file is the last
    text: str = ""


def built_in() -> list[str]:
    return sorted(path.stem for path in _DIRECTORY.glob("*.yaml"))


def load_profile(name: str) -> Profile:
    profile = _load(name, Path(), 0)
    if not profile.program:
        raise OutgateError(f"{name} names no `program`; add one, or `extends: claude`.")
    return profile


def _load(name: str, beside: Path, depth: int) -> Profile:
    if "/" in name or name.lower().endswith((".yaml", ".yml", ".json")):
        path = beside / os.path.expanduser(name)
        label = str(path)
    elif name.lower() in built_in():
        path, label = _DIRECTORY / f"{name.lower()}.yaml", f"agent {name.lower()}"
    else:
        fix = suggest(name.lower().split("-")[0], built_in())
        raise OutgateError(f"There is no agent profile {shown(name)}; {fix}, or give a file like ./my.yaml.")
    text = decode(read_file(path), label)
    root = parse_yaml(text, label)
    fields = root.fields("an agent profile", _KEYS)
    if "version" not in fields or fields["version"].text("`version`") != "1":
        raise fields.get("version", root).error("the profile's version is not known; write `version: 1`")
    base = Profile(name)
    if "extends" in fields:
        if depth >= _MOST_FILES:
            raise fields["extends"].error("profiles extend each other in a circle; remove one `extends`")
        base = _load(_word(fields["extends"], "`extends`"), path.parent, depth + 1)
    summary, program, install, marker = (
        _word(fields[key], f"`{key}`") if key in fields else getattr(base, key) for key in _TEXTS
    )
    if "/" in program and not program.startswith(("/", "~/")):
        raise fields["program"].error("`program` cannot be a relative path; give a name or a full path")
    keys, login = base.keys, base.login
    if "keys" in fields:
        keys = tuple(map(_key, fields["keys"].items()))
    if "login" in fields:
        login = None if fields["login"].value is None else _login(fields["login"])
    places = (*_words(fields, "places"), *base.places)
    setup = base.setup.plus(_setup(fields))
    sources = (*base.sources, path)
    return Profile(name, summary, program, install, marker, places, setup, keys, login, sources, text)


def _setup(fields: Mapping[str, Node], secret: Node | None = None) -> Setup:
    env, files = _pairs(fields, "env"), _pairs(fields, "files")
    for key, node in env.items():
        if not NAME.fullmatch(key):
            raise node.error(f"{shown(key)} is not a variable's name; write NAME: value")
    for key, node in files.items():
        if not _FILE.fullmatch(key):
            raise node.error(f"a profile cannot write {shown(key)}; give a file's path below ~/ or /etc/")
    rules = (_rule(node, secret) for node in (fields["allow"].items() if "allow" in fields else ()))
    return Setup(
        _words(fields, "args"),
        {key: _verbatim(node, key) for key, node in env.items()},
        {key: _verbatim(node, key) for key, node in files.items()},
        tuple(rules),
    )


def _rule(node: Node, secret: Node | None) -> Rule:
    if secret:
        keys = node.value if isinstance(node.value, dict) else {"host": node}
        only = Node(node.file, node.line, "injected-only")
        node = Node(node.file, node.line, {"credentials": only, **keys, "secret": secret})
    return read_rule(node, denies=False, handling=Handling.INSPECT)


def _key(node: Node) -> Key:
    fields = node.fields("a key", ("secret", "variables", "header", *_SETUP))
    if "secret" not in fields or "allow" not in fields or not fields["allow"].items():
        raise node.error("a key needs `secret`, its name, and `allow`, the requests that get it")
    secret = fields["secret"].text("`secret`")
    variables = _words(fields, "variables") or (secret,)
    if not all(map(NAME.fullmatch, (secret, *variables))):
        raise node.error("`secret` and `variables` take the names of variables; never write a key's value")
    header = fields["header"].text("`header`") if "header" in fields else None
    try:
        if header:
            Header.parse(header)
    except ValueError as error:
        raise fields["header"].error(f"`header` cannot be used, as {error}") from None
    setup = _setup(fields, fields["secret"])
    hosts = (f"{rule.host.text}:{port}" for rule in setup.rules for port, _ in rule.ports.spans if port != 80)
    return Key(secret, variables, header, tuple(dict.fromkeys(hosts)), setup)


def _login(node: Node) -> Login:
    fields = node.fields("`login`", ("command", "stored", *_SETUP))
    stored = fields["stored"].text("`stored`") if "stored" in fields else ""
    if not (stored.startswith("~/") and _FILE.fullmatch(stored) and _words(fields, "command")):
        raise node.error("`login` needs `command`, its arguments, and `stored`, the file below ~/ it writes")
    return Login(_words(fields, "command"), stored, _setup(fields))


def _pairs(fields: Mapping[str, Node], key: str) -> dict[str, Node]:
    if key not in fields or (value := fields[key].value) is None:
        return {}
    if not isinstance(value, dict):
        raise fields[key].error(f"`{key}` needs lines of the form `name: value`")
    return {node.key: node for node in value.values()}


def _words(fields: Mapping[str, Node], key: str) -> tuple[str, ...]:
    return tuple(_word(each, f"an entry of `{key}`") for each in fields[key].items()) if key in fields else ()


def _word(node: Node, what: str) -> str:
    node.text(what)
    return _verbatim(node, what).strip()


def _verbatim(node: Node, what: str) -> str:
    text = node.value or ""
    if not isinstance(text, str) or "\0" in text:
        raise node.error(f"{what} takes plain text; put it in quotes")
    return text
