import contextlib
import os
import ssl
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from outgate.base.state_dir import StateDir, write_atomically
from outgate.ca import leaf as certificates
from outgate.ca.leaf import Authority, upstream_context
from outgate.ca.root import key_usage
from outgate.ca.trust import upstream_roots
from outgate.policy.hosts import parse_host

NAME = "api.example.test"
HOST = parse_host(NAME)
HOUR = 3600


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path / "state")


@pytest.fixture
def authority(state):
    return Authority.open(state)


def strict_client(state):
    """Verifies as Python 3.13 does by default."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(state.path / "ca.pem")
    return context


def handshake(client_context, server_context, name=NAME):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname=name)
    server = server_context.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    client.write(b"hello")
    assert server.read() == b"hello"
    return client


def leaf_of(client):
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


@pytest.mark.parametrize(
    "name", [NAME, f"{'a' * 63}.{'b' * 63}.example.test", "xn--bcher-kva.test", "203.0.113.7", "2001:db8::7"]
)
def test_strict_verification_accepts_a_leaf_for_its_host_alone(state, authority, name):
    context = authority.server_context(parse_host(f"[{name}]" if ":" in name else name))
    handshake(strict_client(state), context, name)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(strict_client(state), context, "other.test")


def test_a_leaf_has_its_own_key_and_a_short_backdated_life(state, authority):
    leaf = leaf_of(handshake(strict_client(state), authority.server_context(HOST)))
    now = datetime.now(UTC)
    assert leaf.public_key().curve.name == "secp256r1"
    assert leaf.public_key() != authority.certificate.public_key()
    assert now - timedelta(hours=2) < leaf.not_valid_before_utc < now - timedelta(minutes=30)
    assert leaf.not_valid_after_utc <= now + timedelta(days=2)


@pytest.mark.parametrize(
    ("offered", "chosen"), [(["h2", "http/1.1"], "h2"), (["http/1.1"], "http/1.1"), (["h3"], None)]
)
def test_alpn(state, authority, offered, chosen):
    client = upstream_context(upstream_roots([state.path / "ca.pem"]), offered)
    assert handshake(client, authority.server_context(HOST)).selected_alpn_protocol() == chosen


def test_both_sides_take_tls_1_2_but_nothing_older_and_no_renegotiation(state, authority):
    client, server = (
        upstream_context(upstream_roots([state.path / "ca.pem"]), []),
        authority.server_context(HOST),
    )
    client.maximum_version = ssl.TLSVersion.TLSv1_2
    assert handshake(client, server).version() == "TLSv1.2"
    for context in (client, server):
        assert context.minimum_version == ssl.TLSVersion.TLSv1_2
        assert context.options & ssl.OP_NO_RENEGOTIATION


@pytest.mark.parametrize("hours_ago", [47, 100, -2])
def test_a_cached_leaf_is_replaced_when_old_or_when_the_clock_goes_back(state, hours_ago):
    Authority.open(state, lambda: time.time() - 100 * HOUR)
    now = time.time() - hours_ago * HOUR
    authority = Authority.open(state, lambda: now)
    first = authority.server_context(HOST)
    now += 60
    assert authority.server_context(HOST) is first
    now = time.time()
    assert authority.server_context(HOST) is not first
    handshake(strict_client(state), authority.server_context(HOST))


def test_the_cache_is_bounded_and_keeps_what_is_in_use(authority, monkeypatch):
    monkeypatch.setattr(certificates, "CACHED_LEAVES", 3)
    busy, idle = authority.server_context(HOST), authority.server_context(parse_host("idle.test"))
    for number in range(3):
        assert authority.server_context(HOST) is busy
        authority.server_context(parse_host(f"host{number}.test"))
    assert authority.server_context(parse_host("idle.test")) is not idle


@pytest.mark.parametrize("memfd", [True, False])
def test_a_leaf_key_is_never_on_disk_in_the_clear(state, authority, monkeypatch, memfd):
    loaded, load = [], ssl.SSLContext.load_cert_chain

    def watched(context, path, **options):
        loaded.append((os.path.realpath(path), Path(path).read_text()))
        load(context, path, **options)

    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", watched)
    if not memfd:
        monkeypatch.setattr(sys, "platform", "darwin")
    handshake(strict_client(state), authority.server_context(HOST))
    ((path, content),) = loaded
    assert not os.path.exists(path)
    if sys.platform == "linux":
        assert path.startswith("/memfd:")
    else:
        assert "BEGIN ENCRYPTED PRIVATE KEY" in content
        assert "BEGIN PRIVATE KEY" not in content


def test_session_keys_are_never_logged(state, authority, tmp_path, monkeypatch):
    keys = tmp_path / "keys"
    monkeypatch.setenv("SSLKEYLOGFILE", str(keys))
    handshake(upstream_context(upstream_roots([state.path / "ca.pem"]), []), authority.server_context(HOST))
    assert not keys.exists()


def test_upstream_verifies_the_chain_and_the_name(state, authority):
    origin = authority.server_context(HOST)
    with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
        handshake(upstream_context(upstream_roots([]), []), origin)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(upstream_context(upstream_roots([state.path / "ca.pem"]), []), origin, "other.test")


def test_upstream_trusts_the_system_and_the_extra_roots_together(state, authority, tmp_path, monkeypatch):
    extra = StateDir(tmp_path / "extra")
    origins = [authority.server_context(HOST), Authority.open(extra).server_context(HOST)]
    system = tmp_path / "system.pem"
    system.write_text(ssl.DER_cert_to_PEM_cert(b"damaged") + (state.path / "ca.pem").read_text())
    monkeypatch.setenv("SSL_CERT_FILE", str(system))
    context = upstream_context(upstream_roots([extra.path / "ca.pem"]), [])
    for origin in origins:
        assert leaf_of(handshake(context, origin)).subject.rfc4514_string().startswith(f"CN={NAME}")


def test_an_operators_rsa_ca_with_its_own_key_identifier_signs_leaves(state):
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Example CA")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(key_usage(signs_certificates=True), critical=True)
        .add_extension(x509.SubjectKeyIdentifier(b"unusual"), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    state.prepare()
    write_atomically(state.path / "ca.pem", certificate.public_bytes(pem))
    write_atomically(state.path / "ca.key", key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    leaf = leaf_of(handshake(strict_client(state), Authority.open(state).server_context(HOST)))
    assert leaf.issuer == name
