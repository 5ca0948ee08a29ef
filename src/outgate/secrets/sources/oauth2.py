"""An access token, minted by the client credentials grant of RFC 6749, section 4.4."""

import base64
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from outgate.secrets.sources import Footprint, Source, Value
from outgate.secrets.sources.errors import SourceFailed

if TYPE_CHECKING:
    from outgate.secrets.sources.web import Web

# Errors quote only these codes, because the rest of a reply may echo the client's secret.
_FIXES = {
    "invalid_client": "check `client_id`, `client_secret` and `auth`",
    "unauthorized_client": "let the client use the client credentials grant",
    "unsupported_grant_type": "let the client use the client credentials grant",
    "invalid_scope": "check `scopes`",
    "invalid_target": "check `resource` and `audience`",
}


class ClientAuth(StrEnum):
    BASIC = "basic"
    POST = "post"


@dataclass(frozen=True)
class OAuth2(Source):
    mints = True

    token_url: str
    client_id: str
    client_secret: Source
    scopes: tuple[str, ...] = ()
    audience: str | None = None
    resource: str | None = None
    auth: ClientAuth = ClientAuth.BASIC
    ca: Path | None = None

    @property
    def inputs(self) -> tuple[Source, ...]:
        return (self.client_secret,)

    @property
    def footprint(self) -> Footprint:
        return Footprint(trusted=(self.ca,) if self.ca else ())

    async def fetch(self, web: "Web") -> Value:
        secret = (await self.client_secret.fetch(web)).text
        optional = {"scope": " ".join(self.scopes), "audience": self.audience, "resource": self.resource}
        form = {"grant_type": "client_credentials"} | {key: text for key, text in optional.items() if text}
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if self.auth is ClientAuth.POST:
            form |= {"client_id": self.client_id, "client_secret": secret}
        else:  # section 2.3.1 has both encoded before they are joined
            pair = f"{quote(self.client_id, safe='')}:{quote(secret, safe='')}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        reply = await web.call("POST", self.token_url, self.ca, headers, urlencode(form).encode())
        if (code := str(reply.content.get("error"))) in _FIXES:
            raise SourceFailed(f"the token service answered {code}; {_FIXES[code]}")
        reply.require_success("the token service", {401: _FIXES["invalid_client"], 404: "check `token_url`"})
        if not isinstance(token := reply.content.get("access_token"), str):
            raise SourceFailed("the token service gave no access_token; check `token_url`")
        return Value(token, lifetime=_seconds(reply.content.get("expires_in")))


def _seconds(stated: object) -> float | None:
    """Parse `expires_in`, which some services send as a string. It counts as a day at most."""
    try:
        return None if stated is None else min(float(str(stated)), 86400)
    except ValueError:
        raise SourceFailed("the token service's expires_in is not a number; check `token_url`") from None
