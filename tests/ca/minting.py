"""CAs as an operator would bring them."""

import os
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outgate.ca.root import key_usage

_PEM = serialization.Encoding.PEM
SIGNS = key_usage(signs_certificates=True)


@dataclass(frozen=True)
class Ca:
    certificate: x509.Certificate
    key: object

    @property
    def pem(self):
        return self.certificate.public_bytes(_PEM).decode()

    def key_pem(self, encryption=None):
        encryption = encryption or serialization.NoEncryption()
        return self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption).decode()


def mint(name, issuer=None, *, key=None, days=(-2, 90), ca=True, below=None, usage=(SIGNS,)):
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer, above = (issuer.key, issuer.certificate.subject) if issuer else (key, subject)
    dates = (now + timedelta(one) for one in days)
    builder = x509.CertificateBuilder(above, subject, key.public_key(), x509.random_serial_number(), *dates)
    for extension in (x509.BasicConstraints(ca, below), *usage):
        builder = builder.add_extension(extension, critical=True)
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    return Ca(builder.sign(signer, hashes.SHA256()), key)


def mount(directory, certificate, key, also_trust=""):
    """Lay the texts out, or replace them, as the kubelet does a Secret with `defaultMode: 0440`."""
    (version := directory / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    for name, text in (("tls.crt", certificate), ("tls.key", key), ("also.crt", also_trust)):
        (version / name).write_text(text)
        (version / name).chmod(0o440)
        if not os.path.lexists(directory / name):
            (directory / name).symlink_to(f"..data/{name}")
    (directory / "..new").symlink_to(version.name)
    (directory / "..new").replace(directory / "..data")
    return directory / "tls.crt", directory / "tls.key", [directory / "also.crt"]
