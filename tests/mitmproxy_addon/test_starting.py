"""How mitmdump starts with the addon, and what stops it."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest
from mitmproxy.addonmanager import Loader
from mitmproxy.addons.proxyauth import ProxyAuth
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.options import Options

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint
from outgate.mitmproxy_addon.options import declare
from outgate.mitmproxy_addon.settings import read_settings
from outgate.mitmproxy_addon.unsafe import refuse_unsafe
from tests.lab.gateway import OUTGATE
from tests.lab.waiting import DEADLINE, wait_for
from tests.mitmproxy_addon.running import command

LATE = """
import asyncio, os
from mitmproxy import ctx

def running():
    scripts = [*ctx.options.scripts, os.environ["LATE"]]
    asyncio.get_running_loop().call_soon(lambda: ctx.options.update(scripts=scripts))
"""


@pytest.mark.parametrize(
    ("policy", "arguments", "said"),
    [
        ("version: 1\nalow: []", [], "policy.yaml:2"),
        ("version: 1", ["--ssl-insecure"], "Leave the option ssl_insecure unset"),
    ],
)
def test_mitmdump_exits_with_the_cause(ca, tmp_path, policy, arguments, said):
    (tmp_path / "policy.yaml").write_text(policy)
    argv = command(tmp_path, ca, "--set", f"outgate_policy={tmp_path}/policy.yaml")
    ended = subprocess.run([*argv, *arguments], capture_output=True, text=True, timeout=3 * DEADLINE)
    assert ended.returncode == 2
    assert said in ended.stderr and "Traceback" not in ended.stderr + ended.stdout


def test_env_names_mitmproxys_ca_and_port_as_soon_as_that_port_is_open(ca, tmp_path):
    (tmp_path / "policy.yaml").write_text("version: 1")
    argv = command(tmp_path, ca, "--set", f"outgate_policy={tmp_path}/policy.yaml")
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as mitmdump:
        try:
            sockets = psutil.Process(mitmdump.pid).net_connections
            port = wait_for(lambda: sockets("tcp"), "mitmdump's port", 3 * DEADLINE)[0].laddr.port
            printed = subprocess.check_output([*OUTGATE, "env", "--json", "--state-dir", tmp_path / "state"])
        finally:
            mitmdump.kill()
    variables = json.loads(printed)
    assert variables["HTTPS_PROXY"] == f"http://127.0.0.1:{port}"
    own = (tmp_path / "mitmproxy/mitmproxy-ca-cert.pem").read_text()
    assert "".join(own.split()) in "".join(Path(variables["SSL_CERT_FILE"]).read_text().split())


def test_a_script_that_is_added_late_stops_mitmdump(ca, tmp_path):
    (late := tmp_path / "late.py").write_text(LATE)
    program, _, script, *rest = command(tmp_path, ca)
    argv, env = [program, "-s", late, *rest], {**os.environ, "LATE": script}
    ended = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=3 * DEADLINE)
    assert ended.returncode == 2 and "give the script when mitmproxy starts" in ended.stderr


class Master:
    def __init__(self, *specs):
        self.options = Options()
        TlsConfig().load(Loader(self))
        ProxyAuth().load(Loader(self))
        declare(Loader(self))
        self.options.set(*specs, defer=True)


@pytest.mark.parametrize(
    "spec",
    [
        *("emudhra", "emudhra_old", "ignore_hosts=a", "allow_hosts=a", "tcp_hosts=a", "udp_hosts=a"),
        *(
            "ssl_verify_upstream_trusted_ca=a",
            "client_certs=a",
            "server=false",
            "proxyauth=ldap:a.test:b:c:d",
        ),
        *("mode=socks5", "mode=dns", "mode=transparent", "mode=upstream:http://a.test", "mode=nonsense"),
    ],
)
def test_an_unsafe_option_is_named(spec):
    options = Master(spec).options
    with pytest.raises(OutgateError, match=f"Leave the option {spec.partition('=')[0]} "):
        refuse_unsafe(options, options.keys())


@pytest.mark.parametrize(
    ("specs", "listener", "said"),
    [
        ([], "127.0.0.1:1", "There is no policy"),
        (["outgate_policy=p", "outgate_confg=c"], "127.0.0.1:1", "There is no option outgate_confg"),
        (["outgate_policy=p", "outgate_dry_run=maybe"], "127.0.0.1:1", "give true or false"),
        (["outgate_policy=p", "outgate_allow_from=all"], "127.0.0.1:1", "outgate_allow_from cannot take"),
        (["outgate_policy=p"], "0.0.0.0:1", "outgate_allow_from=CIDR"),
        (["outgate_policy=p", "outgate_config=c"], "127.0.0.1:1", "provides `proxy_protocol_from`"),
        (["outgate_policy=p", "outgate_config=d"], "127.0.0.1:1", "provides `ca`"),
    ],
)
def test_a_bad_setting_is_named(specs, listener, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c").write_text("version: 1\nproxy_protocol_from: [10.0.0.0/8]")
    (tmp_path / "d").write_text("version: 1\nca: {certificate: a, key: b}")
    with pytest.raises(OutgateError, match=said):
        read_settings(Master(*specs).options, [Endpoint.parse(listener)])


def test_an_option_wins_over_its_variable_and_that_over_the_config(tmp_path, monkeypatch):
    (tmp_path / "c").write_text("version: 1\npolicy: a\ndry_run: true\nadmin: 127.0.0.1:7")
    for name, value in {"CONFIG": tmp_path / "c", "POLICY": "b", "DRY_RUN": "0"}.items():
        monkeypatch.setenv(f"OUTGATE_{name}", str(value))
    settings = read_settings(Master("outgate_policy=c").options, [Endpoint.parse("127.0.0.1:1")])
    assert (settings.policy.name, settings.dry_run, settings.admin.port) == ("c", False, 7)
