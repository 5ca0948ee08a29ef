"""`outgate console` prints a sign-in link for the web console."""

import json
from typing import Annotated

import typer

from outgate.base.errors import OutgateError
from outgate.cli.options import JsonOption, StateDirOption

EXAMPLE = "Example: outgate console --open"


def console(
    browse: Annotated[bool, typer.Option("--open", help="Also open it in the default browser.")] = False,
    state_dir: StateDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a sign-in link for the web console. It works once, within five minutes.

    Set OUTGATE_URL, OUTGATE_TOKEN and OUTGATE_CA to use a remote gateway or another role.
    """
    import webbrowser

    from outgate.client.client import Client, console_link

    with Client(state_dir=state_dir) as client:
        link = console_link(client)
    print(json.dumps({"url": link}) if as_json else link, flush=True)
    if browse and not webbrowser.open(link):
        raise OutgateError("No browser could be started; open the link yourself.")
