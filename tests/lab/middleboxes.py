"""Real programs that stand beside a gateway: Squid and `ssh -D` as parents, HAProxy as a load balancer."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.lab import addresses
from tests.lab.waiting import DEADLINE, wait_for
from tests.lab.world import find_program

PARENT = "203.0.113.80"
USER, PASSWORD = "gateway", "p@ss w0rd-of-the-parent"
_HASHED = "$apr1$zaYDL6S/$mJZ68jk6tZRsBaRSpupN5."  # openssl passwd -apr1

_NOT_ROOT = ("unshare", "--map-user=1000", "--map-group=1000")  # or Squid would want an account to become
_SQUID = """
http_port {address}:{port}
auth_param basic program /usr/lib/squid/basic_ncsa_auth {home}/users
auth_param basic children 1
acl known proxy_auth REQUIRED
acl tunnels port {tunnels}
http_access deny !known
http_access deny CONNECT !tunnels
http_access allow all
logformat short %rm %ru %>Hs %un
access_log stdio:{home}/access.log short
cache_log {home}/cache.log
cache deny all
cache_mem 0
dns_nameservers {dns}
hosts_file none
pid_filename none
pinger_enable off
netdb_filename none
visible_hostname parent.test
shutdown_lifetime 0 seconds
"""


def listening(address, port):
    with contextlib.suppress(OSError), socket.create_connection((address, port), DEADLINE):
        return True
    return False


@contextlib.contextmanager
def running(process, ready):
    try:
        wait_for(lambda: process.poll() is not None or ready(), f"{process.args} to start", 3 * DEADLINE)
        assert process.poll() is None, f"{process.args} did not start"
        yield
    finally:
        process.terminate()
        try:
            process.wait(DEADLINE)
        finally:
            process.kill()


class Squid:
    """A Squid that requires USER and PASSWORD, and accepts CONNECT only to the ports in `tunnels`."""

    def __init__(self, home, port):
        self._log = home / "access.log"
        self.port, self.url = port, f"http://{PARENT}:{port}"

    @property
    def log(self):
        """`METHOD TARGET STATUS USER` of each request that has ended."""
        return [line for line in self._log.read_text().splitlines() if "error:" not in line]

    def wait_for_line(self, line):
        wait_for(lambda: line in self.log, lambda: f"{line!r} in {self.log}")

    def reset(self):
        os.truncate(self._log, 0)


@contextlib.contextmanager
def squid(world, port, tunnels):
    home = Path(tempfile.mkdtemp())
    (home / "users").write_text(f"{USER}:{_HASHED}\n")
    settings = _SQUID.format(address=PARENT, port=port, home=home, dns=addresses.DNS, tunnels=tunnels)
    (home / "squid.conf").write_text(settings)
    argv = [*_NOT_ROOT, find_program("squid"), "-N", "-n", f"lab{os.urandom(6).hex()}", "-f", "squid.conf"]
    with running(world.start(argv, cwd=home), lambda: listening(PARENT, port)):
        yield Squid(home, port)


@contextlib.contextmanager
def ssh_socks(world, sshd, port):
    """`ssh -D`, whose connections leave from the world."""
    config = sshd.directory / "sshd_config"
    before = config.read_text()
    config.write_text(before.replace("DisableForwarding yes", "LogLevel DEBUG1"))
    *ssh, target, _ = sshd.ssh("", f"Hostname={addresses.RAW}", f"HostKeyAlias={sshd.host}")
    try:
        process = world.start([*ssh, "-N", "-D", f"{PARENT}:{port}", target], stdin=subprocess.DEVNULL)
        with running(process, lambda: listening(PARENT, port)):
            yield f"socks5://{PARENT}:{port}"
    finally:
        config.write_text(before)


@contextlib.contextmanager
def haproxy(settings, address, port):
    """Run HAProxy on the gateway's side, and wait until it listens at that address."""
    path = Path(tempfile.mkdtemp(), "haproxy.cfg")
    defaults = "defaults\n mode tcp\n timeout connect 30s\n timeout client 60s\n timeout server 60s\n"
    path.write_text(f"global\n maxconn 50\n nbthread 1\n{defaults}{settings}\n")
    with running(
        subprocess.Popen([find_program("haproxy"), "-db", "-f", path]), lambda: listening(address, port)
    ):
        yield
