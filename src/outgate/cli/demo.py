"""`outgate demo` runs an offline tour."""

import contextlib
import dataclasses
import json
import shlex
import signal
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from outgate.cli.options import JsonOption

if TYPE_CHECKING:
    from outgate.demo.tour import Tour

EXAMPLE = "Example: outgate demo --console"
_NEXT = """\
printf 'version: 1\\nallow: [example.com]\\n' > policy.yaml
outgate check https://example.com/ --policy policy.yaml
outgate serve --policy policy.yaml
eval "$(outgate env)"; curl https://example.com/   # in a second terminal
outgate audit tail"""


def demo(
    console: Annotated[
        bool, typer.Option("--console", help="Show the console with live traffic instead, until Ctrl-C.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Watch a real gateway allow and deny traffic, offline.

    Needs no root and leaves nothing behind. Exits 1 if a step has an unexpected result.
    """
    from outgate.demo.commands import DemoFailed
    from outgate.demo.tour import take_tour

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding ends the gateways
    if not as_json:
        print("Starting a gateway, an HTTPS origin and a DNS server, all on loopback.", flush=True)
    if console:
        _show_console(as_json)
        return
    tour = take_tour()
    if as_json:
        print(json.dumps(dataclasses.asdict(tour), indent=2))
    else:
        _show(tour)
    if wrong := [str(number) for number, step in enumerate(tour.steps, 1) if not step.as_expected]:
        raise DemoFailed(f"The demo went wrong at step {', '.join(wrong)}; the journal's lines may say why.")
    if not as_json:
        _section("Try it yourself (in a checkout, `uv run outgate`)", _NEXT.splitlines())


def _show_console(as_json: bool) -> None:
    from outgate.demo.show import open_live_demo

    with contextlib.suppress(KeyboardInterrupt), open_live_demo() as show:
        state = str(show.state.path)
        if as_json:
            print(json.dumps({"url": show.link, "state_dir": state}))
        else:
            _section("Three made-up agents are at work, and two wait for your approval. Open", [show.link])
            again = f"outgate console --state-dir {shlex.quote(state)}"
            _section("The link works once, within five minutes. For another", [again])
            print("\nCtrl-C ends the demo.")
        sys.stdout.flush()
        show.serve.wait()


def _show(tour: "Tour") -> None:
    _section("The policy", tour.policy.splitlines())
    for number, step in enumerate(tour.steps, 1):
        if step.as_expected:
            mark = typer.style("[ok]", fg="green")
        else:
            mark = typer.style("[NOT AS EXPECTED]", fg="red")
        _section(f"{number}. {step.title} {mark}", [f"> {step.sent}", f"< {step.received}", step.evidence])
    _section("The journal's decisions (`outgate audit tail` shows them in full)", tour.journal)
    _section("What the dry-run gateway said when it stopped", tour.dry_run_summary)


def _section(title: str, lines: Iterable[str]) -> None:
    typer.secho(f"\n{title}", bold=True)
    for line in lines:
        typer.echo(f"   {line}")
