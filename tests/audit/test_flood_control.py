import errno
from collections import Counter

import pytest

from outgate.audit import flood_control
from outgate.audit.display import describe
from outgate.audit.events import Kind
from outgate.audit.flood_control import MAX_HOSTS, MAX_SOURCES, SINGLES, WINDOW_SECONDS
from outgate.audit.journal.chain import Segment
from outgate.audit.journal.writer import AuditUnavailable
from outgate.audit.recorder import Recorder
from outgate.policy.address_guard import Guard
from outgate.policy.decision import refusal
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection, Reason
from outgate.sessions.session import Session
from tests.audit.journals import having, whole_events
from tests.lab.waiting import wait_for


class Rig:
    def __init__(self, journal, directory):
        self.now, self.journal, self.directory = 0.0, journal, directory
        self.recorder = Recorder(journal, bytes(32), clock=lambda: self.now)

    def refuse(self, session, reason=Reason.HOST_NOT_ALLOWED, kind=Kind.REQUEST, **fields):
        fields = {"source": "192.0.2.1", "host": "no.test", "port": 80, "method": "GET", "path": "/"} | fields
        return self.recorder.refusal(kind, session, refusal(reason, "No."), fields)

    def wait(self, seconds):
        self.now += seconds
        self.recorder.sweep()

    def denials(self, **fields):
        return having(whole_events(self.directory), verdict="deny", **fields)

    def counted(self):
        """How many refusals each id in the journal stands for."""
        return Counter({event["id"]: event.get("count", 1) for event in self.denials()})


@pytest.fixture
def rig(open_journal, directory):
    return Rig(open_journal(), directory)


def session_with(limits="{}", id="s-1", **options):
    policy = parse_policy(f"{{version: 1, allow: [ok.test], limits: {limits}}}", "test")
    return Session(id, policy, Guard(), **options)


def test_identical_refusals_become_one_event_when_the_window_ends(rig):
    session = session_with()
    told = Counter(rig.refuse(session).id for _ in range(100))
    rig.wait(WINDOW_SECONDS - 1)
    assert len(rig.denials()) == SINGLES
    rig.wait(1)
    (summary,) = rig.denials(summary="identical")
    assert rig.counted() == told
    assert summary["first"] <= summary["last"] <= summary["time"]
    assert f"{100 - SINGLES}x  GET no.test:80/  host_not_allowed" in describe(summary, colour=False)
    assert rig.recorder.telemetry.decisions == {("request", "deny", "host_not_allowed"): 100}
    assert rig.refuse(session).id == rig.denials()[-1]["id"]


@pytest.mark.parametrize(
    "other",
    [
        {"host": "other.test"},
        {"port": 81},
        {"method": "PUT"},
        {"path": "/other"},
        {"kind": Kind.CONNECT},
        {"reason": Reason.DENIED_BY_RULE},
        {"session": session_with(id="s-2")},
    ],
)
def test_a_different_refusal_is_not_hidden_by_a_flood(rig, other):
    same = {"session": session_with()}
    for _ in range(2 * SINGLES):
        rig.refuse(**same)
    assert rig.refuse(**same | other).id == rig.denials()[-1]["id"]


def test_redirects_to_different_places_are_not_identical(rig):
    session = session_with()
    for place in ["a.test"] * 2 * SINGLES + ["b.test"]:
        rig.recorder.refusal(Kind.REQUEST, session, refusal(Reason.REDIRECT_BLOCKED, place), {"path": "/"})
    assert [event["detail"] for event in rig.denials()] == ["a.test"] * SINGLES + ["b.test"]


def test_a_refusal_that_stands_for_several_keeps_its_count(rig):
    session = session_with("{refusals: 15/min}")
    for _ in range(20):
        rig.refuse(session, count=3)
    rig.recorder.flush()
    assert rig.counted().total() == rig.recorder.telemetry.decisions.total() == 60


