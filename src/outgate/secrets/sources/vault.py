"""A field of an entry in Vault's key-value engine, version 1 or 2."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from outgate.secrets.sources import Footprint, Source, Value, text_of
from outgate.secrets.sources.errors import SourceFailed

if TYPE_CHECKING:
    from outgate.secrets.sources.web import Web

_FIXES = {
    403: "check that the token is valid and may read the path",
    404: "check `path`, `mount`, `kv` and `namespace`",
    503: "unseal it",
}


@dataclass(frozen=True)
class Vault(Source):
    url: str
    mount: str
    path: str
    field: str
    token: Source
    version: int = 2
    namespace: str | None = None
    ca: Path | None = None

    @property
    def inputs(self) -> tuple[Source, ...]:
        return (self.token,)

    @property
    def footprint(self) -> Footprint:
        return Footprint(trusted=(self.ca,) if self.ca else ())

    async def fetch(self, web: "Web") -> Value:
        headers = {"X-Vault-Token": (await self.token.fetch(web)).text, "X-Vault-Request": "true"}
        if self.namespace:
            headers["X-Vault-Namespace"] = self.namespace
        entry = f"{self.mount}/data/{self.path}" if self.version == 2 else f"{self.mount}/{self.path}"
        reply = await web.call("GET", f"{self.url.rstrip('/')}/v1/{quote(entry)}", self.ca, headers)
        reply.require_success("Vault", _FIXES)
        found: object = reply.content
        for key in (*["data"] * self.version, self.field):
            found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, str):
            raise SourceFailed(f"its entry in Vault has no text under `{self.field}`; check `field` and `kv`")
        return Value(text_of(found.encode(errors="surrogatepass"), "its field in Vault"))
