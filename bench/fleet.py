"""Measures the figures of docs/contributing/performance.md#a-fleet, with real gateways and Valkey.

Run it as `python -m bench.fleet [SESSIONS]`.
"""

import asyncio
import ipaddress
import secrets
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from outgate.policy.loader import parse_policy
from outgate.policy.snapshots import dump_policy
from outgate.sessions.records import SessionRecord, fingerprint
from outgate.sessions.valkey.store import ValkeyStore
from tests.gateway.fleet.members import OPEN, asking, create, revoke, status
from tests.lab import seal
from tests.lab.valkey import Valkey
from tests.lab.waiting import wait_for

_SECONDS = 8
_LONGEST_SECONDS = 90
_ACTIVE = 30
_WORK = ("total_reads_processed", "total_commands_processed", "used_cpu_sys", "used_cpu_user")


def revocations(gates):
    delays = []
    for number in range(20):
        session = create(gates[0])
        assert all(status(gate, session) == 200 for gate in gates)
        time.sleep(number / 100)  # so as to meet the poll at every phase
        began = time.monotonic()
        revoke(gates[0], session)
        for gate in gates:
            wait_for(lambda gate=gate, session=session: status(gate, session) == 407, "the revocation")
        delays.append(time.monotonic() - began)
    print(f"revocation, 20 times: median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s")


def limits(gates):
    def press(gate, session, path, began):
        """Send requests until the limit has been refusing for a while.

        A slow machine takes long to reach it.
        """
        passed, until = 0, began + _LONGEST_SECONDS
        while time.monotonic() < until:
            if status(gate, session, f"http://origin.test{path}") == 200:
                passed += 1
            else:
                until = min(until, time.monotonic() + _SECONDS)
            time.sleep(0.005)
        return passed

    for limit, path, burst, rate in (
        ("requests: 10/s", "/", 10, 10),
        ("requests: 500/day", "/", 500, 0),
        ("download: 5MB", "/bytes/10000", 500, 0),
    ):
        session, began = create(gates[0], f"{OPEN}\nlimits: {{{limit}}}"), time.monotonic()
        with ThreadPoolExecutor(len(gates)) as threads:
            presses = [threads.submit(press, gate, session, path, began) for gate in gates]
        passed, allowed = sum(each.result() for each in presses), burst + rate * (time.monotonic() - began)
        print(f"{limit}: {passed} passed of {allowed:.0f}")
    session = create(gates[0], f"{OPEN}\nlimits: {{connections: 100}}")
    with ExitStack() as held:
        clients = [
            held.enter_context(asking(gate, session, "origin.test:80", "CONNECT")) for gate in gates * 50
        ]
        print(
            f"connections: 100: {sum(b' 200 ' in client.sock.recv(100) for client in clients)} of 150 passed"
        )


def store_work(gates, server):
    """Measure the store's load.

    Commands include those in scripts; a trip is one socket read by the server.
    """

    def measure(sessions):
        before, began, requests = server.command("INFO"), time.monotonic(), 0
        while (seconds := time.monotonic() - began) < _SECONDS:
            for number, session in enumerate(sessions):
                requests += status(gates[number % len(gates)], session) == 200
            time.sleep(0.005)
        after = server.command("INFO")
        spent = [(after[key] - before[key]) / seconds for key in _WORK]
        return spent[0], spent[1], spent[2] + spent[3], requests / seconds

    time.sleep(3)  # for earlier leases to go back
    idle = measure([])
    trips, commands, cpu, _ = (one / len(gates) for one in idle)
    print(f"an idle gateway: {trips:.1f} trips/s, {commands:.1f} commands/s, {cpu:.2%} of the store's core")
    for limits in ("", "requests: 600/min, download: 20GiB, connections: 256"):
        sessions = [create(gates[0], f"{OPEN}\nlimits: {{{limits}}}") for _ in range(_ACTIVE)]
        extra = ((busy - quiet) / _ACTIVE for busy, quiet in zip(measure(sessions), idle, strict=True))
        trips, commands, cpu, rate = extra
        print(
            f"an active session, {limits or 'no limits'}: {rate:.1f} requests/s, "
            f"{trips:.2f} trips/s, {commands:.2f} commands/s, {cpu:.4%} of the store's core"
        )
        for session in sessions:
            revoke(gates[0], session)
        time.sleep(3)


async def fill(server, count):
    store, text, now = ValkeyStore(server.settings), dump_policy(parse_policy(OPEN, "policy")), time.time()

    async def one(number):
        source = ipaddress.ip_network((0x0A000000 + number, 32))
        fields = {"sources": (source,) if number % 2 else (), "labels": {"task": secrets.token_hex(8)}}
        id, token = f"s-{secrets.token_hex(8)}", fingerprint(str(number))
        record = SessionRecord(id, token, fingerprint(text), now, now + 3600, "admin", **fields)
        await store.sessions.create(record, {record.policy: text})

    for start in range(0, count, 8):
        await asyncio.gather(*map(one, range(start, min(start + 8, count))))
    await store.close()


def sizes(start, server, count):
    def sample(sessions):
        began = time.monotonic()
        gate = start()
        seconds, process = time.monotonic() - began, psutil.Process(gate.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(5)
        idle = (sum(process.cpu_times()[:2]) - before) / 5
        memory = process.memory_info().rss, server.command("INFO")["used_memory"]
        print(
            f"with {sessions} sessions: start {seconds:.1f} s ({before:.1f} s of CPU), "
            f"idle {idle:.1%} of a core, "
            f"gateway {memory[0] / 2**20:.0f} MiB, store {memory[1] / 2**20:.0f} MiB"
        )
        gate.stop()
        return memory

    empty = sample(0)
    asyncio.run(fill(server, count))
    gateway, store = ((after - before) // count for before, after in zip(empty, sample(count), strict=True))
    print(f"each of {count} sessions: {gateway} bytes in a gateway, {store} in the store")


def main(count):
    seal.seal()
    from tests.lab.lab import Lab

    lab = Lab()
    with tempfile.TemporaryDirectory() as directory, Valkey(Path(directory)) as server:

        def start():
            return lab.gateway(None, env={"OUTGATE_STORE": server.url})

        with ExitStack() as running:
            gates = []
            for _ in range(3):
                gates.append(start())
                running.callback(gates[-1].stop)
            revocations(gates)
            store_work(gates, server)
            limits(gates)
        server.restart(data="lost")
        sizes(start, server, count)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
