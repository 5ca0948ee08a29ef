"""Real traffic under a baseline."""

import json
import os

import pytest

from tests.lab import proxy_client
from tests.lab.system_config import BASELINE, ROOTS

pytestmark = pytest.mark.needs("curl")

COMPANY = """\
version: 1
allow:
  - {host: origin.test, methods: [GET]}
  - private.test
  - link.test
deny: [203.0.113.66]
"""
WIDE = """\
version: 1
allow:
  - {host: "*", handling: raw}
  - {host: origin.test, handling: raw}
  - {host: canary.test, handling: raw}
  - {host: link.test, handling: raw}
  - {host: private.test, handling: raw, private: [10.77.0.0/16, "fd00:77::/64"]}
"""
LOCKED = ("--upstream-ca", ROOTS)


def status(gate, url, *flags):
    written = gate.run("curl", "-s", "-o", os.devnull, "-w", "%{http_code} %{http_connect}", *flags, url)
    return max(map(int, written.stdout.split()))


def session(gate, policy, **fields):
    made = gate.api("POST", "/v1/sessions", json={"policy": policy, **fields})
    assert made.status_code == 201, made.text
    return made.json()


@pytest.mark.parametrize("runtime", ["gvisor", "namespace-user"], indirect=True)
def test_it_holds_against_allow_everything_in_dry_run(system, runtime, cell, origin, canary, dns):
    system.install(COMPANY)
    script = """
        for each in https://origin.test/ "-d x https://origin.test/" \
                http://canary.test/ https://canary.test/ http://203.0.113.66/; do
            curl -fs -o /dev/null $each && echo passed || echo refused
        done"""
    done = cell("sh", "-c", script, allow=["*"], flags=["--dry-run", *LOCKED])
    assert done.stdout.split() == ["passed", *["refused"] * 4], done.stderr
    assert [request.method for request in origin.requests] == ["GET"]
    assert "canary.test" not in dns.names
    canary.assert_untouched()
    assert done.events(host="canary.test", port=80, verdict="deny", baseline="system")
    assert "by the system baseline" in done.stderr
    assert "to permit" not in done.stderr


def test_no_policy_hides_requests_or_opens_addresses(system, bound, origin, canary, private_canary, dns):
    system.install(COMPANY)
    dns.set("link.test", "203.0.113.66")
    gate = bound(WIDE, "--dry-run")
    assert status(gate, "https://origin.test/") == 200
    assert status(gate, "https://origin.test/", "-d", "x") == 403
    for host in ("canary.test", "link.test", "private.test"):
        reply = gate.run("curl", "-s", f"http://{host}/").stdout
        assert "the system baseline" in json.loads(reply)["detail"]
        gate.wait_for_event(host=host, verdict="deny", baseline="system")
    with proxy_client.connected(gate, "origin.test:443") as sock:
        sock.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
        gate.wait_for_event(reason="protocol_not_allowed", verdict="deny", baseline="system")
    assert [request.method for request in origin.requests] == ["GET"]
    canary.assert_untouched()
    private_canary.assert_untouched()


def test_it_binds_sessions_children_grants_questions_and_dns(system, bound, canary, dns):
    import dns.message as message
    import dns.query as query

    system.install("version: 1\nallow: [origin.test]")
    gate = bound("version: 1\nunlisted: ask")
    parent = session(gate, WIDE)
    child = session(gate, "version: 1\nallow: [origin.test]", parent=parent["id"])
    gate.api("POST", f"/v1/sessions/{child['id']}/grants", json={"host": "canary.test"}).raise_for_status()
    for each in (parent, child):
        assert status(gate, "http://origin.test/", "-x", each["proxy_url"]) == 200
        assert status(gate, "http://canary.test/", "-x", each["proxy_url"]) == 403
    assert status(gate, "http://canary.test/") == 403
    assert not gate.events(kind="approval")
    for subject in ({}, {"session": child["id"]}, {"policy": WIDE}):
        said = gate.api("POST", "/v1/check", json={"url": "https://canary.test/", **subject}).json()
        assert (said["verdict"], said["baseline"]) == ("deny", "system")
    asked = message.make_query("canary.test", "A")
    query.tcp(asked, str(gate.dns.address), port=gate.dns.port, timeout=60)
    gate.wait_for_event(kind="dns", host="canary.test", verdict="deny", baseline="system")
    assert "canary.test" not in dns.names
    canary.assert_untouched()


