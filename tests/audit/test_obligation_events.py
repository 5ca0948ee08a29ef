"""An ask, a secret and its misuse at a real gateway, as the audit commands and the metrics show them."""

import ssl

import httpx

from tests.audit.formats.test_real_events import exported_kinds
from tests.lab.echo_origin import echo_origin

CONFIG = "version: 1\nsecrets: {TOKEN: {env: LAB_TOKEN, hosts: [api.test]}}"
POLICY = """version: 1
approval: {timeout: 100ms, threshold: 4}
allow: [open.test, {host: api.test, secret: TOKEN}]
"""


def test_asks_and_secrets_reach_every_reader(lab, tmp_path):
    echo_origin(lab, "api.test", "open.test")
    (config := tmp_path / "config.yaml").write_text(CONFIG)
    gate = lab.gateway(POLICY, "--config", config, env={"LAB_TOKEN": "a-value-of-some-length"})
    trust = ssl.create_default_context(cafile=gate.ca_path)
    with httpx.Client(proxy=gate.proxy_url, verify=trust, trust_env=False, timeout=60) as client:
        replies = [
            client.get("https://api.test/"),
            client.delete("https://api.test/"),
            client.get("https://open.test/", headers={"X-Key": "outgate-placeholder-TOKEN"}),
        ]
    reasons = [reply.headers.get("x-outgate-reason") for reply in replies]
    assert reasons == [None, "approval_timeout", "secret_misuse"]
    finding = gate.wait_for_event(kind="finding", finding="secret_misuse")
    assert (finding["host"], finding["evidence"]["secret"]) == ("open.test", "TOKEN")
    gate.wait_for_event(kind="approval", action="expired")
    scrape = gate.api("GET", "/metrics").text
    for series in (
        'outgate_decisions_total{kind="request",reason="approval_required",verdict="ask"}',
        'outgate_approval_events_total{action="expired"}',
        'outgate_secret_events_total{action="used"}',
        'outgate_findings_total{type="secret_misuse"}',
    ):
        assert f"{series} 1.0" in scrape
    gate.stop()
    assert {"secret", "approval", "finding"} <= set(exported_kinds(gate.state_dir))
