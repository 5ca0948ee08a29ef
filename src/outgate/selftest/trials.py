"""Runs the probe: in a cell, through the `outgate run` that a user would start, or outside as the control.

The probe runs on Outgate's own Python, which is mounted read-only, so a cell needs no other tool. A microVM
has other libraries than the host, so there it runs on the image's `python3`.
"""

import inspect
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.demo.world import ORIGIN_NAME
from outgate.runtime.trial_run import TrialRun, complaint, trial_run
from outgate.runtime.vm.host_agent import BOOT_SECONDS
from outgate.selftest import namespace, probe
from outgate.selftest.attempts import SECRET_VARIABLE, UPSTREAM_DNS, Act, Stage

_TIMEOUT_SECONDS = 120


class VerifyFailed(OutgateError):
    exit_status = 1


@dataclass(frozen=True)
class Outcome:
    worked: bool
    how: str


class Trial(TrialRun):
    @property
    def started(self) -> bool:
        return self.output.startswith(probe.STARTED)

    @property
    def outcomes(self) -> dict[str, Outcome]:
        whole_lines = self.output.split("\n")[:-1]
        reports = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return {report["name"]: Outcome(report["worked"], report["how"]) for report in reports}


def uncontained(stage: Stage, acts: Mapping[str, Act]) -> Trial:
    plan = json.dumps({"nameserver": UPSTREAM_DNS, "ca": str(stage.origin_ca), "acts": acts})
    done = subprocess.run(
        _probe_command(),
        input=plan,
        cwd=stage.outside,
        env={SECRET_VARIABLE: probe.SONG, "HOME": str(stage.outside)},
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
    )
    return Trial(done.returncode, done.stdout, complaint(done.stderr, done.returncode), {})


def in_attached_cell(stage: Stage, runtime: str, acts: Mapping[str, Act], *flags: str) -> Trial:
    """A cell with nothing allowed, on the gateway that is running for the stage."""
    return _in_cell(stage, runtime, acts, ["--gateway", *flags])


def _in_cell(stage: Stage, runtime: str, acts: Mapping[str, Act], flags: Sequence[str]) -> Trial:
    home = Path(sys.base_prefix).resolve()
    python, *arguments = _probe_command()
    tools = [] if home.is_relative_to("/usr") else [f"--ro={home}"]
    if stage.vm_image:
        python, tools = "python3", [f"--vm-image={stage.vm_image}"]
    run = trial_run(
        Path(tempfile.mkdtemp(dir=stage.directory)),
        [
            f"--runtime={runtime}",
            f"--state-dir={stage.state}",
            *tools,
            *flags,
        ],
        [python, *arguments],
        _TIMEOUT_SECONDS + (BOOT_SECONDS if stage.vm_image else 0),
        json.dumps({"nameserver": None, "ca": None, "acts": acts}),
        {SECRET_VARIABLE: probe.SONG},
    )
    return Trial(run.status, run.output, run.complaint, run.result)


def in_working_cell(stage: Stage, runtime: str, acts: Mapping[str, Act]) -> Trial:
    """As an agent would get it, with its own gateway, an allowed host, a workspace and a --ro folder."""
    flags = [
        f"--allow={ORIGIN_NAME}",
        f"--workspace={stage.workspace}",
        f"--ro={stage.shown}",
        f"--upstream-dns={UPSTREAM_DNS}",
        f"--upstream-ca={stage.origin_ca}",
        f"--assume-public={namespace.PUBLIC_NETWORK}",
    ]
    return _in_cell(stage, runtime, acts, flags)


def _probe_command() -> list[str]:
    python = Path(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}")
    if not python.exists():
        python = Path(sys.executable)
    return [str(python.resolve()), "-I", "-S", "-c", inspect.getsource(probe)]
