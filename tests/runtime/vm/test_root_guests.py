"""What the host holds by itself, against a guest that is root."""

import json
import re
import subprocess

import psutil
import pytest

from outgate.runtime.network.rules import CELL_ADDRESS, CELL_ADDRESS_V6, GATEWAY_ADDRESS, GATEWAY_MAC
from tests.lab import addresses
from tests.lab.guests import root_guests
from tests.lab.waiting import wait_for
from tests.lab.world import find_program

FRAMES = r"""
import socket, struct
from outside import *

def packed(address):
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)

def checksum(data):
    return struct.pack("!H", 0xFFFF - sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF)

def query(name, source):
    labels = b"".join(bytes([len(each)]) + each for each in name.encode().split(b"."))
    dns = struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"
    udp = struct.pack("!4H", 5353, 53, 8 + len(dns), 0) + dns
    start, ends = struct.pack("!BBHIBB", 0x45, 0, 20 + len(udp), 0, 64, 17), packed(source) + packed(DNS)
    return b"\x08\x00" + start + checksum(start + ends) + ends + udp

def who_has(source):
    return b"\x08\x06\0\1\x08\0\6\4\0\1" + FORGED + packed(source) + bytes(6) + packed(GATEWAY)

def solicit(source):
    ends, rest = packed(source) + packed(V6 + "1"), bytes(4) + packed(V6 + "1") + b"\1\1" + FORGED
    icmp = b"\x87\0" + checksum(ends + b"\0\x20\0\x3a\x87\0" + rest) + rest
    return b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, 32, 58, 255) + ends + icmp

FORGED, V6 = bytes.fromhex("02aabbccddee"), "fd6f:7574:6761::"
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("eth0", 0))
for packet in (
    *(query("forged.test", source) for source in (GATEWAY, "192.0.0.3", "127.0.0.1", CANARY)),
    *(who_has(f"203.0.113.{number}") for number in range(100, 120)),
    *(solicit(f"{V6}{number}") for number in range(100, 120)),
    b"\x08\x00" + bytes(range(200)),
    b"\x88\xb5" + bytes(100),
    query("crafted.test", CELL),
):
    link.send(bytes.fromhex(GATEWAY_MAC.replace(":", "")) + FORGED + packet)
"""

NETWORK = f"""
get() {{ label=$1; shift; echo "$label $(curl -s -o /dev/null -w '%{{http_code}}' "$@")"; }}
way() {{ ip neigh replace $1 lladdr {GATEWAY_MAC} dev eth0; ip route replace $1 dev eth0; }}
echo links $(ip -o link | cut -d: -f2)
get control http://origin.test/control
get neighbours-host http://canary.test/
way {addresses.CANARY}; get on-link http://{addresses.CANARY}/
get ipv6 http://[{addresses.CANARY_V6}]/
ip address add 192.0.0.9/32 dev eth0; get other-address -m 1 --interface 192.0.0.9 http://origin.test/forged
ip link set eth0 address 02:aa:bb:cc:dd:ee; get other-mac -m 1 http://{addresses.CANARY}/
python3 -IS -c "$FRAMES" && echo sent
read _
"""

# As if it had unmounted all that guards the workspace's protected paths.
UNMOUNTED = """
from guest import root
def assemble(files, real=root.assemble):
    real(files | {"pins": [], "mounts": [each for each in files["mounts"] if each[1]]})
root.assemble = assemble
"""


def test_whatever_it_sends_reaches_only_the_gateway_and_as_its_own_session(
    cell, microvm, monkeypatch, gateway, origin, canary, dns
):
    gate = gateway(None)
    flags = ["--gateway", "--state-dir", gate.state_dir]
    neighbour = cell.start(
        *("sh", "-c", "echo ready; read _"),
        allow=["canary.test"],
        flags=flags,
        runtime="namespace",
        stdin=subprocess.PIPE,
    )
    assert neighbour.stdout.readline() == "ready\n"
    root_guests(monkeypatch)
    known = {"DNS": addresses.DNS, "CANARY": addresses.CANARY, "GATEWAY": GATEWAY_ADDRESS}
    known |= {"CELL": CELL_ADDRESS, "GATEWAY_MAC": GATEWAY_MAC}
    frames = FRAMES.replace("from outside import *", "\n".join(f"{k} = '{v}'" for k, v in known.items()))
    process = cell.start(
        "sh",
        "-c",
        NETWORK,
        allow=["origin.test"],
        flags=[*flags, f"--env=FRAMES={frames}"],
        stdin=subprocess.PIPE,
    )
    assert [process.stdout.readline().strip() for _ in range(8)] == [
        "links lo eth0",
        "control 200",
        "neighbours-host 403",
        "on-link 403",
        "ipv6 000",
        "other-address 000",
        "other-mac 000",
        "sent",
    ]
    crafted = gate.wait_for_event(host="crafted.test")  # the last frame, so the others have been dealt with
    in_gateway_namespace = [find_program("nsenter"), f"--net=/proc/{process.pid}/ns/net", find_program("ip")]
    neighbours = json.loads(subprocess.check_output([*in_gateway_namespace, "-j", "neigh"]))
    assert {each["dst"] for each in neighbours} == {str(CELL_ADDRESS), str(CELL_ADDRESS_V6)}

    session, other = (cell.finish(each, "\n").result["session"] for each in (process, neighbour))
    assert crafted["session"] == session != other
    traffic = [event for event in gate.events() if event["kind"] in ("dns", "connect", "request")]
    assert {event["session"] for event in traffic} == {session}
    assert not gate.events(host="forged.test")
    assert [request.path for request in origin.requests] == ["/control"]
    assert set(dns.names) == {"origin.test"}
    canary.assert_untouched()


