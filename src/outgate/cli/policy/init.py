"""`outgate policy init` writes a starter policy."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from outgate.base.errors import OutgateError

EXAMPLE = "Example: outgate policy init --for pip,npm,github-read"


def command(
    file: Annotated[
        Path, typer.Argument(metavar="[FILE]", help="The file to create, or - to print the policy.")
    ] = Path("policy.yaml"),
    wanted: Annotated[
        list[str] | None,
        typer.Option(
            "--for",
            metavar="NAME,...",
            help="Presets to include, and tools whose registries to allow: pip, uv, npm, cargo, "
            "go, maven, apt, "
            "conda, git.",
        ),
    ] = None,
) -> None:
    """Write a commented starter policy. It never overwrites a file, and uses no network."""
    from outgate.authoring.starter import start
    from outgate.base.text import printable

    printing = str(file) == "-"
    if not printing and os.path.lexists(file):
        raise OutgateError(f"{file} already exists; name another file, or - to print the policy.")
    draft, problems = start([name for names in wanted or () for name in names.split(",")])
    for problem in problems:
        print(f"outgate: {printable(problem)}", file=sys.stderr)
    if printing:
        print(draft.text(), end="")
        return
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(draft.text())
    except OSError as error:
        raise OutgateError(f"Cannot create {file} ({error.strerror}); name another file.") from None
    print(f"Wrote {file}. Read it, then run: outgate policy test {file}", file=sys.stderr)
