"""Puts a system config at /etc/outgate, in this test process's own mount namespace and nowhere else.

/etc is covered by a directory in memory that shows each of its entries again. A process keeps seeing it only
while the `with` block lasts, and gateways that other tests left running read theirs only as they start.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from outgate.base.state_dir import SYSTEM_DIRECTORY
from tests.lab import addresses
from tests.lab.seal import _MS_BIND, _MS_REC, _call
from tests.lab.world import find_program

CONFIG = SYSTEM_DIRECTORY / "config.yaml"
BASELINE = SYSTEM_DIRECTORY / "baseline.yaml"
ROOTS = SYSTEM_DIRECTORY / "roots.pem"
LAB_SETTINGS = (
    f"upstream_dns: {addresses.DNS}\nupstream_ca: roots.pem\n"
    f"assume_public: {[str(network) for network in addresses.PUBLIC_NETWORKS]}\n"
)


class SystemConfig:
    def __init__(self, ca):
        self.write(ROOTS, ca.path.read_text())

    def install(self, baseline=None, config=""):
        """A config with the lab's settings, this baseline, and the lines of `config`."""
        if baseline is not None:
            self.write(BASELINE, baseline)
        self.write(
            CONFIG, f"version: 1\n{LAB_SETTINGS}{'baseline: baseline.yaml' * bool(baseline)}\n{config}"
        )

    @staticmethod
    def write(path, text, mode=0o644):
        draft = path.with_name(".draft")
        draft.write_text(text)
        draft.chmod(mode)
        draft.rename(path)


@contextlib.contextmanager
def system_config(ca):
    assert os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{os.getppid()}/ns/mnt"), "not sealed"
    etc, cover = SYSTEM_DIRECTORY.parent, Path(tempfile.mkdtemp())
    _run("mount", "--no-mtab", "-t", "tmpfs", "-o", "mode=755", "tmpfs", cover)
    for entry in etc.iterdir():
        shown = cover / entry.name
        if entry == SYSTEM_DIRECTORY:
            continue
        if entry.is_symlink():
            shown.symlink_to(entry.readlink())
            continue
        shown.mkdir() if entry.is_dir() else shown.touch()
        _call("mount", os.fsencode(entry), os.fsencode(shown), None, _MS_BIND | _MS_REC, None)
    (cover / SYSTEM_DIRECTORY.name).mkdir()
    (cover / SYSTEM_DIRECTORY.name).chmod(0o755)
    _run("mount", "--no-mtab", "--move", cover, etc)
    try:
        yield SystemConfig(ca)
    finally:
        _run("umount", "--no-mtab", "--lazy", etc)


def _run(program, *arguments):
    subprocess.run([find_program(program), *arguments], check=True)
