import asyncio
import ipaddress

import dns.edns
import dns.flags
import dns.message
import dns.name
import pytest

from outgate.audit.journal.writer import AuditUnavailable
from outgate.resolver.handler import Responder
from outgate.resolver.lookup import Lookups
from outgate.sessions.session import Session
from tests.resolver.recording import response, summary, until
from tests.sessions.budgeting import default_budgets

GOOD = ["NOERROR", "203.0.113.1"]
both_transports = pytest.mark.parametrize("tcp", [False, True], ids=["udp", "tcp"])


@both_transports
async def test_each_query_is_recorded_and_the_first_before_it_goes_upstream(rig, upstream, tcp):
    recorded_by_then = []
    upstream.script = lambda q: [recorded_by_then.extend(rig.events("host")) or upstream.from_records(q)]
    rig.start()
    for _ in range(3):
        assert summary(await rig.ask("ok.test", tcp=tcp)) == GOOD
    assert recorded_by_then == [("ok.test",)]
    fields = ("session", "verdict", "source", "host", "record_type")
    assert rig.events(*fields) == [("default", "allow", "127.0.0.1", "ok.test", "A")] * 3


@both_transports
@pytest.mark.parametrize("kind", ["A", "AAAA", "TXT"])
@pytest.mark.parametrize(
    ("name", "reason"), [("c2VjcmV0.other.test", "host_not_allowed"), ("BAD.ok.test.", "denied_by_rule")]
)
async def test_a_denied_name_is_nxdomain_and_never_goes_upstream(rig, upstream, tcp, kind, name, reason):
    rig.start("allow: [ok.test, '*.ok.test']\ndeny: [bad.ok.test]")
    reply = await rig.ask(name, kind, tcp=tcp)
    assert summary(reply) == ["NXDOMAIN", reason]
    assert reply.extended_errors()[0].code == dns.edns.EDECode.BLOCKED
    assert rig.events("verdict", "reason") == [("deny", reason)]
    await rig.ask("ok.test")
    assert upstream.questions == ["ok.test A"]


@pytest.mark.parametrize(
    "labels",
    [
        [b"x.ok", b"test"],
        [b"ok.test"],
        [b"a\0", b"ok", b"test"],
        [b"a\r\n\x1b", b"ok", b"test"],
        [b"a b%@\\", b"ok", b"test"],
        [b"\xff\xfe", b"ok", b"test"],
        ["bücher".encode(), b"ok", b"test"],
        [b"*", b"ok", b"test"],
        [b"203", b"0", b"113", b"1"],
        [b"0x7f", b"1"],
        [b"2130706433"],
        [],
    ],
)
async def test_odd_labels_are_invalid_even_where_all_is_allowed(rig, upstream, labels):
    rig.start("allow: ['*', 203.0.113.0/24]", dry_run=True)
    assert summary(await rig.ask(dns.name.Name([*labels, b""]))) == ["NXDOMAIN", "invalid_host"]
    [(host, reason)] = rig.events("host", "reason")
    assert reason == "invalid_host" and host.isascii() and host.isprintable()
    assert not upstream.seen


async def test_nothing_of_the_clients_packet_goes_upstream_and_its_case_comes_back(rig, upstream):
    rig.start()
    option = dns.edns.GenericOption(65001, b"secret")
    for name in ("oK.TeSt.", "Ok.tEsT."):
        reply = await rig.ask(
            name, id=0, options=[option], payload=4000, want_dnssec=True, flags=dns.flags.CD
        )
        assert reply.question[0].name.to_text() == reply.answer[0].name.to_text() == name
    [seen] = upstream.seen
    fresh = dns.message.make_query("ok.test", "A", id=seen.query.id, use_edns=0, payload=1232)
    assert seen.query.to_wire() == fresh.to_wire()


async def test_a_cname_target_needs_no_rule_and_gains_none(rig, upstream):
    upstream.records.append("www.test 60 CNAME ok.test.")
    rig.start("allow: [www.test]")
    assert summary(await rig.ask("www.test")) == GOOD
    assert summary(await rig.ask("ok.test")) == ["NXDOMAIN", "host_not_allowed"]


