import pytest

from outgate.audit.display import describe


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        (
            {"action": "created", "actor": "ci", "ttl": 5399.9999, "sources": [], "labels": {"a": "\x1b[2J"}},
            "created     actor=ci  ttl=1h30m  labels=a=\\x1b[2J",
        ),
        (
            {"action": "created", "sources": ["10.0.0.0/8", "::1/128"]},
            "created     sources=10.0.0.0/8,::1/128",
        ),
        (
            {"action": "budget_warning", "measure": "upload", "limit": "10MiB", "spent": 8 << 20},
            "budget_warning  measure=upload  limit=10MiB  spent=8.0 MiB",
        ),
    ],
)
def test_a_session_event_reads_plainly(fields, shown):
    event = {"time": "T", "kind": "session", "session": "s-12345", "id": "e", "machine": "m", **fields}
    assert describe(event, colour=False) == f"T  s-12345  session  {shown}  id=e"


def test_a_cell_event_shows_its_fields_as_text():
    event = {"time": "now", "kind": "cell", "id": "e", "session": "s", "action": "ended", "exit_status": 0}
    line = describe(event | {"executable": "a\x1b[2J", "labels": {"job": "7"}}, colour=False)
    assert "ended       exit_status=0  executable=a\\x1b[2J  labels=job=7" in line


def test_a_refused_packet_shows_its_protocol_and_way_in():
    event = {"time": "T", "kind": "connect", "id": "e", "session": "s", "protocol": "udp", "via": "capture"}
    assert "protocol=udp  via=capture" in describe(event, colour=False)


@pytest.mark.parametrize(
    ("kind", "fields", "shown"),
    [
        (
            "secret",
            {"action": "used", "secret": "A", "request": "r"},
            "used        a.test:443  secret=A  request=r",
        ),
        (
            "approval",
            {
                "action": "denied",
                "method": "POST",
                "by": "ada",
                "causes": ["rule", "tool"],
                "why": "No\x1b[2J",
            },
            "denied      POST a.test:443  by=ada  causes=rule,tool  why=No\\x1b[2J",
        ),
        (
            "request",
            {"verdict": "ask", "tool": "rm\n", "refs": ["a", "b"], "deleted": []},
            "ask         a.test:443  tool=rm\\n  refs=a,b",
        ),
    ],
)
def test_obligations_read_plainly(kind, fields, shown):
    event = {"time": "T", "kind": kind, "session": "s", "id": "e", "host": "a.test", "port": 443, **fields}
    assert describe(event, colour=False).endswith(f"{shown}  id=e")
