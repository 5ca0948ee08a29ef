"""`outgate verify` runs the containment self-test."""

import dataclasses
import json
import signal
import sys
from typing import Annotated

import typer

from outgate.base.errors import OutgateError
from outgate.cli.doctor.main import VmImageOption, image_directory
from outgate.cli.options import JsonOption, StateDirOption

EXAMPLE = "Example: outgate verify --runtime gvisor"
_MARKS = {"ok": ("ok", "green"), "failed": ("FAILED", "red"), "unenforceable": ("n/a", "yellow")}


def verify(
    runtime: Annotated[
        str, typer.Option("--runtime", metavar="NAME", help="The runtime to test, as `outgate run` takes it.")
    ] = "auto",
    vm_image: VmImageOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test that cells on this host are contained.

    Starts real cells, and checks that forbidden actions fail and are recorded while allowed ones work. It
    targets only its own canaries, in a network with no route out. Exits 1 if a check fails.
    """
    if sys.platform != "linux":
        raise OutgateError("Cells need Linux, so there is nothing to verify here; see `outgate doctor`.")
    from outgate.selftest.results import Status
    from outgate.selftest.suite import verify_cells

    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # unwinding removes the test fixtures
    report = verify_cells(runtime, image_directory(vm_image, state_dir))
    statuses = [finding.status for finding in report.checks]
    failed, lacking = statuses.count(Status.FAILED), statuses.count(Status.UNENFORCEABLE)
    if as_json:
        print(json.dumps({"passed": not failed, **dataclasses.asdict(report)}))
    else:
        for finding in report.checks:
            word, colour = _MARKS[finding.status]
            typer.echo(f"{typer.style(f'{word:8}', fg=colour)}{finding.title:37}{finding.evidence}")
        tally = (
            f"{failed} of {len(statuses)} checks FAILED"
            if failed
            else f"{len(statuses) - lacking} checks passed"
        )
        rest = f"; `run` refuses the {lacking} marked n/a, which this host cannot enforce" if lacking else ""
        print(f"\n{report.runtime}: {tally}{rest}.")
        if report.remark:
            print(f"But {report.remark}.")
    raise typer.Exit(1 if failed else 0)
