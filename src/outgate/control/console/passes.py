"""The credentials that a browser holds in place of a token.

A ticket travels in a link, so it works once and briefly, and is worthless in a browser's history. It is
exchanged for a pass, which has its token's name and role, but only on the routes that the console uses. Both
are kept only in this process, as hashes.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from aiohttp import web

from outgate.config.tokens import Actor, token_hash

MOST_EACH = 32  # of a kind, for one token; the oldest is dropped


class Credential(Enum):
    TICKET = "ticket"
    PASS = "pass"


SECONDS = {Credential.TICKET: 300, Credential.PASS: 12 * 3600}


@dataclass(frozen=True)
class _Issued:
    kind: Credential
    actor: Actor
    expires_at: float


class Passes:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._held: dict[bytes, _Issued] = {}

    def issue(self, kind: Credential, actor: Actor) -> tuple[str, float]:
        """Make a credential, and return its secret and when it expires."""
        own = [key for key, held in self._held.items() if held.kind is kind and held.actor is actor]
        if len(own) >= MOST_EACH:
            del self._held[own[0]]
        secret, held = secrets.token_urlsafe(32), _Issued(kind, actor, self._clock() + SECONDS[kind])
        self._held[token_hash(secret)] = held
        return secret, held.expires_at

    def identify(self, kind: Credential | None, authorization: str) -> Actor | None:
        """Return the holder of a credential. A ticket is used up by this."""
        held = self._held.get(_key(authorization))
        if held is None or held.kind is not kind:
            return None
        if kind is Credential.TICKET:
            self.withdraw(authorization)
        return held.actor if self._clock() < held.expires_at else None

    def withdraw(self, authorization: str) -> None:
        self._held.pop(_key(authorization), None)


PASSES = web.AppKey("passes", Passes)


def _key(authorization: str) -> bytes:
    scheme, _, secret = authorization.partition(" ")
    return token_hash(secret.strip()) if scheme.lower() == "bearer" else b""
