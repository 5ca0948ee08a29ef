import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.ca.root import open_root

NOW = datetime.now(UTC)
STARTER = """
import datetime, pathlib, sys
from outgate.ca.root import *
print("ready", flush=True)
for line in sys.stdin:
    root = open_root(StateDir(pathlib.Path(line.strip())), datetime.now().astimezone())
    print(root.certificate.serial_number, flush=True)
"""


class Crash(BaseException):
    pass


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path / "state")


def contents(state):
    return {path.name: path.read_bytes() for path in state.path.iterdir()}


def test_the_first_start_makes_a_ca_and_later_ones_keep_it(state):
    root = open_root(state, NOW)
    assert set(contents(state)) == {"ca.pem", "ca.key"}
    assert (state.path / "ca.key").stat().st_mode & 0o777 == 0o600
    assert contents(state)["ca.pem"] == root.certificate.public_bytes(serialization.Encoding.PEM)
    assert root.certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.path_length == 0
    assert open_root(state, NOW).certificate == root.certificate


def test_processes_that_start_at_once_share_one_ca(tmp_path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", STARTER]
    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as two:
        assert one.stdout.readline() == two.stdout.readline() == "ready\n"
        for attempt in range(10):
            for starter in (one, two):
                print(tmp_path / str(attempt), file=starter.stdin)
            assert int(one.stdout.readline()) == int(two.stdout.readline())


@pytest.mark.parametrize("syncs_before_crash", range(5))
def test_a_crash_at_any_step_of_the_first_start_is_recovered(state, monkeypatch, syncs_before_crash):
    survived = iter(range(syncs_before_crash))

    def fsync(_):
        if next(survived, None) is None:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(os, "fsync", fsync)
        open_root(state, NOW)
    published = contents(state).get("ca.pem")
    open_root(state, NOW)
    assert set(contents(state)) == {"ca.pem", "ca.key"}
    assert published in (None, contents(state)["ca.pem"])


def swap_key(path):
    other = StateDir(path.parent / "other")
    open_root(other, NOW)
    (other.path / "ca.key").replace(path / "ca.key")


def append_key(path):
    (path / "ca.pem").write_text((path / "ca.pem").read_text() + (path / "ca.key").read_text())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "ca.key").unlink(), "ca.key is missing"),
        (lambda path: (path / "ca.pem").unlink(), "ca.pem is missing"),
        (lambda path: (path / "ca.key").chmod(0o644), "ca.key is open to other users"),
        (lambda path: (path / "ca.key").chmod(0o640), "ca.key is open to other users"),
        (lambda path: (path / "ca.key").chmod(0o660), "ca.key is open to other users"),
        (lambda path: (path / "ca.key").write_text(""), "ca.key is not an unencrypted PEM key"),
        (lambda path: (path / "ca.pem").write_text("junk"), "ca.pem is not a PEM certificate"),
        (swap_key, "ca.key is not the key of ca.pem"),
        (append_key, "ca.pem holds a private key"),
    ],
)
def test_an_invalid_file_is_an_error_and_never_a_new_ca(state, damage, message):
    open_root(state, NOW)
    damage(state.path)
    before = contents(state)
    with pytest.raises(OutgateError, match=message):
        open_root(state, NOW)
    assert contents(state) == before


@pytest.mark.parametrize(("days", "message"), [(3651, "expired on"), (-2, "is not valid until")])
def test_a_ca_outside_its_dates_is_an_error(state, days, message):
    open_root(state, NOW)
    with pytest.raises(OutgateError, match=message):
        open_root(state, NOW + timedelta(days=days))
