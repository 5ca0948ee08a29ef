"""Opens connections to sinks. TLS is always verified, and proxy variables are ignored."""

import socket
import ssl
from urllib.parse import urlsplit

from outgate.audit.sinks.settings import SinkSettings, Tls
from outgate.audit.sinks.transport import TryLater
from outgate.base.http_client import client_context, open_socket

TLS_SCHEMES = ("https", "tls")


def tls_context(tls: Tls) -> ssl.SSLContext:
    return client_context(tls.ca, tls.certificate, tls.key)


def connect(settings: SinkSettings) -> socket.socket:
    """Connect to the sink. The TLS files are read each time, so a renewed certificate needs no restart."""
    url = urlsplit(settings.url)
    context = None
    if url.scheme in TLS_SCHEMES:
        try:
            context = tls_context(settings.tls)
        except OSError:
            raise TryLater("the files of `ca`, `certificate` or `key` cannot be read; check them") from None
    return open_socket(settings.url, settings.timeout, context)


def failure(settings: SinkSettings, error: OSError) -> TryLater:
    """Describe a connection error by host and port only, since the rest of a URL can be a secret."""
    peer = urlsplit(settings.url).netloc
    if isinstance(error, ssl.SSLCertVerificationError):
        why = error.verify_message.rstrip(".")
        return TryLater(f"the certificate of {peer} is not trusted ({why}); check `url` and `ca`")
    if isinstance(error, ssl.SSLError):
        why = (getattr(error, "reason", None) or "it was cut off").lower().replace("_", " ")
        return TryLater(f"TLS with {peer} failed ({why}); check the scheme, the port and `certificate`")
    if isinstance(error, TimeoutError):
        return TryLater(f"{peer} did not answer in {settings.timeout:g} s")
    return TryLater(f"cannot send to {peer} ({error.strerror or 'it closed the connection'})")
