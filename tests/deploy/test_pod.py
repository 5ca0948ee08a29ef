"""The chart's pod really serves."""

import io
import re
import secrets
import subprocess
import tarfile

import httpx
import pytest
from dns import message, query

from tests.deploy.chart import CHART, FLEET, SINGLE, render
from tests.deploy.container import fetch
from tests.deploy.kubelet import POD_IP, Pod
from tests.lab import addresses
from tests.lab.gateway import journal_events
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE, wait_for

pytestmark = [pytest.mark.needs("helm", "bwrap", "setpriv", "catatonit", root=True), pytest.mark.timeout(300)]


def copy_roots(pod, directory):
    """With the command that Helm prints."""
    (script,) = re.findall(r"-- sh -ec '(.*)'", (CHART / "templates/NOTES.txt").read_text())
    with tarfile.open(fileobj=io.BytesIO(pod.container.run("sh", "-ec", script, text=False))) as archive:
        archive.extractall(directory, filter="data")
    assert (directory / "ca-bundle.p12").exists()
    return directory / "ca-bundle.pem"


def test_one_gateway_serves_reloads_and_restarts(tmp_path, ca, dns, origin):
    dns.set("api.example.com", addresses.ORIGIN)
    values = {"config": {"allow_from": [f"{POD_IP}/32"]}}
    pod = Pod(tmp_path, ca, render(SINGLE, **values))
    proxy = f"http://{POD_IP}:{pod.port('proxy')}"
    with pod.running() as first:
        assert first.uids().effective == 65532
        assert pod.probes() == [200] * 3

        roots = copy_roots(pod, tmp_path / "trust")
        assert fetch(proxy, roots) == 200
        assert fetch(proxy, roots, "https://origin.test/") == 403
        for ask, port in ((query.udp, "dns"), (query.tcp, "dns-tcp")):
            reply = ask(message.make_query("api.example.com", "A"), POD_IP, DEADLINE, pod.port(port))
            assert str(reply.answer[0][0]) == addresses.ORIGIN

        pod.project(render(SINGLE, policy={"allow": ["origin.test"]}, **values))
        wait_for(lambda: journal_events(pod.state_dir, action="reloaded"), "the new policy")
        assert fetch(proxy, roots) == 403

    pod.give_volumes_to_group()
    with pod.running():
        assert fetch(proxy, roots, "https://origin.test/") == 200
    assert len(journal_events(pod.state_dir, kind="request", verdict="allow")) == 2


@pytest.mark.needs("valkey-server", "openssl")
def test_a_member_of_a_fleet_uses_its_secrets(tmp_path, ca, origin):
    certificate, key, token = tmp_path / "ca.pem", tmp_path / "ca.key", secrets.token_hex(32)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=Fleet"
    request += " -addext keyUsage=critical,keyCertSign,cRLSign"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    mounted = {
        "outgate-ca": {"tls.crt": certificate.read_text(), "tls.key": key.read_text()},
        "outgate-access": {"store-password": "of-the-store", "orchestrator-token": token},
        "admin": {"pair.pem": ca.issue(POD_IP).read_text()},
    }
    with Valkey(tmp_path / "store", "--requirepass", "of-the-store") as store:
        tls = dict.fromkeys(("certificate", "key"), "/secrets/admin/pair.pem")
        values = {
            "secrets": list(mounted),
            "config": {"store": {"url": store.url}, "admin_tls": tls},
            "serviceMonitor": {"tlsConfig": {"serverName": "outgate-admin.outgate.svc"}},
        }
        pod = Pod(tmp_path, ca, render(FLEET, **values), mounted)
        options = {"verify": ca.client_context(), "trust_env": False, "timeout": DEADLINE}
        with (
            pod.running(),
            httpx.Client(base_url=f"https://{POD_IP}:{pod.port('admin')}", **options) as admin,
        ):
            assert pod.probes() == [200] * 3
            assert "outgate_store_available 1" in admin.get("/metrics").text
            asked = {"policy": "version: 1\nallow: [origin.test]"}
            made = admin.post("/v1/sessions", json=asked, headers={"Authorization": f"Bearer {token}"})
            proxy = made.json()["proxy_url"].replace("@outgate.outgate.svc:", f"@{POD_IP}:")
            assert fetch(proxy, certificate, "https://origin.test/") == 200
            assert fetch(f"http://{POD_IP}:{pod.port('proxy')}", certificate, "https://origin.test/") == 407
            assert certificate.read_text() in copy_roots(pod, tmp_path / "trust").read_text()

            store.kill()
            wait_for(lambda: pod.probes() == [200, 503, 200], "the pod to be unready, and left to live")
