"""Works out a run's secrets: which exist, which rules they add, and what the cell must not be given."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from outgate.base.errors import OutgateError
from outgate.runtime.network.policy import Granted
from outgate.secrets.catalog import SecretSummary
from outgate.secrets.definitions import AllowedHost, Definition
from outgate.secrets.placeholders import MARKER
from outgate.secrets.shorthand import SecretFlag, merged
from outgate.secrets.sources.errors import SourceFailed
from outgate.secrets.sources.local import File, Variable

if TYPE_CHECKING:
    from outgate.policy.compiled import Policy

_SHORTEST = 8  # a shorter value is never used, and would be found everywhere


class RunSecrets(NamedTuple):
    defined: dict[str, SecretSummary]  # by the gateway that the cell will use
    others: tuple[SecretSummary, ...]  # of the config and running gateways that it will not
    own: tuple[SecretFlag, ...]  # those that its own gateway must define
    granted: tuple[Granted, ...]
    definitions: tuple[Definition, ...]  # of its own gateway

    @classmethod
    def gather(
        cls,
        flags: Sequence[SecretFlag],
        configured: Sequence[Definition],
        running: Sequence[Sequence[SecretSummary]],
        *,
        attach: bool,
    ) -> "RunSecrets":
        """Collect the run's secrets. `running` holds the secrets of each `serve`, newest first."""
        in_config = tuple(map(SecretSummary.of, configured))
        defined = {each.name: each for each in (next(iter(running), ()) if attach else in_config)}
        own, granted = [], []
        for flag in merged(flags):
            if flag.name in defined:
                _check_against(flag, defined[flag.name])
            elif attach:
                raise OutgateError(
                    f"The running gateway does not define the secret {flag.name}; "
                    "add it to `secrets` in the config of `outgate serve`, or leave out --gateway."
                )
            elif not flag.hosts:  # not named, as `--secret $TOKEN` arrives here
                raise OutgateError(
                    "--secret names no host, and no secret of the config; write NAME=api.example.com."
                )
            else:
                own.append(flag)
                defined[flag.name] = SecretSummary.of(flag.definition())
            granted.append(
                Granted(
                    flag.name,
                    flag.hosts or defined[flag.name].hosts,
                    flag.credentials,
                )
            )
        others = (*in_config, *(each for outlines in running for each in outlines))
        definitions = () if attach else (*configured, *(flag.definition() for flag in own))
        return cls(defined, others, tuple(own), tuple(granted), definitions)

    @property
    def files(self) -> list[Path]:
        return [Path(path) for each in self._all() for path in each.files]

    @property
    def trusted(self) -> list[Path]:
        return [Path(path) for each in self._all() for path in each.trusted]

    def require_variables(self, policy: "Policy") -> None:
        """Refuse a secret whose environment variable is unset, since it cannot be set later."""
        for definition in (each for each in self.definitions if each.name in policy.secrets):
            for source in definition.source.family():
                if isinstance(source, Variable) and not os.environ.get(source.name, "").strip():
                    raise OutgateError(
                        f"The variable of the secret {definition.name} is not set; "
                        "export it, and under sudo add --preserve-env."
                    )

    def refuse_passing(self, env: Sequence[str], command: Sequence[str], labels: Sequence[str]) -> None:
        """Refuse arguments that would leak a secret to the cell or the journal.

        `env` holds the `--env` flags.
        """
        given = [os.environ.get(text, "") if "=" not in text else text for text in env]
        for outline in self._all():
            for name in {outline.name, *outline.variables, *outline.passed}.intersection(env):
                if name != outline.name or name in outline.variables or outline.name in self.defined:
                    raise OutgateError(
                        f"--env {name} would hand the cell the secret {outline.name}; "
                        "leave it out, as the gateway adds the secret to requests."
                    )
            for value in self._values(outline):
                # A run's first events are written before its gateway has read the values to redact.
                if any(value in label for label in labels):
                    raise OutgateError(f"--label holds the value of the secret {outline.name}; leave it out.")
                for where, texts in (("--env", given), ("The command", command)):
                    if any(value in text for text in texts):
                        raise OutgateError(
                            f"{where} holds the value of the secret {outline.name}; "
                            "leave it out, or use single quotes so that the cell's shell expands it."
                        )

    def _values(self, outline: SecretSummary) -> list[str]:
        """Return the secret's values that this process can see."""
        found = [os.environ.get(name, "").strip() for name in outline.variables]
        for path in outline.files:
            with suppress(SourceFailed):  # the gateway reports that, if it cannot read the file either
                found.append(File(Path(path)).text())
        return [value for value in found if len(value) >= _SHORTEST and MARKER not in value]

    def _all(self) -> tuple[SecretSummary, ...]:
        return (*self.defined.values(), *self.others)


def _check_against(flag: SecretFlag, outline: SecretSummary) -> None:
    if flag.defines:
        raise OutgateError(
            f"The gateway's config defines the secret {flag.name}, so --secret cannot set its header, "
            "basic or env; leave those out, or use another name."
        )
    places = [AllowedHost.parse(text) for text in outline.hosts]
    for host in flag.hosts:
        if not any(place.holds(AllowedHost.parse(host)) for place in places):
            raise OutgateError(
                f"The gateway's config does not let the secret {flag.name} go to {host}; add it to `hosts`."
            )
