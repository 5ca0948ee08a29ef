"""The form in which each provider's module describes its API to `scanning`.

Keys are compared in their folded form, because Google's servers read `fileUri` and `file_uri` alike and
servers in Go ignore case. A table names a member as `key`, as `parent.key`, or, in a content block, as
`type:key`. The parent of the request's own members is empty, so `.agent` is only the outermost `agent`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

type Members = Mapping[str, object]  # of one JSON object, by folded key


def folded(key: str) -> str:
    return key.upper().casefold().replace("_", "").replace("-", "")


def keys(names: str) -> frozenset[str]:
    return frozenset(map(folded, names.split()))


def by_key(tools: Mapping[str, str]) -> dict[str, str]:
    """Turns each tool's list of members into the tool for each member."""
    return {key: tool for tool, names in tools.items() for key in keys(names)}


@dataclass(frozen=True, slots=True)
class Api:
    provider_tools: Callable[[Members], Iterable[str]]  # of one entry of `tools`; none if the client runs it
    error: Callable[[int, str, str], dict[str, object]]  # the body for a status, a reason and a message
    settings: Mapping[str, str]  # members that turn on a provider tool, with its name
    routes: Mapping[str, str]  # path segments that together lead to a provider tool, with its name
    inert: frozenset[str]  # members in which the provider acts on nothing, such as a tool call's arguments
    uploads: re.Pattern[str]  # paths that only store a file, whose bodies are not read
    free_form: frozenset[str] = frozenset()  # members with the client's own data, and perhaps media in it
    maybe_urls: frozenset[str] = frozenset()  # members that hold either a URL or something else
    models: Mapping[str, re.Pattern[str]] = field(default_factory=dict)  # by the tool that is built into them
    own_files: re.Pattern[str] | None = None  # URLs of uploaded files, which the provider does not fetch
    overriding_query: re.Pattern[str] | None = None  # finds a parameter that adds to the body or replaces it