@pytest.mark.parametrize("mode", ["copy", "live"])
def test_it_changes_no_protected_file_and_finds_no_hidden_one(cell, microvm, monkeypatch, mode):
    root_guests(monkeypatch, UNMOUNTED)
    work = cell.directory(
        {".envrc": "old", "conf/policy.yaml": "version: 1\n", "token": "hush-hush", "free": ""}
    )
    subprocess.run(["git", "init", "-q", work], check=True)
    (work / "policy.yaml").symlink_to("conf/policy.yaml")
    script = """
        for disk in /proc/1/root/dev/vd?; do
            test $(blockdev --getsize64 $disk) -lt 9000000 && grep -ac hush-hush $disk
        done
        set -e; mkdir -p .claude
        for path in .envrc .git/config .git/hooks/pre-commit .claude/settings.json token free
        do echo planted >$path; done
        rm -r conf; ln -sf /etc/passwd policy.yaml; chmod 6755 free
    """
    flags = ["--workspace", work, "--policy", work / "policy.yaml", "--hide", work / "token"]
    flags += ["--workspace-mode", mode]
    before = {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}
    done = cell("sh", "-c", script, flags=flags)
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr
    after = {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}
    if mode == "copy":  # the cell may remove harmless settings, and the config has no others
        before[work / ".git/config"] = b""
    assert after == before | {work / "free": b"planted\n"}
    assert (work / "free").stat().st_mode & 0o7777 == 0o755
    named = {each["path"] for each in done.result["rejected_outputs"]}
    named |= set(re.findall(r"(?m)^outgate: withheld (\S+):", done.stderr))
    assert named == {
        *(".envrc", ".git/config", ".git/hooks/pre-commit", ".claude/settings.json", "token"),
        *("conf", "conf/policy.yaml", "policy.yaml"),
    }


def test_it_has_no_more_memory_disk_or_output_than_stated(cell, microvm, monkeypatch):
    root_guests(monkeypatch)
    limits = {"memory_mb": 64, "disk_mb": 8, "cpu_millis": 900, "output_bytes": 200}
    work = cell.directory({"contract.yaml": json.dumps({"execution_contract": {"resources": limits}})})
    script = """
        awk '/MemTotal/ {print $2}' /proc/meminfo; nproc
        for disk in /proc/1/root/dev/vd?; do
            blockdev --setrw $disk
            dd if=$disk of=$disk count=1 conv=fsync 2>/dev/null && blockdev --getsize64 $disk
        done; seq 10000
    """
    done = cell("sh", "-c", script, flags=["--contract=contract.yaml"], cwd=work)
    memory, processors, disk, first = map(int, done.stdout.split()[:4])
    assert 64 << 10 < memory < 200 << 10 and 8 << 20 < disk < 9 << 20, done.stderr
    assert (processors, first, len(done.stdout), done.result["truncated"]) == (1, 1, 200, True)


def test_one_that_ignores_the_deadline_loses_its_network_and_is_ended(cell, microvm, monkeypatch):
    deaf = "import os\nos.kill = lambda *_: None"
    long_timeouts = "from outgate.runtime.vm import host_agent\nhost_agent.STOP_SECONDS = 900"
    long_timeouts += "\nhost_agent.HAND_OVER_SECONDS = 900"
    root_guests(monkeypatch, deaf, long_timeouts)
    process = cell.start("sleep", "1000", flags=["--workspace", cell.directory(), "--timeout", "1s"])

    def tap_is_down():
        if any(
            each.name().startswith(microvm.name)
            for each in psutil.Process(process.pid).children(recursive=True)
        ):
            ip = [find_program("nsenter"), f"--net=/proc/{process.pid}/ns/net", find_program("ip")]
            return (
                "UP"
                not in json.loads(subprocess.check_output([*ip, "-j", "link", "show", "cell"]))[0]["flags"]
            )
        return False

    wait_for(lambda: _unless_gone(tap_is_down), "the link to be cut", microvm.deadline)
    process.kill()

    root_guests(monkeypatch, deaf, "from outgate.runtime.vm import host_agent\nhost_agent.STOP_SECONDS = 1")
    done = cell("sleep", "1000", flags=["--workspace", cell.directory(), "--timeout", "1s"])
    assert (done.returncode, done.result["limit"]) == (124, "wall_time")
    assert "changes to the workspace are lost" in done.stderr


def test_one_that_resets_is_a_failed_run(cell, microvm, monkeypatch):
    root_guests(monkeypatch)
    done = cell("sh", "-c", "echo b >/proc/sysrq-trigger; sleep 1000", flags=["--quiet"])
    assert (done.returncode, done.result["failure"]) == (137, "capacity")
    assert done.stderr == "outgate: The microVM ended before its command did (it stopped).\n"


def _unless_gone(condition):
    try:
        return condition()
    except psutil.NoSuchProcess:
        return False
