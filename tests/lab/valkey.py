"""A real valkey-server with a directory of its own, which a test can kill, freeze, restart and roll back."""

import itertools
import shutil
import signal
import subprocess

from outgate.sessions.valkey.settings import StoreSettings
from tests.lab.waiting import DEADLINE, wait_for
from tests.lab.world import find_program

# These ports are below the ephemeral range, so no client takes one while its server is down. Nothing else in
# the lab uses them.
_PORTS = itertools.count(21000)


class Valkey:
    def __init__(self, directory, *options, host="127.0.0.1", world=None, tls=None):
        """Set up a server, in `world` if given. `tls` is the files of a certificate and its key."""
        self.directory, self.host, self.world = directory, host, world
        (directory / "data").mkdir(parents=True)
        self.port = next(_PORTS)
        self.url = f"redis://{host}:{self.port}/0"
        self.settings = StoreSettings(host, self.port)
        ports = ("--port", self.port)
        if tls:
            ports = ("--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no")
            ports += ("--tls-cert-file", tls[0], "--tls-key-file", tls[1])
        self._argv = [find_program("valkey-server"), "--bind", host, *ports, "--dir", directory / "data"]
        self._argv += ["--protected-mode", "no", "--save", "", "--appendonly", "yes"]
        # Written data survives a kill without a sync, and a busy disk must not look like an outage.
        self._argv += ["--appendfsync", "no", *options]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        log = self.directory / "log"
        with log.open("wb") as output:
            run = self.world.start if self.world else subprocess.Popen
            self.process = run(list(map(str, self._argv)), stdin=subprocess.DEVNULL, stdout=output)
        wait_for(lambda: "Ready to accept" in log.read_text(), lambda: f"valkey-server:\n{log.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        """Suspend the server, so that connections are still accepted but nothing is answered."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def back_up(self):
        shutil.copytree(self.directory / "data", self.directory / "backup", dirs_exist_ok=True)

    def restart(self, *, data="kept"):
        """Restart the server with its data "kept", "lost", or restored from the "backup"."""
        self.kill()
        if data != "kept":
            shutil.rmtree(self.directory / "data")
            (self.directory / "data").mkdir()
        if data == "backup":
            shutil.copytree(self.directory / "backup", self.directory / "data", dirs_exist_ok=True)
        self.start()

    def command(self, *words):
        import valkey

        with valkey.Valkey(self.host, self.port, socket_timeout=DEADLINE, decode_responses=True) as client:
            return client.execute_command(*words)
