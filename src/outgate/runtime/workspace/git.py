"""Works out what git on the host would trust: repositories, and the files that their configs name.

Git itself is never run for this, because a cell may have written the files.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

_LONGEST_FILE = 1 << 20
_ITEM = re.compile(
    r"""\[(?P<section>[\w.-]+)(?:\s+"(?:[^"\\\n]|\\.)*")?\]
      | (?P<key>[a-z][a-z0-9-]*)[ \t]*=(?P<value>(?:"(?:[^"\\\n]|\\[\s\S])*"|\\[\s\S]|[^"\\\n\#;])*)
      | [\#;].*""",
    re.IGNORECASE | re.VERBOSE,
)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
_HEADER = re.compile(r'\[([a-z]+)( "[\w./@+-]+")?\]', re.ASCII)
_SETTING = re.compile(r"\t([A-Za-z]+) = ([^\\\x00-\x1f]*)")
_ADDRESS = re.compile(r"(?!.*::)[\w/.][\w/.:@~+%-]*", re.ASCII)  # `ext::` runs a command
# These are the keys that init, clone, worktree and submodule write. None names a program or another config.
_HARMLESS = {
    "core": "repositoryformatversion filemode bare logallrefupdates ignorecase symlinks sparsecheckout "
    "sparsecheckoutcone precomposeunicode autocrlf",
    "extensions": "objectformat refstorage worktreeconfig",
    "remote": "url pushurl fetch mirror promisor partialclonefilter tagopt",
    "branch": "remote merge rebase",
    "submodule": "url active",
    "user": "name email",
}


def is_git_directory(names: Collection[str]) -> bool:
    """Whether git would take a directory with these entries for a repository, whatever its name."""
    return "HEAD" in names and ("commondir" in names or ("objects" in names and "refs" in names))


def read(path: Path | str, directory: int | None = None) -> str:
    """Return the start of a regular file, or an empty string. A name in `directory` must not be a link."""
    flags = os.O_RDONLY | os.O_NONBLOCK | (0 if directory is None else os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.stat(path, dir_fd=directory).st_mode):
            return ""
        with open(os.open(path, flags, dir_fd=directory), "rb") as file:
            return os.fsdecode(file.read(_LONGEST_FILE) or b"").replace("\0", "\n")
    except OSError:
        return ""


def pointed_at(file: Path, prefix: str = "") -> Path | None:
    """The directory that a `.git` file or a `commondir` names."""
    text = read(file).rstrip("\r\n")
    return file.parent / text.removeprefix(prefix) if text and text.startswith(prefix) else None


def user_configs() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    named = filter(None, map(os.environ.get, ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")))
    xdg = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    return [Path("/etc/gitconfig"), home / ".gitconfig", xdg / "git/config", *map(Path.cwd().joinpath, named)]


def with_includes(configs: Collection[Path]) -> tuple[list[Path], list[Path]]:
    """Return these configs with their includes, and each `core.hooksPath`, which may be relative."""
    files, hooks, seen = list(configs), [], set()
    for file in files:
        if (real := os.path.realpath(file)) in seen:
            continue
        seen.add(real)
        for name, value in _settings(read(file)):
            if name in ("include.path", "includeif.path"):
                files.append(file.parent / os.path.expanduser(value))
            elif name == "core.hookspath":
                hooks.append(Path(os.path.expanduser(value)))
    return files, hooks


def harmless_part(config: str, directory: Path, workspace: Path) -> str:
    """Return only the lines of a config that are plainly harmless and written as git writes them."""
    kept, section = [], ""
    for line in config.split("\n"):
        if header := _HEADER.fullmatch(line):
            section = header[1]
            kept.append(line)
        elif (setting := _SETTING.fullmatch(line)) and _is_harmless(
            section, setting[1], setting[2], directory, workspace
        ):
            kept.append(line)
    return "".join(f"{line}\n" for line in kept)


def _is_harmless(section: str, key: str, value: str, directory: Path, workspace: Path) -> bool:
    key = key.lower()
    if (section, key) == (
        "core",
        "worktree",
    ):  # a submodule's; elsewhere, a checkout would overwrite the host
        return bool(_ADDRESS.fullmatch(value)) and Path(os.path.realpath(directory / value)).is_relative_to(
            workspace
        )
    if key in ("url", "pushurl", "remote") and not _ADDRESS.fullmatch(value):
        return False
    return key in _HARMLESS.get(section, "").split()


def _settings(config: str) -> Iterator[tuple[str, str]]:
    section = ""
    for item in _ITEM.finditer(config.replace("\r\n", "\n")):
        if item["section"]:
            section = item["section"]
        elif item["key"] and (value := item["value"].strip()):
            plain = re.sub(r'\\([\s\S])|"', lambda found: _ESCAPES.get(found[1], found[1] or ""), value)
            yield f"{section}.{item['key']}".lower(), plain
