"""Keeps masks off the host: a cell's edit of a masked file arrives with the real values, or not at all."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from outgate.runtime.workspace.change import Change, Kind, Rewrite, Verdict, Withhold
from outgate.runtime.workspace.masks.finding import format_at, read
from outgate.runtime.workspace.masks.formats import GIT_FORMATS, Format
from outgate.runtime.workspace.masks.record import Masked, MaskRecord
from outgate.runtime.workspace.masks.rewriting import (
    LARGEST_FILE,
    CredentialFile,
    Unrestorable,
    holds_stand_in,
    without_git_masks,
)
from outgate.runtime.workspace.masks.values import MASK

_LOSES_VALUES = "it would remove values that were masked from the cell"


class MaskScreen:
    """Implements `Screen`. It comes first, so that other screens compare real values with the host's."""

    def __init__(self, host: Path, directory: Path) -> None:
        """`directory` holds the record of the masks, which grows while the run lasts."""
        self._host = host
        self._directory = directory

    def screen(self, changes: Sequence[Change]) -> Mapping[str, Verdict]:
        record, verdicts = MaskRecord.load(self._directory), dict[str, Verdict]()
        for change in changes:
            verdict: Verdict | None = None
            if change.path in record.files:
                verdict = self._of_masked(change, record.files[change.path])
            elif change.path in record.links:  # the next run would leave the link's target unmasked
                verdict = Withhold("it is the link by which a credential file is known")
            elif change.kind is Kind.FILE and (format := format_at(self._host, change.path)):
                verdict = _of_copy(change, format)
            if verdict is not None:
                verdicts[change.path] = verdict
        return verdicts

    def _of_masked(self, change: Change, masked: Masked) -> Verdict | None:
        real = CredentialFile(
            read(self._host / change.path, LARGEST_FILE) or b"", masked.format, masked.named
        )
        real.keep_only(masked.masks)
        if change.kind is not Kind.FILE:
            return Withhold(_LOSES_VALUES) if real.secrets and real.format not in GIT_FORMATS else None
        if (edit := change.read(LARGEST_FILE)) is None:
            return Withhold("it is a masked file of over 1 MiB", final=True)
        try:
            content = real.restored(edit)
        except Unrestorable as cause:
            return Withhold(str(cause), final=holds_stand_in(edit))
        return None if content == edit else Rewrite(content)


def _of_copy(change: Change, format: Format) -> Verdict | None:
    """Judge a credential file that was not masked. The host's programs would take a mask in it for real."""
    content = change.read(LARGEST_FILE) or b""
    if not holds_stand_in(content, MASK):
        return None
    if format in GIT_FORMATS:
        return Rewrite(without_git_masks(content))
    return Withhold("it holds a mask from another file", final=True)
