"""`outgate home` lists and removes kept homes."""

import json
from typing import Annotated

import typer

from outgate.base.state_dir import StateDir
from outgate.base.text import printable
from outgate.cli.options import JsonOption, StateDirOption

home = typer.Typer(
    help="Manage the home directories that `outgate run --home` keeps.",
    epilog="Example: outgate home list",
    no_args_is_help=True,
)


@home.command("list", epilog="Example: outgate home list --json")
def list_homes(as_json: JsonOption = False, state_dir: StateDirOption = None) -> None:
    """List the kept homes and their directories.

    Cells wrote their content, so do not run anything in them.
    """
    from outgate.runtime import homes

    state = StateDir.locate(state_dir)
    paths = {name: str(homes.locate(state, name)) for name in homes.names(state)}
    if as_json:
        print(json.dumps([{"name": name, "path": path} for name, path in paths.items()]))
        return
    for name, path in paths.items():
        print(printable(f"{name:<16} {path}"))


@home.command(epilog="Example: outgate home remove work")
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that was given to --home.")],
    state_dir: StateDirOption = None,
) -> None:
    """Delete a home, with any login that is stored in it."""
    from outgate.runtime import homes

    homes.remove(StateDir.locate(state_dir), name)
