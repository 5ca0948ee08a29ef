"""The files that users wrote for the release mean what they meant."""

import json
import shutil

import pytest

from tests.release.generate import DATA, SECRET

pytestmark = pytest.mark.needs("curl", "faketime")

FILES = DATA / "files"
FETCH = "curl -s -o /dev/null -w '%{http_code} '"
FETCH_BOTH = f"{FETCH} http://origin.test/; {FETCH} http://canary.test/"


@pytest.mark.parametrize(
    ("request_line", "verdict", "reason"),
    [
        ("GET https://origin.test/", "allow", "allowed"),
        ("GET https://origin.test/admin/users", "deny", "denied_by_rule"),
        ("GET https://a.cdn.test/assets/a.js", "allow", "allowed"),
        ("PUT https://a.cdn.test/assets/a.js", "deny", "request_not_allowed"),
        ("GET https://dual.test/", "allow", "allowed"),
        ("GET https://index.test/simple/rich/", "allow", "allowed"),
        ("POST https://hooks.test/", "ask", "approval_required"),
        ("GET https://canary.test/", "deny", "host_not_allowed"),
    ],
)
def test_the_policy_decides_as_it_did(served, request_line, verdict, reason):
    method, url = request_line.split()
    answer = served.gate.api("POST", "/v1/check", json={"url": url, "method": method}).json()
    assert (answer["verdict"], answer["reason"]) == (verdict, reason)


def test_the_contract_binds_a_cell(cell):
    workspace = cell.directory({"input.txt": "given\n", "other.txt": "not given\n"})
    script = f"id -u; ls; {FETCH_BOTH}; cp input.txt build/report.txt"
    done = cell("sh", "-c", script, flags=["--contract", FILES / "contract.yaml", "--workspace", workspace])
    assert done.stdout.split() == ["2000", "build", "input.txt", "200", "403"], done.stderr
    assert (workspace / "build/report.txt").read_text() == "given\n"


def test_the_agent_manifest_binds_a_cell(cell):
    done = cell("sh", "-c", FETCH_BOTH, flags=["--contract", FILES / "manifest.yaml"])
    assert done.stdout.split() == ["200", "403"], done.stderr


def test_the_agent_profile_runs_its_program_with_its_key(cell, origin):
    script = (
        f"echo $GREETING; cat /etc/agent.conf; {FETCH} https://origin.test/keyed; {FETCH} http://v6.test/"
    )
    flags = ["--agent", FILES / "agent.yaml", "--workspace", cell.directory()]
    done = cell(script, flags=flags, env={"AGENT_KEY": SECRET})
    assert done.stdout == "stored\nfrom the profile\n200 200 ", done.stderr
    assert origin.requests[0].header("x-api-key") == SECRET


def test_a_profile_still_extends_a_built_in_one(restored):
    profile = json.loads(restored.outgate("agent", "show", "--json", "./extended-agent.yaml"))
    assert (profile["summary"], profile["args"][-2:]) == ("Claude Code", ["--model", "opus"])
    assert "api.example.com" in profile["hosts"]


@pytest.mark.needs("qemu-system-x86_64", "mksquashfs", "mke2fs", root=True)
def test_the_vm_image_is_opened_by_the_names_in_its_manifest(cell):
    """The parts are stand-ins, so an image that is accepted fails only when QEMU loads its kernel."""
    image = shutil.copytree(DATA / "vm-image", cell.directory() / "image")
    for name in ("vmlinux", "initrd", "root.img"):
        done = cell("true", runtime="qemu", flags=["--vm-image", image])
        assert f"has no readable {name}" in done.stderr
        (image / name).write_bytes(bytes(4096))
    done = cell("true", runtime="qemu", flags=["--vm-image", image])
    assert done.returncode == 125 and "outgate image build" not in done.stderr
    assert "qemu" in done.stderr and "kernel" in done.stderr, done.stderr
