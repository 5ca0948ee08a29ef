import pytest

from outgate.audit.events import time_text
from outgate.audit.findings import learning
from outgate.audit.findings.traffic_profile import PolicyProfile, TrafficProfileFile, write_profile


def event(second, session, kind, **fields):
    return {"time": time_text(int(second * 1000)), "stream": "a", "session": session, "kind": kind, **fields}


def traffic(second, id, host="api.test", requests=1, sent=10):
    place = {"host": host, "port": 443, "handling": "inspect"}
    yield event(second, id, "connect", verdict="allow", **place)
    yield event(second, id, "connect", verdict="deny", host="denied.test", port=443)
    for _ in range(requests):
        yield event(second, id, "request", verdict="allow", method="GET", **place)
        yield event(second, id, "end", method="GET", bytes_up=sent, **place)
    yield event(second, id, "end", bytes_up=requests * sent, **place)


def session(number, policy="ci", finding=None, ends=True, **work):
    id, second = f"s-{number}", number * 100
    yield event(second, id, "session", action="created", policy_name=policy, policy=f"digest{number}")
    yield from traffic(second, id, **work)
    if ends:
        yield event(second + 1, id, "session", action="revoked")
    if finding:
        yield event(second + 2, id, "finding", finding=finding)


def learn(*sessions, since=None, least=1, accept_drift=False):
    return learning.learn((one for events in sessions for one in events), since, least, accept_drift)


def test_the_usual_is_what_nearly_all_sessions_stay_within():
    learned = learn(*(session(n, requests=n) for n in range(1, 20)), session(20, requests=900, host="b.test"))
    assert learned.policies == {"ci": PolicyProfile(20, 19, 190, frozenset({"api.test:443", "b.test:443"}))}


def test_what_is_left_out_is_counted():
    def sessions():
        return (
            *(session(n) for n in range(2)),
            session(2, finding="drift", host="new.test"),
            session(3, finding="dns_tunnelling", host="evil.test"),
            session(4, ends=False),
            session(5, policy="rare"),
        )

    learned = learn(*sessions(), least=2)
    assert learned.policies["ci"].destinations == {"api.test:443"}
    assert (learned.too_few, learned.left_out) == ({"rare": 1}, {"findings": 2, "running": 1})
    assert learn(*sessions(), accept_drift=True).policies["ci"].destinations == {
        "api.test:443",
        "new.test:443",
    }


def test_a_large_upload_leaves_no_session_out():
    assert learn(session(1, finding="large_upload")).policies["ci"].sessions == 1


def test_each_hour_of_default_is_a_session_and_its_name_outlives_since():
    loaded = [event(0, "default", "policy", action="loaded", name="main")]
    hours = (traffic(hour * 3600, "default", host=f"h{hour}.test") for hour in range(3))
    learned = learn(loaded, *hours, since=time_text(1000))
    assert learned.policies == {"main": PolicyProfile(2, 1, 10, frozenset({"h1.test:443", "h2.test:443"}))}


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(learning, "MAX_OPEN", 10)
    monkeypatch.setattr(learning, "MAX_DESTINATIONS", 5)
    assert learn(*(session(n, ends=False) for n in range(30))).left_out == {"overflow": 20, "running": 10}
    usual = learn(*(session(n, host=f"h{n}.test") for n in range(30))).policies["ci"]
    assert (usual.sessions, usual.destinations) == (30, None)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"version": 2}', '{"version": 1, "policies": {"ci": {"sessions": "x"}}}']
)
def test_a_damaged_file_is_reported_once_and_ignored(tmp_path, caplog, content):
    path, good = tmp_path / "baseline.json", {"ci": PolicyProfile(5, 1, 2, frozenset({"a.test:443"}))}
    file = TrafficProfileFile(path)
    write_profile(path, good)
    file.refresh()
    path.write_text(content)
    file.refresh(), file.refresh()
    assert (file.policies, file.usable, len(caplog.records)) == (good, False, 1)
    path.unlink()
    file.refresh()
    assert (file.policies, file.usable) == ({}, True)
