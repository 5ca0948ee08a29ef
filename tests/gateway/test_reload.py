import asyncio
import os
import signal

import pytest

from outgate.base import file_watcher
from outgate.gateway import reload, startup
from outgate.policy.loader import load_policy
from outgate.resolver.lookup import Lookups
from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.hellos import hello, sni
from tests.lab.proxy_client import connected, head, reach, read_reply, read_rest, refused
from tests.lab.waiting import wait_for
from tests.proxy.ways import either_way


def allowing(*rules, more=""):
    return f"version: 1\nallow: [{', '.join(rules)}]\n{more}"


ORIGIN, BOTH = allowing("origin.test"), allowing("origin.test", "canary.test")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(file_watcher, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(file_watcher, "_RETRY_SECONDS", 0.01)


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def in_force(gate):
    """Wait until the gateway has what its policy's files hold now."""
    return gate.wait_for_event(kind="policy", action="reloaded", policy=load_policy(gate.policy_path).digest)


def change(gate, text):
    replace(gate.policy_path, text)
    return in_force(gate)


def relink(path, text):
    path.with_suffix(".target").write_text(text)
    path.with_suffix(".link").symlink_to(path.with_suffix(".target"))
    path.with_suffix(".link").rename(path)


def canary_is_shut(gate, lab, reason="host_not_allowed"):
    refused(gate, reach(gate, "GET", "canary.test:80"), reason)
    lab.canary.assert_untouched()
    assert reach(gate, "GET", "origin.test:80").status == 200


@pytest.mark.parametrize(
    "save", [lambda path, text: path.write_text(text), replace, relink], ids=["write", "rename", "link"]
)
def test_a_saved_file_takes_effect(lab, save):
    with embedded_gateway(lab, BOTH) as gate:
        save(gate.policy_path, ORIGIN)
        digest = in_force(gate)["policy"]
        canary_is_shut(gate, lab)
        assert (
            gate.events(kind="request")[-1]["policy"] == digest != gate.events(action="loaded")[0]["policy"]
        )


def test_a_changed_include_takes_effect(lab, tmp_path):
    (included := tmp_path / "more.yaml").write_text(BOTH)
    with embedded_gateway(lab, f"version: 1\ninclude: [{included}]") as gate:
        replace(included, ORIGIN)
        in_force(gate)
        canary_is_shut(gate, lab)


def test_an_include_that_is_written_after_the_line_that_names_it(lab, tmp_path):
    with embedded_gateway(lab, BOTH) as gate:
        replace(gate.policy_path, BOTH + f"include: [{tmp_path}/late.yaml]")
        gate.wait_for_event(action="rejected")
        replace(tmp_path / "late.yaml", "version: 1\ndeny: [canary.test]")
        in_force(gate)
        canary_is_shut(gate, lab, "denied_by_rule")
        assert len(gate.events(action="rejected")) == 1


def test_a_file_saved_while_the_gateway_starts(lab, monkeypatch):
    def load_then_save(path):
        policy = load_policy(path)
        replace(path, ORIGIN)
        return policy

    monkeypatch.setattr(startup, "load_policy", load_then_save)
    with embedded_gateway(lab, BOTH) as gate:
        in_force(gate)
        canary_is_shut(gate, lab)


def test_a_file_that_is_read_halfway_through_a_save_never_binds(lab, monkeypatch):
    whole = BOTH + "deny: [canary.test]"

    def load_during_a_save(path):
        monkeypatch.setattr(reload, "load_policy", load_policy)
        path.write_text(BOTH)
        half = load_policy(path)
        path.write_text(whole)
        return half

    with embedded_gateway(lab, ORIGIN) as gate:
        monkeypatch.setattr(reload, "load_policy", load_during_a_save)
        replace(gate.policy_path, ORIGIN + "# touched")
        assert gate.wait_for_event(action="reloaded")["policy"] == load_policy(gate.policy_path).digest


@pytest.mark.parametrize("text", [BOTH + "denny: [canary.test]", "", None], ids=["typo", "empty", "removed"])
def test_a_bad_file_keeps_the_old_policy_and_says_so(lab, text):
    with embedded_gateway(lab, ORIGIN) as gate:
        gate.policy_path.unlink() if text is None else replace(gate.policy_path, text)
        event = gate.wait_for_event(kind="policy", action="rejected")
        assert event["policy"] == gate.events(action="loaded")[0]["policy"]
        assert "policy.yaml" in event["detail"]
        assert gate.stderr == f"The old policy stays in force. {event['detail']}\n"
        canary_is_shut(gate, lab)
        change(gate, BOTH)
        assert reach(gate, "GET", "canary.test:80").status == 200


def test_sighup_reads_the_file_changed_or_not(gateway, lab):
    gate = gateway(BOTH)
    os.kill(gate.pid, signal.SIGHUP)
    gate.wait_for_stderr("nothing changed")
    replace(gate.policy_path, ORIGIN + "mode: dry-run")
    os.kill(gate.pid, signal.SIGHUP)
    assert in_force(gate)["mode"] == "dry-run"
    gate.wait_for_stderr("Dry-run: what no allow rule covers is let through")


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def rule(handling="tunnel", ports="1024-65535"):
    return f"{{host: raw.test, ports: ['{ports}'], handling: {handling}}}"


HELLO = hello(sni(b"raw.test"))


def echoes(sock):
    sock.sendall(HELLO)
    return sock.recv(1000) == HELLO


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (allowing(rule()), ORIGIN, "host_not_allowed"),
        (allowing(rule("raw")), allowing(rule("raw", "22")), "port_not_allowed"),
        (allowing(rule()), allowing(rule(), more="deny: [raw.test]"), "denied_by_rule"),
        (allowing(rule()), allowing(rule(), more=f"deny: [{at.RAW}]"), "denied_by_rule"),
        (allowing(rule()), allowing(rule("inspect")), "protocol_not_allowed"),
        (allowing(rule("raw")), allowing(rule()), "protocol_not_allowed"),
        (ORIGIN + "handling: tunnel\nmode: dry-run", ORIGIN, "host_not_allowed"),
    ],
    ids=["host", "port", "deny", "denied address", "now inspected", "no longer raw", "end of dry-run"],
)
def test_a_tunnel_that_is_no_longer_allowed_is_cut(lab, raw_origin, old, new, reason):
    server = raw_origin(echo)
    with embedded_gateway(lab, old) as gate, connected(gate, f"raw.test:{server.port}") as sock:
        assert echoes(sock)
        change(gate, new)
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
        assert gate.end_of(gate.wait_for_event(kind="connect"))["reason"] == reason