async def test_the_upstreams_negative_answers_pass(rig, upstream):
    rig.start("allow: [ok.test, gone.test]")
    assert summary(await rig.ask("ok.test", "AAAA")) == ["NOERROR"]
    assert summary(await rig.ask("gone.test")) == ["NXDOMAIN"]
    upstream.script = lambda query: [response(query, rcode="REFUSED")]
    assert summary(await rig.ask("ok.test")) == ["SERVFAIL", "upstream_error"]


async def test_an_upstreams_nxdomain_for_one_family_does_not_hide_the_other(rig, upstream):
    rig.start()
    await rig.ask("ok.test")
    upstream.records = []
    assert summary(await rig.ask("ok.test", "AAAA")) == ["NOERROR"]


@pytest.mark.parametrize("kind", ["HTTPS", "TXT", "MX", "TYPE65280"])
async def test_an_unlisted_type_is_empty_and_stays_here(rig, upstream, kind):
    rig.start()
    assert summary(await rig.ask("ok.test", kind))[0] == "NOERROR"
    assert rig.events("verdict", "record_type") == [("deny", kind)]
    assert not upstream.seen


async def test_a_listed_type_comes_without_additional_records(rig, upstream):
    upstream.script = lambda q: [
        response(q, "ok.test 60 MX 5 mx.test.", additional=["mx.test 60 A 10.0.0.1"])
    ]
    rig.start("allow: [{host: ok.test, dns_types: [MX]}]")
    reply = await rig.ask("ok.test", "MX")
    assert (summary(reply), reply.additional) == (["NOERROR", "5 mx.test."], [])


async def test_guarded_addresses_are_removed(rig, upstream):
    upstream.records += ["ok.test 60 A 10.0.0.1", "ok.test 60 A 10.20.0.1", "ok.test 60 A 203.0.113.9"]
    rig.start("allow: [{host: ok.test, private: [10.20.0.0/16]}]\ndeny: [203.0.113.9]")
    for _ in range(2):
        assert summary(await rig.ask("ok.test")) == ["NOERROR", "10.20.0.1", "203.0.113.1"]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("kind", "address", "reason"),
    [
        ("A", "10.0.0.1", "private_address"),
        ("AAAA", "fd12::1", "private_address"),
        ("A", "203.0.113.9", "denied_by_rule"),
    ],
)
async def test_a_name_with_only_guarded_addresses_is_denied(rig, upstream, dry_run, kind, address, reason):
    upstream.records = [f"ok.test 60 {kind} {address}"]
    rig.start("allow: [ok.test]\ndeny: [203.0.113.9]", dry_run=dry_run)
    for _ in range(2):
        assert summary(await rig.ask("ok.test", kind)) == ["NXDOMAIN", reason]
    assert (
        rig.events("verdict", "reason", "address")
        == [("allow", "allowed", None), ("deny", reason, address)] * 2
    )


async def test_a_metadata_address_is_never_an_answer(rig):
    """Without sockets: the name comes from a hosts file, and there is no upstream."""
    rig.hosts.write_text("10.0.0.1 ok.test\n169.254.169.254 ok.test\n")
    session = Session("default", rig.policy("allow: [ok.test]"), rig.guard, dry_run=True)
    responder = Responder(Lookups([], rig.hosts), rig.recorder, default_budgets(), max_waiting=1)
    packet = dns.message.make_query("ok.test", "A", use_edns=0).to_wire()
    reply = await responder.respond(packet, "127.0.0.1", lambda _: session, over_tcp=False)
    assert summary(dns.message.from_wire(reply)) == ["NXDOMAIN", "metadata_address"]


async def test_one_guarded_family_does_not_poison_the_other(rig, upstream):
    upstream.records.append("ok.test 60 AAAA ::ffff:10.0.0.1")
    rig.start()
    assert summary(await rig.ask("ok.test", "AAAA")) == ["NOERROR", "private_address"]
    assert summary(await rig.ask("ok.test")) == GOOD


