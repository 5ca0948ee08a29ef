"""The HTTP client for vaults and token services.

It verifies TLS, uses no proxy, follows no redirect and bounds the reply. The operator chose these addresses,
so no policy applies to them and the system's resolver looks them up.
"""

import asyncio
import json
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from outgate.secrets.sources import SourceFailed

_MAX_REPLY_BYTES = 4 << 20  # GitHub describes each repository of a narrowed token


@dataclass(frozen=True)
class Reply:
    status: int
    content: dict[str, Any] = field(repr=False)  # empty unless the body is a JSON object

    def require_success(self, who: str, fixes: Mapping[int, str]) -> None:
        if 300 <= self.status < 400:
            raise SourceFailed(f"{who} answered with a redirect; set its URL to where that leads")
        if not 200 <= self.status < 300:
            raise SourceFailed(f"{who} answered {self.status}; {fixes.get(self.status, 'look at its log')}")


class Web:
    def __init__(self, context: ssl.SSLContext | None = None) -> None:
        """`context` verifies servers whose source names no CA. None is the system's roots."""
        self._context = context

    async def call(
        self, method: str, url: str, ca: Path | None, headers: Mapping[str, str], body: bytes | None = None
    ) -> Reply:
        await asyncio.to_thread(import_module, "aiohttp")  # slow enough to stall other sessions
        import aiohttp

        if not all(value.isprintable() for value in headers.values()):
            raise SourceFailed("a credential of its source has a control character; remove it")
        where = urlsplit(url).netloc
        context = self._context if self._context and not ca else await asyncio.to_thread(_trusting, ca)
        ours = {"User-Agent": "outgate", "Accept": "application/json", "Accept-Encoding": "identity"}
        try:
            async with (
                aiohttp.ClientSession(trust_env=False, auto_decompress=False) as client,
                client.request(
                    method, url, headers=ours | dict(headers), data=body, ssl=context, allow_redirects=False
                ) as response,
            ):
                content = bytearray()
                async for part in response.content.iter_any():
                    content += part
                    if len(content) > _MAX_REPLY_BYTES:
                        raise SourceFailed(f"the reply of {where} is over 4 MiB; check the URL")
                return Reply(response.status, json_object(bytes(content)))
        except aiohttp.ClientSSLError:
            raise SourceFailed(f"{where} did not pass TLS verification; check the URL, or set `ca`") from None
        except aiohttp.ClientConnectorError:
            raise SourceFailed(f"{where} cannot be reached; check the URL, and that it is up") from None
        except (aiohttp.ClientError, OSError, ValueError):
            raise SourceFailed(f"{where} gave no whole HTTP reply; check the URL") from None


def json_object(content: bytes | str) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _trusting(ca: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default context would honour SSLKEYLOGFILE
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if ca is None:
            context.load_default_certs()
        else:
            context.load_verify_locations(os.fspath(ca))
    except OSError:
        raise SourceFailed(f"{ca} cannot be read as certificates; give `ca` a PEM file") from None
    return context
