"""Opens connections to sinks. TLS is always verified, and proxy variables are ignored."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

from outgate.audit.sinks.settings import SinkSettings, Tls
from outgate.audit.sinks.transport import TryLater

TLS_SCHEMES = ("https", "tls")


def tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    for path in tls.ca:
        context.load_verify_locations(path)
    if not tls.ca:
        context.load_default_certs()
    if tls.certificate:
        context.load_cert_chain(tls.certificate, tls.key, password="")  # never prompt for a passphrase
    return context


def connect(settings: SinkSettings) -> socket.socket:
    """Connect to the sink. The TLS files are read each time, so a renewed certificate needs no restart."""
    url = urlsplit(settings.url)
    context = None
    if url.scheme in TLS_SCHEMES:
        try:
            context = tls_context(settings.tls)
        except OSError:
            raise TryLater("the files of `ca`, `certificate` or `key` cannot be read; check them") from None
    sock = socket.create_connection((url.hostname, url.port or 0), settings.timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return context.wrap_socket(sock, server_hostname=url.hostname) if context else sock


@contextlib.contextmanager
def deadline(sock: socket.socket, seconds: float) -> Iterator[None]:
    """Bound the time of a whole exchange. A socket timeout alone never fires if the peer drips bytes."""
    late = threading.Event()

    def cut() -> None:
        late.set()
        with contextlib.suppress(OSError):
            # bypass the TLS layer, which another thread is using
            socket.socket.shutdown(sock, socket.SHUT_RDWR)

    timer = threading.Timer(seconds, cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if late.is_set():
            raise TimeoutError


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
