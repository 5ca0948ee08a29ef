"""`grep -r` over a workspace in a cell, beside the same on the host. gVisor needs root."""

import contextlib
import functools

from bench.cells import warm
from bench.model import Entrant
from bench.programs.outgate import Outgate
from tests.lab import addresses

FILES = 10_000

_FILES_IN_A_DIRECTORY = 20
_GREP = 'began=$EPOCHREALTIME; grep -r absent "$0"; [ $? = 1 ] && echo "$began $EPOCHREALTIME"'


@functools.cache
def _tree(stage):
    top = stage.new_directory()
    for number in range(FILES):
        group = number // _FILES_IN_A_DIRECTORY
        directory = top / f"package{group // 25}" / f"module{group}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"file{number}.py").write_text("one line of a source file\n" * 200)
    return top


@contextlib.contextmanager
def _reading(runtime, stage, settings):
    tree, run = _tree(stage), []
    if runtime:
        flags = ["--runtime", runtime, "--upstream-dns", addresses.DNS, "--workspace", tree]
        run = [Outgate.need.path, "run", *flags, "--"]
    yield warm([*run, "bash", "-c", _GREP, tree], stage.new_directory())


CELLS = tuple(
    Entrant(runtime, functools.partial(_reading, runtime), Outgate.need)
    for runtime in ("gvisor", "namespace")
)
HOST = (Entrant("the host", functools.partial(_reading, None), Outgate.need),)
