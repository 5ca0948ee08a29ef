"""Another host's redirect never gets the secret: for each spelling, client, worker and gateway."""

import contextlib
import subprocess
import sys
from urllib.parse import quote, urlencode, urljoin

import pytest

from tests.gateway.workers.processes import only
from tests.lab import addresses
from tests.lab.echo_origin import echo_origin
from tests.lab.proxy_client import ask, head
from tests.lab.raw import read_head
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE
from tests.mitmproxy_addon.running import Mitmproxy
from tests.proxy.steps.test_credentials import client_of

VALUE = "tok_4Zq9Lm7Xw7Rv2Ke8Pd3"
SECRET = f"Bearer {VALUE}"
CONFIG = "version: 1\nsecrets: {TOKEN: {env: LAB_TOKEN, hosts: [api.test, class.test, git.test]}}\n"
POLICY = """
version: 1
allow:
  - open.test
  - origin.test
  - {host: raw.test, ports: ["1024-65535"]}
  - {host: api.test, ports: [443], secret: TOKEN}
  - {host: api.test, ports: [80]}
  - {host: api.test, ports: [8443], handling: tunnel}
  - {host: class.test, secret: TOKEN}
  - {host: git.test, secret: TOKEN}
"""
SPELLINGS = [
    "https://api.test/v1/b",
    "https://api.test/v1/../v1/b",
    "https://api.test/v1/%2e%2e/v1/./b",
    "https://api.test/v1\\..\\v1//b",
    "https://api.test/a b/é?c d",
    "HTTPS://API.test:443/v1/b",
    "https://%61pi.test/v1/b",
    "https://ａｐｉ。test/v1/b",
    "https://api.test",
    "https://api.test?",
    "https://api.test/v1/b#?x",
    "https://api.test/outgate-redirected/../v1/b?outgate-redirected=0",
    "https://api.test/x/../info/refs?service=git-upload-pack",
    "//api.test/v1/b",
]
# Each follows the redirects of every URL that it is given.
CLIENTS = {
    "curl": ["curl", "-sL"],
    "urllib": [sys.executable, "-c", "import sys, urllib.request as r\nfor u in sys.argv[1:]: r.urlopen(u)"],
    "httpx": [
        sys.executable,
        "-c",
        "import sys, httpx\nc = httpx.Client(follow_redirects=True)\nfor u in sys.argv[1:]: c.get(u)",
    ],
}


def start(lab, directory, *flags, config=""):
    (directory / "config.yaml").write_text(CONFIG + config)
    return lab.gateway(POLICY, "--config", directory / "config.yaml", *flags, env={"LAB_TOKEN": VALUE})


@pytest.fixture(scope="module")
def gate(shared_lab, tmp_path_factory):
    running = start(shared_lab, tmp_path_factory.mktemp("marker"), "--workers", "2")
    yield running
    running.stop()


@pytest.fixture
def echo(lab):
    return echo_origin(lab, "api.test", "open.test", "class.test")


@pytest.fixture
def answered(gate, echo, raw_origin):
    """What a client gets when raw.test answers with exactly these header lines."""

    def fetch(*lines, status=302):
        def serve(sock):
            read_head(sock)
            sock.sendall("\r\n".join([f"HTTP/1.1 {status} X", *lines, "Content-Length: 0", "", ""]).encode())

        return ask(gate, head("GET", f"http://raw.test:{raw_origin(serve).port}/"))

    return fetch


def away(to, host="open.test"):
    return f"https://{host}/away?{urlencode({'to': to})}"


def credentials(echo):
    """What each request to a host with a secret came with."""
    return [one.header("authorization") for one in echo.requests if one.header("host") != "open.test"]


@pytest.mark.needs("curl")
@pytest.mark.parametrize("name", CLIENTS)
def test_no_spelling_gets_the_secret(gate, echo, name):
    done = gate.run(*CLIENTS[name], *map(away, SPELLINGS), "https://api.test/v1/b")
    assert credentials(echo) == [None] * len(SPELLINGS) + [SECRET], done.stderr


@pytest.mark.needs("node")
def test_no_spelling_gets_the_secret_in_a_cell_with_nodes_fetch(cell, echo):
    script = "(async () => { for (const url of process.argv.slice(1)) await (await fetch(url)).text() })()"
    urls = [*map(away, SPELLINGS), "https://api.test/v1/b"]
    flags = ["--secret", "TOKEN=api.test"]
    done = cell("node", "-e", script, *urls, allow=["open.test"], flags=flags, env={"TOKEN": VALUE})
    assert credentials(echo) == [None] * len(SPELLINGS) + [SECRET], done.stderr


