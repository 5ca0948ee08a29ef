import ssl
from datetime import UTC, datetime
from pathlib import Path

import certifi
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.ca import trust
from outgate.ca.root import open_root


@pytest.fixture
def roots(tmp_path):
    made = [open_root(StateDir(tmp_path / name), datetime.now(UTC)) for name in ("one", "two")]
    return [root.certificate.public_bytes(Encoding.DER) for root in made]


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A system with no roots until a test puts some in this directory."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setattr(trust, "_USUAL_BUNDLES", [tmp_path / "usual.pem"])
    return tmp_path


def pem(*roots):
    return "".join(map(ssl.DER_cert_to_PEM_cert, roots))


def test_the_systems_file_and_hashed_directory_count_once_each(system, roots):
    (system / "system.pem").write_text(pem(roots[0]))
    (system / "0123abcd.0").write_text(pem(roots[0]))
    (system / "4567abcd.0").write_text(pem(roots[1]))
    assert trust.system_roots() == roots


def test_without_them_a_usual_bundle_and_then_certifi_stand_in(system, roots):
    assert len(trust.system_roots()) == Path(certifi.where()).read_text().count("BEGIN CERTIFICATE")
    (system / "usual.pem").write_text(pem(*roots))
    assert trust.system_roots() == roots


def test_the_ca_in_our_own_bundle_is_not_taken_for_a_system_root(system, roots):
    (system / "system.pem").write_bytes(trust.pem_bundle(roots[:1], roots[1:]))
    assert trust.read_extra_roots(system / "system.pem") == roots
    assert trust.system_roots() == roots[:1]


def test_extra_roots_may_be_der_or_pem_as_people_save_it(tmp_path, roots):
    file = tmp_path / "extra"
    file.write_bytes(roots[0])
    assert trust.read_extra_roots(file) == roots[:1]
    file.write_text("\ufeff# Société\n" + pem(*roots), encoding="utf-8", newline="\r\n")
    assert trust.read_extra_roots(file) == roots


def test_a_bad_file_of_extra_roots_is_a_plain_error(tmp_path, roots):
    file = tmp_path / "extra.pem"
    with pytest.raises(OutgateError, match=r"Cannot read .*extra\.pem"):
        trust.read_extra_roots(file)
    for content, cause in [
        ("", "no certificate"),
        ((tmp_path / "one" / "ca.key").read_text(), "no certificate"),
        (pem(*roots)[:-100], "a damaged certificate"),
        (pem(roots[0], b"junk"), "a damaged certificate"),
    ]:
        file.write_text(content)
        with pytest.raises(OutgateError, match=f"holds {cause}; give --upstream-ca"):
            trust.read_extra_roots(file)
