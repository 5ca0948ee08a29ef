"""`check` says what real traffic then meets, under random stacks of a baseline, a parent and a session."""

import json
import ssl
from dataclasses import replace
from pathlib import Path

import httpx
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from outgate.config.loader import Config
from outgate.gateway.reload import ReloadableBaselines
from outgate.policy.address_guard import Guard
from outgate.policy.baselines import Baseline, Origin
from outgate.policy.loader import parse_policy
from outgate.policy.probes import Probe
from outgate.policy.simulation import judge_under
from tests.lab.embedded import embedded_gateway
from tests.policy.asking import seeded

NARROWINGS = [{}, {}, {"approval": "always"}, {"impact": "high"}]
INSPECTED = [{"methods": ["GET"]}, {"paths": ["/a/**"]}, {"paths": ["/b"], "approval": "always"}]


@st.composite
def policies(draw):
    handling = draw(st.sampled_from(["inspect", "tunnel", "raw"]))
    terms = st.sampled_from(NARROWINGS + INSPECTED * (handling == "inspect"))
    hosts = st.sampled_from(["origin.test"] * 4 + ["*.test", "other.example"])
    rules = [{"host": draw(hosts), **draw(terms)} for _ in range(draw(st.integers(1, 2)))]
    return document(
        handling=handling,
        allow=rules,
        deny=draw(
            st.sampled_from([[]] * 3 + [[{"host": "origin.test", "paths": ["/b"]}]] * (handling == "inspect"))
        ),
        mode=draw(st.sampled_from(["enforce"] * 4 + ["dry-run"])),
        approval=draw(st.sampled_from([{}, {"threshold": 1}, {"threshold": 2}])),
    )


def document(*, approval=None, **keys):
    """Nobody answers, so whatever asks is soon refused as `approval_timeout`."""
    return json.dumps({"version": 1, "approval": {"timeout": "1ms", **(approval or {})}, **keys})


def test_check_agrees_with_the_gateway(lab, origin, tmp_path, monkeypatch):
    monkeypatch.setattr(ReloadableBaselines, "reloaders", lambda *_: [])  # a reload would undo the example's
    (path := tmp_path / "baseline.yaml").write_text(document())
    seen = set()
    with embedded_gateway(lab, None, config=replace(Config(), baseline=path)) as gate:
        trust = ssl.create_default_context(cafile=gate.ca_path)
        trust.load_verify_locations(lab.ca.path)

        def traffic(session, method, url):
            with httpx.Client(
                proxy=session["proxy_url"], verify=trust, trust_env=False, timeout=60
            ) as client:
                try:
                    response = client.request(method, url)
                    reason = response.json()["reason"] if "proxy-status" in response.headers else None
                except httpx.ProxyError:  # the client hides the answer to its CONNECT
                    reason = gate.events(session=session["id"], verdict="deny")[-1]["reason"]
            return "approval_required" if reason == "approval_timeout" else reason

        @settings(seeded, max_examples=120, phases=[Phase.explicit, Phase.generate])
        @given(policies(), st.lists(policies(), min_size=1, max_size=2))
        @example(
            document(allow=["origin.test"]),
            [document(allow=["origin.test"], handling="tunnel", approval={"threshold": 2})],
        )
        @example(document(mode="dry-run"), [document(allow=["origin.test"])])
        @example(document(allow=["origin.test"]), [document()])
        def agrees(above, family):
            baseline = Baseline(Origin.USER, Path(path), parse_policy(above, "baseline"))
            gate.call(lambda: gate.inner.baselines.replace(baseline))
            session = {}
            for text in family:
                made = gate.api("POST", "/v1/sessions", json={"policy": text, "parent": session.get("id")})
                session = made.raise_for_status().json()
            for method, url in (
                ("GET", "https://origin.test/a/x"),
                ("DELETE", "https://origin.test/b"),
                ("POST", "http://origin.test/a/x"),
            ):
                asked = {"url": url, "method": method, "session": session["id"]}
                said = gate.api("POST", "/v1/check", json=asked).json()
                expected = said["reason"] if said["verdict"] in ("deny", "ask") else None
                assert traffic(session, method, url) == expected, (method, url)
                if len(family) == 1:  # as `outgate check` and `policy test` ask it
                    own = parse_policy(family[0], "own")
                    offline = judge_under([baseline], own, Probe.parse(url, method), Guard()).decision
                    assert (offline.verdict, offline.reason) == (said["verdict"], said["reason"])
                seen.add(said["verdict"])

        agrees()
    assert seen == {"allow", "deny", "would_deny", "ask"}
