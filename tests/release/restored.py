"""A copy of what the release stored, an hour after it was made, with the servers that its config names."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
from unittest.mock import patch

from tests.lab.gateway import OUTGATE, Gateway
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE
from tests.release.generate import DATA, ORIGIN_CA, SECRET, Siem, clock_at, tls_origin


class Restored:
    def __init__(self, lab, directory, store):
        self.directory, self.state = directory, directory / "state"
        self._started = contextlib.ExitStack()
        self._lab = lab
        shutil.copytree(DATA / "files", directory, dirs_exist_ok=True)
        shutil.copytree(DATA / store / "state", self.state)
        for path in (self.state, *self.state.rglob("*")):  # git keeps no such modes
            path.chmod(0o700 if path.is_dir() else 0o600)
        self.facts = json.loads((DATA / store / "facts.json").read_text())
        self.ids = {name: session["id"] for name, session in self.facts["sessions"].items()}
        self._clock = clock_at(directory, 3600)
        self.env = self._clock | {"RELEASE_API_TOKEN": SECRET}
        if store == "valkey":
            with patch.dict(os.environ, self._clock):
                server = self._started.enter_context(Valkey(directory / "valkey"))
            for key, (expiry, dump) in json.loads((DATA / store / "keys.json").read_text()).items():
                server.command("RESTORE", key, expiry, base64.b64decode(dump), "ABSTTL")
            self.env["OUTGATE_STORE"] = server.url

    def serve(self):
        self.siem = Siem()
        self._started.enter_context(contextlib.closing(self._lab.raw_origin(self.siem, port=8088)))
        self.tls_origin = self._started.enter_context(tls_origin(self._lab))
        config = ("--config", self.directory / "outgate.yaml")
        self.gate = Gateway(self.directory, ORIGIN_CA, None, *config, env=self.env)
        self._started.callback(self.gate.stop)
        return self.gate

    def outgate(self, *words, status=0):
        """What a command prints. It runs among the release's files, and uses its state directory."""
        env = {**os.environ, **self.env, "OUTGATE_STATE_DIR": str(self.state)}
        done = subprocess.run(
            [*OUTGATE, *words], env=env, cwd=self.directory, capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def get(self, session, url, *flags):
        """A request with a stored session's token, or none. Gives the status, and the reason of a refusal."""
        credentials = f"x:{self.facts['sessions'][session]['token']}@" if session else ""
        argv = ["curl", "-s", "-x", f"http://{credentials}{self.gate.proxy}", "-w", "\n%{http_code}"]
        done = subprocess.run(
            [*argv, "--cacert", self.stored("ca.pem"), *flags, url],
            env=os.environ | self._clock,
            capture_output=True,
            timeout=DEADLINE,
            check=False,
        )
        body, _, status = done.stdout.rpartition(b"\n")
        return (int(status), json.loads(body)["reason"]) if body.startswith(b'{"') else int(status)

    def stored(self, name):
        """The file as the release left it, which no gateway can have rewritten."""
        return DATA / ("valkey" if "OUTGATE_STORE" in self.env else "sqlite") / "state" / name

    def close(self):
        self._started.close()
