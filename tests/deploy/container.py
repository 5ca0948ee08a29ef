"""A stand-in for a container: an ordinary user, a read-only root and its own pids, on the lab's network.

This checkout's environment is at /opt/outgate, where the image and the unit have theirs.
"""

import os
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.lab import addresses
from tests.lab.seal import REPOSITORY
from tests.lab.waiting import DEADLINE, wait_for

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys")


class Container:
    def __init__(self, ca, uid, mounts, env, groups=()):
        """`mounts` maps a path inside to a directory and whether it may be written."""
        python = (sys.base_prefix, sys.prefix, Path(sys.executable).resolve().parents[1], REPOSITORY)
        self._argv = ["bwrap", "--unshare-pid", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
        self._argv += ["--perms", "1777", "--tmpfs", "/tmp"]
        roots = Path(tempfile.mkdtemp(), "roots.pem")
        roots.write_bytes(ca.path.read_bytes())
        roots.chmod(0o644)
        own = {path: (path, False) for path in (*_SYSTEM, *python) if os.path.exists(path)}
        own |= {"/opt/outgate": (sys.prefix, False), "/roots.pem": (roots, False)}
        for inside, (directory, writable) in (mounts | own).items():  # the checkout may lie in /tmp
            # Directories that a bind makes for itself are closed to all but root.
            self._argv += [word for parent in Path(inside).parents[-2::-1] for word in ("--dir", parent)]
            self._argv += ["--bind" if writable else "--ro-bind", directory, inside]
        self._argv += ["--remount-ro", "/", "--chdir", "/", "--cap-add", "ALL", "setpriv", "--no-new-privs"]
        self._argv += [f"--reuid={uid}", f"--regid={uid}", f"--groups={','.join(map(str, (uid, *groups)))}"]
        self._argv += ["--bounding-set=-all", "--inh-caps=-all"]
        self._env = {
            "PATH": f"/opt/outgate/bin:{os.defpath}",
            "SSL_CERT_FILE": "/roots.pem",  # the lab's CA stands in for the system's roots
            "SSL_CERT_DIR": os.devnull,
            "OUTGATE_ASSUME_PUBLIC": " ".join(addresses.PUBLIC_NETWORKS),
            **env,
        }

    def run(self, *argv, text=True):
        """Its output. It must succeed."""
        done = subprocess.run(
            [*self._argv, *argv], env=self._env, capture_output=True, text=text, timeout=3 * DEADLINE
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextmanager
    def serving(self, *argv):
        """A gateway, until SIGTERM to the first process ends it cleanly. Gives that process."""
        log = Path(tempfile.mkdtemp(), "log")
        with log.open("wb") as output:
            outer = subprocess.Popen([*self._argv, *argv], env=self._env, stdout=output, stderr=output)

        def ready():
            assert outer.poll() is None, f"It exited with {outer.returncode}:\n{log.read_text()}"
            return "Ready: proxy" in log.read_text()

        try:
            wait_for(ready, log.read_text, 3 * DEADLINE)
            (first,) = psutil.Process(outer.pid).children()
            yield first
            first.terminate()
            assert outer.wait(2 * DEADLINE) == 0, log.read_text()
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            for process in psutil.Process(outer.pid).children() if outer.poll() is None else ():
                process.kill()
            outer.wait()


def volume(directory, owner=0, files=None):
    directory.mkdir(parents=True)
    directory.chmod(0o755)
    for name, text in (files or {}).items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o644)
    os.chown(directory, owner, owner)
    return directory


def fetch(proxy, roots, url="https://api.example.com/"):
    """The status that a client gets which trusts only the file `roots`."""
    trust = ssl.create_default_context(cafile=roots)
    try:
        return httpx.get(url, proxy=proxy, verify=trust, trust_env=False, timeout=DEADLINE).status_code
    except httpx.ProxyError as error:
        return int(str(error).split()[0])
