"""Where Debian's packages come from: the host's own apt sources, or flags.

Of a host's source only the address, the suite and the keyring are kept, so `trusted=yes` has no effect.
"""

import platform
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outgate.base.errors import OutgateError
from outgate.runtime.vm.image.programs import call

_DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_ALIASES = ("stable", "oldstable", "oldoldstable", "testing", "unstable", "sid")
_LINE = re.compile(r"\s*deb\s+(?:\[(.*?)\]\s*)?(\S+)\s+(\S+)\s+(.*)")


class Source(NamedTuple):
    address: str
    suite: str
    keyring: str  # empty for the keys that the host's apt trusts

    def __str__(self) -> str:
        signed = f"Signed-By: {self.keyring}\n" if self.keyring else ""
        return f"Types: deb\nURIs: {self.address}\nSuites: {self.suite}\nComponents: main\n{signed}"


def choose_sources(mirror: str | None, suite: str | None, keyring: Path | None) -> list[Source]:
    if suite is not None and not re.fullmatch(r"[a-z][a-z0-9.]*", suite):
        raise OutgateError("--suite is not the name of a Debian release; write one such as bookworm.")
    if mirror is not None and not re.fullmatch(r"[a-z0-9+]+:/[!-~]*", mirror):
        raise OutgateError("--mirror is not a URL; write one such as https://mirror.example.com/debian.")
    if keyring and not (keyring.is_file() and re.fullmatch(r"[^\s,]+", str(keyring.absolute()))):
        raise OutgateError("--keyring is not a file, or has a space or comma in its path; name a .gpg file.")
    own = _codename()
    if mirror:
        if not (suite := suite or own):
            raise OutgateError("This host is not Debian, so --mirror needs --suite too, such as bookworm.")
        found = [Source(mirror, suite, str(_DEBIAN_KEYRING) if _DEBIAN_KEYRING.exists() else "")]
    else:
        found = [
            source._replace(suite=(suite or release) + dash + pocket)
            for source in _host_sources()
            for release, dash, pocket in [source.suite.partition("-")]
            if own and release in (own, *_ALIASES) and pocket in ("", "updates", "security")
            if keyring or _is_debian(source, release == own)
        ]
    if not found:
        raise OutgateError(
            "This host's apt sources name no Debian mirror; give --mirror URL and --suite NAME, "
            "and --keyring FILE unless debian-archive-keyring is installed."
        )
    found = [source._replace(keyring=str(keyring.absolute())) if keyring else source for source in found]
    return list({source[:2]: source for source in found}.values())


def _is_debian(source: Source, by_codename: bool) -> bool:
    """Whether a source is Debian's own. Vendors use Debian's suite names too, but with their own keys."""
    if source.keyring:
        return "debian-archive" in source.keyring
    return by_codename or source.address.rstrip("/").endswith(("/debian", "/debian-security"))


def _codename() -> str | None:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    return release.get("VERSION_CODENAME") if release["ID"] == "debian" else None


def _host_sources() -> Iterator[Source]:
    asked = ("list", "Dir::Etc::SourceList/f", "parts", "Dir::Etc::SourceParts/d")
    answer = call("apt-config", "shell", *asked, failure="apt's settings are broken ({}); fix them.")
    places = dict(word.split("=", 1) for word in shlex.split(answer))
    for file in (Path(places["list"]), *sorted(Path(places["parts"]).glob("*"))):
        if file.suffix in (".list", ".sources"):
            try:
                text = file.read_text(errors="replace")
            except OSError:  # absent, or closed to this user because it holds a password
                continue
            yield from (_lines if file.suffix == ".list" else _stanzas)(text)


def _lines(text: str) -> Iterator[Source]:
    for line in text.splitlines():
        if (match := _LINE.match(line.partition("#")[0])) and "main" in match[4].split():
            keyring = re.search(r"signed-by=(\S+)", match[1] or "")
            yield Source(match[2], match[3], keyring[1] if keyring else "")


def _stanzas(text: str) -> Iterator[Source]:
    for stanza in re.split(r"\n\s*\n", re.sub(r"(?m)^#.*\n?", "", text)):
        pairs = re.findall(r"(?m)^([\w-]+):(.*(?:\n[ \t].*)*)", stanza)
        fields = {name.lower(): value.split() for name, value in pairs}
        enabled = "".join(fields.get("enabled", ())).lower() not in ("no", "false")
        keyring = " ".join(fields.get("signed-by", ()))
        if enabled and "deb" in fields.get("types", ()) and "main" in fields.get("components", ()):
            for address in fields.get("uris", ()):
                yield from (Source(address, suite, keyring) for suite in fields.get("suites", ()))
