"""The secrets that a gateway defines, as policies and sessions meet them. It never holds a value.

What other processes may know of a gateway's secrets: enough to name them and to keep them from cells.

A `serve` leaves this beside its entry in the register, which removes it with the entry.
"""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import secrets_files
from outgate.base.state_dir import StateDir, write_atomically
from outgate.policy.rules import Policy

if TYPE_CHECKING:
    from outgate.secrets.definitions import Definition


_VERSION = 1


class Outline(NamedTuple):
    name: str
    hosts: tuple[str, ...]  # each with its port
    variables: tuple[str, ...]
    files: tuple[str, ...]
    trusted: tuple[str, ...]
    passed: tuple[str, ...]

    @classmethod
    def of(cls, definition: "Definition") -> Self:
        used = [source.footprint for source in definition.source.family()]
        return cls(
            definition.name,
            tuple(map(str, definition.places)),
            tuple(name for each in used for name in each.variables),
            tuple(str(path) for each in used for path in each.files),
            tuple(str(path) for each in used for path in each.trusted),
            tuple(name for each in used for name in each.passed),
        )


class Notice(NamedTuple):
    outlines: tuple[Outline, ...] = ()
    default_env: Mapping[str, str] = {}  # the placeholders of the session `default`
    hidden: tuple[str, ...] = ()  # the gateway's own credentials
    trusted: tuple[str, ...] = ()  # files that it follows

    def write(self, path: Path) -> None:
        content = {"version": _VERSION, **self._asdict()}
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, json.dumps(content).encode())
        except OSError as error:
            raise OutgateError(
                f"{path} cannot be written ({error.strerror}); fix that, or choose another --state-dir."
            ) from error

    @classmethod
    def read(cls, path: Path) -> Self:
        """A gateway without secrets leaves none."""
        try:
            content = json.loads(path.read_bytes())
            if content["version"] != _VERSION:
                raise ValueError
            outlines = (Outline(name, *map(tuple, lists)) for name, *lists in content["outlines"])
            files = (tuple(content[key]) for key in ("hidden", "trusted"))
            return cls(tuple(outlines), dict(content["default_env"]), *files)
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, LookupError, TypeError):
            raise OutgateError(f"{path} cannot be read; restart `outgate serve` with this release.") from None


def notices(state: StateDir) -> list[Notice]:
    """That of each live `serve`, newest first."""
    return [Notice.read(path) for path in secrets_files(state)]


def require_defined(policy: "Policy", names: Iterable[str]) -> None:
    defined = sorted(names)
    if missing := policy.secrets.difference(defined):
        rule = next(rule for rule in policy.rules if rule.secret in missing)
        alike = [name for name in defined if name.lower() == str(rule.secret).lower()]
        fix = f"write {alike[0]}" if alike else "define it under `secrets` in the gateway's config"
        raise OutgateError(f"{rule.place}: the secret {rule.secret} is not defined; {fix}.")


log = logging.getLogger(__name__)


class Catalog:
    def __init__(
        self,
        definitions: "Iterable[Definition]" = (),
        hidden: Iterable[Path] = (),
        trusted: Iterable[Path] = (),
    ) -> None:
        """`hidden` and `trusted` are the gateway's own files, which cells must not read or change."""
        self._files = tuple(map(str, hidden)), tuple(map(str, trusted))
        self._definitions = {each.name: each for each in definitions}
        self._outlines = tuple(map(Outline.of, self._definitions.values()))
        self._notice: Path | None = None

    def check(self, policy: Policy) -> None:
        """Raises OutgateError if it names a secret that is not defined."""
        require_defined(policy, self._definitions)

    def env(self, policy: Policy) -> dict[str, str]:
        """The placeholders of a session with this policy."""
        if not policy.secrets:
            return {}
        from outgate.secrets.placeholders import placeholder_env

        return placeholder_env(policy.secrets, self._definitions)

    def publish(self, path: Path, default: Policy | None) -> None:
        """Leave the notice that `outgate env` and `outgate run` read."""
        if self._outlines or any(self._files):
            self._notice = path
            Notice(self._outlines, self.env(default) if default else {}, *self._files).write(path)

    def republish(self, default: Policy) -> None:
        try:
            if self._notice is not None:
                self.publish(self._notice, default)
        except OutgateError as error:
            log.warning("`outgate env` will print the old policy's placeholders. %s", error)