@pytest.mark.parametrize("then", ["/v1/b", "b", "../x/../b?a=1", "https://api.test/v1/b", "//api.test"])
def test_the_hosts_own_further_redirect_does_not_bring_the_secret_back(gate, echo, then):
    with client_of(gate, follow_redirects=True) as client:
        client.get(away(away(then, "api.test")))
        client.get(away(then, "api.test"))
    assert credentials(echo) == [None, None, SECRET, SECRET]


def test_a_detour_over_plain_http_does_not_bring_the_secret_back(gate, echo):
    detour = away("https://api.test/v1/b", "api.test").replace("https", "http", 1)
    with client_of(gate, follow_redirects=True) as client:
        client.get(away(detour))
        client.get(detour)
    assert credentials(echo) == [None, None, None, SECRET]


@pytest.mark.parametrize(
    "target",
    [
        "/o/a%2Fb%20c?X-Amz-Credential=A%2F20300102%2Fr&X-Amz-Signature=0a&x=+%2b&&y",
        "/o",
        "/o?",
        "/o?outgate-redirected=1",
        "/r.git/info/refs?service=git-upload-pack",
    ],
)
def test_the_origin_gets_the_target_byte_for_byte(gate, echo, answered, target):
    location = answered(f"Location: http://api.test{target}").headers["location"]
    assert location != f"http://api.test{target}"
    assert ask(gate, head("GET", location)).status == 200
    assert echo.requests[-1].target.removesuffix("?") == target.removesuffix("?")
    assert gate.wait_for_event(kind="request", path=target.partition("?")[0], redirected=True)


@pytest.mark.parametrize(
    "location",
    [
        "https:api.test/v1/b",
        "https:/api.test/v1/b",
        "https:///api.test/v1/b",
        "/\\api.test/v1/b",
        "/\t/api.test/v1/b",
        "\xa0https://api.test/v1/b",
        "https://open.test\\@api.test/",
        "https://api.test\\@open.test/",
        "api.test:80/v1/b",
    ],
    ids=ascii,
)
def test_a_location_that_clients_read_differently_is_refused(answered, location):
    assert answered(f"Location: {location}").headers.get("x-outgate-reason") == "redirect_blocked"
    assert answered("Location: https:/open.test/v1/b").status == 302


def test_a_host_that_idna_versions_read_differently_is_spelled_out(answered):
    assert answered("Location: https://claß.test/").headers["location"] == "https://xn--cla-7ka.test:443/"


@pytest.mark.parametrize(
    "location", ["https://open.test/a b?c", "/next", "app://api.test/done", "https://api.test:8443/tunnelled"]
)
def test_a_redirect_that_can_get_no_secret_is_unchanged(answered, location):
    assert answered(f"Location: {location}").headers["location"] == location


def test_a_name_with_a_final_dot_is_marked(answered):
    assert answered("Location: //api.test.").headers["location"] == "//api.test./?outgate-redirected=1"


def test_the_uri_header_that_urllib_follows_is_marked(answered):
    assert answered("URI: https://api.test/b").headers["uri"] == "https://api.test/b?outgate-redirected=1"


@pytest.mark.parametrize(
    ("sent", "given"),
    [
        (["0; url=https://api.test/b"], '0; url="https://api.test/b?outgate-redirected=1"'),
        (["1.5,URL = 'https://api.test/b'c"], '1.5; url="https://api.test/b?outgate-redirected=1"'),
        (['0 //api.test/a"b'], '0; url="//api.test/a%22b?outgate-redirected=1"'),
        (["0; url='https://open.test'@api.test/'"], '0; url="https://open.test"'),
        (["0", "url=https://api.test/b"], "0"),
        (["soon; url=https://api.test/b"], None),
        (["5; url=/next"], '5; url="/next"'),
    ],
)
def test_a_refresh_header_is_a_redirect(answered, sent, given):
    assert answered(*(f"Refresh: {one}" for one in sent), status=200).headers.get("refresh") == given


