"""Root certificates: the system's, the operator's extra ones, and the bundles that clients are given.

Certificates are DER bytes here. The system's roots come from where OpenSSL looks (so `SSL_CERT_FILE` and
`SSL_CERT_DIR` apply), or else from a distribution's usual bundle, or else from certifi.
"""

import base64
import binascii
import contextlib
import re
import ssl
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from outgate.base.ca_variables import OWN_CA_MARK
from outgate.base.errors import OutgateError

_USUAL_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_HASHED_NAME = "????????.[0-9]"
_PEM_BLOCK = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")
_PEM_START = b"-----BEGIN CERTIFICATE-----"
_LARGEST_FILE = 16 * 1024 * 1024


def system_roots() -> list[bytes]:
    paths = ssl.get_default_verify_paths()
    files = [Path(paths.cafile)] if paths.cafile else []
    if paths.capath:
        files += sorted(Path(paths.capath).glob(_HASHED_NAME))
    return _roots_in(files) or _roots_in(map(Path, _USUAL_BUNDLES)) or _roots_in([Path(certifi.where())])


def upstream_roots(extra: Sequence[Path]) -> list[bytes]:
    """Return the roots that origins are verified against: the operator's and the system's."""
    return [*(root for path in extra for root in read_extra_roots(path)), *system_roots()]


def read_extra_roots(path: Path) -> list[bytes]:
    """Return every certificate in a PEM or DER file from the operator.

    One damaged certificate is an error.
    """
    fix = "give --upstream-ca a PEM file of CA certificates"
    try:
        content = _read(path)
    except OSError as error:
        raise OutgateError(f"Cannot read {path} ({error.strerror}); {fix}.") from error
    announced = content.count(_PEM_START)
    roots = from_pem(content) if announced else [content]
    if len(roots) < announced or not all(map(_parse, roots)):
        cause = "a damaged certificate" if announced else "no certificate"
        raise OutgateError(f"{path} holds {cause}; {fix}.")
    return roots


def pem_bundle(system: Sequence[bytes], own: Sequence[bytes]) -> bytes:
    return to_pem(filter(_parse, system)) + OWN_CA_MARK + to_pem(own)


def to_pem(roots: Iterable[bytes]) -> bytes:
    return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode()


def java_trust_store(roots: Sequence[bytes]) -> bytes:
    """Return a PKCS #12 store without a password, with each certificate marked as trusted for a JVM."""
    certificates = filter(None, map(_parse, roots))
    entries = [pkcs12.PKCS12Certificate(each, b"root-%d" % n) for n, each in enumerate(certificates)]
    return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())


def _roots_in(files: Iterable[Path]) -> list[bytes]:
    roots: list[bytes] = []
    for file in files:
        with contextlib.suppress(OSError):
            # After `outgate env`, SSL_CERT_FILE names our own bundle. Our CA must not be taken for a system
            # root, or it would vouch for origins, and would stay in the bundle after being replaced.
            roots += from_pem(_read(file).partition(OWN_CA_MARK)[0])
    return list(dict.fromkeys(roots))


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST_FILE)


def from_pem(pem: bytes) -> list[bytes]:
    roots = []
    for block in _PEM_BLOCK.findall(pem):
        with contextlib.suppress(binascii.Error):
            roots.append(base64.b64decode(block))
    return roots


def _parse(root: bytes) -> x509.Certificate | None:
    with warnings.catch_warnings(action="ignore"):  # some public roots have a serial number of zero
        try:
            return x509.load_der_x509_certificate(root)
        except (ValueError, x509.InvalidVersion):
            return None
