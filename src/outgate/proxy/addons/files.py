"""Reads the addons' files, once, before any cell runs. A later change to a file needs a restart."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from outgate.base.errors import OutgateError

MAX_SOURCE = 1 << 20


@dataclass(frozen=True)
class AddonFile:
    path: str
    source: bytes


def read_addons(paths: Collection[Path], options: Collection[object] = ()) -> tuple[AddonFile, ...]:
    if options and not paths:
        raise OutgateError("There are addon options but no addon; name one with --addon or under `addons`.")
    return tuple(map(_read, dict.fromkeys(paths)))


def _read(path: Path) -> AddonFile:
    try:
        if path.exists() and not path.is_file():
            raise OutgateError(f"The addon {path} is not a file; name a Python file.")
        with path.open("rb") as file:
            source = file.read(MAX_SOURCE + 1)
    except OSError as error:
        raise OutgateError(f"The addon {path} cannot be read ({error.strerror}); check the path.") from None
    if len(source) > MAX_SOURCE:
        raise OutgateError(
            f"The addon {path} is larger than 1 MiB; move code into a package that it imports."
        )
    return AddonFile(str(path), source)
