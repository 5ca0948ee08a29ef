"""Decides between a contract's files and the flags that share directories.

A contract that lists no files gives the cell none. `--workspace` alone does not overrule that, because a job
runner may pass it with every contract. So the run is refused, unless a flag asks for sharing explicitly.
"""

from outgate.base.errors import OutgateError
from outgate.cli.run.flags import Flags
from outgate.runtime.contract import Contract
from outgate.runtime.spec import DEFAULT_WORKSPACE_MODE, Copies


def contract_copies(flags: Flags, contract: Contract | None) -> Copies | None:
    """Return the inputs and outputs that the cell gets, or None if the flags decide its files."""
    copies = contract.copies if contract else None
    if flags.outputs_on_failure:
        if copies is None or not (copies.outputs or copies.output_directories):
            raise OutgateError(
                "--outputs-on-failure needs declared outputs; give a --contract with an output_allowlist."
            )
        copies = copies._replace(outputs_on_failure=True)
    if contract is None or copies is None:
        return None
    sharing = "--rw" if flags.rw else "--workspace-mode" if flags.workspace_mode else None
    if contract.decides_files:
        if sharing:
            raise OutgateError(
                f"{sharing} cannot be used, as the contract decides which files the cell reads and writes; "
                "leave it out, or give the limits as flags instead of a contract."
            )
        return copies
    if sharing:
        return None
    if flags.workspace:
        raise OutgateError(
            "The contract lists no files, so the cell would not see --workspace; add "
            f"--workspace-mode {DEFAULT_WORKSPACE_MODE} to share it, or list its files under `filesystem`."
        )
    return copies
