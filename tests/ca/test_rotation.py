"""Gateways that share a given CA, and its replacement while they carry traffic."""

import http.client
import json
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from outgate.base.ca_variables import own_certificates
from outgate.base.state_dir import StateDir
from outgate.client.operations import local_environment
from tests.ca.minting import mint, mount
from tests.gateway.fleet.members import OPEN, create
from tests.lab.gateway import OUTGATE
from tests.lab.waiting import DEADLINE, wait_for

SECTION = "version: 1\nca: {certificate: ca/tls.crt, key: ca/tls.key, also_trust: [ca/also.crt]}"
MOST_REQUESTS = 5000  # of one client


def client_of(gate, trusted):
    context = ssl.create_default_context(cadata=trusted)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    client = http.client.HTTPSConnection("127.0.0.1", gate.proxy.port, timeout=DEADLINE, context=context)
    client.set_tunnel("origin.test")
    return closing(client)


def signer_seen(client):
    client.request("GET", "/")
    with client.getresponse() as response:
        assert (response.status, bool(response.read())) == (200, True)
    return client.sock.getpeercert()["issuer"][0][0][1]


def ours(bundle):
    return b"".join(own_certificates(Path(bundle).read_bytes())).decode()


def test_a_rotation_under_traffic_fails_no_request(gateway, tmp_path):
    old, root = mint("Old"), mint("New root")
    new = mint("New", root, key=rsa.generate_private_key(65537, 2048))
    mount(tmp_path / "ca", old.pem, old.key_pem())
    (config := tmp_path / "config.yaml").write_text(SECTION)
    gates = first, second = [gateway(OPEN, "--config", config) for _ in range(2)]

    def everyone_is_given(trusted):
        for gate in gates:
            wait_for(lambda g=gate: g.api("GET", "/v1/ca").json()["ca_pem"] == trusted, "the trust set")
        session = create(first)
        assert session["ca_pem"] == ours(session["env"]["SSL_CERT_FILE"]) == trusted
        return session

    everyone_is_given(old.pem)
    mount(tmp_path / "ca", old.pem, old.key_pem(), root.pem)
    session = everyone_is_given(both := old.pem + root.pem)
    printed = subprocess.check_output([*OUTGATE, "env", "--json", "--state-dir", second.state_dir])
    remote = local_environment({"SSL_CERT_FILE": "/nowhere"}, both, StateDir(tmp_path / "remote"))
    for env in (json.loads(printed), session["env"], remote):
        assert ours(env["SSL_CERT_FILE"]) == both
        java = Path(env["SSL_CERT_FILE"]).with_suffix(".p12").read_bytes()
        assert all(ssl.PEM_cert_to_DER_cert(one.pem) in java for one in (old, root))

    done, seen = threading.Event(), ([], [])

    def load(gate, signers):
        while len(signers) < MOST_REQUESTS and not done.wait(0.03):
            with client_of(gate, both) as client:
                signers.append(signer_seen(client))

    def all_see(name):
        before = list(map(len, seen))
        for work, signers, start in zip(loads, seen, before, strict=True):
            wait_for(lambda w=work, s=signers, n=start: w.done() or name in s[n:], f"a leaf of {name}")

    with ThreadPoolExecutor(2) as threads, client_of(first, old.pem) as kept, ExitStack() as stack:
        stack.callback(done.set)
        loads = [threads.submit(load, *each) for each in zip(gates, seen, strict=True)]
        all_see("Old")
        mount(tmp_path / "ca", new.pem + root.pem, old.key_pem(), old.pem)
        first.wait_for_stderr("The old CA stays in use. The CA file")
        all_see("Old")
        assert signer_seen(kept) == "Old"
        mount(tmp_path / "ca", new.pem + root.pem, new.key_pem(), old.pem)
        all_see("New")
        everyone_is_given(root.pem + old.pem)
        assert signer_seen(kept) == "Old"
        mount(tmp_path / "ca", new.pem + root.pem, new.key_pem())
        everyone_is_given(root.pem)
        all_see("New")
    for work in loads:
        work.result()
    assert second.api("GET", "/v1/ca").json()["signer"]["subject"] == "CN=New"
    with client_of(first, old.pem) as client, pytest.raises(ssl.SSLCertVerificationError):
        signer_seen(client)
    reloads = first.stderr.count("Reloaded the CA")
    first.process.send_signal(signal.SIGHUP)
    wait_for(lambda: first.stderr.count("Reloaded the CA") > reloads, "SIGHUP to be answered")
    assert not (first.state_dir / "ca.key").exists()


@pytest.mark.needs("curl", "certutil")
def test_a_cell_trusts_the_whole_set_and_cannot_touch_the_files(cell, gateway):
    signer, incoming = mint("Shared"), mint("Shared")  # of one name, as a renewed CA often is
    directory = cell.directory(
        {"config.yaml": SECTION.replace("ca/also.crt", "also.crt"), "also.crt": incoming.pem}
    )
    mount(directory / "ca", signer.pem, signer.key_pem())
    mount(directory / "control", "", "UNRELATED")
    gate = gateway(None, "--config", directory / "config.yaml")
    script = """
        echo > also.crt; grep -r -e PRIVATE -e UNRELATED .; tail -n 99 $SSL_CERT_FILE
        certutil -L -d ~/.pki/nssdb; curl -sS https://origin.test/
    """
    for flags in (("--gateway", "--state-dir", gate.state_dir), ("--config", directory / "config.yaml")):
        shared = ["--workspace", directory, "--show", directory / "control"]
        done = cell("sh", "-c", script, allow=["origin.test"], flags=[*flags, *shared])
        assert signer.pem + incoming.pem in done.stdout, done.stderr
        assert "hello" in done.stdout and done.stdout.count("C,,") == 2, done.stderr
        assert "UNRELATED" in done.stdout and "PRIVATE" not in done.stdout
        assert (directory / "also.crt").read_text() == incoming.pem
