"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from outgate.base.errors import OutgateError

StateDirOption = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        envvar="OUTGATE_STATE_DIR",
        metavar="DIR",
        help="The directory of the CA and the journal. Default: ~/.local/state/outgate.",
    ),
]
BaselineOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--baseline",
        metavar="FILE",
        help="Also apply this baseline, a policy that others cannot widen. Repeatable.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AssumePublicOption = Annotated[
    list[str] | None,
    typer.Option(
        "--assume-public",
        envvar="OUTGATE_ASSUME_PUBLIC",
        metavar="CIDR",
        help="Treat this range as public, for labs and fake-IP VPNs. Repeatable.",
    ),
]
UpstreamDnsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--upstream-dns",
        envvar="OUTGATE_UPSTREAM_DNS",
        metavar="IP[:PORT]",
        help="The upstream DNS server. Repeatable. Default: the system's.",
    ),
]
UpstreamCaOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--upstream-ca",
        envvar="OUTGATE_UPSTREAM_CA",
        metavar="FILE",
        help="Extra CA certificates to trust for upstream servers. Repeatable.",
    ),
]


def refuse_upstream_flags(context: typer.Context) -> None:
    """Refuse the upstream flags, which a running gateway (--gateway) would ignore."""
    for name in ("upstream_dns", "upstream_ca", "assume_public"):
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            flag = "--" + name.replace("_", "-")
            raise OutgateError(f"{flag} cannot change a running gateway; give it to `outgate serve` instead.")
