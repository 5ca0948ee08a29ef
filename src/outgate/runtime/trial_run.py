"""Runs a real `outgate run` with a deadline, for the commands that test this host.

The run inherits no `OUTGATE_*` or proxy variable, so the caller's settings cannot affect it. Only the
variables that locate a runtime's programs are kept.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outgate.base.text import printable

OUTGATE = (sys.executable, "-P", "-m", "outgate")  # -P: import nothing from the current directory
DEMO_GATEWAY = (
    sys.executable,
    "-P",
    "-m",
    "outgate.cli.internal.demo_gateway",
)  # takes ports, then the flags of `serve`
_PROGRAMS = ("OUTGATE_FIRECRACKER", "OUTGATE_JAILER")


@dataclass(frozen=True)
class TrialRun:
    status: int | None  # None if it had to be killed
    output: str
    complaint: str  # the last line on stderr
    result: Mapping[str, object]  # what --result wrote


def trial_run(
    directory: Path,
    flags: Sequence[str],
    command: Sequence[str],
    seconds: float,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
) -> TrialRun:
    """Run a cell with `directory`, which must be its own, as the current directory."""
    result = directory / "result.json"
    try:
        done = subprocess.run(
            [*OUTGATE, "run", "--quiet", f"--result={result}", *flags, "--", *command],
            input=stdin,
            cwd=directory,
            env={**clean_environment(), **(env or {})},
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return TrialRun(None, "", f"it did not end within {seconds:g} s", {})
    written = json.loads(result.read_text()) if result.exists() else {}
    return TrialRun(done.returncode, done.stdout, complaint(done.stderr, done.returncode), written)


def contract_flag(directory: Path, resources: Mapping[str, int]) -> str:
    """Write a contract that states these limits."""
    sections = {"filesystem": {"writable_paths": ["tmp/"]}, "resources": resources}
    path = directory / "contract.yaml"
    path.write_text(json.dumps({"execution_contract": sections}))
    return f"--contract={path}"


def complaint(stderr: str, status: int) -> str:
    line = stderr.strip().rpartition("\n")[2].removeprefix("outgate: ")
    return printable(line) or f"it exited with {status}"


def clean_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _PROGRAMS or not (name.startswith("OUTGATE_") or name.lower().endswith("_proxy"))
    }
