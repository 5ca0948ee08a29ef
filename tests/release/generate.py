"""Makes `data/sqlite` and `data/valkey` with the release's own code. See README.md; it is not a test."""

import base64
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path
from time import time
from types import SimpleNamespace
from unittest.mock import patch

from tests.lab.seal import seal

DATA = Path(__file__).resolve().parent / "data"
ORIGIN_CA = SimpleNamespace(path=DATA / "origin.pem")
MADE_AT = "2026-01-31T09:00:00Z"
SECRET = "test-only-Zq4vN8rT2xKp7LmW5cYd"
ORCHESTRATOR = "test-only-orchestrator-token-0123456789"
ONLY_ORIGIN = {"allow": ["origin.test"]}
SESSIONS = {
    "live": {"policy": ONLY_ORIGIN | {"limits": {"download": "1MiB"}}, "labels": {"job": "build"}},
    "child": {"policy": {"allow": ["origin.test", "dual.test"]}, "parent": "live"},
    "spent": {"policy": ONLY_ORIGIN | {"limits": {"download": "10KiB"}}},
    "rated": {"policy": {"allow": [{"host": "origin.test", "limits": {"requests": "2/day"}}]}},
    "revoked": {"policy": ONLY_ORIGIN | {"name": "job"}},
    "orphan": {"policy": ONLY_ORIGIN, "parent": "revoked"},
    "expiring": {"policy": ONLY_ORIGIN, "ttl": "10m"},
    "source": {"policy": {"allow": ["v6.test"]}, "sources": ["127.0.0.9/32"]},
    "updated": {"policy": ONLY_ORIGIN},
    "ceiling": {"policy": {"allow": ["origin.test", "v6.test"]}},
    "asking": {"policy": {"allow": [{"host": "origin.test", "approval": "always"}]}},
    "secret": {"policy": {"allow": [{"host": "raw.test", "secret": "API_TOKEN"}, "origin.test"]}},
    "regex": {"policy": ONLY_ORIGIN | {"deny": [{"host": "origin.test", "paths": ["/admin/.*"]}]}},
    "noisy": {"policy": ONLY_ORIGIN},
}


class Siem:
    """Rejects for good what names /poison, and takes nothing once it is down."""

    def __init__(self):
        self.taken, self.down = [], False

    def __call__(self, sock):
        with sock.makefile("rb") as stream:
            head = b"".join(iter(stream.readline, b"\r\n")).lower()
            body = stream.read(int(head.split(b"content-length:")[1].split()[0]))
        status = 503 if self.down else 400 if b"/poison" in body else 200
        if status == 200:
            self.taken += [[event["stream"], event["seq"]] for event in map(json.loads, body.splitlines())]
        sock.sendall(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)


def clock_at(directory, seconds):
    """The variables that put a process so many seconds after `MADE_AT`."""
    from tests.faults.clock import Clock

    clock = Clock(directory, steady=False)
    clock.step(round(datetime.fromisoformat(MADE_AT).timestamp() + seconds - time()))
    # libfaketime fails the absolute sleep that Python asks for, if the monotonic clock is left alone.
    (directory / "sitecustomize.py").write_text(
        "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)\n"
    )
    return clock.env | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.getenv("PYTHONPATH")]))
    }


def tls_origin(lab):
    """raw.test, with a certificate that is valid at `MADE_AT`. It keeps each request's head."""
    from tests.lab.addresses import RAW
    from tests.lab.raw import RawOrigin, read_head

    def answer(sock):
        heads.append(read_head(sock).decode())
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ORIGIN_CA.path, DATA / "origin.key")
    server = RawOrigin(lab.world.listen(RAW, 443), answer, context)
    heads = server.heads = []
    return closing(server)


def get(gate, session, url, *flags):
    proxy = f"http://x:{session['token']}@{gate.proxy}" if session else gate.proxy_url
    argv = ["curl", "-s", "-x", proxy, "--cacert", gate.ca_path, "-o", os.devnull, "-w", "%{http_code}"]
    return subprocess.run([*argv, *flags, url], capture_output=True, env=gate.env, check=False).stdout


