import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outgate.base.gateway_registry import Registration
from outgate.base.net import Endpoint
from outgate.base.state_dir import StateDir
from outgate.ca.leaf import Authority
from outgate.ca.trust import read_extra_roots, system_roots
from outgate.policy.hosts import parse_authority

OUTGATE = [sys.executable, "-m", "outgate"]
AWKWARD = 'it\'s a "state" $(false) `false` \\ *'
JAVA_CLIENT = """
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        java.net.URI.create(arguments[0]).toURL().openStream().transferTo(System.out);
        System.out.println(System.getProperty("kept"));
    }
}
"""


def run(*command, cwd=None, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=100)


def env(state, *options, **variables):
    return run(*OUTGATE, "env", "--state-dir", state.path, *options, **variables)


class Inspector(BaseHTTPRequestHandler):
    """A proxy that answers every CONNECT itself, under a leaf from the CA."""

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        context = self.server.authority.server_context(parse_authority(self.path, None)[0])
        context.set_alpn_protocols(["http/1.1"])
        with context.wrap_socket(self.connection.dup(), server_side=True) as tls, tls.makefile("rb") as lines:
            self.server.requests.append(lines.readline().split()[1].decode())
            while lines.readline().strip():
                pass
            tls.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path / "state")


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    state = StateDir(tmp_path_factory.mktemp("env") / AWKWARD)
    with ThreadingHTTPServer(("127.0.0.1", 0), Inspector) as server:
        server.authority, server.requests = Authority.open(state), []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            with Registration(state, Endpoint.of(server.socket), None):
                server.exports = env(state, JAVA_TOOL_OPTIONS="-Dkept='a b' -Dhttps.proxyPort=1").stdout
            yield server
        finally:
            server.shutdown()


def run_client(proxy, home, *command, first=":"):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    proxy.requests.clear()
    script = f'eval "$0"; {first}; exec "$@"'
    return run("sh", "-c", script, proxy.exports, *command, cwd=home, HOME=str(home))


@pytest.mark.parametrize(
    "client",
    [
        "curl -fsS URL",
        "git ls-remote URL",
        "PYTHON -c 'import sys, urllib.request as u; u.urlopen(sys.argv[1]).read()' URL",
        "PYTHON -c 'import sys, httpx; httpx.get(sys.argv[1])' URL",
    ],
    ids=["curl", "git", "urllib", "httpx"],
)
def test_real_clients_use_the_proxy_and_trust_its_ca(proxy, tmp_path, client):
    # Loopback, so that a client that ignored the proxy would still reach nothing.
    words = {"URL": f"https://127.0.0.2:{proxy.server_port}/asked", "PYTHON": sys.executable}
    result = run_client(proxy, tmp_path, *(words.get(word, word) for word in shlex.split(client)))
    assert result.returncode == 0, result.stderr
    assert proxy.requests[0].startswith("/asked")


def test_npm_uses_the_proxy_and_trusts_its_ca(proxy, tmp_path):
    # Behind a proxy npm can verify only a name, and this is the one name that needs no DNS.
    registry = f"--registry=https://localhost:{proxy.server_port}/asked"
    options = ["--no-update-notifier", "--fetch-retries=0"]
    unexempt = "unset NO_PROXY no_proxy npm_config_noproxy"
    result = run_client(proxy, tmp_path, "npm", "ping", registry, *options, first=unexempt)
    assert result.returncode == 0, result.stderr
    assert proxy.requests[0].startswith("/asked")


def test_a_real_jvm_uses_the_proxy_reads_the_trust_store_and_keeps_its_own_options(proxy, tmp_path):
    (tmp_path / "Fetch.java").write_text(JAVA_CLIENT)
    (tmp_path / "hosts").touch()  # in place of DNS
    java = ["java", "-Djdk.net.hosts.file=hosts", "Fetch.java", "https://api.example.test/asked"]
    result = run_client(proxy, tmp_path, *java)
    assert (result.stdout, proxy.requests) == ("{}a b\n", ["/asked"]), result.stderr


def only_bundle(state):
    (bundle,) = state.path.glob("trust/*/ca-bundle.pem")
    return bundle


def test_the_exports_equal_the_json_for_any_path(tmp_path):
    state = StateDir(tmp_path / f"{AWKWARD}\nbücher \udcff")
    variables = json.loads(env(state, "--json").stdout)
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    script = 'eval "$("$0" -m outgate env)"; exec "$0" -c "$1"'
    shell = run("sh", "-c", script, sys.executable, dump, OUTGATE_STATE_DIR=str(state.path))
    assert variables.items() <= json.loads(shell.stdout).items()
    assert variables["SSL_CERT_FILE"] == str(only_bundle(state))


def test_evaluating_twice_changes_nothing(state):
    first = env(state)
    bundle = only_bundle(state).read_bytes()
    second = run("sh", "-c", 'eval $0; "$@"', first.stdout, *OUTGATE, "env", "--state-dir", state.path)
    assert second.stdout == first.stdout
    assert only_bundle(state).read_bytes() == bundle


def test_the_bundle_holds_the_systems_roots_and_ours(state, monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    env(state)
    ours = ssl.PEM_cert_to_DER_cert((state.path / "ca.pem").read_text())
    assert read_extra_roots(only_bundle(state)) == [*system_roots(), ours]


def test_without_a_gateway_it_says_so_and_assumes_the_default(state):
    result = env(state)
    assert "export https_proxy=http://127.0.0.1:8080;" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("# Outside a cell a program can ignore")
    assert "No gateway is running" in result.stderr


@pytest.mark.parametrize(
    ("listener", "options", "url"),
    [
        ("0.0.0.0:81", [], "http://127.0.0.1:81"),
        ("[::]:81", [], "http://[::1]:81"),
        ("192.0.2.1:81", [], "http://192.0.2.1:81"),
        ("0.0.0.0:81", ["--proxy", "gateway.test:82"], "http://gateway.test:82"),
    ],
)
def test_the_proxy_is_the_running_gateway_unless_one_is_given(state, listener, options, url):
    with Registration(state, Endpoint.parse(listener), None):
        result = env(state, "--json", *options)
    variables = json.loads(result.stdout)
    assert {variables[name] for name in ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY")} == {url}
    assert variables["no_proxy"] == variables["NO_PROXY"] == "localhost,127.0.0.1,::1"
    assert result.stderr == ""


def test_dotenv_has_the_same_variables_without_quotes(tmp_path):
    state = StateDir(tmp_path / "state")
    lines = env(state, "--format", "dotenv").stdout.splitlines()
    found = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
    assert found == json.loads(env(state, "--format", "json").stdout)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--format", "dotenv"], "use --format json"),
        (["--format", "yaml"], "use shell, dotenv, json or playwright"),
        (["--format", "shell", "--json"], "keep one"),
    ],
)
def test_a_format_that_cannot_be_given_is_refused(tmp_path, options, words):
    done = env(StateDir(tmp_path / AWKWARD), *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