async def test_ttls_count_down_and_a_name_that_turns_private_is_denied(rig, upstream, clock):
    rig.start()
    assert (await rig.ask("ok.test")).answer[0].ttl == 60
    upstream.records = ["ok.test 60 A 10.0.0.1"]
    clock.now += 45
    assert (await rig.ask("ok.test")).answer[0].ttl == 15
    clock.now += 15
    assert summary(await rig.ask("ok.test")) == ["NXDOMAIN", "private_address"]


async def test_a_cached_answer_follows_the_policy_the_session_and_the_guard(rig):
    rig.start()
    for _ in range(2):
        assert summary(await rig.ask("ok.test")) == GOOD
    rig.sessions.default = Session("other", rig.policy("allow: [ok.test]\ndeny: [203.0.113.1]"), rig.guard)
    assert summary(await rig.ask("ok.test")) == ["NXDOMAIN", "denied_by_rule"]
    rig.sessions.default = rig.session
    assert summary(await rig.ask("ok.test")) == GOOD
    rig.guard.set_own([ipaddress.ip_address("203.0.113.1")], [])
    assert summary(await rig.ask("ok.test")) == ["NXDOMAIN", "private_address"]
    rig.session.replace_policy(rig.policy("allow: []"))
    assert summary(await rig.ask("ok.test")) == ["NXDOMAIN", "host_not_allowed"]


async def test_a_policy_change_binds_a_query_that_is_waiting(rig, upstream):
    upstream.silent_for = {"A"}
    rig.start()
    asking = asyncio.create_task(rig.ask("ok.test"))
    await until(lambda: upstream.seen)
    rig.session.replace_policy(rig.policy("allow: []"))
    upstream.release()
    assert summary(await asking) == ["NXDOMAIN", "host_not_allowed"]


async def test_dry_run_resolves_what_it_would_deny(rig):
    rig.start("allow: []", dry_run=True)
    assert summary(await rig.ask("ok.test")) == GOOD
    assert rig.events("verdict", "reason") == [("would_deny", "host_not_allowed")]


@both_transports
async def test_a_client_without_a_session_is_refused(rig, upstream, tcp):
    rig.start()
    rig.sessions.default = None
    assert summary(await rig.ask("ok.test", tcp=tcp)) == ["REFUSED", "no_session"]
    assert rig.events("host", "reason") == [("ok.test", "no_session")]
    assert not upstream.seen


async def test_without_a_journal_nothing_is_answered_or_looked_up(rig, upstream, monkeypatch):
    def full(*args):
        raise AuditUnavailable("The disk is full.")

    rig.start("allow: [ok.test, new.test]")
    await rig.ask("ok.test")
    monkeypatch.setattr(rig.journal, "write", full)
    for name in ("ok.test", "new.test", "denied.test"):
        assert summary(await rig.ask(name)) == ["SERVFAIL", "audit_unavailable"]
    assert upstream.questions == ["ok.test A"]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        "outgate.sessions.session.decide",
        "outgate.sessions.session.check_address",
        "outgate.resolver.lookup.Lookups.known",
        "outgate.resolver.handler.records_reply",
    ],
)
async def test_a_fault_in_any_step_is_servfail(rig, monkeypatch, step, cached):
    rig.start()
    if cached:
        await rig.ask("ok.test")
    monkeypatch.setattr(step, lambda *args, **options: 1 / 0)
    assert summary(await rig.ask("ok.test")) == ["SERVFAIL", "internal_error"]
    assert rig.events("verdict", "reason")[-1] == ("deny", "internal_error")


async def test_waiting_queries_are_bounded(rig, upstream):
    upstream.silent_for = {"A"}
    rig.start(max_waiting=1)
    first = asyncio.create_task(rig.ask("ok.test"))
    await until(lambda: upstream.seen)
    assert summary(await rig.ask("ok.test")) == ["SERVFAIL", "upstream_error"]
    upstream.release()
    assert summary(await first) == GOOD
