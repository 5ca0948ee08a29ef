"""A host directory and a cell's copy of it, for tests of applying changes that need no cell."""

import os
import shutil
import stat
import subprocess
import time
from functools import partial
from pathlib import Path

from outgate.runtime.workspace.apply.applier import Applier, remember_start
from outgate.runtime.workspace.change import Change, Kind, version_of

GIT_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_{key}": "a@example.com" for who in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")},
}


def git(directory, *arguments):
    done = subprocess.run(
        ["git", *arguments], cwd=directory, env=GIT_ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(content)


def entries(top):
    return {
        os.path.relpath(path := os.path.join(directory, name), top): os.lstat(path)
        for directory, directories, files in os.walk(top)
        for name in directories + files
    }


def tree(top):
    """Return each entry's mode, with a file's bytes or a link's target."""
    readers = {stat.S_IFREG: Path.read_bytes, stat.S_IFLNK: os.readlink}
    return {
        path: (oct(status.st_mode), readers.get(stat.S_IFMT(status.st_mode), bool)(top / path))
        for path, status in entries(top).items()
    }


def texts(top):
    return {path: each.decode() for path, (_, each) in tree(top).items() if isinstance(each, bytes)}


def next_tick(directory):
    """Return a time after every change so far, and wait until each new change gets a later one."""
    now, probe = time.time_ns(), directory / "tick"
    while True:
        probe.touch()
        if probe.stat().st_ctime_ns > now:
            return now


class Sides:
    def __init__(self, directory):
        self.directory = directory
        self.host, self.cell, self.store = directory / "host", directory / "cell", directory / "store"
        self.host.mkdir()
        self.screens = []

    def start(self, files=()):
        write(self.host, dict(files))
        shutil.copytree(self.host, self.cell, symlinks=True)
        self._given = entries(self.cell)
        remember_start(self.host, self.store)
        self.started_ns = next_tick(self.directory)

    def changes(self):
        """List the changes as an overlay does, where a removed directory is one removal."""
        now, changes = entries(self.cell), []
        for path, status in now.items():
            if path not in self._given or version_of(status) != version_of(self._given[path]):
                target = os.readlink(self.cell / path) if stat.S_ISLNK(status.st_mode) else ""
                opener = partial(open, self.cell / path, "rb")
                changes.append(
                    Change.of(path, status, open=opener, target=target, existed=path in self._given)
                )
        for path in self._given.keys() - now.keys():
            above = os.path.dirname(path)
            if not above or (above in now and stat.S_ISDIR(now[above].st_mode)):
                changes.append(Change(path, Kind.REMOVAL))
        return changes

    def applier(self):
        return Applier(self.host, self.store, self.started_ns, self.screens, "run1")

    def apply(self, **options):
        with self.applier() as applier:
            return applier.apply(self.changes(), complete=True, **options)

    def undo(self, *only):
        with self.applier() as applier:
            return applier.undo(only)

    def summary(self):
        with self.applier() as applier:
            return applier.summary()
