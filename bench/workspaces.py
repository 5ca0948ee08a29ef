"""What a large workspace adds to a run, in each mode. Each turn also times the same run without one."""

import contextlib
import functools
import subprocess

from bench.cells import warm
from bench.model import Entrant, Sample
from bench.processes import bare_environment
from bench.programs.outgate import Outgate
from outgate.runtime.spec import DEFAULT_WORKSPACE_MODE, WorkspaceMode
from tests.lab import addresses

FILES = 100_000

_FILES_IN_A_DIRECTORY = 20
_COMMANDS = {"no change": ("true",), "one edit": ("sh", "-c", "echo more >> README")}


@functools.cache
def _repository(stage):
    """Make one git repository for all entrants, with every file committed."""
    top = stage.new_directory()
    (top / "README").touch()
    for number in range(FILES - 1):
        group = number // _FILES_IN_A_DIRECTORY
        directory = top / f"package{group // 50}" / f"module{group}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"file{number}.py").write_text("pass\n")
    git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *step], cwd=top, env=bare_environment(top), check=True)
    return top


@contextlib.contextmanager
def _run(mode, command, stage, settings):
    home = stage.new_directory()
    run = [Outgate.need.path, "run", "--runtime", "namespace", "--upstream-dns", addresses.DNS]
    without = warm([*run, "--", *command], home)
    within = warm([*run, "--workspace", _repository(stage), "--workspace-mode", mode, "--", *command], home)

    def turn():
        (bare,), (elapsed,) = without().values, within().values
        return Sample((elapsed - bare, elapsed))

    yield turn


def _entrant(mode, what):
    return Entrant(f"{mode}, {what}", functools.partial(_run, mode, _COMMANDS[what]), Outgate.need)


ON_COPIES = tuple(
    _entrant(mode, what)
    for mode in dict.fromkeys((WorkspaceMode.COPY, DEFAULT_WORKSPACE_MODE))
    for what in _COMMANDS
    if mode is not WorkspaceMode.LIVE
)
LIVE = (_entrant(WorkspaceMode.LIVE, "no change"),)