def test_what_passes_is_never_summarised(rig, directory):
    session = session_with("{refusals: 1/hour}", dry_run=True)
    for host in ("ok.test", "new.test") * 30:
        decision = session.decide(Connection(parse_host(host), 443))
        rig.recorder.decision(Kind.CONNECT, session, decision, {"host": host})
    assert Counter(event.get("verdict") for event in whole_events(directory)[1:]) == {
        "allow": 30,
        "would_deny": 30,
    }
    assert "30 connections" in rig.recorder.dry_run_summary()[0]


@pytest.mark.parametrize(
    ("limits", "burst", "pause"),
    [
        ("{}", 600, 0.1),
        ("{requests: 30/min}", 30, 2),
        ("{requests: 100/s}", 600, 0.1),
        ("{requests: 3/min, refusals: 7/s}", 7, 1 / 7),
    ],
)
def test_the_refusals_limit_and_its_default(rig, limits, burst, pause):
    session = session_with(limits)
    waits = [rig.refuse(session).wait for _ in range(burst + 2)]
    assert waits == [None] * burst + [pytest.approx(pause)] * 2
    assert rig.refuse(session_with(limits, "s-2")).wait is None
    rig.wait(pause)
    assert [rig.refuse(session).wait is None for _ in range(2)] == [True, False]


def test_a_child_cannot_raise_its_parents_limit(rig):
    child = session_with("{refusals: 1000/s}", "s-2", parent=session_with("{refusals: 1/min}"))
    assert [rig.refuse(child).wait for _ in range(2)] == [None, 60]


def test_varied_refusals_are_bounded_and_hide_no_metadata_attempt(rig):
    session = session_with("{refusals: 5/min}")
    told = Counter(rig.refuse(session, host=f"{n}.test", path=f"/{n}").id for n in range(2000))
    told[rig.refuse(session, Reason.METADATA_ADDRESS, host="metadata.test").id] += 1
    rig.recorder.flush()
    assert rig.counted() == told
    assert len(told) == 5 + MAX_HOSTS + 1 + 1
    assert rig.denials(reason="metadata_address", host="metadata.test", count=1, summary="over_rate")


def test_memory_pressure_ends_windows_early(rig, monkeypatch):
    monkeypatch.setattr(flood_control, "MAX_GROUPS", 20)
    sessions = [session_with(id=f"s-{n}") for n in range(50)]
    told = Counter(rig.refuse(session).id for session in sessions for _ in range(SINGLES + 2))
    assert len(rig.denials(count=2)) >= 40
    rig.recorder.flush()
    assert rig.counted() == told


def test_forged_sources_share_a_limit_and_then_a_quota(rig, monkeypatch):
    def flood():
        sources = (f"10.0.{n >> 8}.{n & 255}" for n in range(2000))
        return Counter(rig.refuse(None, Reason.NO_SESSION, source=source).id for source in sources)

    told = flood()
    assert len(told) == MAX_SOURCES + 600 + 1
    monkeypatch.setattr(flood_control, "SHARED_BYTES", 1000)
    told += flood()
    rig.recorder.flush()
    assert rig.counted() == told
    assert rig.denials(summary="over_quota", source="*", count=2000)
    rig.wait(flood_control.SHARED_SECONDS)
    assert rig.refuse(None).id == rig.denials()[-1]["id"]


def test_a_summary_outlasts_a_journal_fault(rig, directory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    session = session_with()
    told = Counter(rig.refuse(session).id for _ in range(30))
    with monkeypatch.context() as patch:
        patch.setattr(Segment, "append", full)
        rig.wait(WINDOW_SECONDS)
        with pytest.raises(AuditUnavailable):
            rig.refuse(session)
    wait_for(lambda: rig.journal.available, "the journal")
    rig.wait(1)
    assert rig.counted() == told
    assert having(whole_events(directory), action="resumed", refused=1, lost=0)
    assert rig.recorder.telemetry.decisions["request", "deny", "audit_unavailable"] == 1


def test_summaries_that_cannot_be_written_at_the_end_are_logged(rig, caplog):
    session = session_with()
    for _ in range(SINGLES + 7):
        rig.refuse(session)
    rig.journal.close()
    rig.recorder.flush()
    assert "summaries of 7 refusals" in caplog.text
