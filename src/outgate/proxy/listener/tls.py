"""The TLS listener's certificate, which is reloaded when its files change, and the listener's URL."""

import asyncio
import ssl
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from outgate.base.errors import OutgateError
from outgate.base.file_watcher import FileWatcher
from outgate.base.net import Endpoint, server_context
from outgate.policy.hosts import authority, parse_host


@dataclass(frozen=True)
class TlsListener:
    listen: Endpoint
    certificate: Path
    key: Path
    advertise: str | None = None  # HOST:PORT


class ListenerCertificate(FileWatcher[ssl.SSLContext]):
    """Reloads the certificate. While the files are unusable, as in mid-renewal, the last pair stays."""

    REJECTED = "The previous certificate stays in use."

    def __init__(self, settings: TlsListener) -> None:
        """Raises OutgateError."""
        super().__init__(settings.certificate, (settings.certificate, settings.key))
        self._settings = settings
        self._context = self._read()

    def context(self) -> ssl.SSLContext:
        return self._context

    def url(self, bound: Endpoint) -> str:
        """Return the URL for clients.

        They verify its host, so without `advertise` it is the certificate's.
        """
        if self._settings.advertise:
            return f"https://{self._settings.advertise}"
        try:
            leaf = x509.load_pem_x509_certificate(self._settings.certificate.read_bytes())
            held = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            names = [name for name in held.get_values_for_type(x509.DNSName) if "*" not in name]
            host = parse_host([*names, *map(str, held.get_values_for_type(x509.IPAddress))][0])
        except (OSError, ValueError, IndexError, x509.ExtensionNotFound):
            raise OutgateError(
                f"{self._settings.certificate} names no single host for clients to dial; "
                "add `advertise: HOST:PORT` under `listen_tls`."
            ) from None
        return f"https://{authority(host, bound.port)}"

    async def _load(self) -> ssl.SSLContext:
        return await asyncio.to_thread(self._read)

    def _apply(self, content: ssl.SSLContext, *, requested: bool, recovered: bool) -> None:
        self._context = content

    def _read(self) -> ssl.SSLContext:
        return server_context("listen_tls", self._settings.certificate, self._settings.key)