def use(gate):
    """Make the sessions, and give each a history."""
    from tests.lab.waiting import wait_for

    def call(method, path, **options):
        return gate.api(method, f"/v1{path}", **options).raise_for_status()

    made = {}
    for name, body in SESSIONS.items():
        body = {"ttl": "12h", **body, "policy": {"version": 1, **body["policy"]}}
        if "parent" in body:
            body["parent"] = made[body["parent"]]["id"]
        reply = call("POST", "/sessions", json=body, token=ORCHESTRATOR if name == "ceiling" else None).json()
        made[name] = {
            "id": reply["id"],
            "token": reply["token"],
            "placeholder": reply["env"].get("API_TOKEN"),
        }
    path = {name: f"/sessions/{session['id']}" for name, session in made.items()}
    call("POST", path["live"] + "/grants", json={"host": "v6.test"})
    call("PUT", path["updated"] + "/policy", json={"policy": {"version": 1, "allow": ["v6.test"]}})
    for name in ("live", "child", "rated", "rated", "revoked"):
        assert get(gate, made[name], "http://origin.test/bytes/5000?q=1") == b"200", name
    # What later defaults forbid, the release allowed.
    loose = ("-H", "X-Api-Key: own", "-H", "X-Forwarded-Host: canary.test")
    assert get(gate, made["secret"], "https://raw.test/", *loose) == b"200"
    assert get(gate, made["secret"], "http://origin.test/", "-d", SECRET) == b"200"
    assert get(gate, made["regex"], "http://origin.test/admin/x") == b"200"
    wait_for(lambda: get(gate, made["spent"], "http://origin.test/bytes/4000") == b"403", "a spent budget")
    get(gate, made["noisy"], "http://canary.test:[1-60]/")
    get(gate, None, "http://origin.test/poison")
    get(gate, None, "http://origin.test/admin/users")
    gate.api("GET", "/v1/sessions", token="wrong")
    subprocess.run(
        ["dig", f"@{gate.dns.address}", "-p", str(gate.dns.port), "+short", "origin.test"], check=True
    )
    approvals = {}
    with ThreadPoolExecutor() as pool:
        for vote, body in (("approve", {"scope": "session"}), ("deny", {})):
            answer = pool.submit(get, gate, made["asking"], f"http://origin.test/{vote}")
            (asked,) = wait_for(lambda: call("GET", "/approvals").json()["approvals"], "a request")
            call("POST", f"/approvals/{asked['id']}/{vote}", json={"reason": f"to {vote}", **body})
            approvals[vote] = asked["id"]
            answer.result()
    call("DELETE", path["revoked"])
    shown = {name: call("GET", path[name]).json() for name in made}
    return {"sessions": made, "approvals": approvals, "shown": shown}


def generate(lab, store):
    from tests.lab.gateway import OUTGATE, Gateway
    from tests.lab.valkey import Valkey
    from tests.lab.waiting import wait_for

    work, out = Path("/srv") / store, DATA / store
    shutil.copytree(DATA / "files", work)
    clock = clock_at(Path(tempfile.mkdtemp()), 0)
    env, server = clock | {"RELEASE_API_TOKEN": SECRET}, None
    if store == "valkey":
        with patch.dict(os.environ, clock):
            server = Valkey(Path(tempfile.mkdtemp()))
        env["OUTGATE_STORE"] = server.url

    def serve():
        shutil.rmtree(work / "home", ignore_errors=True)
        gate = Gateway(work, ORIGIN_CA, None, "--config", work / "outgate.yaml", env=env)
        gate.env = os.environ | clock
        return gate

    with closing(lab.raw_origin(siem := Siem(), port=8088)), tls_origin(lab):
        gate = serve()
        facts = use(gate)
        gate.stop()
        state = ["--state-dir", gate.state_dir]
        subprocess.run(
            [*OUTGATE, "audit", "baseline", "--min-sessions", "1", *state], env=gate.env, check=True
        )
        if server is None:  # a second stream, which is half delivered and ends in a crash
            gate = serve()
            get(gate, None, "http://origin.test/delivered")
            event = gate.wait_for_event(path="/delivered")
            cursor = gate.state_dir / "sinks/siem/cursor.json"
            wait_for(lambda: [event["stream"], event["seq"]] in siem.taken, "a delivery")
            siem.down = True
            get(gate, None, "http://origin.test/undelivered")
            wait_for(lambda: "503" in cursor.read_text().replace(event["stream"], ""), "a failure")
            gate.kill()
    shutil.rmtree(out, ignore_errors=True)
    transient = shutil.ignore_patterns("*-shm", "gateways", "trust")  # `trust` copies the system's roots
    shutil.copytree(gate.state_dir, out / "state", ignore=transient)
    (out / "facts.json").write_text(json.dumps(facts | {"delivered": siem.taken}, indent=1) + "\n")
    if server is not None:
        dump(server, out / "keys.json")
        server.kill()


def dump(server, path):
    """Each key as DUMP gives it, with its expiry in milliseconds since 1970, or 0."""
    import valkey

    with valkey.Valkey(server.host, server.port) as client:
        keys = {
            key.decode(): [max(client.pexpiretime(key), 0), base64.b64encode(client.dump(key)).decode()]
            for key in sorted(client.keys())
        }
    path.write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    seal()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/srv"], check=True)  # the journal records paths
    from tests.lab.lab import Lab

    lab = Lab()
    for store in sys.argv[1:] or ("sqlite", "valkey"):
        generate(lab, store)
