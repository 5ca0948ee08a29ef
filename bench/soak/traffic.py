"""Normal traffic. Each function is one turn, which checks its answers and adds its decisions to the tally."""

import dns.message
import dns.query
import dns.rcode

from bench.soak.rig import NAMES, POLICY, check
from tests.lab import addresses as at
from tests.lab.http1_peer import ask, request, tunnel
from tests.lab.http2_peer import http2_client
from tests.lab.pages import content
from tests.lab.waiting import DEADLINE, wait_for
from tests.lab.websocket_peer import connect


def _size(random):
    return random.choice((10, 2000, 2000, 50_000, 500_000))


def tunnelled(rig, random):
    host, size = "tunnel.soak.test", _size(random)
    with rig.tunnel_trust.wrap_socket(tunnel(rig.gate, host, 443), server_hostname=host) as sock:
        rig.told("connect")
        check(ask(sock, request("GET", f"/bytes/{size}", host=host)).body, content(size))


def http1(rig, random):
    host = "h1.soak.test"
    with rig.trust.wrap_socket(tunnel(rig.gate, host, 443), server_hostname=host) as sock:
        rig.told("connect")
        for _ in range(3):
            body = content(_size(random))
            check(
                ask(sock, request("POST", "/echo", f"Content-Length: {len(body)}", host=host) + body).body,
                body,
            )
            rig.told("request")


def http2(rig, random):
    with http2_client(rig.gate, "h2.soak.test") as client:
        rig.told("connect")
        sizes = [_size(random) for _ in range(4)]
        ids = [client.request("GET", f"/bytes/{size}") for size in sizes]
        check([client.outcome(id).body for id in ids], [*map(content, sizes)])
        rig.told("request", count=len(ids))


def open_websocket(rig):
    url = "wss://ws.soak.test/ws"
    peer = connect(
        url,
        proxy=rig.gate.proxy_url,
        ssl=rig.trust,
        compression=None,
        ping_interval=None,
    )
    rig.told("connect")
    rig.told("request")
    return peer


def converse(peer, random):
    peer.send(message := content(_size(random)))
    check(peer.recv(DEADLINE), message)


def websocket(rig, random):
    with open_websocket(rig) as peer:
        converse(peer, random)


def queries(rig, random):
    for name, code, reason in (
        (random.choice(NAMES), dns.rcode.NOERROR, "allowed"),
        (f"n{random.randrange(200)}.denied.test", dns.rcode.NXDOMAIN, "host_not_allowed"),
    ):
        send, server = random.choice((dns.query.udp, dns.query.tcp)), rig.gate.dns
        check(
            send(dns.message.make_query(name, "A"), str(server.address), DEADLINE, server.port).rcode(), code
        )
        rig.told("dns", reason)


def denials(rig, _):
    check(rig.get("canary.test"), "host_not_allowed")
    check(rig.get(at.CANARY), "host_not_allowed")
    check(rig.get("private.test"), "private_address")


def session_churn(rig, _):
    with rig.changing:
        session = rig.gate.api("POST", "/v1/sessions", json={"policy": POLICY}).raise_for_status().json()
        check(rig.get("session.soak.test", session), "allowed")
        rig.gate.api("DELETE", f"/v1/sessions/{session['id']}").raise_for_status()
    check(rig.get("session.soak.test", session), "no_session")
    rig.gate.api("GET", "/metrics").raise_for_status()


def reload(rig, _):
    with rig.changing:
        for extra, reason in (("deny: [reload.soak.test]", "denied_by_rule"), ("", "allowed")):
            draft = rig.gate.policy_path.with_suffix(".new")
            draft.write_text(POLICY + extra)
            draft.rename(rig.gate.policy_path)
            wait_for(lambda reason=reason: _decides(rig, reason), "the policy to be reloaded")
            check(rig.get("reload.soak.test"), reason)


def _decides(rig, reason):
    return (
        rig.gate.api("POST", "/v1/check", json={"url": "http://reload.soak.test/"}).json()["reason"] == reason
    )


# Each workload is listed with its share of the rate.
WORKS = {
    tunnelled: 1,
    http1: 0.5,
    http2: 0.5,
    websocket: 0.5,
    queries: 2,
    denials: 1,
    session_churn: 0.25,
    reload: 0.01,
}
