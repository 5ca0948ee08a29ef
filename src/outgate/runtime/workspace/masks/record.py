"""Records which masks a cell was shown, so that a later `outgate changes apply` knows. It holds no value.

The host's file cannot tell: a value that the cell wrote itself looks like one that was masked from it.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from outgate.base.errors import OutgateError
from outgate.runtime.workspace.masks import formats
from outgate.runtime.workspace.masks.rewriting import CredentialFile

_VERSION = 1
_NAME = "masks.json"


class Masked(NamedTuple):
    format: formats.Format
    masks: Sequence[str]
    named: Sequence[str]  # the settings that are masked only because the run has such a secret


class MaskRecord:
    def __init__(self) -> None:
        self.files: dict[str, Masked] = {}  # by path
        self.links: set[str] = set()  # those whose names caused another file to be masked
        self._path: Path | None = None

    @classmethod
    def load(cls, directory: Path) -> Self:
        record = cls()
        try:
            stored = json.loads((directory / _NAME).read_bytes())
            if stored["version"] != _VERSION:
                raise ValueError
            for path, (format, masks, named) in stored["files"].items():
                record.files[path] = Masked(formats.BY_NAME[format], masks, named)
            record.links.update(stored["links"])
        except FileNotFoundError:
            pass
        except (ValueError, LookupError, TypeError):
            raise OutgateError(
                f"{directory / _NAME} is damaged or of another release; apply the changes with the release "
                "that made them, or discard them."
            ) from None
        return record

    def add(self, path: str, file: CredentialFile) -> None:
        self.files[path] = Masked(file.format, list(file.secrets), sorted(file.named))

    def keep_in(self, directory: Path) -> None:
        self._path = directory / _NAME
        self.save()

    def save(self) -> None:
        if self._path is not None and self.files:
            files = {path: (each.format.__name__, *each[1:]) for path, each in self.files.items()}
            partial = self._path.with_suffix(".new")
            partial.write_text(json.dumps({"version": _VERSION, "files": files, "links": sorted(self.links)}))
            partial.replace(self._path)
