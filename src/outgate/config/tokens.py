"""The `tokens` section, which says who may use the control API.

Only hashes are kept, and no error quotes a token.
"""

import hashlib
import re
from dataclasses import dataclass, field
from enum import StrEnum

from outgate.base.errors import OutgateError
from outgate.base.yaml import Node, shown
from outgate.config import values
from outgate.policy.compiled import Policy
from outgate.policy.hosts import IPNetwork
from outgate.policy.loader import load_policy

BUILT_IN_NAME = "admin"

_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")
_TOKEN = re.compile(r"[\x21-\x7e]{24,512}")
_MIN_DISTINCT = 8
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_SOURCES = (*values.SECRET_SOURCES, "sha256")
_ORCHESTRATORS_KEYS = ("ceiling", "sources", "max_sessions")


class Role(StrEnum):
    ADMIN = "admin"
    ORCHESTRATOR = "orchestrator"
    APPROVER = "approver"
    VIEWER = "viewer"


@dataclass(frozen=True)
class Actor:
    """The holder of a token."""

    name: str
    role: Role
    token_hash: bytes = field(repr=False)
    ceiling: Policy | None = None
    sources: tuple[IPNetwork, ...] = ()
    max_sessions: int | None = None

    def most_sessions(self, cap: int) -> int:
        """Return how many live sessions it may have, so that one orchestrator cannot lock the others out."""
        return self.max_sessions or (cap if self.role is Role.ADMIN else max(cap // 2, 1))

    def may_claim(self, source: IPNetwork) -> bool:
        """Whether it may give a session this source.

        A session with a source takes over the clients there, and locks out other sessions' credentials.
        """
        ends = source.network_address, source.broadcast_address
        return self.role is Role.ADMIN or any(all(end in own for end in ends) for own in self.sources)


def token_hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def is_strong(token: str) -> bool:
    return bool(_TOKEN.fullmatch(token)) and len(set(token)) >= _MIN_DISTINCT


def read_tokens(node: Node, what: str) -> tuple[Actor, ...]:
    if not isinstance(node.value, dict):
        raise node.error(f"{what} takes names; write lines like `ci: {{role: orchestrator, env: CI_TOKEN}}`")
    actors: dict[bytes, Actor] = {}
    for name, entry in node.value.items():
        actor = _actor(name, entry)
        if other := actors.get(actor.token_hash):
            raise entry.error(f"`{name}` has the same token as `{other.name}`; give each its own")
        actors[actor.token_hash] = actor
    return tuple(actors.values())


def _actor(name: str, node: Node) -> Actor:
    if not _NAME.fullmatch(name):
        raise node.error(f"a token cannot be named {shown(name)}; use up to 64 letters, digits and . _ @ -")
    if name == BUILT_IN_NAME:
        raise node.error("`admin` is the name of the token in the state directory; choose another")
    what = f"the token `{name}`"
    fields = node.fields(what, ("role", *_SOURCES, *_ORCHESTRATORS_KEYS))
    if "role" not in fields:
        raise node.error(f"{what} has no `role`; add one of {', '.join(Role)}")
    role = fields["role"].choice("`role`", Role)
    if sum(source in fields for source in _SOURCES) != 1:
        raise node.error(f"{what} needs one source; give it `env`, `file` or `sha256`")
    hashed = _given_hash(fields["sha256"]) if "sha256" in fields else _hash_of_source(node, what)
    for key in _ORCHESTRATORS_KEYS:
        if key in fields and role is not Role.ORCHESTRATOR:
            raise fields[key].error(
                f"`{key}` binds only an orchestrator, not the role {role}; remove one of them"
            )
    ceiling = _ceiling(fields["ceiling"]) if "ceiling" in fields else None
    sources = values.networks(fields["sources"], "`sources`") if "sources" in fields else ()
    most = values.count(fields["max_sessions"], "`max_sessions`") if "max_sessions" in fields else None
    return Actor(name, role, hashed, ceiling, sources, most)


def _given_hash(node: Node) -> bytes:
    if not _SHA256.fullmatch(text := node.text("`sha256`")):
        raise node.error("`sha256` takes 64 hex digits; get them with `printf %s TOKEN | sha256sum`")
    if (hashed := bytes.fromhex(text)) in (token_hash(""), token_hash("\n")):
        raise node.error("`sha256` is the hash of an empty token; hash the token itself")
    return hashed


def _hash_of_source(node: Node, what: str) -> bytes:
    if not is_strong(token := values.secret(node, what)):
        raise node.error(
            f"{what} is weak, as it needs 24 to 512 varied ASCII characters without spaces; "
            "make one with `openssl rand -hex 32`"
        )
    return token_hash(token)


def _ceiling(node: Node) -> Policy:
    path = values.path(node, "`ceiling`")
    try:
        return load_policy(path)
    except OutgateError as error:
        raise OutgateError(f"{node.place}: {error}") from None
