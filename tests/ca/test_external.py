"""The files of a given CA: what is taken, and how a mistake is named."""

from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from outgate.base.errors import OutgateError
from outgate.ca.external import load_external
from outgate.ca.root import key_usage
from outgate.config import load_config
from outgate.config.ca import CaFiles
from outgate.gateway.reload import CaReloader
from tests.ca.minting import SIGNS, mint, mount

ROOT, OTHER = mint("Root"), mint("Other")
MIDDLE = mint("Middle", ROOT)
FOR_CLIENTS = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])


def load(directory, *texts):
    return load_external(*mount(directory, *texts), datetime.now(UTC))


def alone(ca):
    return ca.pem, ca.key_pem()


def under(root):
    return (middle := mint("Middle", root)).pem + root.pem, middle.key_pem()


@pytest.mark.parametrize(
    "texts",
    [
        (MIDDLE.pem + ROOT.pem, MIDDLE.key_pem(), OTHER.pem),
        (MIDDLE.pem, MIDDLE.key_pem(), OTHER.pem + ROOT.pem),
        (MIDDLE.key_pem() + MIDDLE.pem + ROOT.pem,) * 2 + (OTHER.pem + mint("Gone", days=(-9, -1)).pem,),
        [
            f"\ufeff{text}".replace("\n", "\r\n")
            for text in (MIDDLE.pem, MIDDLE.key_pem(), ROOT.pem + OTHER.pem)
        ],
    ],
    ids=["chain", "root apart", "one file", "from Windows"],
)
def test_an_intermediate_signs_and_its_root_is_trusted(tmp_path, texts):
    root = load(tmp_path, *texts)
    assert root.chain == (MIDDLE.certificate, ROOT.certificate)
    assert root.trusted_pem == ROOT.pem + OTHER.pem


MISTAKES = {
    "tls.key is not the key of the first": (ROOT.pem, OTHER.key_pem()),
    "before its issuers": (ROOT.pem + MIDDLE.pem, MIDDLE.key_pem()),
    "tls.crt holds 'CN=Leaf', which is not a CA": alone(mint("Leaf", ca=False)),
    "also.crt holds 'CN=Leaf', which is not a CA": (*alone(ROOT), mint("Leaf", ca=False).pem),
    "'CN=Old', which expired on": alone(mint("Old", days=(-9, -1))),
    "'CN=Old root', which expired on": under(mint("Old root", days=(-9, -1))),
    "is not valid until": alone(mint("Early", days=(1, 9))),
    "allows only 0 CAs below it": under(mint("Last", below=0)),
    "without keyCertSign": alone(mint("Mute", usage=[key_usage(signs_certificates=False)])),
    "without serverAuth": alone(mint("Clients", usage=[SIGNS, FOR_CLIENTS])),
    "lacks the issuer of 'CN=Middle'": (*alone(MIDDLE), mint("Root").pem),
    "which it did not issue": (ROOT.pem + OTHER.pem, ROOT.key_pem()),
    "tls.crt holds no certificate;": ("", ROOT.key_pem()),
    "also.crt holds no certificate, or a damaged one": (*alone(ROOT), OTHER.pem + MIDDLE.pem[:-99]),
    "not an unencrypted PEM key": (ROOT.pem, ROOT.key_pem(serialization.BestAvailableEncryption(b"word"))),
    "has only 1024 bits": alone(mint("Weak", key=rsa.generate_private_key(65537, 1024))),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(tmp_path, words):
    with pytest.raises(OutgateError, match=words):
        load(tmp_path, *MISTAKES[words])


@pytest.mark.parametrize("mode", [0o644, 0o660])
def test_a_loose_or_missing_key_is_refused(tmp_path, mode):
    certificate, key, _ = mount(tmp_path, *alone(ROOT))
    key.chmod(mode)
    with pytest.raises(OutgateError, match=rf"open to other users \(mode {mode:o}\)"):
        load_external(certificate, key, (), datetime.now(UTC))
    key.unlink()
    with pytest.raises(OutgateError, match="cannot be read"):
        load_external(certificate, key, (), datetime.now(UTC))


def test_a_ca_that_will_soon_fail_or_that_strict_clients_refuse_is_a_warning(tmp_path, caplog):
    CaReloader(CaFiles(*mount(tmp_path, *alone(ROOT))), None)
    assert not caplog.text
    CaReloader(CaFiles(*mount(tmp_path, *alone(mint("Brief", days=(-1, 9), usage=())))), None)
    assert "is valid only until" in caplog.text and "has no keyUsage" in caplog.text


def test_the_section(tmp_path):
    (path := tmp_path / "config.yaml").write_text("version: 1\nca: {certificate: a, key: b, also_trust: c}")
    assert load_config(path).ca == CaFiles(tmp_path / "a", tmp_path / "b", (tmp_path / "c",))
    path.write_text("version: 1\nca: {certificate: a}")
    with pytest.raises(OutgateError, match="has no `key`"):
        load_config(path)
