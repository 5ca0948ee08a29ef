"""`outgate policy lint` reports the linter's warnings."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outgate.base.errors import OutgateError
from outgate.cli.options import JsonOption

if TYPE_CHECKING:
    from outgate.authoring.lint.findings import Finding

EXAMPLE = "Example: outgate policy lint policy.yaml --ignore tunnel"


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The policy files.")],
    ignore: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="CODE", help="Drop all warnings with this code.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Warn about rules that have no effect or allow too much. Exits 1 if there is a warning.

    To accept a warning, put `# lint: accept CODE` and your reason on the rule's first line, or right above
    it.
    """
    from outgate.authoring.lint.findings import Code
    from outgate.authoring.lint.linter import lint_file
    from outgate.base.text import printable
    from outgate.base.yaml import shown, suggest

    ignored = {code.strip().lower() for codes in ignore or () for code in codes.split(",")}
    if unknown := sorted(ignored.difference(Code)):
        raise OutgateError(f"--ignore cannot take {shown(unknown[0])}; {suggest(unknown[0], Code)}.")
    reports = [lint_file(file) for file in files]
    warnings = [each for report in reports for each in report.warnings if each.code not in ignored]
    accepted = [each for report in reports for each in report.accepted]
    if as_json:
        print(json.dumps({"warnings": list(map(_data, warnings)), "accepted": list(map(_data, accepted))}))
    else:
        for each in warnings:
            print(printable(f"{each.source.file}:{each.source.line}: {each.code}: {each.message}."))
            print(printable(f"  Fix: {each.fix}."))
        summary = f"{len(warnings) or 'No'} warning{'s' * (len(warnings) != 1)}"
        summary += f", {len(accepted)} accepted." if accepted else "."
        print(summary + " To accept one, add `# lint: accept CODE` to its line." * bool(warnings))
    raise typer.Exit(1 if warnings else 0)


def _data(finding: "Finding") -> dict[str, object]:
    return {
        "file": finding.source.file,
        "line": finding.source.line,
        "code": finding.code,
        "rule": finding.rule and finding.rule.label,
        "message": finding.message,
        "fix": finding.fix,
        "related": finding.cause and finding.cause.place,
    }
