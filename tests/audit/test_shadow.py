import pytest

from outgate.audit import shadow
from outgate.audit.events import Kind
from outgate.audit.journal.writer import Journal
from outgate.audit.recorder import Recorder
from outgate.audit.shadow import Shadow
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection
from outgate.sessions.session import Session
from tests.audit.journals import having, whole_events


@pytest.fixture
def clock():
    return [0.0]


@pytest.fixture
def record(tmp_path, clock):
    """Records a connection that the policy in force allows and the shadow does not, and gives its event."""
    journal = Journal(tmp_path)
    recorder = Recorder(journal, bytes(32))
    recorder.shadow = Shadow(parse_policy("version: 1", "candidate"), Guard(), lambda: clock[0])
    session = Session("s", parse_policy("version: 1\nallow: [a.example]", "current"), Guard())

    def record():
        decision = session.decide(Connection(parse_host("a.example"), 443))
        id = recorder.decision(Kind.CONNECT, session, decision, {"host": "a.example", "port": 443})
        (event,) = having(whole_events(tmp_path), id=id, verdict="allow", reason="allowed")
        return event

    yield record
    journal.close()


def test_a_shadow_that_raises_changes_no_decision(record, monkeypatch, caplog):
    assert record()["shadow"] == "deny"
    monkeypatch.setattr(shadow, "judge", lambda *_: 1 / 0)
    assert [record()["shadow"], record()["shadow"]] == ["failed", "failed"]
    assert len(caplog.records) == 1


def test_a_slow_shadow_rests_and_says_so(record, monkeypatch, clock):
    judge = shadow.judge

    def slowly(*arguments):
        clock[0] += 2
        return judge(*arguments)

    monkeypatch.setattr(shadow, "judge", slowly)
    assert [record()["shadow"], record()["shadow"]] == ["deny", "skipped"]
    clock[0] += 10
    assert record()["shadow"] == "deny"
