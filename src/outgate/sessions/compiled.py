"""Stored snapshots as compiled policies. Sessions with the same snapshot share one, while any is alive."""

import asyncio
from collections.abc import Iterable
from weakref import WeakValueDictionary

from outgate.errors import OutgateError
from outgate.policy.loader import parse_stored_policy
from outgate.policy.rules import Policy
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.records import fingerprint
from outgate.sessions.store import SessionStore


class Compiled:
    def __init__(self, store: SessionStore) -> None:
        self._store = store
        self._policies: WeakValueDictionary[str, Policy] = WeakValueDictionary()

    def remember(self, key: str, policy: Policy) -> Policy:
        """The one to share. It is kept for as long as someone holds it."""
        return self._policies.setdefault(key, policy)

    async def fetch(self, keys: Iterable[str]) -> dict[str, Policy]:
        return {key: self._policies.get(key) or self.remember(key, await self._compile(key)) for key in keys}

    async def _compile(self, key: str) -> Policy:
        text = await self._store.snapshot(key)
        if fingerprint(text) != key:
            raise StoreUnavailable("The session store is damaged: a policy is not what was stored.")
        try:
            return await asyncio.to_thread(parse_stored_policy, text)
        except OutgateError as error:
            raise StoreUnavailable(f"The session store is damaged: {error}") from error
