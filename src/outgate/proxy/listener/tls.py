"""The TLS listener's certificate, which is read again when its files change, and the URL that it gives."""

import logging
import ssl
import time
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint, server_context
from outgate.policy.hosts import authority, parse_host

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1


@dataclass(frozen=True)
class TlsListener:
    listen: Endpoint
    certificate: Path
    key: Path
    advertise: str | None = None  # HOST:PORT


class ListenerCertificate:
    def __init__(self, settings: TlsListener) -> None:
        """Raises OutgateError."""
        self._settings = settings
        self._seen = self._stamps()
        self._context = self._load()
        self._next_check = 0.0

    def context(self) -> ssl.SSLContext:
        """Files that cannot be used, as between the two writes of a renewal, leave the last pair in use."""
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            if (stamps := self._stamps()) != self._seen:
                self._seen = stamps
                try:
                    self._context = self._load()
                except OutgateError as error:
                    log.warning("%s The previous certificate stays in use.", error)
        return self._context

    def url(self, bound: Endpoint) -> str:
        """What clients are told. They verify its host, so without `advertise` that is the certificate's."""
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

    def _stamps(self) -> list[tuple[int, ...]] | None:
        try:
            found = [path.stat() for path in (self._settings.certificate, self._settings.key)]
        except OSError:
            return None
        return [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found]

    def _load(self) -> ssl.SSLContext:
        return server_context("listen_tls", self._settings.certificate, self._settings.key)
