"""`outgate policy learn` derives a policy from the traffic in the journal."""

import sys
from typing import Annotated

import typer

from outgate.base.errors import OutgateError
from outgate.cli.audit.main import SessionOption, SinceOption, UntilOption
from outgate.cli.options import AssumePublicOption, JsonOption, StateDirOption

EXAMPLE = "Example: outgate policy learn --since 1h > learned.yaml"


def command(
    session: SessionOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    refused: Annotated[
        bool, typer.Option("--refused", help="Also allow what was refused because no rule allowed it.")
    ] = False,
    as_json: JsonOption = False,
    assume_public: AssumePublicOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Print the smallest policy that allows the traffic in the journal. It makes no DNS lookups."""
    import dataclasses
    import json

    from outgate.audit.filters import Filter
    from outgate.authoring.learning.draft import learn
    from outgate.authoring.recorded import NO_TRAFFIC, recorded
    from outgate.base.state_dir import StateDir
    from outgate.base.text import printable
    from outgate.policy.address_guard import Guard, parse_networks

    def say(text: str) -> None:
        print(f"outgate: {printable(text)}", file=sys.stderr)

    guard = Guard(parse_networks(assume_public, "--assume-public"))
    wanted = Filter(sessions=session or (), since=since, until=until)
    learned = learn(recorded(StateDir.locate(state_dir).audit, wanted, say), guard, refused_too=refused)
    if not learned.decisions:
        raise OutgateError(NO_TRAFFIC)
    if as_json:
        fields = dataclasses.asdict(learned)
        print(json.dumps({"version": 1, "policy": fields.pop("text"), **fields}, indent=2))
    else:
        sys.stdout.buffer.write(learned.text.encode())
    sys.stdout.flush()
    say(learned.summary())
