"""Secrets that come from the gateway's own environment variables and files."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from outgate.secrets.sources import MAX_BYTES, Footprint, Source, Value, text_of
from outgate.secrets.sources.errors import SourceFailed

if TYPE_CHECKING:
    from outgate.secrets.sources.web import Web

_withdrawn: dict[str, str] = {}


def withdraw_variables(names: Iterable[str]) -> None:
    """Remove these variables from the environment, so that no child process inherits them.

    Sources can still read them through `variable`.
    """
    _withdrawn.update({name: os.environ.pop(name) for name in set(names) if name in os.environ})


def variable(name: str) -> str | None:
    return os.environ.get(name, _withdrawn.get(name))


@dataclass(frozen=True)
class Variable(Source):
    name: str

    @property
    def local(self) -> bool:
        return True

    @property
    def footprint(self) -> Footprint:
        return Footprint(variables=(self.name,))

    async def fetch(self, web: "Web") -> Value:
        # The name is left out, as a value is easily written in its place.
        if (text := variable(self.name)) is None:
            raise SourceFailed("its variable is not set; export it where the gateway starts")
        return Value(text_of(os.fsencode(text), "its variable"))


@dataclass(frozen=True)
class File(Source):
    path: Path

    @property
    def local(self) -> bool:
        return True

    @property
    def footprint(self) -> Footprint:
        return Footprint(files=(self.path,))

    async def fetch(self, web: "Web") -> Value:
        import asyncio

        return Value(await asyncio.to_thread(self.text))

    def text(self) -> str:
        """Read the value now, or raise SourceFailed."""
        return text_of(self._read(), "its file")

    def _read(self) -> bytes:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would hold the thread
            try:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise SourceFailed("its file is not a regular one; name one that holds the value")
                return os.read(descriptor, MAX_BYTES + 1)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise SourceFailed(f"its file cannot be read ({error.strerror}); check the path") from None
