"""The `store` section and OUTGATE_STORE. No error quotes a URL, as it may hold a password."""

import dataclasses
import os
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from outgate.base.errors import OutgateError
from outgate.base.units import parse_duration
from outgate.base.yaml import Node, suggest
from outgate.config import values
from outgate.policy.hosts import InvalidHost, parse_authority
from outgate.sessions.valkey.settings import StoreSettings

if TYPE_CHECKING:
    from outgate.config import Config

VARIABLE = "OUTGATE_STORE"
_TLS = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
_KEYS = ("url", "user", "password", "ca", "grace")
_EXAMPLE = "redis://HOST:6379/0, or rediss:// for TLS"
_LONGEST_GRACE = 6 * 3600


def read_store(node: Node) -> StoreSettings:
    fields = _fields(node, "`store`", _KEYS) if isinstance(node.value, dict) else {"url": node}
    if text := os.environ.get(VARIABLE):
        store = _from_variable(text)
    elif "url" in fields:
        store = _from_file(fields["url"])
    else:
        raise node.error(f"`store` has no `url`; add one like {_EXAMPLE}, or set {VARIABLE}")
    if "user" in fields:
        store = dataclasses.replace(store, user=fields["user"].text("`user`"))
    if password := fields.get("password"):
        if file := _fields(password, "`password`", values.SECRET_SOURCES).get("file"):
            store = dataclasses.replace(store, password_file=values.path(file, "`file`"))
        store = dataclasses.replace(store, password=values.secret(password, "`password`"))
    if store.user and not store.password:
        raise node.error("`store` has a user but no password; add `password: {env: VARIABLE}`")
    if ca := fields.get("ca"):
        if not store.tls:
            raise ca.error("`ca` is for TLS, which the URL does not ask for; start it with rediss://")
        if not (path := values.path(ca, "`ca`")).is_file():
            raise ca.error(f"`ca` names {path}, which is not a file; check the path")
        store = dataclasses.replace(store, ca=path)
    return dataclasses.replace(store, grace=_grace(fields["grace"])) if "grace" in fields else store


def with_store_variable(config: "Config") -> "Config":
    """Apply OUTGATE_STORE, which takes effect even if the config has no `store`."""
    text = os.environ.get(VARIABLE)
    return dataclasses.replace(config, store=_from_variable(text)) if text and not config.store else config


def _fields(node: Node, what: str, known: tuple[str, ...]) -> dict[str, Node]:
    """Work like `Node.fields`, but never quote an unknown key, since `{hunter2}` is a key to YAML."""
    fields = node.value if isinstance(node.value, dict) else {}
    for key, entry in fields.items():
        if key not in known:
            raise entry.error(f"{what} has a key that is not known; {suggest(key, known)}")
    return fields


def _from_variable(text: str) -> StoreSettings:
    try:
        return _parse(text.strip())
    except ValueError as error:
        raise OutgateError(f"{VARIABLE} {error}; write it like {_EXAMPLE}.") from None


def _from_file(node: Node) -> StoreSettings:
    try:
        store = _parse(node.text("the URL of `store`"))
    except ValueError as error:
        raise node.error(f"the URL of `store` {error}; write it like {_EXAMPLE}") from None
    if store.password is not None:
        raise node.error(
            "the URL of `store` holds a password; write `password: {env: VARIABLE}` beside `url`"
        )
    return store


def _parse(text: str) -> StoreSettings:
    if text.partition("://")[0].lower() not in _TLS:
        raise ValueError("is not a Valkey or Redis URL")
    try:
        url = urlsplit(text)
        host, port = parse_authority(url.netloc.rpartition("@")[2], 6379)
    except (InvalidHost, ValueError):
        raise ValueError("has no valid host and port") from None
    if url.query or url.fragment or not re.fullmatch("(/[0-9]{0,5})?", url.path):
        raise ValueError("can have only a database's number after its port")
    user, password = (unquote(part) if part else None for part in (url.username, url.password))
    name = host.text if host.address is None else str(host.address)
    return StoreSettings(name, port, int(url.path[1:] or 0), _TLS[url.scheme], user, password)


def _grace(node: Node) -> float:
    text = node.text("`grace`")
    try:
        seconds = 0 if text.lower() in ("0", "0s", "off") else parse_duration(text)
    except ValueError:
        raise node.error("`grace` takes a time; write one such as 5m") from None
    if seconds > _LONGEST_GRACE:
        raise node.error("`grace` is how long a revocation may go unheard; write at most 6h")
    return seconds