def test_another_worker_withholds_it_too_however_many_redirects_came_between(gate, echo):
    with only(gate, 0), client_of(gate) as client:
        location = client.get(away("https://api.test/v1/b")).headers["location"]
        for number in range(50):
            client.get(away(f"https://api.test/{number}"))
    with only(gate, 1), client_of(gate) as client:
        for url in (location, location, "https://api.test/v1/b"):
            client.get(url)
    assert credentials(echo) == [None, None, SECRET]


@pytest.mark.needs("valkey-server")
def test_another_gateway_of_the_fleet_withholds_it_too(lab, echo, tmp_path):
    with Valkey(tmp_path / "store") as store, contextlib.ExitStack() as running:
        gates = []
        for _ in range(2):
            gates.append(start(lab, tmp_path, config=f"store: {{url: '{store.url}'}}\n"))
            running.callback(gates[-1].stop)
        token = gates[0].api("POST", "/v1/sessions", json={"policy": POLICY}).json()["token"]
        first, second = (
            running.enter_context(client_of(one, one.proxy_url.replace("//", f"//s:{quote(token)}@")))
            for one in gates
        )
        url = away("//api.test/v1/../v1/b")
        second.get(urljoin(url, first.get(url).headers["location"]))
        second.get("https://api.test/v1/b")
    assert credentials(echo) == [None, SECRET]


def test_the_stock_addon_withholds_it_too(lab, echo, tmp_path):
    routing = f"upstream_dns: [{addresses.DNS}]\nupstream_ca: [{lab.ca.path}]\n"
    config = tmp_path / "config.yaml"
    config.write_text(f"{CONFIG}{routing}assume_public: {list(addresses.PUBLIC_NETWORKS)}\n")
    stock = Mitmproxy(tmp_path, lab.ca, POLICY, "--set", f"outgate_config={config}", env={"LAB_TOKEN": VALUE})
    try:
        with client_of(stock, follow_redirects=True) as client:
            client.get(away(SPELLINGS[1]))
            client.get("https://api.test/v1/b")
    finally:
        stock.stop()
    assert credentials(echo) == [None, SECRET]


@pytest.mark.needs("git")
def test_git_clones_through_a_redirect_and_none_of_its_requests_gets_the_secret(
    gate, git_origin, raw_origin, tmp_path
):
    def serve(sock):
        read_head(sock)
        location = "https://git.test/r.git/info/refs?service=git-upload-pack"
        sock.sendall(f"HTTP/1.1 301 X\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode())

    git_origin.create("r.git")
    done = gate.run("git", "clone", f"http://raw.test:{raw_origin(serve).port}/old.git", tmp_path / "a")
    assert (tmp_path / "a/README").exists(), done.stderr
    assert set(credentials(git_origin)) == {None}
    assert gate.run("git", "ls-remote", "https://git.test/r.git").returncode == 0
    assert credentials(git_origin)[-1] == SECRET


BROWSE = """
import shutil, sys
from playwright.sync_api import Error, sync_playwright

with sync_playwright() as playwright:
    options = {"executable_path": shutil.which("chromium"), "proxy": {"server": sys.argv[1]}}
    browser = playwright.chromium.launch(**options)
    page = browser.new_page(ignore_https_errors=True)
    for url in sys.argv[2:]:
        for _ in range(5):
            try:
                page.goto(url, wait_until="commit")
                page.wait_for_url("https://api.test/**")
                break
            except Error as error:  # a new lab's addresses are still settling
                if "ERR_NETWORK_CHANGED" not in error.message:
                    raise
"""


@pytest.mark.needs("chromium")
def test_a_browser_follows_a_redirect_and_a_refresh_without_the_secret(gate, echo, raw_origin):
    def serve(sock):
        read_head(sock)
        refresh = "Refresh: 0; url=https://api.test/x/../refreshed"
        sock.sendall(f"HTTP/1.1 200 OK\r\n{refresh}\r\nContent-Type: text/html\r\n\r\nmoved".encode())

    urls = [f"http://raw.test:{raw_origin(serve).port}/", away(SPELLINGS[1]), "https://api.test/asked"]
    subprocess.run([sys.executable, "-c", BROWSE, gate.proxy_url, *urls], check=True, timeout=5 * DEADLINE)
    landed = {one.target: one.header("authorization") for one in echo.requests}
    assert [landed[path] for path in ("/refreshed", "/v1/b", "/asked")] == [None, None, SECRET]
