import json
import socket

import pytest

from outgate.audit.formats import Format, render, severity
from outgate.audit.sinks.transport import TryLater
from tests.audit.sinks.transports import event, events, seqs, transport
from tests.lab.certificates import LabAuthority
from tests.lab.rsyslog import Rsyslog
from tests.lab.waiting import wait_for

needs_rsyslog = pytest.mark.needs("rsyslogd")


@pytest.fixture
def authority(tmp_path):
    return LabAuthority(tmp_path)


def to(server, authority, **more):
    if server.url.startswith("tls"):
        more = {"ca": authority.path, "certificate": authority.issue("client.test")} | more
    return transport(type="syslog", url=server.url, **more)


@needs_rsyslog
@pytest.mark.parametrize("scheme", ["udp", "tcp", "tls"])
def test_rsyslog_parses_every_format(tmp_path, authority, scheme):
    batch = events(10)
    with Rsyslog(tmp_path, scheme, authority) as server:
        for format in Format:
            with to(server, authority, format=format, facility="local3") as sink:
                assert sink.send(batch) == []
        parsed = server.messages(40)
    assert sorted(m.pop("msg") for m in parsed) == sorted(
        render(e, f).decode() for f in Format for e in batch
    )
    header = {
        "protocol-version": "1",
        "syslogfacility-text": "local3",
        "syslogseverity": str(severity(batch[0])),
        "hostname": "gate-1",
        "app-name": "outgate",
        "msgid": "request",
        "time": "2026-01-31T09:00:00.123Z",
    }
    assert parsed == [header] * 40


@needs_rsyslog
@pytest.mark.parametrize("scheme", ["udp", "tcp"])
def test_a_long_event_arrives_cut_and_says_so(tmp_path, scheme):
    long = event(1, path="\U0001f600" * 2048, machine="two words\n")
    hopeless = event(2, labels={f"label{n}": "x" * 100 for n in range(100)})
    with Rsyslog(tmp_path, scheme) as server, to(server, None) as sink:
        assert seqs(sink.send([long, hopeless, event(3)])) == [2]
        first, last = server.messages(2)
    assert json.loads(first["msg"]) == long | {"path": "\U0001f600" * 253 + "...", "cut": ["path"]}
    assert first["hostname"] == "two_words_"
    assert json.loads(last["msg"]) == event(3)


@needs_rsyslog
@pytest.mark.parametrize("scheme", ["udp", "tcp", "tls"])
def test_a_dead_server_is_noticed_by_the_first_send(tmp_path, authority, scheme):
    with Rsyslog(tmp_path, scheme, authority) as server, to(server, authority) as sink:
        sink.send([event(1)])
        server.messages(1)
        server.kill()
        with pytest.raises(TryLater):
            sink.send([event(2)])
        server.start()
        sink.send([event(2)])
        assert [json.loads(m["msg"])["seq"] for m in server.messages(2)] == [1, 2]


@needs_rsyslog
def test_tls_is_verified_both_ways(tmp_path, authority):
    with Rsyslog(tmp_path, "tls", authority) as server:
        other_ca = LabAuthority(tmp_path, "Other")
        with to(server, authority, ca=other_ca.path) as sink, pytest.raises(TryLater, match="not trusted"):
            sink.send(events(1))
        with transport(type="syslog", url=server.url, ca=authority.path) as sink, pytest.raises(TryLater):
            sink.send(events(1))
            wait_for(lambda: sink.send([]), "the refusal, which a busy server sends late")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield sock


def to_listener(listener, **more):
    return transport(type="syslog", url=f"tcp://127.0.0.1:{listener.getsockname()[1]}", **more)


def test_a_connection_lost_with_unread_messages_fails_even_an_empty_send(listener):
    with to_listener(listener) as sink:
        sink.send(events(1))
        listener.accept()[0].close()
        with pytest.raises(TryLater):
            sink.send([])


def test_an_idle_connection_is_replaced_quietly(listener, monkeypatch):
    monkeypatch.setattr("outgate.audit.sinks.syslog.READ_SECONDS", 0)
    with to_listener(listener) as sink:
        sink.send([event(1)])
        sink.send([])
        listener.accept()[0].close()
        sink.send([event(2)])
    with listener.accept()[0] as peer, peer.makefile("rb") as stream:
        length, _, text = stream.read().partition(b" ")
    assert int(length) == len(text) and text.endswith(render(event(2), Format.JSON))


def test_bytes_that_the_peer_has_not_taken_are_not_delivered(listener):
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with to_listener(listener, timeout="1s") as sink, pytest.raises(TryLater, match="did not answer"):
        sink.send(events(100))