def test_its_limits_are_per_family_and_nobody_resets_them(system, bound):
    system.install("version: 1\nallow: [origin.test]\nlimits: {requests: 2/hour}")
    gate = bound(None, "--dry-run")
    policy = "version: 1\nallow: [origin.test]\nlimits: {requests: 1000/hour}"
    first, second = session(gate, policy), session(gate, policy)
    child = session(gate, policy, parent=first["id"])

    def through(each):
        return status(gate, "http://origin.test/", "-x", each["proxy_url"])

    assert [through(each) for each in (first, child, child, first, second)] == [200, 200, 429, 429, 200]
    assert "system baseline" in gate.wait_for_event(reason="rate_limited", baseline="system")["detail"]
    gate.api("POST", f"/v1/sessions/{first['id']}/reset", json={}).raise_for_status()
    assert through(first) == 429


def test_a_secret_needs_its_grant(system, cell, origin):
    system.install("version: 1\nallow: [{host: origin.test, secret: OURS}, dual.test]")
    script = "curl -s https://origin.test/; curl -s https://dual.test/"
    flags = [*LOCKED, "--secret", "OURS=origin.test", "--secret", "MINE=dual.test"]
    done = cell("sh", "-c", script, flags=flags, env={"OURS": "ours-0123456789", "MINE": "mine-0123456789"})
    assert [each.header("authorization") for each in origin.requests] == ["Bearer ours-0123456789", None]
    assert "the secret MINE will not be sent" in done.stderr


def test_a_new_baseline_cuts_open_traffic_and_a_bad_one_changes_nothing(system, bound, raw_origin):
    port = raw_origin(lambda sock: (sock.sendall(b"hello"), sock.recv(1))).port
    policy = f"version: 1\nallow: [origin.test, {{host: raw.test, ports: [{port}], handling: raw}}]"
    system.install(policy)
    gate = bound(policy)
    with proxy_client.connected(gate, f"raw.test:{port}") as sock:
        assert proxy_client.read_exactly(sock, 5) == b"hello"
        system.write(BASELINE, "version: 1\nallow: [origin.test]")
        assert proxy_client.read_rest(sock) == b""
    gate.wait_for_event(action="baseline_reloaded", baseline="system")
    system.write(BASELINE, WIDE, 0o666)
    assert "written by others" in gate.wait_for_event(action="baseline_rejected")["detail"]
    assert proxy_client.reach(gate, "CONNECT", f"raw.test:{port}").status == 403
    assert status(gate, "http://origin.test/") == 200


def test_a_users_baseline_adds_to_it_and_no_cell_can_edit_that(system, bound, cell, canary):
    system.install("version: 1\nallow: [origin.test, dual.test]")
    mine = "version: 1\ninclude: [more.yaml]"
    more = "version: 1\nallow: [origin.test, canary.test]"
    directory = cell.directory(
        {"c.yaml": "version: 1\nbaseline: mine.yaml", "mine.yaml": mine, "more.yaml": more}
    )
    gate = bound(None, "--config", directory / "c.yaml")
    script = """
        for host in origin dual canary; do curl -s -o /dev/null -w '%{http_code} ' http://$host.test/; done
        for file in mine.yaml more.yaml; do echo >> $file; mv $file gone; done; touch note"""
    for flags in (["--gateway", "--state-dir", gate.state_dir], [*LOCKED, "--config", directory / "c.yaml"]):
        done = cell("sh", "-c", script, allow=["*"], flags=[*flags, "--dry-run", "--workspace", directory])
        assert done.stdout.split() == ["200", "403", "403"], done.stderr
        refused = {each["host"]: each["baseline"] for each in done.result["denials"]}
        assert refused == {"dual.test": "user", "canary.test": "system"}
        assert [(directory / name).read_text() for name in ("mine.yaml", "more.yaml")] == [mine, more]
        (directory / "note").unlink()
    canary.assert_untouched()


def test_a_cell_does_not_join_a_gateway_that_is_older_than_the_baseline(system, gateway, cell):
    gate = gateway(None)
    system.install(COMPANY)
    done = cell("true", flags=["--gateway", "--state-dir", gate.state_dir])
    assert done.returncode == 2
    assert f"started without the baseline {BASELINE}" in done.stderr


def test_no_variable_adds_a_root(system, bound, ca):
    system.install(COMPANY)
    system.write(ROOTS, (bound(None).ca_path).read_text())  # any root but the lab's
    gate = bound(WIDE, env={"SSL_CERT_FILE": str(ca.path)})
    assert status(gate, "https://origin.test/") == 502
