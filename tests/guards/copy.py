"""A copy of the tree with a Python of its own, which imports the copy whatever its environment holds.

PYTHONPATH would not do: the lab starts cells and some gateways without it.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

_LEFT_OUT = shutil.ignore_patterns(".*cache", ".git", ".hypothesis", ".venv", "*-pytest-*.pyc")
_PLUGINS = ("pytest_asyncio.plugin", "pytest_timeout", "tests.guards.phase_report")


class Copy:
    def __init__(self, tree, directory):
        self.tree = directory / "tree"
        self._report = directory / "report.jsonl"
        self._python = directory / "venv/bin/python"
        shutil.copytree(tree, self.tree, symlinks=True, ignore=_LEFT_OUT)
        venv.create(directory / "venv", symlinks=True)
        # The libraries' directory is only listed, so its .pth file, which names the real tree, is not read.
        packages = Path(sysconfig.get_path("purelib", vars={"base": directory / "venv"}))
        (packages / "copy.pth").write_text(f"{self.tree / 'src'}\n{sysconfig.get_path('purelib')}\n")
        for name in ("outgate", "mitmdump", "mitmweb"):
            script = self._python.with_name(name)
            script.write_text(f"#!{self._python}\n{Path(sys.executable).with_name(name).read_text()}")
            script.chmod(0o755)
        where = [self._python, "-I", "-c", "import outgate; print(outgate.__file__)"]
        if not (found := subprocess.check_output(where, env={}, text=True)).startswith(str(self.tree)):
            raise RuntimeError(f"The copy's Python imports {found}")

    @contextlib.contextmanager
    def without(self, guard):
        path = guard.path(self.tree)
        source = path.read_text()
        _write(path, guard.removed_from(source))
        try:
            yield
        finally:
            _write(path, source)

    def pytest(self, *arguments):
        """The phases that `phase_report` recorded, and what pytest printed."""
        self._report.write_text("")
        env = {
            **os.environ,
            "PATH": f"{self._python.parent}{os.pathsep}{os.environ['PATH']}",
            "GUARDS_REPORT": str(self._report),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the others take longer to load than most tests to run
        }
        for name in ("PYTHONPATH", "PYTEST_ADDOPTS"):
            env.pop(name, None)
        argv = [self._python, "-m", "pytest", "--tb=short", *(f"-p{name}" for name in _PLUGINS), *arguments]
        done = subprocess.run(argv, cwd=self.tree, env=env, capture_output=True, text=True, errors="replace")
        return list(map(json.loads, self._report.read_text().splitlines())), done.stdout + done.stderr


def _write(path, source):
    path.write_text(source)
    # Bytecode is told from its source only by size and whole seconds.
    Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
