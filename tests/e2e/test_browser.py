"""Playwright and Chromium, in a cell and outside one, with certificates checked as usual."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab.gateway import OUTGATE
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE

pytestmark = pytest.mark.needs("chromium", "certutil")

PAGE = b"""<!doctype html><title>allowed</title><p>Some text</p>
<script src="https://canary.test/track.js"></script><img src="https://canary.test/pixel.png">"""

VISIT = """
import json, shutil, sys
from playwright.sync_api import Error, sync_playwright

with sync_playwright() as playwright:
    options = {"executable_path": shutil.which("chromium"), "timeout": 0, **json.loads(sys.argv[1])}
    page = playwright.chromium.launch(**options).new_page()
    page.set_default_timeout(0)
    try:
        status = page.goto(sys.argv[2]).status
        width = page.evaluate("document.createElement('canvas').getContext('2d').measureText('Text').width")
        print(json.dumps([status, page.title(), width > 0, page.screenshot()[1:4].decode()]))
    except Error as error:
        print(json.dumps(error.message))
"""
LOADED = [200, "allowed", True, "PNG"]
TIMEOUT = 20 * DEADLINE


@pytest.fixture
def site(raw_origin):
    def answer(sock):
        read_head(sock)
        head = (
            b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        )
        sock.sendall(head % len(PAGE) + PAGE)

    return f"raw.test:{raw_origin(answer, tls=True).port}"


@pytest.mark.needs("runsc", root=True)
def test_a_page_loads_under_gvisor_without_its_third_parties(cell, site, canary, dns):
    flags = ["--ro", sys.prefix, "--ro", sys.base_prefix, "--home", "browsing"]
    command = (sys.executable, "-c", VISIT, "{}", f"https://{site}/")
    done = cell(*command, allow=[site], flags=flags, runtime="gvisor", timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == LOADED
    assert done.events(kind="request", verdict="allow", host="raw.test", path="/")
    assert done.events(verdict="deny", host="canary.test", port=443, reason="host_not_allowed")
    assert "canary.test" not in dns.names
    canary.assert_untouched()


def test_the_playwright_form_serves_a_browser_outside_a_cell(gateway, site, canary, tmp_path):
    gate = gateway(None)
    (policy := tmp_path / "policy.yaml").write_text(f"version: 1\nallow: ['{site}']")

    def outgate(*words):
        return json.loads(subprocess.check_output([*OUTGATE, *words, "--state-dir", gate.state_dir]))

    def visit(options):
        command = [sys.executable, "-c", VISIT, json.dumps(options), f"https://{site}/"]
        return json.loads(subprocess.check_output(command, timeout=TIMEOUT))

    session = outgate("session", "create", "--policy", policy, "--json")
    options = outgate("env", "--format", "playwright", "--proxy", session["proxy_url"])
    assert visit(options) == LOADED
    gate.wait_for_event(session=session["id"], verdict="deny", host="canary.test")
    canary.assert_untouched()
    without_store = options | {"env": {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}}
    assert "ERR_CERT_AUTHORITY_INVALID" in visit(without_store)


LIST_STORE = "certutil -L -d sql:$HOME/.pki/nssdb"


@pytest.mark.parametrize("as_user", [False, True])
def test_a_kept_home_gets_a_fresh_store_each_run(cell, as_user):
    script = f"{LIST_STORE} && rm ~/.pki/nssdb/* && echo run >> ~/runs && wc -l < ~/runs"
    for runs in ("1", "2"):
        done = cell("sh", "-c", script, flags=["--home", "kept"], as_user=as_user)
        assert done.stdout.split()[-3:] == ["Outgate", "C,,", runs], done.stderr


def test_a_link_in_a_kept_home_is_not_followed(cell):
    home, elsewhere = cell("true", flags=["--home", "kept"]).state_dir / "homes/kept", cell.directory()
    (home / ".pki").rmdir()
    (home / ".pki").symlink_to(elsewhere)
    done = cell("cat", "/etc/chromium/policies/managed/outgate.json", flags=["--home", "kept"])
    assert list(elsewhere.iterdir()) == []
    certificate = "".join((done.state_dir / "ca.pem").read_text().splitlines()[1:-1])
    assert json.loads(done.stdout) == {"CACertificates": [certificate]}
