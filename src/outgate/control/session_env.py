"""What a new session's sandbox needs to reach the gateway: a URL, variables and the CA's certificate."""

import asyncio
import os
from dataclasses import dataclass

from outgate.base.state_dir import StateDir
from outgate.ca.client_env import client_environment
from outgate.ca.leaf import Authority
from outgate.secrets.catalog import Catalog


@dataclass(frozen=True)
class SessionEnv:
    url: str  # without credentials
    variables: dict[str, str]
    ca_pem: str

    def for_session(self, id: str, token: str, placeholders: dict[str, str]) -> dict[str, object]:
        url = self.url.replace("://", f"://{id}:{token}@", 1)
        env = {name: url if value == self.url else value for name, value in self.variables.items()}
        return {"token": token, "proxy_url": url, "env": placeholders | env, "ca_pem": self.ca_pem}


class SessionEnvs:
    """Caches a session's environment.

    The trust files are slow to write, so they are rewritten only if lost or changed.
    """

    def __init__(self, state: StateDir, proxy_url: str, authority: Authority, secrets: Catalog) -> None:
        self.secrets = secrets
        self.authority = authority
        self._state = state
        self._url = proxy_url
        self._made: SessionEnv | None = None
        self._made_for = authority.root
        self._making = asyncio.Lock()

    async def get(self) -> SessionEnv:
        async with self._making:
            made, root = self._made, self.authority.root
            if made and root is self._made_for and os.path.exists(made.variables["SSL_CERT_FILE"]):
                return made
            variables = await asyncio.to_thread(client_environment, self._state, self._url, root.trusted_der)
            self._made, self._made_for = SessionEnv(self._url, variables, root.trusted_pem), root
            return self._made
