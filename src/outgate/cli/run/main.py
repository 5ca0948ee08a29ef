"""`outgate run`: its flags. `run_plan` checks them, and `run_report` sees the run through."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from outgate.cli.options import (
    AssumePublicOption,
    StateDirOption,
    UpstreamCaOption,
    UpstreamDnsOption,
    refuse_upstream_flags,
)

EXAMPLE = "Example: outgate run --allow api.example.com --workspace . -- python3 agent.py"
SETTINGS = {"allow_interspersed_args": False}  # the flags after CMD are its own


def option(metavar: str, text: str, *names: str, envvar: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, envvar=envvar)


def run(
    context: typer.Context,
    command: Annotated[list[str] | None, typer.Argument(metavar="-- CMD...", show_default=False)] = None,
    agent: Annotated[
        str | None, option("NAME|FILE", "Run claude, codex or a profile's agent. CMD is then its arguments.")
    ] = None,
    home: Annotated[str | None, option("NAME", "Keep the cell's home under this name between runs.")] = None,
    policy: Annotated[Path | None, option("FILE", "What the cell may reach. Default: nothing.")] = None,
    allow: Annotated[list[str] | None, option("HOST[:PORT]", "Allow this host too. Repeatable.")] = None,
    secret: Annotated[
        list[str] | None,
        option(
            "NAME=HOST",
            "Allow HOST and send it the variable NAME as a bearer token, which the cell never sees. "
            "Other forms: add ,header=x-api-key or ,basic=USER. NAME alone is from --config. Repeatable.",
        ),
    ] = None,
    contract: Annotated[
        Path | None, option("FILE", "An execution contract (files, limits, outputs) or an agent manifest.")
    ] = None,
    runtime: Annotated[str, option("NAME", "firecracker, qemu, gvisor, namespace, or auto.")] = "auto",
    workspace: Annotated[Path | None, option("DIR", "Work in this folder. Default: an empty one.")] = None,
    publish: Annotated[
        list[str] | None, option("[HOSTPORT:]PORT", "Open the cell's TCP port on 127.0.0.1. Repeatable.")
    ] = None,
    timeout: Annotated[str | None, option("TIME", "End the cell after this long, such as 90s.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Let through, and record, what no allow rule covers.")
    ] = False,
    learn: Annotated[
        Path | None, option("FILE", "Do a dry run, and write the policy that allows it to this new file.")
    ] = None,
    result: Annotated[Path | None, option("FILE", "Write what became of the run here, as JSON.")] = None,
    summary: Annotated[
        Path | None, option("FILE", "Add what was reached and refused to this file, as Markdown.")
    ] = None,
    label: Annotated[list[str] | None, option("KEY=VALUE", "A label for the journal. Repeatable.")] = None,
    env: Annotated[list[str] | None, option("KEY[=VALUE]", "Set or pass a variable. Repeatable.")] = None,
    hide: Annotated[list[Path] | None, option("PATH", "Keep this from the cell. Repeatable.")] = None,
    ro: Annotated[list[Path] | None, option("PATH", "Show this read-only. Repeatable.")] = None,
    rootfs: Annotated[Path | None, option("DIR", "The cell's root. Default: the host's tools.")] = None,
    image: Annotated[str | None, option("REF@sha256:...", "An OCI image as the cell's root.")] = None,
    vm_image: Annotated[
        Path | None, option("DIR", "What a microVM boots; see `outgate image`.", envvar="OUTGATE_VM_IMAGE")
    ] = None,
    pool: Annotated[str | None, option("CIDR", "What names resolve to. Default: 198.18.0.0/15.")] = None,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Use the running `outgate serve`, not a gateway of its own.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print errors only, and no summary.")] = False,
    config: Annotated[
        Path | None, option("FILE", "The gateway's settings. Flags win over it.", envvar="OUTGATE_CONFIG")
    ] = None,
    upstream_dns: UpstreamDnsOption = None,
    upstream_ca: UpstreamCaOption = None,
    assume_public: AssumePublicOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Run a command in a disposable cell whose only network is the gateway.

    Exits with the command's status, 124 on the deadline, and 125 if the cell could not start.
    """
    if sys.platform != "linux":
        from outgate.runtime.spec import CannotStart

        raise CannotStart("Cells need Linux; on this system use `outgate serve` with `outgate env`.")
    gc.disable()  # imports leave no garbage, and looking for it, now and at exit, delays every run
    from outgate.cli.run.plan import Flags
    from outgate.cli.run.report import see_through

    gc.freeze()
    gc.enable()
    if gateway:
        refuse_upstream_flags(context)
    flags = Flags(
        command=tuple(command or ()),
        policy=policy,
        allow=tuple(allow or ()),
        contract=contract,
        runtime=runtime,
        workspace=workspace,
        timeout=timeout,
        dry_run=dry_run or learn is not None,
        labels=tuple(label or ()),
        env=tuple(env or ()),
        hide=tuple(hide or ()),
        ro=tuple(ro or ()),
        rootfs=rootfs,
        image=image,
        vm_image=vm_image,
        pool=pool,
        attach=gateway,
        config=config,
        upstream_dns=tuple(upstream_dns or ()),
        upstream_ca=tuple(upstream_ca or ()),
        assume_public=tuple(assume_public or ()),
        state_dir=state_dir,
        secrets=tuple(secret or ()),
        agent=agent,
        home=home,
        publish=tuple(publish or ()),
    )
    status = see_through(flags, result, learn, quiet=quiet, summary_path=summary)
    os._exit(status)  # all is undone and nothing is buffered, so Python's shutdown would only cost time
