"""How addons are named, loaded, given options and protected."""

import subprocess

import pytest

from outgate.base.errors import OutgateError
from outgate.proxy.addons.files import read_addons
from tests.lab.gateway import OUTGATE
from tests.lab.seal import REPOSITORY
from tests.lab.system_config import CONFIG, ROOTS, system_config
from tests.proxy.addons.running import POLICY, addon, client_of, outcome

EXAMPLE = REPOSITORY / "examples/addon_request_tags.py"
LIFE = """
    import logging
    from mitmproxy import ctx

    class Life:
        async def load(self, loader):
            loader.add_option("team", str, "nobody", "Whose requests these are.")
            loader.add_option("level", int, 1, "")
        def configure(self, updated): logging.info("configured %s", "team" in updated)
        async def running(self): print("running for", ctx.options.team)
        def requestheaders(self, flow):
            flow.request.headers["x-team"] = f"{ctx.options.team} {ctx.options.level + 1}"
        def done(self): logging.warning("done for %s", ctx.options.team)

    addons = [Life()]
"""


def failed_start(tmp_path, *flags):
    argv = [*OUTGATE, "serve", "--state-dir", tmp_path / "state", "--listen", "127.0.0.1:0"]
    argv += ["--dns", "off", "--admin", "off", *flags]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        said = ""
        for line in process.stderr:
            said += line
            if "Ready" in line:
                process.terminate()
    assert process.returncode == 2 and "Traceback" not in said and "Ready" not in said, said
    return said


@pytest.mark.parametrize("workers", [1, 2])
def test_an_addons_life_and_options(gateway, origin, tmp_path, workers):
    path = addon(tmp_path, LIFE)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))  # as Notepad saves it
    (tmp_path / "config.yaml").write_text("version: 1\naddons: addon.py\naddon_options: {team: a, level: 4}")
    flags = "--config", tmp_path / "config.yaml", "--addon-option", "team=b=c", "--workers", str(workers)
    gate = gateway(POLICY, *flags)
    gate.wait_for_stderr("Ready")
    for _ in range(6):
        with client_of(gate) as client:
            client.get("http://origin.test/")
    assert [each.header("x-team") for each in origin.requests] == ["b=c 5"] * 6
    gate.stop()
    assert "addon: configured True" in gate.stderr
    for line in ("running for b=c", "addon: done for b=c"):
        assert gate.stderr.count(line) == workers, gate.stderr


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("def request(flow:", [], "cannot be loaded (SyntaxError"),
        ("import helper", [], "PYTHONPATH"),
        ("def requests(flow): pass", [], "has no hook"),
        (
            "def request(flow): pass\ndef tcp_message(flow): pass",
            [],
            "`tcp_message`, which Outgate does not run",
        ),
        (
            "class A:\n def websocket_message(self, flow): pass\naddons = [A()]",
            ["--workers", "2"],
            "`websocket_m",
        ),
        ("class A:\n def request(self, flow): pass\naddons = [A]", [], "write `A()`"),
        ("def running(): 1 / 0", [], "failed in `running` at line 1 (ZeroDivisionError"),
        ("import os; os._exit(0)", [], "ended its process"),
        (LIFE, ["--addon-option", "taem=a"], "No addon declares the option 'taem'; use one of level, team"),
        (LIFE, ["--addon-option", "level=high"], "cannot be set"),
    ],
    ids=range(10),
)
def test_an_addon_that_cannot_run_stops_the_start(tmp_path, text, flags, said):
    addon(tmp_path, "def request(flow): pass", "helper.py")  # a cell may be able to write beside an addon
    assert said in failed_start(tmp_path, "--addon", addon(tmp_path, text), *flags)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path, said in ((tmp_path / "none.py", "none.py cannot be read"), (tmp_path, "is not a file")):
        with pytest.raises(OutgateError, match=said):
            read_addons([path])


def test_the_example_in_an_attached_cell_that_cannot_change_it(gateway, cell, origin):
    directory = cell.directory({"tags.py": EXAMPLE.read_text()})
    gate = gateway(None, "--addon", directory / "tags.py", "--addon-option", "refuse_types=application/zip")
    script = """
        for type in text/plain application/zip; do
            curl -s -o /dev/null -w '%{http_code} ' -H "Content-Type: $type" -d x https://origin.test/; done
        echo >> tags.py; mv tags.py gone; touch note"""
    flags = ["--gateway", "--state-dir", gate.state_dir, "--workspace", directory]
    done = cell("sh", "-c", script, allow=["origin.test"], flags=flags)
    assert done.stdout.split() == ["200", "403"], done.stderr
    (refused,) = gate.events(reason="addon_refused")
    assert [each.header("x-sandbox-session") for each in origin.requests] == [refused["session"]]
    assert (directory / "tags.py").read_text() == EXAMPLE.read_text() and (directory / "note").exists()


def test_a_runs_own_gateway_runs_the_configs_addons(cell, origin):
    directory = cell.directory({"c.yaml": "version: 1\naddons: [tags.py]", "tags.py": EXAMPLE.read_text()})
    script = "curl -s https://origin.test/; echo >> tags.py; true"
    flags = ["--config", directory / "c.yaml", "--workspace", directory]
    done = cell("sh", "-c", script, allow=["origin.test"], flags=flags)
    assert done.stdout == "hello" and origin.requests[0].header("x-sandbox-session"), done.stderr
    assert (directory / "tags.py").read_text() == EXAMPLE.read_text()


def test_a_system_configs_addons_are_roots_and_locked(lab, gateway, origin, tmp_path):
    with system_config(lab.ca) as system:
        system.write(theirs := CONFIG.with_name("tags.py"), EXAMPLE.read_text(), 0o646)
        system.install(config="addons: [tags.py]\naddon_options: {refuse_types: [a/b]}")
        assert f"{theirs} can be written by others" in failed_start(tmp_path)
        theirs.chmod(0o644)
        (tmp_path / "c.yaml").write_text("version: 1\naddons: [addon.py]")
        mine = addon(tmp_path, LIFE)
        for flags in (
            ["--addon", mine],
            ["--addon-option", "refuse_types="],
            ["--config", tmp_path / "c.yaml"],
        ):
            assert "locks `addons`" in failed_start(tmp_path, *flags)
        with client_of(gateway(POLICY, "--upstream-ca", ROOTS)) as client:
            assert outcome(client.get("http://origin.test/")) == (200, None)
            got = client.get("http://origin.test/", headers={"content-type": "a/b"})
            assert outcome(got) == (403, "addon_refused")
