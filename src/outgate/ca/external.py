"""Loads and validates an external CA, which the operator supplies so that several gateways can share it.

Anything that would make clients refuse every leaf is an error here, where the cause can still be named.
"""

import codecs
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from outgate.base.errors import OutgateError
from outgate.ca.root import Root, SigningKey, extension, is_ca, outside_dates, parse_key

_MAX_FILE_BYTES = 1024 * 1024
_MIN_RSA_BITS = 2048
_FOR_SERVERS = {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE}


def load_external(certificate: Path, key: Path, also_trust: Sequence[Path], now: datetime) -> Root:
    """Load the CA, or raise OutgateError. `certificate` holds the signer and then its issuers, in order."""
    if not (chain := _certificates(certificate)):
        raise _file_error(certificate, "holds no certificate", "give a PEM file")
    others = [one for path in also_trust for one in _certificates(path)]
    private = _key(key)
    if private.public_key() != chain[0].public_key():
        fix = "give the matching key, and put the signing certificate before its issuers"
        raise _file_error(key, f"is not the key of the first certificate in {certificate}", fix)
    if isinstance(private, rsa.RSAPrivateKey) and private.key_size < _MIN_RSA_BITS:
        raise _file_error(key, f"has only {private.key_size} bits", f"clients want {_MIN_RSA_BITS} or more")
    chain = _completed(certificate, chain, others, now)
    for below, one in enumerate(chain):
        if fault := _fault(one, below, now):
            raise _file_error(certificate, f"depends on {_name(one)}, which {fault}", "have a new one issued")
    # A retiring CA may expire before it is removed from the config, which must not stop a gateway.
    trusted = dict.fromkeys([chain[-1], *(one for one in others if one.not_valid_after_utc >= now)])
    return Root(private, tuple(chain), tuple(trusted))


def _completed(
    path: Path, chain: list[x509.Certificate], others: list[x509.Certificate], now: datetime
) -> list[x509.Certificate]:
    """Extend the chain up to a root, since most clients accept nothing else as a trust anchor."""
    for child, parent in pairwise(chain):
        if not _issued(child, parent):
            cause = f"has {_name(parent)} after {_name(child)}, which it did not issue"
            raise _file_error(
                path, cause, "follow each certificate with its issuer, and put others in `also_trust`"
            )
    while (last := chain[-1]).subject != last.issuer:
        issuers = [one for one in others if one not in chain and _issued(last, one)]
        if not issuers:
            cause = f"lacks the issuer of {_name(last)}, {last.issuer.rfc4514_string()!r}"
            raise _file_error(
                path, cause, "append the chain up to the root, or list the root in `also_trust`"
            )
        chain = [*chain, min(issuers, key=lambda one: bool(outside_dates(one, now)))]
    return chain


def _issued(child: x509.Certificate, parent: x509.Certificate) -> bool:
    try:
        child.verify_directly_issued_by(parent)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _fault(certificate: x509.Certificate, below: int, now: datetime) -> str | None:
    """Return why a CA certificate is unusable, if it is. `below` counts the CAs between it and a leaf."""
    constraints = extension(certificate, x509.BasicConstraints)
    if constraints and constraints.path_length is not None and constraints.path_length < below:
        return f"allows only {constraints.path_length} CAs below it"
    if (usage := extension(certificate, x509.KeyUsage)) and not usage.key_cert_sign:
        return "has a keyUsage without keyCertSign"
    if (purposes := extension(certificate, x509.ExtendedKeyUsage)) and _FOR_SERVERS.isdisjoint(purposes):
        return "has an extendedKeyUsage without serverAuth"
    return outside_dates(certificate, now)


def _certificates(path: Path) -> list[x509.Certificate]:
    """Return the CA certificates in a file, which may be blank.

    Only what is parsed here reaches clients, so a private key in the file never does.
    """
    if not (content := _read(path)).strip():
        return []
    try:
        found = x509.load_pem_x509_certificates(content)
        if len(found) < content.count(b"-----BEGIN CERTIFICATE"):
            raise ValueError
        others = [one for one in found if not is_ca(one)]
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        raise _file_error(path, "holds no certificate, or a damaged one", "give a PEM file") from None
    if others:
        raise _file_error(
            path, f"holds {_name(others[0])}, which is not a CA", "it needs basicConstraints CA:TRUE"
        )
    return found


def _key(path: Path) -> SigningKey:
    content = _read(path)
    # The group may read the key, since that is how Kubernetes and systemd pass a secret to a non-root user.
    if (mode := path.stat().st_mode & 0o777) & 0o027:
        fix = "run chmod 600 or 640 on it, or mount its secret with `defaultMode: 0440`"
        raise _file_error(path, f"is open to other users (mode {mode:o})", fix)
    try:
        return parse_key(content)
    except ValueError as error:
        raise _file_error(path, str(error), "give an ECDSA or RSA key without a passphrase") from None


def _read(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # reading a pipe would hang
            raise _file_error(path, "is not a regular file", "check the path")
        with path.open("rb") as file:
            return file.read(_MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise _file_error(path, f"cannot be read ({error.strerror})", "check the path and its mode") from None


def _name(certificate: x509.Certificate) -> str:
    return repr(certificate.subject.rfc4514_string())


def _file_error(path: Path, cause: str, fix: str) -> OutgateError:
    return OutgateError(f"The CA file {path} {cause}; {fix}.")
