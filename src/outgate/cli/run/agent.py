"""Works out what `--agent` adds to a run: the program, a key or a login, rules, variables and files."""

import os
import shlex
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from outgate.base.errors import OutgateError
from outgate.cli.run.flags import Flags
from outgate.runtime import homes
from outgate.runtime.agents.installation import Installation, find
from outgate.runtime.agents.profiles import Key, Profile, Setup, load_profile
from outgate.runtime.files.host_programs import real
from outgate.runtime.spec import Files
from outgate.secrets.shorthand import SecretFlag

_NEED_NO_ACCOUNT = {"--help", "-h", "--version", "-V", "-v"}


class AgentRun(NamedTuple):
    command: tuple[str, ...]
    installation: Installation
    setup: Setup
    secrets: tuple[SecretFlag, ...]  # with those of `--secret`
    sources: tuple[Path, ...]

    def added_to(self, files: Files) -> Files:
        sources = (each for path in self.sources for each in (path.absolute(), real(path)))
        return files._replace(
            read_only=(*files.read_only, *self.installation.read_only),
            protected=(*files.protected, *sources),
            links={**files.links, **self.installation.links},
            written={name: text.encode() for name, text in self.setup.files.items()},
        )


def prepare(name: str, flags: Flags, home: Path | None, defined: Collection[str]) -> AgentRun:
    """Prepare an agent's run. `defined` names the gateway's secrets. A key wins over a stored login."""
    profile, arguments, attach = load_profile(name), flags.command, flags.attach
    shared = [real(each.expanduser()) for each in filter(None, (flags.workspace, *flags.rw))]
    installation = find(profile, shared)
    login, setup = profile.login, profile.setup
    secret_flags = [SecretFlag.parse(each) if isinstance(each, str) else each for each in flags.secrets]
    given = {secret_flag.name: secret_flag for secret_flag in secret_flags}
    keys = [
        (key, secret_flag)
        for key in profile.keys
        if (secret_flag := given.get(key.secret) or _secret_flag(key, defined, attach))
    ]
    if login and tuple(arguments[:1]) == login.command[:1]:
        if home is None:
            raise OutgateError("A login is kept in a home, and this run has none; add --home NAME.")
        setup = login.setup.plus(setup)
    elif keys:
        key, secret_flag = keys[0]
        setup = key.setup.plus(setup)
        secret_flags.append(secret_flag)
    elif login and home and homes.holds(home, PurePosixPath(login.stored[2:])):
        setup = login.setup.plus(setup)
    elif (profile.keys or login) and _NEED_NO_ACCOUNT.isdisjoint(arguments):
        raise _no_account(profile, home, attach)
    command = (installation.command, *setup.args, *arguments)
    return AgentRun(command, installation, setup, tuple(secret_flags), profile.sources)


def _secret_flag(key: Key, defined: Collection[str], attach: bool) -> SecretFlag | None:
    if key.secret in defined:
        return SecretFlag(key.secret)
    variable = next((each for each in key.variables if os.environ.get(each, "").strip()), None)
    return SecretFlag(key.secret, key.hosts, key.header, env=variable) if variable and not attach else None


def _no_account(profile: Profile, home: Path | None, attach: bool) -> OutgateError:
    fixes = []
    if names := " or ".join(key.secret for key in profile.keys):
        sudo = " (and give sudo --preserve-env)" if "SUDO_USER" in os.environ else ""
        fixes.append(
            f"define {names} in the config of `outgate serve`" if attach else f"export {names}{sudo}"
        )
    if profile.login:
        flags = ["--agent", profile.name, "--home", home.name if home else "work"]
        fixes.append(f"log in with `outgate run {shlex.join([*flags, '--', *profile.login.command])}`")
        fixes[-1] += "" if home else " and give that --home from then on"
    what = profile.summary or profile.program
    return OutgateError(f"{what} has no key and no stored login; {', or '.join(fixes)}.")
