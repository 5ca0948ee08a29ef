"""Other addons, reloads, edits, replays and faults: none lets anything past the policy."""

import contextlib
import os
import resource
import ssl

import httpx
import pytest

from tests.lab.proxy_client import connected
from tests.lab.waiting import DEADLINE, wait_for
from tests.mitmproxy_addon.running import Mitmproxy

pytestmark = pytest.mark.needs("curl")

POLICY = """
version: 1
allow: [origin.test, {host: 127.0.0.1, ports: ["1024-65535"], private: [127.0.0.0/8]}]
"""
# A user's own addon, which does what the request's X-Do header says.
NEIGHBOUR = """
import asyncio
from mitmproxy import exceptions, http

def wish(flow):
    return flow.request.headers.get("x-do", "").split(",")[0]

async def http_connect(flow):
    await requestheaders(flow)
    if wish(flow) == "move-connect":
        flow.request.host = "canary.test"

async def requestheaders(flow):
    if wish(flow) == "raise":
        raise RuntimeError("a fault")
    if wish(flow) == "halt":
        raise exceptions.AddonHalt
    if wish(flow) == "hang":
        print("hanging")
        await asyncio.Event().wait()

def request(flow):
    if wish(flow) == "move":
        flow.request.host = "canary.test"
    if wish(flow) == "move-allowed":
        flow.request.host = "origin.test"
    if wish(flow) == "block":
        flow.response = http.Response.make(418)
    if wish(flow) == "via":
        flow.server_conn.via = ("http", ("canary.test", 8080))

def server_connect(data):
    if data.server.address == ("moved.test", 443):
        data.server.address = ("canary.test", 443)
"""


@pytest.fixture(scope="module")
def stock(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("neighbour")
    (directory / "neighbour.py").write_text(NEIGHBOUR)
    policy = POLICY.replace("origin.test", "origin.test, moved.test")
    running = Mitmproxy(directory, shared_lab.ca, policy, "-s", directory / "neighbour.py")
    yield running
    running.stop()


@pytest.fixture
def start(ca, tmp_path, request):
    def start(*arguments, **options):
        running = Mitmproxy(tmp_path, ca, POLICY, *arguments, **options)
        request.addfinalizer(running.stop)
        return running

    return start


def fetch(gate, url, action="nothing", *arguments):
    header = f"X-Do: {action}"
    return gate.run("curl", "-fsS", "-H", header, "--proxy-header", header, *arguments, url)


def assert_still_guarded(gate, canary):
    assert fetch(gate, "https://origin.test/").returncode == 0
    for scheme in ("http", "https"):
        assert "403" in fetch(gate, f"{scheme}://canary.test/").stderr
    canary.assert_untouched()


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("action", "host"), [("raise", "canary.test"), ("halt", "canary.test"), ("move", "origin.test")]
)
def test_another_addon_cannot_lead_to_a_denied_host(stock, scheme, action, host, canary, dns, origin):
    before = len(stock.events(verdict="deny"))
    assert fetch(stock, f"{scheme}://{host}/", action).returncode != 0
    assert len(stock.events(verdict="deny")) > before
    assert "canary.test" not in dns.names and not origin.requests
    canary.assert_untouched()


def test_nor_by_a_connect_a_parent_or_the_last_hook(stock, canary, dns):
    dns.set("moved.test", "CNAME origin.test.")
    for url, action in [("https://origin.test/", "move-connect"), ("https://moved.test/", "nothing")]:
        before = len(stock.events(host="canary.test", verdict="deny"))
        assert fetch(stock, url, action).returncode != 0
        assert len(stock.events(host="canary.test", verdict="deny")) > before
    assert fetch(stock, "http://origin.test/", "via").returncode == 0
    assert stock.events(kind="connect", host="origin.test", port=80)  # the gateway took the parent's place
    assert "canary.test" not in dns.names
    canary.assert_untouched()


def test_another_addon_may_lead_to_an_allowed_host(stock):
    assert fetch(stock, "http://elsewhere.test/", "move-allowed").returncode == 0


def test_a_large_upload_cannot_outrun_another_addons_refusal(stock, origin, tmp_path):
    (tmp_path / "large").write_bytes(bytes(5 << 20))
    assert "418" in fetch(stock, "http://origin.test/echo", "block", "-T", tmp_path / "large").stderr
    assert not origin.requests


def test_a_hook_that_hangs_holds_only_its_own_flow(stock, canary):
    with stock.connect() as sock:
        sock.sendall(b"GET http://canary.test/ HTTP/1.1\r\nHost: canary.test\r\nX-Do: hang\r\n\r\n")
        stock.wait_for_stderr("hanging")
        assert_still_guarded(stock, canary)


def test_the_script_may_be_reloaded_broken_and_deleted_and_the_policy_is_followed(start, canary):
    gate = start()
    for count, text in enumerate([gate.script_path.read_text(), "not ( python"], start=2):
        draft = gate.script_path.with_suffix(".new")
        draft.write_text(text)
        os.utime(draft, (later := gate.script_path.stat().st_mtime + 10, later))
        draft.replace(gate.script_path)
        wait_for(lambda count=count: gate.stderr.count("Loading script") == count, "a reload")
        assert_still_guarded(gate, canary)
        canary.connections.clear()
    gate.script_path.unlink()
    gate.wait_for_stderr("Un-loading script")
    assert_still_guarded(gate, canary)
    gate.policy_path.write_text("version: 1\n")
    wait_for(lambda: "403" in fetch(gate, "https://origin.test/").stderr, "the new policy")


