"""Where values come from. A source is a frozen description; nothing is read until `fetch`.

No error quotes what a source gave or said, since that may be the value.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    from outgate.secrets.sources.web import Web

MAX_BYTES = 64 << 10


class SourceFailed(Exception):
    """Its text is the cause and the fix, for the operator."""


@dataclass(frozen=True)
class Value:
    """For AWS, `text` is the secret key."""

    text: str = field(repr=False)
    access_key_id: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    lifetime: float | None = None  # seconds from the fetch, if it is known to expire


class Footprint(NamedTuple):
    """What a source uses on this host."""

    variables: tuple[str, ...] = ()  # these and `files` hold secrets
    files: tuple[Path, ...] = ()
    trusted: tuple[Path, ...] = ()  # programs and roots: whoever can change one gets the secret
    passed: tuple[str, ...] = ()  # variables of a command, which may hold secrets or mere settings


class Source(ABC):
    mints: ClassVar[bool] = False  # each fetch creates a credential

    @abstractmethod
    async def fetch(self, web: "Web") -> Value:
        """Raises SourceFailed. The caller limits the time."""

    @property
    def inputs(self) -> "tuple[Source, ...]":
        """The sources of its own credentials."""
        return ()

    @property
    def local(self) -> bool:
        """Whether a fetch only reads this host's variables and files."""
        return False

    @property
    def logins(self) -> "tuple[Source, ...]":
        """The sources of what it authenticates with, at any depth. They are no part of its value."""
        return tuple(each for source in self.inputs for each in (source, *source.logins))

    @property
    def footprint(self) -> Footprint:
        """Without that of its inputs."""
        return Footprint()

    def family(self) -> "Iterator[Source]":
        yield self
        for source in self.inputs:
            yield from source.family()


def text_of(content: bytes, what: str) -> str:
    if len(content) > MAX_BYTES:
        raise SourceFailed(f"{what} is over 64 KiB; it should hold only the value")
    try:
        text = content.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SourceFailed(f"{what} is not text; it should be UTF-8") from None
    if not text:
        raise SourceFailed(f"{what} is empty; it should hold the value")
    return text


def seconds_until(expiry: object) -> float:
    try:
        moment = datetime.fromisoformat(str(expiry))
    except ValueError:
        raise SourceFailed("its source states no valid time of expiry; check the source") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
