"""Reads git's config files, knows which settings are harmless, and merges a cell's into the host's.

No text of a cell's config reaches the host. Its harmless settings are parsed and then written anew, so a
difference between this parser and git's cannot smuggle in another setting.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_ITEM = re.compile(
    r"""\[(?P<section>[\w.-]+)(?:\s+"(?P<subsection>(?:[^"\\\n]|\\.)*)")?\]
      | (?P<key>[a-z][a-z0-9-]*)[ \t]*
        (?:=(?P<value>(?:"(?:[^"\\\n]|\\\r\n|\\[\s\S])*+"|\\\r\n|\\[\s\S]|[^"\\\n\#;])*+))?
      | [\#;].*""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_ESCAPES = {"\n": "", "\r\n": "", "n": "\n", "t": "\t", "b": "\b"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")

_ANY = r"[\s\S]*"
_WORD = r"[\w.:=+-]*"
# `ext::` and any unknown scheme run a helper program, and a leading dash is an option of ssh.
_ADDRESS = r"(?:(?:https?|ssh|git|file)://(?!-)|(?![^/]*::|.*://|-))[^\n]+"
# The values that each key may have, by section. A `.*` stands for a subsection. None of these keys names a
# program, another config or a credential, or rewrites a URL.
_HARMLESS = {
    "core": {
        "repositoryformatversion filemode bare logallrefupdates ignorecase symlinks precomposeunicode "
        "sparsecheckout sparsecheckoutcone autocrlf eol safecrlf quotepath longpaths untrackedcache": _WORD
    },
    "extensions": {"objectformat worktreeconfig partialclone": _WORD, "refstorage": "files|reftable"},
    "index": {"sparse version": _WORD},
    "remote": {"pushdefault": _ADDRESS},
    "remote.*": {
        "url pushurl": _ADDRESS,
        "fetch gh-resolved": _ANY,
        "mirror promisor partialclonefilter tagopt prune": _WORD,
    },
    "branch": {"autosetupmerge autosetuprebase": _WORD},
    "branch.*": {
        "remote pushremote": _ADDRESS,
        "merge description vscode-merge-base gh-merge-base github-pr-owner-number": _ANY,
        "rebase": _WORD,
    },
    "submodule": {"active": _ANY},
    "submodule.*": {
        "url": _ADDRESS,
        "active ignore shallow": _WORD,
        "branch": r"\w[^\n]*",
        "update": "checkout|rebase|merge|none",
    },
    "user": {"name email": r"[^\n]*"},
    "init": {"defaultbranch": r"[\w./-]+"},
    "pull": {"rebase ff": _WORD},
    "push": {"default autosetupremote": _WORD},
    "fetch": {"prune": _WORD},
    "merge": {"ff conflictstyle": _WORD},
    "rebase": {"autostash autosquash": _WORD},
    "rerere": {"enabled": _WORD},
    "gc": {"auto": _WORD},
    "lfs": {"repositoryformatversion": _WORD},
    "lfs.*": {"access locksverify": _WORD},
}
_VALUES = {
    (section, key): values
    for section, table in _HARMLESS.items()
    for keys, values in table.items()
    for key in keys.split()
}

type Section = tuple[str, str | None]  # with its subsection


class Setting(NamedTuple):
    section: Section
    key: str  # in lower case
    value: str | None  # a key alone means true

    @property
    def name(self) -> str:
        return ".".join(part for part in (*self.section, self.key) if part is not None)


class Merged(NamedTuple):
    text: str
    refused: list[str]  # the names of the settings that stay as the host has them


class _Item(NamedTuple):
    """A header, which has no setting, or a setting, and where it is in the text."""

    section: Section
    setting: Setting | None
    spelling: str
    start: int
    end: int


def settings(config: str) -> list[Setting]:
    return [item.setting for item in _items(config) if item.setting]


def is_harmless(setting: Setting) -> bool:
    section, subsection = setting.section
    values = _VALUES.get((section if subsection is None else f"{section}.*", setting.key))
    return values is not None and bool(re.fullmatch(values, setting.value or ""))


def merge(
    host: str,
    cell: str,
    accepts: Callable[[Setting], bool] = is_harmless,
    base: str | None = None,
    allows: Callable[[list[Setting], list[Setting]], bool] = lambda old, new: True,
) -> Merged:
    """Return the host's config with each key that the cell changed since `base`, if `accepts` allows it.

    Both the key's old values and its new ones must be accepted, so the cell cannot remove a safeguard either.
    The base is the host's config unless it is given. A key that both sides changed stays as the host has it.
    `allows` is asked about the step from a key's old values to its new ones.
    """
    ours, theirs = _by_key(host), _by_key(cell)
    before = ours if base is None else _by_key(base)
    spellings = {(item.section, item.spelling.lower()): item.spelling for item in _items(cell)}
    changed, refused = {}, []
    for key in theirs | before:
        new, old = theirs.get(key, []), ours.get(key, [])
        if new in (before.get(key, []), old):
            continue
        if (
            old == before.get(key, [])
            and allows(old, new)
            and all(_can_be_written(each) and accepts(each) for each in (*old, *new))
        ):
            changed[key] = [_line(each, spellings[key]) for each in new]
        else:
            refused.append((new or old)[0].name)
    text = _edit(host, changed)
    wanted = {
        key: values for key in ours | theirs if (values := (theirs if key in changed else ours).get(key))
    }
    # A host's file that ends within a value would take the added lines for a part of that value.
    if _by_key(text) != wanted:
        return Merged(host, [*refused, *(Setting(*key, None).name for key in changed)])
    return Merged(text, refused)


def _edit(config: str, changed: dict[tuple[Section, str], list[str]]) -> str:
    """Replace the lines of each changed key as git would: in place, or else at the end of their section."""
    items = list(_items(config))
    present = {(item.section, item.setting.key) for item in items if item.setting}
    added: dict[Section, str] = {}
    for key, lines in changed.items():
        if key not in present:
            added[key[0]] = added.get(key[0], "") + "".join(lines)
    last = {item.section: item for item in items}
    emptied = {section for (section, _), lines in changed.items() if not lines} - added.keys()
    emptied -= {key[0] for key in present if changed.get(key, True)}
    waiting, pieces, done = dict(changed), [], 0
    for item in items:
        pieces.append(config[done : item.start])
        done, text = item.end, config[item.start : item.end]
        if item.setting and (key := (item.section, item.setting.key)) in changed:
            text = "".join(waiting.pop(key, []))
        elif item.section in emptied:
            text = ""
        if item is last[item.section] and item.section in added:
            text = _ended(text) + added.pop(item.section)
        pieces.append(text)
    text = "".join(pieces) + config[done:]
    return _ended(text) + "".join(_header(each) + added[each] for each in added) if added else text


def _items(config: str) -> Iterator[_Item]:
    section: Section = ("", None)
    for found in _ITEM.finditer(config):
        start, end, setting = found.start(), found.end(), None
        while start and config[start - 1] in " \t":
            start -= 1
        end += config.startswith("\n", end)
        if found["section"]:
            subsection = found["subsection"] and re.sub(r"\\(.)", r"\1", found["subsection"])
            section = found["section"].lower(), subsection
        elif found["key"]:
            value = found["value"] and re.sub(r'\\(\r\n|[\s\S])|"', _unescaped, found["value"].strip(" \t\r"))
            setting = Setting(section, found["key"].lower(), value)
        else:
            continue
        yield _Item(section, setting, found["key"] or "", start, end)


def _unescaped(found: re.Match[str]) -> str:
    return _ESCAPES.get(found[1], found[1] or "")


def _by_key(config: str) -> dict[tuple[Section, str], list[Setting]]:
    found: dict[tuple[Section, str], list[Setting]] = {}
    for setting in settings(config):
        found.setdefault((setting.section, setting.key), []).append(setting)
    return found


def _can_be_written(setting: Setting) -> bool:
    return not _CONTROL.search(setting.name + (setting.value or ""))


def _header(section: Section) -> str:
    name, subsection = section
    return f"[{name}]\n" if subsection is None else f'[{name} "{_escaped(subsection)}"]\n'


def _line(setting: Setting, spelling: str) -> str:
    if setting.value is None:
        return f"\t{spelling}\n"
    value = _escaped(setting.value).replace("\n", r"\n").replace("\t", r"\t")
    quote = '"' if re.search(r"^ | $|[#;]", value) else ""
    return f"\t{spelling} = {quote}{value}{quote}\n"


def _escaped(text: str) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", text)


def _ended(text: str) -> str:
    return text if not text or text.endswith("\n") else f"{text}\n"