@pytest.mark.parametrize("moment", ["before the hello", "before the request"])
def test_a_client_whose_connection_the_gateway_cuts_is_not_left_waiting(start, origin, moment):
    gate = start()
    trust = ssl.create_default_context(cafile=gate.ca_path)
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(connected(gate, "origin.test:443"))
        if moment == "before the request":
            sock = stack.enter_context(trust.wrap_socket(sock, server_hostname="origin.test"))
        gate.policy_path.write_text("version: 1\n")
        gate.wait_for_event(kind="end", reason="host_not_allowed")
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # a timeout is neither
            if moment == "before the hello":
                sock = stack.enter_context(trust.wrap_socket(sock, server_hostname="origin.test"))
            sock.sendall(b"GET / HTTP/1.1\r\nHost: origin.test\r\n\r\n")
            assert b" 200 " not in sock.recv(100)
    assert not origin.requests


OBSERVER = """
import importlib, pkgutil, sys
import mitmproxy
from mitmproxy import http

assert "outgate" not in sys.modules
for found in pkgutil.walk_packages(mitmproxy.proxy.__path__, "mitmproxy.proxy."):
    importlib.import_module(found.name)

def members():
    modules = [each for name, each in sys.modules.items() if name.split(".")[0] in ("mitmproxy", "h2", "h11")]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {
        (f"{getattr(owner, '__module__', '')}.{owner.__name__}", name): value
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
        if callable(value) or isinstance(value, (property, classmethod))
    }

BEFORE = members()

def response(flow):
    if flow.request.path == "/control":
        http.Message.copy = http.MessageData.__post_init__ = lambda self: None
    owners, now = {owner for owner, _ in BEFORE}, members()
    changed = [key for key in {*BEFORE, *now} if key[0] in owners and now.get(key) is not BEFORE.get(key)]
    flow.response.text = " ".join(sorted(name for _, name in changed)) or "nothing"
"""


def test_no_class_or_function_of_mitmproxy_is_patched(start, tmp_path):
    (tmp_path / "observer.py").write_text(OBSERVER)
    gate = start(before=("-s", tmp_path / "observer.py"))
    assert fetch(gate, "https://origin.test/").stdout == "nothing"
    assert fetch(gate, "https://origin.test/control").stdout == "__post_init__ copy"


def test_nothing_passes_while_the_journal_cannot_be_written(stock, origin):
    limits = resource.prlimit(stock.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(stock.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        answer = stock.run("curl", "-si", "http://origin.test/").stdout
    finally:
        resource.prlimit(stock.pid, resource.RLIMIT_FSIZE, limits)
    assert "503" in answer and "audit_unavailable" in answer
    assert not origin.requests
    wait_for(lambda: fetch(stock, "http://origin.test/").returncode == 0, "the journal to recover")


def flow_of(web, scheme):
    requests = [(flow, flow["request"]) for flow in web.get("/flows").json()]
    return next(flow for flow, sent in requests if (sent["scheme"], sent["path"]) == (scheme, "/echo"))


def test_mitmweb_cannot_be_reached_nor_replay_nor_be_set_past_the_policy(start, canary, origin, dns):
    port = 18081  # the lab has a loopback of its own, and the system picks higher ports
    flags = ("--web-port", str(port), "--no-web-open-browser", "--set", "web_password=lab")
    gate = start(*flags, program="mitmweb")
    base = f"http://127.0.0.1:{port}"
    assert "403" in fetch(gate, base, "nothing", "--noproxy", "").stderr
    assert "own listener" in gate.wait_for_event(port=port, reason="private_address")["detail"]

    headers = {"Authorization": "Bearer lab", "X-XSRFToken": "ab", "Cookie": "_xsrf=ab; _mitmproxy_xsrf=ab"}
    with httpx.Client(base_url=base, headers=headers, timeout=DEADLINE, trust_env=False) as web:
        for scheme in ("http", "https"):
            assert fetch(gate, f"{scheme}://origin.test/echo").returncode == 0
            flow = f"/flows/{flow_of(web, scheme)['id']}"
            before = len(origin.requests)
            web.post(f"{flow}/replay").raise_for_status()
            wait_for(lambda before=before: len(origin.requests) > before, "the replay")
            wait_for(lambda scheme=scheme: "response" in flow_of(web, scheme), "its response")
            web.put(flow, json={"request": {"host": "canary.test"}}).raise_for_status()
            denied = {"host": "canary.test", "port": 443 if scheme == "https" else 80, "verdict": "deny"}
            # The first replay may still be closing, and mitmweb ignores a second until then.
            wait_for(lambda f=flow, d=denied: web.post(f"{f}/replay") and gate.events(**d), "a denial")
        assert "canary.test" not in dns.names

        changes = {
            "mode": ["regular", "dns@127.0.0.1:5533"],
            "ssl_insecure": True,
            "ignore_hosts": [".*"],
            "emudhra": True,
            "outgate_dry_run": "true",
            "ssl_verify_upstream_trusted_ca": None,
        }
        before = web.get("/options").json()
        for name, value in changes.items():
            answer = web.put("/options", json={name: value})
            assert answer.status_code == 400 and name in answer.text
        assert web.get("/options").json() == before
    assert "DNS server listening" not in gate.stderr
    assert_still_guarded(gate, canary)
