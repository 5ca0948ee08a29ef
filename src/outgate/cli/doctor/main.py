"""`outgate doctor` reports what this host can run."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outgate.base.errors import OutgateError
from outgate.cli.options import JsonOption, StateDirOption

if TYPE_CHECKING:
    from outgate.runtime.doctor import Check


EXAMPLE = "Example: outgate doctor"
VmImageOption = Annotated[
    Path | None,
    typer.Option(
        "--vm-image",
        metavar="DIR",
        envvar="OUTGATE_VM_IMAGE",
        help="The microVM image to boot; see `outgate image`.",
    ),
]
_VARIABLES = (
    "Proxy variables alone enforce nothing: a program can ignore them, "
    "unless a firewall or a container leaves it no other route."
)


def doctor(
    vm_image: VmImageOption = None, state_dir: StateDirOption = None, as_json: JsonOption = False
) -> None:
    """Check what this host can run, and show how to fix what is missing.

    Starts a gateway and a cell of each runtime, in a temporary directory. Exits 1 if no cell can run.
    """
    from outgate.cli.doctor.system_config import system_rows
    from outgate.runtime.doctor import diagnose

    system, locked_state = system_rows()
    try:
        found = diagnose(image_directory(vm_image, locked_state or state_dir), locked_state)
    except OSError as error:
        raise OutgateError(
            f"doctor needs a temporary directory and to start programs, but: {error}."
        ) from None
    summary = "No cell can run here. On macOS or Windows, run cells in Lima or WSL2."
    if found.strongest:
        summary = (
            f"Cells can run here, at best under {found.strongest}. `outgate verify` tests their containment."
        )
    elif not all(row.works for row in system):
        summary = "No gateway can start here until the system config is fixed."
    summary += f" {_VARIABLES}"
    if as_json:
        data = {**dataclasses.asdict(found), "system": [dataclasses.asdict(row) for row in system]}
        print(json.dumps({**data, "strongest": found.strongest, "summary": summary}))
    else:
        _section("Gateway", [found.serve])
        _section("System config", system)
        _section("Runtimes", found.runtimes)
        _section("Host", found.host)
        _section(f"Limits, under {found.strongest}", found.limits)
        print(summary)
    raise typer.Exit(0 if found.strongest else 1)


def image_directory(vm_image: Path | None, state_dir: Path | None) -> Path:
    """Return the directory of the microVM image that `outgate run` would boot."""
    from outgate.base.state_dir import StateDir
    from outgate.runtime.vm.image.directory import default_image

    return vm_image.absolute() if vm_image else default_image(StateDir.locate(state_dir))


def _section(title: str, checks: Sequence["Check"]) -> None:
    if not checks:
        return
    typer.secho(title, bold=True)
    for check in checks:
        mark = typer.style("yes", fg="green") if check.works else typer.style("no ", fg="red")
        typer.echo(f"  {mark}  {check.name:19}{check.detail}")
        if check.fix:
            typer.echo(f"{'':26}Fix: {check.fix}")
    typer.echo()
