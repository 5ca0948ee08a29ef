"""Guesses a registry's protocol from the shape of a path. A wrong guess gives a preset that only reads."""

import re

from outgate.authoring.learning.paths import plain

_MAX_PATH = 512
_AT = r"(?P<prefix>(?:/[^/]+)*?)"
# A shape without a prefix stands for the whole host.
_SHAPES = {
    "git": (rf"{_AT}/(?:info/refs|git-upload-pack)",),
    "pypi": (
        rf"{_AT}/\+?simple/[\w.-]+/",
        r".*\.whl(?:\.metadata)?",
        r".*/packages/.*-\d[^/]*\.(?:tar\.gz|zip)(?:\.metadata)?",
    ),
    "npm": (
        rf"{_AT}/-/npm/v1/security/.*",
        rf"{_AT}/@[\w.-]+%2[fF][\w.-]+",
        rf"{_AT}(?:/@[\w.-]+)?/(?P<name>[\w.-]+)/-/(?:@[\w.-]+/)?(?P=name)-\d[^/]*\.tgz",
    ),
    "cargo": (
        rf"{_AT}/(?P<one>[\w-]{{2}})/(?P<two>[\w-]{{2}})/(?P=one)(?P=two)[a-z0-9_-]*(?<![0-9a-f]{{16}})",
        rf"{_AT}/3/(?P<one>[a-z])/(?P=one)[\w-]{{2}}",
        rf"{_AT}/[\w-]+/\d+\.\d+\.\d+[^/]*/download",
        rf"{_AT}(?:/[\w-]+)?/[^/]+\.crate",
    ),
    "go": (r".*/@v/[^/]+", r".*/@latest", r"/lookup/.+@v\d.*", r"/tile/8/.+"),
    "maven": (
        r".*/maven-metadata\.xml(?:\.\w+)?",
        r".*/(?P<name>[^/]+)/\d[^/]*/(?P=name)-\d[^/]*\.(?:pom|jar|module|aar)(?:\.\w+)?",
    ),
    "apt": (r".*/InRelease", r".*/dists/.+/(?:Release|Packages)[^/]*", r".*/pool/.+\.u?deb"),
    "conda": (r".*/(?:current_)?repodata(?:\.json[^/]*|_shards[^/]*|\.jlap)", r".*\.conda"),
}
_COMPILED = [(preset, re.compile(shape, re.ASCII)) for preset, shapes in _SHAPES.items() for shape in shapes]


def recognise(path: str) -> tuple[str, str] | None:
    """Return the preset that the path suggests, and the path prefix of its registry."""
    for preset, shape in _COMPILED if len(path) <= _MAX_PATH else ():
        if found := shape.fullmatch(path):
            prefix = found.groupdict().get("prefix", "")
            return (preset, prefix) if not prefix or (plain(prefix) and "@" not in prefix) else None
    return None
