"""Gets Debian packages through an apt with private state. It needs no root and leaves the host's alone.

apt reads the host's settings, so proxies and passwords work. No other part of the build sees them.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from outgate.base.errors import OutgateError
from outgate.runtime.vm.image.programs import call
from outgate.runtime.vm.image.sources import Source

_CLEARED = ("APT::Update", "APT::Architectures", "APT::Default-Release", "APT::Install", "DPkg")
_SETTINGS = {
    "Acquire::AllowDowngradeToInsecureRepositories": "false",
    "Acquire::AllowInsecureRepositories": "false",
    "Acquire::AllowWeakRepositories": "false",
    "Acquire::GzipIndexes": "false",
    "Acquire::IndexTargets::deb::Contents-deb::DefaultEnabled": "false",
    "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled": "false",
    "Acquire::Languages": "none",
    "Acquire::Retries": "3",
    "APT::Architecture": "amd64",
    "APT::Architectures::": "amd64",
    "APT::Cmd::Pattern-Only": "true",
    "APT::Get::AllowUnauthenticated": "false",
    "APT::Install-Recommends": "false",
    "APT::Install-Suggests": "false",
    "APT::Update::Error-Mode": "any",
    "Debug::NoLocking": "true",  # the cache's lock covers this directory
}
_PLACES = {
    "Dir::Cache": "",
    "Dir::Cache::archives": "archives",
    "Dir::Cache::pkgcache": "packages.bin",
    "Dir::Cache::srcpkgcache": "sources.bin",
    "Dir::Etc::Preferences": "empty/none",
    "Dir::Etc::PreferencesParts": "empty",
    "Dir::Etc::SourceList": "debian.sources",
    "Dir::Etc::SourceParts": "empty",
    "Dir::Log": "",
    "Dir::State": "",
    "Dir::State::lists": "lists",
    "Dir::State::status": "status",
}


class Package(NamedTuple):
    name: str
    version: str


class Apt:
    def __init__(self, directory: Path, sources: Sequence[Source]) -> None:
        if '"' in str(directory) or not str(directory).isprintable():
            raise OutgateError("apt cannot work in a directory with a quote in its path; change --state-dir.")
        self._directory = directory
        for name in ("archives/partial", "lists/partial", "empty"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        settings = _SETTINGS | {name: str(directory / place) for name, place in _PLACES.items()}
        lines = [f"#clear {name};\n" for name in _CLEARED]
        lines += [f'{name} "{value}";\n' for name, value in settings.items()]
        (directory / "apt.conf").write_text("".join(lines))
        if not self.has_lists:  # apt indexes everything again if these files look new
            (directory / "debian.sources").write_text("\n".join(map(str, sources)))
            (directory / "status").touch()

    @property
    def has_lists(self) -> bool:
        return (self._directory / "updated").exists()

    def update(self) -> None:
        fix = "check the network, or --mirror, --suite and --keyring"
        self._get("update", failure=f"apt could not get a signed list of packages ({{}}); {fix}.")
        (self._directory / "updated").touch()

    def resolve(self, wanted: Iterable[str]) -> list[Package]:
        """Return every package that an empty system would have to install."""
        failure = "apt cannot install these packages ({}); check their names, or try --refresh."
        lines = self._get("--print-uris", "install", *wanted, failure=failure).splitlines()
        files = (line.split()[1].split("_") for line in lines if line.startswith("'"))
        return sorted(Package(unquote(name), unquote(version)) for name, version, *_ in files)

    def download(self, packages: Iterable[Package], directory: Path) -> list[Path]:
        """Download the packages. apt checks each file against the signed list."""
        directory.mkdir(exist_ok=True)
        failure = "apt could not download a package ({}); if the mirror has moved on, add --refresh."
        self._get("download", *map("=".join, packages), failure=failure, cwd=directory)
        return sorted(directory.glob("*.deb"))

    def unpack(self, packages: Iterable[Package], scratch: Path) -> Path:
        """Returns a tree of the packages' files. None of their scripts runs."""
        for file in self.download(packages, scratch / "debs"):
            call("dpkg-deb", "-x", file, scratch / "tree", failure="A package cannot be unpacked ({}).")
        return scratch / "tree"

    def _get(self, *words: str, failure: str, cwd: Path | None = None) -> str:
        return call("apt-get", "-qq", "-c", self._directory / "apt.conf", *words, failure=failure, cwd=cwd)
