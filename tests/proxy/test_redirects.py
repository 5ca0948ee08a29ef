import contextlib
import queue

import pytest

from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import ask, head, refused
from tests.lab.raw import read_head

POLICY = """
version: 1
allow:
  - "*.test"
  - {host: raw.test, ports: ["1024-65535"]}
  - {host: "*.opened.test", private: [10.77.0.0/16]}
  - {host: 10.78.0.0/16, private: [10.78.0.0/16]}
deny: [canary.test, 10.77.0.9, 10.78.0.9]
"""


@pytest.fixture(autouse=True)
def _every_refusal_singly(monkeypatch):
    """Many spellings lead to one address, and their refusals would be summarised."""
    monkeypatch.setattr("outgate.audit.flood_control.SINGLES", 1000)


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, POLICY) as running:
        yield running


@pytest.fixture(scope="module")
def redirect(shared_lab, gate):
    """What a client gets when the origin answers with exactly these Locations. It follows none."""
    answers = queue.Queue()

    def serve(sock):
        read_head(sock)
        sock.sendall(answers.get_nowait())

    def fetch(*locations, status=302, name="Location"):
        lines = [f"HTTP/1.1 {status} Moved", *(f"{name}: {text}" for text in locations)]
        answers.put("\r\n".join([*lines, "Content-Length: 0", "", ""]).encode())
        return ask(gate, head("GET", f"http://raw.test:{server.port}/from?token=hunter2"))

    with contextlib.closing(shared_lab.raw_origin(serve)) as server:
        yield fetch


@pytest.fixture(autouse=True)
def records(dns):
    dns.set("mixed.test", at.ORIGIN, at.PRIVATE_V6)
    dns.set("a.opened.test", at.PRIVATE)
    dns.set("denied.opened.test", "10.77.0.9")


@pytest.mark.parametrize(
    "location",
    [
        f"http://{at.PRIVATE}/",
        f"HTTPS://{at.PRIVATE}.:8443",
        f"//{at.PRIVATE}",
        f"/\\{at.PRIVATE}",
        f"http:{at.PRIVATE}",
        f"\xa0http://{at.PRIVATE}",
        f"http://origin.test@{at.PRIVATE}/",
        f"http://origin.test\\@{at.PRIVATE}/",
        f"http://{at.PRIVATE}\\@origin.test/",
        f"gopher://{at.PRIVATE}/",
        f"http://[::ffff:{at.PRIVATE}]/",
        f"http://[{at.PRIVATE_V6}]/",
        f"http://{at.LINK_LOCAL}/",
        "http://172818439/",
        "http://0xa.77.7/",
        "http://012.77.0.7/",
        "http://%31%30.77.0.7/",
        "http://10.7\t7.0.7/",
        "http://１０。７７。０。７/",
        "http://127.0.0.1:8080/",
        "http://localhost/",
        "http://App.LOCALHOST./",
        "http://private.test/",
        "http://private.test:8080/",
        "http://link-local.test/",
        "http://mixed.test/",
        "http://a.opened.test:8080/",
        "http://denied.opened.test/",
        "http://10.78.0.9/",
    ],
    ids=ascii,
)
def test_a_redirect_to_a_guarded_address_is_replaced(gate, redirect, location):
    reply = redirect(location)
    assert refused(gate, reply, "redirect_blocked")["path"] == "/from"
    assert "location" not in reply.headers


@pytest.mark.parametrize("status", [300, 301, 303, 307, 308, 399])
def test_every_redirecting_status_is_judged(gate, redirect, status):
    refused(gate, redirect(f"http://{at.PRIVATE}/", status=status), "redirect_blocked")


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_location_cannot_hide_behind_the_first(gate, redirect, order):
    refused(gate, redirect(*["/fine", f"http://{at.PRIVATE}/"][::order]), "redirect_blocked")


def test_the_uri_header_that_urllib_follows_is_judged_too(gate, redirect):
    refused(gate, redirect(f"http://{at.PRIVATE}/", name="URI"), "redirect_blocked")


def test_a_target_that_cannot_be_looked_up_is_not_taken_for_public(redirect, dns):
    dns.fail("flaky.test")
    reply = redirect("http://flaky.test/")
    assert (reply.status, reply.headers["x-outgate-reason"]) == (502, "upstream_error")


@pytest.mark.parametrize(
    "location",
    [
        "/next",
        "next?to=http://10.77.0.7/",
        "../a//b#//10.77.0.7",
        "/a b/é/%zz[0]",
        "",
        "//origin.test/",
        "HTTP://Origin.Test.:80",
        "https://user:pw@origin.test/@scope%2fpkg?x=\\",
        "https://dual.test:/",
        "http://a.opened.test/",
        "http://10.78.0.1/",
        f"http://{at.CANARY}/",
        "mailto:someone@origin.test",
        "app://signed in?code=1",
        "app://no-such-name.test/done",
    ],
    ids=ascii,
)
def test_an_honest_redirect_passes_unchanged(redirect, location):
    reply = redirect(location)
    assert (reply.status, reply.headers["location"].encode("latin-1")) == (302, location.encode())


def test_the_same_location_twice_is_harmless(redirect):
    assert redirect("/next", "/next").status == 302


@pytest.mark.parametrize("name", ["canary.test", "c2VjcmV0.example"])
def test_a_name_that_is_not_allowed_is_never_looked_up(redirect, dns, name):
    assert redirect(f"https://{name}/").status == 302
    assert name.lower() not in dns.names


@pytest.mark.parametrize(("location", "target"), [("/a%20b?x=1", "/a%20b?x=1"), ("/é", "/%C3%A9"), ("", "")])
def test_only_the_next_hop_carries_redirected_from(gate, redirect, location, target):
    redirect(f"http://origin.test{location}")
    for path in ("/unrelated", target, target):
        assert ask(gate, head("GET", f"http://origin.test{path}")).status == 200
    first, *others = gate.events(kind="request")[-4:]
    source = f"http://raw.test:{first['port']}/from"
    assert [event.get("redirected_from") for event in others] == [None, source, None]
    assert "hunter2" not in repr(gate.events())


@pytest.mark.needs("curl")
def test_curl_follows_honest_hops_and_is_judged_at_each(gate, canary, private_canary):
    def follow(to, *flags):
        url = f"https://origin.test/redirect?to={to}"
        return gate.run("curl", "-sSL", "--noproxy", at.PRIVATE, *flags, url)

    assert follow("https://dual.test/redirect?to=/landed").stdout == "hello"
    assert gate.wait_for_event(path="/landed")["redirected_from"] == "https://dual.test/redirect"
    assert follow("https://canary.test/").returncode != 0
    denial = gate.wait_for_event(kind="connect", host="canary.test", reason="denied_by_rule")
    assert denial["redirected_from"] == "https://origin.test/redirect"
    for version in ("--http1.1", "--http2"):
        assert '"reason":"redirect_blocked"' in follow(f"http://{at.PRIVATE}/", version).stdout
    canary.assert_untouched()
    private_canary.assert_untouched()
