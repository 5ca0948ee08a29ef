"""A gateway's workers, as a test steers them: while the others are stopped, one must take each client."""

import contextlib
import os
import re
import signal
import ssl

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.proxy_client import head, reach, read_reply
from tests.lab.waiting import wait_for


def pids(gate):
    """By index, with replacements."""
    found = [int(pid) for pid in re.search(r"as processes (.*)\.", _started(gate))[1].split(", ")]
    for index, pid in re.findall(r"Worker (\d+) serves again, as process (\d+)", gate.stderr):
        found[int(index) - 1] = int(pid)
    return found


def _started(gate):
    gate.wait_for_stderr("Ready:")
    return gate.stderr


@contextlib.contextmanager
def only(gate, index):
    with contextlib.ExitStack() as stopped:
        for other in [psutil.Process(pid) for at, pid in enumerate(pids(gate)) if at != index]:
            stopped.callback(other.resume)
            _stop_outside_the_store(other)
        yield


def _stop_outside_the_store(process):
    """One that was stopped as it wrote to SQLite would block the other."""

    def stopped():
        process.suspend()
        threads = [f"/proc/{process.pid}/task/{one.id}/stat" for one in process.threads()]
        wait_for(lambda: all(_state(path) in "TZX" for path in threads), "the worker to stop")
        with open("/proc/locks") as locks:
            if not any(re.search(rf"POSIX +ADVISORY +WRITE +{process.pid} ", line) for line in locks):
                return True
        process.resume()
        return False

    wait_for(stopped, "the worker to leave the store")


def _state(path):
    try:
        with open(path) as stat:
            return stat.read().rpartition(") ")[2][0]
    except OSError:
        return "X"


def replace(gate, index):
    old = pids(gate)[index]
    os.kill(old, signal.SIGKILL)
    wait_for(lambda: pids(gate)[index] != old, lambda: f"a replacement:\n{gate.stderr}")


def new_session(gate, policy):
    reply = gate.api("POST", "/v1/sessions", json={"policy": policy})
    assert reply.status_code == 201, reply.text
    made = reply.json()
    return made["id"], f"Proxy-Authorization: Bearer {made['token']}"


def echo(gate, index, body, *headers, trust=None):
    """The body of origin.test's echo of a request."""
    with only(gate, index), gate.connect() as plain:
        plain.sendall(head("CONNECT", "origin.test:443", *headers))
        assert read_reply(plain).status == 200
        context = ssl.create_default_context(cadata=trust or gate.ca_path.read_text())
        with context.wrap_socket(plain, server_hostname="origin.test") as sock:
            sock.sendall(head("POST", "/echo", "Host: origin.test", f"Content-Length: {len(body)}") + body)
            return read_reply(sock).body


def status(gate, index, *headers, host="origin.test"):
    with only(gate, index):
        return reach(gate, "GET", host, *headers).status


def metric(gate, name, **labels):
    families = text_string_to_metric_families(gate.api("GET", "/metrics").text)
    samples = [one for family in families for one in family.samples if one.name == name]
    assert samples, name
    return sum(one.value for one in samples if labels.items() <= one.labels.items())
