"""The `outgate policy` command group. Each subcommand is the `command` of a module in this package."""

from importlib import import_module
from keyword import iskeyword

import typer

_VERBS = ("init", "learn", "lint", "test", "diff", "import", "presets", "schema")

policy = typer.Typer(
    help="Write, check and compare policies.",
    epilog="Example: outgate policy learn --since 1h > policy.yaml",
    no_args_is_help=True,
    rich_markup_mode=None,
)

for _verb in _VERBS:
    _module = import_module(f"{__package__}.{_verb}_" if iskeyword(_verb) else f"{__package__}.{_verb}")
    policy.command(_verb, epilog=_module.EXAMPLE)(_module.command)
