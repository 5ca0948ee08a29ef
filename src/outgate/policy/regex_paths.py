"""Detects path patterns that were written as regular expressions, and finds the globs that were meant.

As a glob, `/admin/.*` matches only dotfiles, so a rule that denies it would let `/admin/x` through.
"""

import re

LITERAL_DOT = "[.]"  # how a pattern spells a dot that `*` follows

_MAX_GLOBS = 16
_MAX_GROUPS = 64
_EVERYTHING = ("/**",)
_REPEAT = r"(?:[*+?]|\{[\d,]{1,12}\})"
_ANY_TEXT = r"(?<!\*)(?<!\*\*/)\.\*|\.\+"  # alone, `*.*` and `**/.*` are globs
_ANY_EXTENSION = re.compile(r"(?<=\w)\.\*")
_SIGN = re.compile(rf"{_ANY_TEXT}|\[[^\[\]]+\]|[|^]|\){_REPEAT}|\\[./dw-]|\$\Z")
_GROUP = re.compile(rf"\((?:\?:)?([^()]*)\)({_REPEAT})?")
_DOT = "\0"  # holds the place of a literal dot, so that it is not taken for a wildcard
# In order. Each replacement matches all that the expression does.
_REWRITES = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\\.|\[\.\]", _DOT),
        (r"\.[*+]\??", "**"),
        (r"\(\?i\)|\A\^|\$\Z", ""),
        (rf"\[\^/\]{_REPEAT}?|\[[^\[\]/^]+\]{_REPEAT}?|\\[dw]{_REPEAT}?", "*"),
        (rf"\[[^\[\]]+\]{_REPEAT}?|\\[A-Za-z]{_REPEAT}?", "**"),
        (r"\\", ""),
        (r"/\?(?=[|)]|\Z)", ""),  # rules that deny or bind ignore a final slash
        (r"/[?+]", "**"),
        (r"[^()*](?:[?+]|\{[\d,]{1,12}\})", "*"),
    )
)


def reads_as_regex(pattern: str) -> bool:
    """Return whether a path pattern was probably written as a regular expression."""
    if "**" in pattern:  # its author knows globs, so `/**/.env.*` is one
        pattern = _ANY_EXTENSION.sub("_", pattern)
    return _SIGN.search(pattern.replace(LITERAL_DOT, "_")) is not None


def globs_for(regex: str) -> tuple[str, ...]:
    """Return globs that match at least what the expression does.

    A complex one gives the glob for every path.
    """
    for pattern, replacement in _REWRITES:
        regex = pattern.sub(replacement, regex)
    if regex.count("(") > _MAX_GROUPS:
        return _EVERYTHING
    waiting = [regex]
    globs: list[str] = []
    while waiting:
        if len(waiting) + len(globs) > _MAX_GLOBS:
            return _EVERYTHING
        text = waiting.pop()
        if group := _GROUP.search(text):
            choices = group[1].split("|") + [""] * (group[2] == "?") if group[2] in (None, "?") else ["**"]
            waiting += (text[: group.start()] + choice + text[group.end() :] for choice in choices)
        elif "|" in text:
            waiting += text.split("|")
        else:
            globs.append(_tidied(text))
    return tuple(sorted(set(globs)))


def _tidied(glob: str) -> str:
    glob = glob.removeprefix("^").removesuffix("$")
    glob = re.sub(r"\*{3,}", "**", glob if glob.startswith("/") else f"/**{glob}")
    return glob.replace(f"{_DOT}*", f"{LITERAL_DOT}*").replace(_DOT, ".")
