"""The gateway's own CA: `ca.pem` (the certificate) and `ca.key` in the state directory.

A CA is created only if there is no trace of one. Clients already trust the old one, so a missing or invalid
file is an error for the operator, never a reason to create a new CA.

Creation takes three steps under a lock: write `ca.key.new`, write `ca.pem`, rename the key. A crash leaves
`ca.key.new`, which distinguishes an unfinished first start from a deleted file.
"""

import fcntl
import os
import secrets
import stat
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import NameOID

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir, write_atomically

CERTIFICATE_FILE = "ca.pem"
KEY_FILE = "ca.key"
_NEW_KEY_FILE = "ca.key.new"
_LIFETIME = timedelta(days=3650)
_BACKDATING = timedelta(days=1)  # a cell's clock may lag behind ours
_START_OVER = f"delete both {CERTIFICATE_FILE} and {KEY_FILE} to get a new CA, which clients must then trust"

type SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass(frozen=True)
class Root:
    """A CA's signing key and certificates."""

    key: SigningKey
    chain: tuple[x509.Certificate, ...]  # from the signing certificate up to the trust anchor
    trusted: tuple[x509.Certificate, ...]  # what clients are told to trust, that anchor first

    @property
    def certificate(self) -> x509.Certificate:
        return self.chain[0]

    @property
    def trusted_der(self) -> list[bytes]:
        return [one.public_bytes(serialization.Encoding.DER) for one in self.trusted]

    @property
    def trusted_pem(self) -> str:
        return b"".join(one.public_bytes(serialization.Encoding.PEM) for one in self.trusted).decode()


def open_root(state: StateDir, now: datetime) -> Root:
    """Return the CA of this state directory, and create it if there has never been one."""
    state.prepare()
    try:
        directory = os.open(state.path, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            _make_if_absent(state.path, directory, now)
            return _load(state.path, now)
        finally:
            os.close(directory)
    except OSError as error:
        raise OutgateError(
            f"The CA cannot be read or written at {error.filename or state.path} ({error.strerror}); "
            "fix that, or choose another --state-dir."
        ) from error


def key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


def extension[T: x509.ExtensionType](certificate: x509.Certificate, kind: type[T]) -> T | None:
    return next((one.value for one in certificate.extensions if isinstance(one.value, kind)), None)


def is_ca(certificate: x509.Certificate) -> bool:
    certificate.public_key()  # raises if the key is damaged
    return bool((constraints := extension(certificate, x509.BasicConstraints)) and constraints.ca)


def outside_dates(certificate: x509.Certificate, now: datetime) -> str | None:
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d}"
    return None


def parse_key(content: bytes) -> SigningKey:
    """Parse a signing key. A ValueError's text is a clause to follow the file's name."""
    try:
        key = serialization.load_pem_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("is not an unencrypted PEM key") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
        raise ValueError("is neither an ECDSA nor an RSA key")
    return key


def _make_if_absent(path: Path, directory: int, now: datetime) -> None:
    certificate, key, new_key = path / CERTIFICATE_FILE, path / KEY_FILE, path / _NEW_KEY_FILE
    if os.path.lexists(key):
        return
    if not os.path.lexists(certificate):
        root = _generate(now)
        pem = serialization.Encoding.PEM
        write_atomically(
            new_key,
            root.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        )
        os.fsync(directory)  # a power cut must not leave a certificate without its key
        write_atomically(certificate, root.certificate.public_bytes(pem), 0o644)
        os.fsync(directory)
    if new_key.exists():
        new_key.rename(key)
        os.fsync(directory)


def _generate(now: datetime) -> Root:
    key = ec.generate_private_key(ec.SECP256R1())
    # The name is unique because trust stores find an issuer by name, and may hold several gateways' CAs.
    name = x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Outgate"),
            x509.NameAttribute(NameOID.COMMON_NAME, f"Outgate CA {secrets.token_hex(4)}"),
        ]
    )
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(key_usage(signs_certificates=True), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    return Root(key, (certificate,), (certificate,))


def _load(path: Path, now: datetime) -> Root:
    certificate_path, key_path = path / CERTIFICATE_FILE, path / KEY_FILE
    for file in (certificate_path, key_path):
        if not file.exists():
            raise _file_error(file, "is missing")
    certificate, key = _load_certificate(certificate_path), _load_key(key_path)
    if key.public_key() != certificate.public_key():
        raise _file_error(key_path, f"is not the key of {CERTIFICATE_FILE}")
    if cause := outside_dates(certificate, now):
        raise _file_error(certificate_path, cause, "check the clock")
    return Root(key, (certificate,), (certificate,))


def _load_certificate(path: Path) -> x509.Certificate:
    content = path.read_bytes()
    if b"PRIVATE KEY" in content:  # this file is given to cells
        raise _file_error(path, "holds a private key", "leave only the certificate in it")
    try:
        certificate = x509.load_pem_x509_certificate(content)
        valid = is_ca(certificate)
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        raise _file_error(path, "is not a PEM certificate") from None
    if not valid:
        raise _file_error(path, "is not a CA certificate")
    return certificate


def _undo_fs_group(path: Path) -> None:
    """Restore the key's mode if Kubernetes' `fsGroup` changed it.

    When it mounts a volume, Kubernetes opens each file to the pod's group and sets setgid on directories.
    """
    key, volume = path.stat(), path.parent.parent.stat()
    marked = volume.st_mode & stat.S_ISGID and volume.st_gid == key.st_gid
    if marked and key.st_mode & 0o777 == 0o660 and key.st_gid in (os.getegid(), *os.getgroups()):
        path.chmod(0o600)


def _load_key(path: Path) -> SigningKey:
    _undo_fs_group(path)
    # Anyone who can read this key can impersonate any site to every client of the gateway.
    if path.stat().st_mode & 0o077:
        raise _file_error(path, "is open to other users", "run chmod 600 on it if nobody can have copied it")
    try:
        return parse_key(path.read_bytes())
    except ValueError as error:
        raise _file_error(path, str(error)) from None


def _file_error(path: Path, cause: str, fix: str = "restore it") -> OutgateError:
    return OutgateError(f"The CA file {path} {cause}; {fix}, or {_START_OVER}.")
