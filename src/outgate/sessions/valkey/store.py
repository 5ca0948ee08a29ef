"""Implements the store interface on Valkey or Redis."""

import logging
from contextlib import suppress

from outgate.base.errors import OutgateError
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.valkey.approvals import ValkeyApprovals
from outgate.sessions.valkey.changes import read_changes
from outgate.sessions.valkey.ledger import ValkeyLedger
from outgate.sessions.valkey.server import Server
from outgate.sessions.valkey.sessions import ValkeySessions
from outgate.sessions.valkey.settings import StoreSettings

log = logging.getLogger(__name__)


class ValkeyStore:
    def __init__(self, settings: StoreSettings) -> None:
        self.server = Server(settings)
        self.sessions = ValkeySessions(self.server)
        self.ledger = ValkeyLedger(self.server)
        self.approvals = ValkeyApprovals(self.server)

    def clock(self) -> float:
        return self.server.clock()

    async def check(self) -> None:
        """Connect and read the server's clock. Raises OutgateError if the server is not safe as a store."""
        try:
            await read_changes(self.server, 0)
        except StoreUnavailable as error:
            raise OutgateError(f"{str(error).removesuffix('.')}; check the server and `store`.") from None
        facts: dict[str, str] = {}
        with suppress(StoreUnavailable):  # an ACL may keep INFO to itself
            (info,) = await self.server.ask(("INFO",))
            facts = dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
        where = f"The session store at {self.server.settings}"
        if facts.get("maxmemory", "0") != "0" and facts.get("maxmemory_policy", "").startswith("allkeys"):
            raise OutgateError(f"{where} may evict a revocation; set its `maxmemory-policy` to noeviction.")
        if facts.get("aof_enabled") == "0":
            log.warning("%s has `appendonly no`, so its restart loses sessions and revocations.", where)

    async def close(self) -> None:
        await self.server.close()
