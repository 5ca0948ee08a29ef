"""A real `outgate run` in the lab, as this user or as an ordinary one."""

import functools
import json
import os
import stat
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.lab import addresses, seal
from tests.lab.gateway import OUTGATE, journal_events
from tests.lab.vm_image import image_path
from tests.lab.waiting import DEADLINE
from tests.lab.world import find_program

ORDINARY = 54321  # the uid and gid of the ordinary user
MICROVMS = ("qemu", "firecracker")


@dataclass(frozen=True)
class Runtime:
    name: str
    as_user: bool = False

    @property
    def is_vm(self):
        return self.name in MICROVMS

    @property
    def deadline(self):
        """The deadline for a wait that includes the cell's start."""
        return (10 if self.is_vm else 3) * DEADLINE

    def __str__(self):
        return f"{self.name}-user" if self.as_user else self.name


RUNTIMES = (
    Runtime("gvisor"),
    Runtime("namespace"),
    Runtime("namespace", as_user=True),
    *map(Runtime, MICROVMS),
)


class Cells:
    """Runs cells for a test. Each user has one state directory, which the test's runs share."""

    def __init__(self, lab, runtime=None):
        self._lab = lab
        self._default = runtime or Runtime("namespace")
        self._started = []
        self.root = Path(tempfile.mkdtemp())
        self.root.chmod(0o755)

    def __call__(self, *argv, input=None, timeout=None, **options):
        """Run to the end. The streams are text unless `input` is bytes or `text` is False."""
        options.setdefault("text", not isinstance(input, bytes))
        if input is not None:
            options["stdin"] = subprocess.PIPE
        return self.finish(self.start(*argv, **options), input, timeout)

    def start(self, *argv, policy=None, allow=(), flags=(), runtime=None, as_user=False, env=None, **options):
        """Start a run with piped output.

        `policy` is text, and a flag replaces the default of the same name.
        """
        name, as_user = self._chosen(runtime, as_user)
        home, scratch = self._home(as_user), self.directory(runtime=runtime, as_user=as_user)
        flags = [str(word) for word in flags]
        given = {word.partition("=")[0] for word in flags}
        defaults = [
            ("--runtime", name),
            ("--state-dir", home / "state"),
            ("--result", scratch / "result.json"),
        ]
        if name in MICROVMS:
            defaults.append(("--vm-image", image_path()))
        if policy is not None:
            (scratch / "policy.yaml").write_text(policy)
            defaults.append(("--policy", scratch / "policy.yaml"))
        if "--gateway" not in flags:
            roots = scratch / "lab-ca.pem"
            roots.write_bytes(self._lab.ca.path.read_bytes())
            defaults += [("--upstream-dns", addresses.DNS), ("--upstream-ca", roots)]
            defaults += [("--assume-public", network) for network in addresses.PUBLIC_NETWORKS]
        words = [str(word) for default in defaults if default[0] not in given for word in default]
        words += [*flags, *(f"--allow={host}" for host in allow)]
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "cwd": scratch,
            **(self.as_ordinary_user() if as_user else {}),
            **options,
        }
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "LC_ALL": "C.UTF-8", **(env or {})}
        process = subprocess.Popen([*OUTGATE, "run", *words, "--", *argv], env=environment, **options)
        process.state_dir, process.result_path = (
            Path(options["cwd"], words[words.index(flag) + 1]) for flag in ("--state-dir", "--result")
        )
        process.deadline = Runtime(name).deadline
        self._started.append(process)
        return process

    def finish(self, process, input=None, timeout=None):
        """Wait for a run. Return a CompletedProcess with `.result`, `.state_dir` and `.events(**fields)`."""
        streams = process.communicate(input, timeout or process.deadline)
        done = subprocess.CompletedProcess(process.args, process.returncode, *streams)
        done.state_dir = process.state_dir
        done.result = json.loads(process.result_path.read_text()) if process.result_path.is_file() else None
        done.events = functools.partial(journal_events, process.state_dir)
        return done

    def directory(self, files=None, *, runtime=None, as_user=False):
        """A new directory with these files (path -> text), all owned by the user who runs the cell."""
        directory = Path(tempfile.mkdtemp(dir=self.root))
        for name, text in (files or {}).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
        return self.own(directory, runtime=runtime, as_user=as_user)

    def own(self, directory, *, runtime=None, as_user=False):
        """Give a tree to the user who runs the cell."""
        if self._chosen(runtime, as_user)[1]:
            for path in (directory, *directory.rglob("*")):
                os.chown(path, ORDINARY, ORDINARY, follow_symlinks=False)
        return directory

    @staticmethod
    def as_ordinary_user():
        """Return the `subprocess` options that run a program as the ordinary user."""
        if not seal.is_real_root():
            return {}
        _open_the_way()
        return {"user": ORDINARY, "group": ORDINARY, "extra_groups": []}

    def close(self):
        for process in self._started:
            with process:
                process.kill()

    def _chosen(self, runtime, as_user):
        chosen = Runtime(runtime) if isinstance(runtime, str) else runtime or self._default
        return chosen.name, (as_user or chosen.as_user) and seal.is_real_root()

    def _home(self, as_user):
        home = self.root / ("user" if as_user else "own")
        if not home.exists():
            home.mkdir(mode=0o700, exist_ok=True)
            if as_user:
                os.chown(home, ORDINARY, ORDINARY)
        return home


@functools.cache
def _open_the_way():
    """Let others reach this Python and this code, in the seal's mount namespace only.

    A closed directory on the way is covered by an open one that holds only what the tests need of it.
    """
    python = (sys.base_prefix, sys.prefix, os.path.realpath(sys.executable))
    needed = (*python, seal.REPOSITORY, os.path.expanduser("~/.rustup"), *filter(None, [image_path()]))
    for directory in sorted(
        {directory for path in needed for directory in (Path(path), *Path(path).parents)}
    ):
        if directory.is_dir() and not directory.stat().st_mode & stat.S_IXOTH:
            cover = Path(tempfile.mkdtemp())
            _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", cover)
            for entry in directory.iterdir():
                if entry.is_symlink():
                    (cover / entry.name).symlink_to(entry.readlink())
                elif entry.is_dir() and _wanted(entry, needed):
                    (cover / entry.name).mkdir()
                    _mount("--rbind", entry, cover / entry.name)
            _mount("--move", cover, directory)


def _wanted(entry, needed):
    """Whether Python needs the entry, or it is a toolchain on PATH that other tests still use."""
    paths = (*needed, *os.environ["PATH"].split(os.pathsep))
    return any(Path(path).is_relative_to(entry) for path in paths)


def _mount(*arguments):
    subprocess.run([find_program("mount"), "--no-mtab", *arguments], check=True)
