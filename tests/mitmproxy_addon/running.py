"""A real mitmdump or mitmweb with the addon, observed as the lab's gateways are."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.lab import addresses
from tests.lab.gateway import OUTGATE, Gateway
from tests.lab.waiting import DEADLINE, wait_for


@functools.cache
def script():
    return subprocess.check_output([*OUTGATE, "addon"], text=True).strip()


def command(directory, ca, *arguments, program="mitmdump", before=()):
    """It runs a copy of the script, which a test may change. The arguments in `before` precede that."""
    options = {
        "confdir": directory / "mitmproxy",
        "outgate_state_dir": directory / "state",
        "outgate_admin": "127.0.0.1:0",
        "outgate_upstream_dns": addresses.DNS,
        "outgate_upstream_ca": ca.path,
        "outgate_assume_public": ",".join(addresses.PUBLIC_NETWORKS),
    }
    return [
        *(Path(sys.executable).with_name(program), *before, "-s", shutil.copy(script(), directory)),
        *("--listen-host", "127.0.0.1", "--listen-port", "0"),
        *(word for name, value in options.items() for word in ("--set", f"{name}={value}")),
        *arguments,
    ]


class Mitmproxy(Gateway):
    def __init__(self, directory, ca, policy_text, *arguments, program="mitmdump", env=None, before=()):
        self.directory = directory
        self.state_dir = directory / "state"
        self.policy_path = directory / "policy.yaml"
        self.script_path = directory / Path(script()).name
        self._stderr_path = directory / "output"
        self._expected_status = 0
        self._lab_roots = {"SSL_CERT_FILE": str(ca.path), "SSL_CERT_DIR": os.devnull}
        (directory / "home").mkdir(parents=True)
        self.policy_path.write_text(policy_text)
        policy = ("--set", f"outgate_policy={self.policy_path}")
        with self._stderr_path.open("wb") as file:  # through `cat`, so that a test may limit its files' size
            self._copier = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
        with self._copier.stdin as output:
            self.process = subprocess.Popen(
                command(directory, ca, *policy, *arguments, program=program, before=before),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            )
        self.pid = self.process.pid
        try:
            listed = wait_for(self._listing, lambda: f"{program} to start:\n{self.stderr}", 3 * DEADLINE)
        except BaseException:
            self.kill()
            raise
        self.proxy, self.admin_url, self.proxy_url = listed.proxy, listed.admin, f"http://{listed.proxy}"
        self.ca_path = directory / "mitmproxy" / "mitmproxy-ca-cert.pem"

    def stop(self):
        """mitmproxy itself prints a traceback for a client that is still connected, so not all are faults."""
        self.process.terminate()
        try:
            assert self.process.wait(DEADLINE) == 0, self.stderr
        finally:
            self.process.kill()
        self._copier.wait(DEADLINE)
        assert "has crashed" not in self.stderr and "/outgate/mitmproxy_addon/" not in self.stderr, (
            self.stderr
        )
