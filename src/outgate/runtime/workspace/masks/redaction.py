"""Redacts the paths that `outgate changes` writes to the journal, where no gateway does that."""

from collections.abc import Callable

from outgate.runtime.workspace.copies.kept import KeptRun
from outgate.runtime.workspace.masks.finding import read
from outgate.runtime.workspace.masks.record import MaskRecord
from outgate.runtime.workspace.masks.rewriting import LARGEST_FILE, CredentialFile
from outgate.secrets.leaks.guard import LeakGuard
from outgate.secrets.leaks.redaction import Redactor


def redactor_for(run: KeptRun) -> Callable[[str], str]:
    """Return a function that replaces tokens, and the values that the run's masked files now have."""
    guard = LeakGuard()
    for copy in run.copies():
        for path, masked in MaskRecord.load(copy.directory).files.items():
            file = CredentialFile(read(copy.host / path, LARGEST_FILE) or b"", masked.format, masked.named)
            for text, name in file.guarded().items():
                guard.add(name or "masked", text)
    return Redactor(guard).redact