@pytest.mark.parametrize("handling", ["tunnel", "raw"])
def test_what_is_still_allowed_is_left_alone(lab, raw_origin, handling):
    server = raw_origin(echo)
    with (
        embedded_gateway(lab, allowing(rule(), "origin.test", "canary.test")) as gate,
        connected(gate, f"raw.test:{server.port}") as tunnel,
        connected(gate, "origin.test:80") as kept,
    ):
        assert echoes(tunnel)
        kept.sendall(head("GET", "/hold", "Host: origin.test"))
        wait_for(lambda: lab.origin.requests, "the request")
        change(gate, allowing(rule(handling), "origin.test"))
        lab.origin.release()
        assert read_reply(kept).body == b"released"
        assert echoes(tunnel)


def test_a_kept_connection_is_cut(lab):
    with embedded_gateway(lab, ORIGIN) as gate, connected(gate, "origin.test:80") as sock:
        sock.sendall(head("GET", "/", "Host: origin.test"))
        assert read_reply(sock).status == 200
        change(gate, allowing())
        assert read_rest(sock) == b""
        assert gate.end_of(gate.wait_for_event(kind="connect"))["reason"] == "host_not_allowed"


def test_the_next_request_of_a_kept_proxy_connection_meets_the_new_policy(lab):
    with embedded_gateway(lab, ORIGIN) as gate, gate.connect() as sock:
        sock.sendall(head("GET", "http://origin.test/"))
        assert read_reply(sock).status == 200
        change(gate, allowing())
        sock.sendall(head("GET", "http://origin.test/"))
        refused(gate, read_reply(sock), "host_not_allowed")
    assert len(lab.origin.requests) == 1


def test_a_stream_is_cut_when_its_path_is_no_longer_allowed(lab):
    with embedded_gateway(lab, ORIGIN) as gate, gate.connect() as sock:
        sock.sendall(head("GET", "http://origin.test/sse"))
        assert read_reply(sock).status == 200
        change(gate, allowing("{host: origin.test, paths: [/other]}"))
        lab.origin.release()
        assert b"last" not in read_rest(sock)
        assert gate.end_of(gate.wait_for_event(kind="request"))["reason"] == "request_not_allowed"


def test_a_connect_that_has_not_spoken_yet_is_cut(lab):
    with embedded_gateway(lab, BOTH + "handling: tunnel") as gate, connected(gate, "canary.test:443") as sock:
        change(gate, ORIGIN)
        assert read_rest(sock) == b""
        assert gate.end_of(gate.wait_for_event(kind="connect"))["reason"] == "host_not_allowed"
    lab.canary.assert_untouched()


@either_way
def test_a_client_whose_dial_is_cut_is_told_why(lab, method):
    with embedded_gateway(lab, allowing("silent.test", more="handling: raw")) as gate, gate.connect() as sock:
        sock.sendall(head(method, "silent.test:80" if method == "CONNECT" else "http://silent.test/"))
        gate.wait_for_event(verdict="allow", address=at.SILENT)
        change(gate, ORIGIN)
        refused(gate, read_reply(sock), "host_not_allowed")


@either_way
def test_a_change_during_the_lookup_binds(lab, method, monkeypatch):
    released, addresses = asyncio.Event(), Lookups.addresses

    async def slowly(*args):
        await released.wait()
        return await addresses(*args)

    monkeypatch.setattr(Lookups, "addresses", slowly)
    with embedded_gateway(lab, BOTH + "handling: raw") as gate, gate.connect() as sock:
        sock.sendall(head(method, "canary.test:80" if method == "CONNECT" else "http://canary.test/"))
        gate.wait_for_event(kind="dns")
        change(gate, ORIGIN)
        gate.call(released.set)
        refused(gate, read_reply(sock), "host_not_allowed")
    lab.canary.assert_untouched()
