"""The lab's certificate authority. Three names get a certificate that a careful client refuses."""

import datetime
import ipaddress
import ssl
import tempfile
import threading
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_DAY = datetime.timedelta(days=1)
_SIGNS_CERTIFICATES = x509.KeyUsage(*[False] * 5, True, True, False, False)


class LabAuthority:
    def __init__(self, directory, name="Lab CA"):
        self._directory = Path(tempfile.mkdtemp(dir=directory))
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _subject(name)
        self._issued = {}
        self._lock = threading.Lock()
        self.path = self._directory / "ca.pem"
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        self.path.write_bytes(self._sign(self._name, self._key, 30, constraints, _SIGNS_CERTIFICATES))

    def issue(self, name):
        """The path of a file with a key and a certificate for a name or an IP address."""
        with self._lock:
            if name not in self._issued:
                path = self._directory / f"{len(self._issued)}.pem"
                path.write_bytes(self._mint(name))
                self._issued[name] = path
            return self._issued[name]

    def server_context(self, name, alpn=()):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue(name))
        context.set_alpn_protocols(alpn)
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.path)

    def _mint(self, name):
        match name:
            case "untrusted.test":
                return LabAuthority(self._directory, "Untrusted CA")._leaf(name)
            case "expired.test":
                return self._leaf(name, days_left=-1)
            case "wrong-name.test":
                return self._leaf("another-name.test")
        return self._leaf(name)

    def _leaf(self, name, days_left=30):
        try:
            alternative = x509.IPAddress(ipaddress.ip_address(name))
        except ValueError:
            alternative = x509.DNSName(name)
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._sign(
            _subject("Lab server"), key, days_left, x509.SubjectAlternativeName([alternative])
        )
        plain = serialization.NoEncryption()
        return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain) + certificate

    def _sign(self, subject, key, days_left, *extensions):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - 2 * _DAY,
            now + days_left * _DAY,
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _subject(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
