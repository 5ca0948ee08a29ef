"""Builds a cell's environment. It inherits only the terminal type and the paths that the cell can see."""

import os
from pathlib import Path

from outgate.runtime.files.system import HOME, NAME
from outgate.runtime.files.tree import Tree

AGENT_DIRECTORY = "/run/outgate/bin"  # links to an agent and its interpreter
STANDARD_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def cell_variables(tree: Tree) -> dict[str, str]:
    def visible(path: str) -> bool:
        return path.startswith("/") and tree.has(path)

    callers = filter(visible, (AGENT_DIRECTORY, *os.environ.get("PATH", "").split(":")))
    tool_homes = {
        "JAVA_HOME": os.environ.get("JAVA_HOME", ""),
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path(os.path.expanduser("~"), ".rustup"))),
    }
    return {
        "PATH": ":".join(dict.fromkeys([*callers, *STANDARD_PATH])),
        "HOME": HOME,
        "USER": NAME,
        "LOGNAME": NAME,
        "EMAIL": f"{NAME}@outgate.invalid",  # git commits nothing without an address
        "LANG": "C.UTF-8",
        "TERM": os.environ.get("TERM", "dumb"),
        "TMPDIR": "/tmp",
        **{name: path for name, path in tool_homes.items() if visible(path)},
    }
