import os
import time

import pytest

from outgate.audit.events import time_text
from outgate.control.console import digest, digest_cache, summaries
from outgate.control.console.digest import Digest
from outgate.control.console.periods import STEPS, Period, Series
from tests.control.calling import TOKENS, api_gateway, create, fault
from tests.control.console.seeding import send, write
from tests.lab.waiting import wait_for


@pytest.fixture
def gate(lab):
    with api_gateway(lab) as gate:
        yield gate


def recent(gate, what, token=None, **query):
    def whole():
        answer = gate.api("GET", f"/v1/recent/{what}", token=token, params=query).json()
        return answer["caught_up"] and answer

    return wait_for(whole, "the journal to be read")


def test_the_offered_rules_allow_what_was_refused_and_no_more(gate, origin, link_local_canary):
    policy = "version: 1\nallow:\n- {host: origin.test, methods: [GET]}\n"
    wanted = [("POST", "http://origin.test/echo"), ("GET", "http://dual.test/")]
    closed = [("GET", "http://169.254.77.7/"), ("GET", f"{gate.admin_url}/healthz")]
    session = create(gate, policy=policy)
    assert {send(gate, *request, session=session).status for request in wanted + closed} == {403}
    rules = {host["host"]: host["causes"][0]["rule"] for host in recent(gate, "denials")["hosts"]}
    assert (rules.pop("169.254.77.7"), rules.pop("127.0.0.1")) == (None, None)
    session = create(gate, policy=policy + "\n".join(rules.values()))
    assert [send(gate, *request, session=session).status for request in wanted] == [200, 200]
    assert send(gate, "POST", "http://origin.test/other", session=session).status == 403


def test_the_offered_rule_opens_the_private_address_of_a_name(gate, dns, private_canary):
    dns.set("inside.test", "10.77.0.7")
    policy = "version: 1\nallow:\n- inside.test\n"
    assert send(gate, "GET", "http://inside.test/", session=create(gate, policy=policy)).status == 403
    [host] = recent(gate, "denials")["hosts"]
    assert not private_canary.connections
    send(gate, "GET", "http://inside.test/", session=create(gate, policy=policy + host["causes"][0]["rule"]))
    wait_for(lambda: private_canary.connections, "the connection")


def test_traffic_counts_each_decision_and_byte_once(gate, origin):
    assert send(gate, "GET", "http://origin.test/bytes/5000").status == 200
    end = gate.wait_for_event(kind="end")
    write(gate, [{"count": 40, "summary": "identical"}])
    for _ in range(2):
        steps = recent(gate, "traffic")["steps"]
        totals = [sum(step[name] for step in steps) for name in ("allow", "deny", "bytes_down")]
        assert totals == [1, 40, end["bytes_down"]] and len(steps) == STEPS
    (found,) = recent(gate, "decisions", text="ORIGIN.test:80 /bytes")["decisions"]
    assert found["end"]["status"] == 200
    assert not recent(gate, "decisions", verdict="allow", kind="dns")["decisions"]


def test_an_orchestrator_learns_nothing_of_other_sessions(gate):
    own, other = create(gate, TOKENS["ci"]), create(gate, TOKENS["rival"])
    for host, session in (("own.test", own), ("other.test", other), ("shared.test", None)):
        assert send(gate, "GET", f"http://{host}/", session=session).status == 403
    write(gate, [{"finding": "drift", "severity": "low", "host": "shared.test"}], digest.Kind.FINDING)
    for what in ("decisions", "denials", "traffic", "findings"):
        assert "shared.test" in str(recent(gate, what, TOKENS["viewer"]))
        seen = str(recent(gate, what, TOKENS["ci"]))
        assert "other.test" not in seen and "shared.test" not in seen
        assert what == "findings" or "own.test" in seen
    assert sum(step["deny"] for step in recent(gate, "traffic", TOKENS["ci"])["steps"]) == 1
    asked = {"params": {"session": [own["id"], other["id"], "default"]}}
    assert list(gate.api("GET", "/v1/usage", token=TOKENS["ci"], **asked).json()["sessions"]) == [own["id"]]
    assert len(gate.api("GET", "/v1/usage", **asked).json()["sessions"]) == 3
    assert gate.api("GET", "/v1/status", token=TOKENS["ci"]).json()["default"] is None
    assert fault(gate.api("GET", "/v1/sinks", token=TOKENS["ci"]))[0] == 403


def test_a_call_reads_one_turn_and_what_is_not_listed_is_counted(gate, monkeypatch):
    monkeypatch.setattr(digest_cache, "_CALL_SECONDS", 0)
    monkeypatch.setattr(digest_cache, "TURN_EVENTS", 300)
    write(gate, [{"host": f"h{number}.test"} for number in range(700)])
    assert not gate.api("GET", "/v1/recent/denials").json()["caught_up"]
    denials = recent(gate, "denials")
    assert len(denials["hosts"]) == summaries.MOST_DENIED_HOSTS == 700 - denials["unlisted"]


def test_only_the_end_of_a_large_journal_is_read(tmp_path):
    now = int(time.time())
    for number in range(1, 7):
        path = tmp_path / f"20260101T000000Z-00000000-{number:012}.jsonl"
        with path.open("wb") as file:
            file.truncate(digest_cache.LOOK_BACK_BYTES // 4)
        os.utime(path, (now - 100 * number,) * 2)
    assert int(digest_cache._horizon(tmp_path)) == now - 500


def test_invented_names_fill_no_memory_and_allowed_traffic_hides_no_denial():
    kept, now = Digest(), time_text(int(time.time() * 1000))
    for seq in range(4000):
        event = {"kind": "request", "id": str(seq), "seq": seq, "time": now, "method": "GET"}
        verdict, host = "deny" if seq < 2000 else "allow", f"h{seq}.test" if seq % 2 else "same.test"
        kept.add(event | {"verdict": verdict, "host": host, "path": f"/{seq}"})
        kept.add(event | {"kind": "finding", "severity": "low"})
    assert len(kept.hosts) == len(kept.causes) == digest.MOST_GROUPS
    assert max(len(cause.requests) for cause in kept.causes.values()) == digest.MOST_REQUESTS
    assert len(kept.findings()) == digest.FINDINGS_EACH
    assert len(kept.decisions(None, None, [], 9999)) == 2 * digest.DECISIONS_EACH
    assert kept.decisions("deny", None, [], 1)[0]["seq"] == 1999


def test_a_series_forgets_what_is_older_than_its_period():
    series = Series()
    for second in range(0, 7200, 5):
        series.add(second, {"allow": 1})
    assert [series.total(period, 7199)["allow"] for period in Period] == [60, 720, 1440]
    assert not series.total(Period.MINUTES, 7600) and max(map(len, series._steps.values())) == STEPS
