"""Reading the keys that give traffic duties: `secret`, `tools`, `push`, `api`, and the terms of approval."""

import re
from enum import StrEnum

from outgate.policy.duties import MALFORMED_REF, Asking, Credentials, PushRule, ToolRule, Unlisted
from outgate.policy.rubric import MAX_SCORE
from outgate.units import parse_count, parse_duration
from outgate.yamlfile import Node
from outgate.yamltext import shown

MAX_TIMEOUT = 86400

_SECRET_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_TOOL_NAME = re.compile(r"[^\s,?\[\]{}|^$\\]{1,256}")


class _NewRepository(StrEnum):
    ALLOW = "allow"
    ASK = "ask"


def read_secret(node: Node) -> str:
    # The error quotes nothing: what stands here by mistake may be the secret itself.
    if not isinstance(node.value, str) or not _SECRET_NAME.fullmatch(name := node.value.strip()):
        raise node.error(
            "`secret` takes one name, of letters, digits and _, like GITHUB_TOKEN; define its source "
            "under `secrets` in the gateway's config"
        )
    return name


def read_approval(node: Node) -> bool:
    if not isinstance(node.value, str) or node.value.strip().lower() != "always":
        raise node.error("`approval` has one value here; write `approval: always`, or remove the key")
    return True


def read_credentials(node: Node) -> Credentials:
    # The error quotes nothing: what stands here by mistake may be a credential.
    if not isinstance(node.value, str) or (word := node.value.strip().lower()) not in Credentials:
        raise node.error(
            "`credentials` has two values; write `credentials: injected-only` or `credentials: any`"
        )
    return Credentials(word)


def read_forward_headers(node: Node) -> frozenset[str]:
    names = set()
    for item in _listed(node, "forward_headers"):
        name = item.text("an entry of `forward_headers`")
        if not _HEADER_NAME.fullmatch(name):
            raise item.error(
                f"`forward_headers` cannot take {shown(name)}: it is not one header's name, and there are no "
                "wildcards; write a list like [X-Forwarded-For, X-Forwarded-Proto]"
            )
        names.add(name.lower())
    return frozenset(names)


def read_provider_tools(node: Node) -> tuple[str, ...]:
    names = {_tool_name(item, "provider_tools", "web_search") for item in _listed(node, "provider_tools")}
    return tuple(sorted(names))


def _tool_name(node: Node, key: str, example: str) -> str:
    name = node.text("a tool's name")
    if not _TOOL_NAME.fullmatch(name) or not name.isprintable():
        raise node.error(
            f"`{key}` cannot take {shown(name)}: a name has no spaces or commas, and its only wildcard "
            f"is *; write a list like [{example}]"
        )
    return name


def read_tools(node: Node) -> ToolRule:
    names, asking = set(), set()
    for item in _listed(node, "tools"):
        fields = {"name": item}
        if isinstance(item.value, dict):
            fields = item.fields("a tool", ("name", "approval"))
        if "name" not in fields:
            raise item.error("the tool has no `name`; write it as {name: delete_*, approval: always}")
        name = _tool_name(fields["name"], "tools", "search, read_*")
        names.add(name)
        if "approval" in fields and read_approval(fields["approval"]):
            asking.add(name)
    return ToolRule(tuple(sorted(names)), tuple(sorted(asking)))


def read_push(node: Node) -> PushRule:
    fields = {"refs": node}
    if isinstance(node.value, dict):
        fields = node.fields("`push`", ("refs", "delete", "new_repository"))
    if "refs" not in fields:
        raise node.error('`push` has no `refs`; add a line like `refs: ["refs/heads/agent/**"]`')
    new = fields.get("new_repository")
    return PushRule(
        tuple(sorted({_ref(item) for item in _listed(fields["refs"], "push")})),
        "delete" in fields and fields["delete"].flag("`delete`"),
        new is not None and new.choice("`new_repository`", _NewRepository) is _NewRepository.ASK,
    )


def _ref(node: Node) -> str:
    ref = node.text("a ref under `push`")
    if not ref.startswith("refs/"):
        fix = "a ref is written in full, like refs/heads/main or refs/tags/v*; write [] for no pushes"
    elif MALFORMED_REF.search(ref) or re.search(r"\*\*\*|[,{}]", ref) or not ref.isprintable():
        fix = 'it is not one ref, and the only wildcards are * and **; write ["refs/heads/agent/**"]'
    else:
        return ref
    raise node.error(f"`push` cannot take {shown(ref)}: {fix}")


def _listed(node: Node, key: str) -> list[Node]:
    if node.value is None:
        raise node.error(f"`{key}` is empty; list what is allowed, write [] for nothing, or remove the key")
    return node.items()


def read_asking(fields: dict[str, Node]) -> Asking:
    """From the top-level keys of a policy."""
    unlisted = fields["unlisted"].choice("`unlisted`", Unlisted) if "unlisted" in fields else Unlisted.DENY
    if "approval" not in fields:
        return Asking(unlisted)
    terms = fields["approval"].fields("the policy's `approval`", ("timeout", "threshold"))
    threshold = _threshold(terms["threshold"]) if "threshold" in terms else None
    if "timeout" not in terms:
        return Asking(unlisted, threshold)
    return Asking(unlisted, threshold, _timeout(terms["timeout"]))


def _threshold(node: Node) -> int:
    text = node.text("`threshold`")
    try:
        if (threshold := parse_count(text)) < MAX_SCORE:
            return threshold
    except ValueError:
        pass
    raise node.error(
        f"`threshold` cannot be {shown(text)}: a score above it asks, and scores go from 0 to {MAX_SCORE}; "
        f"write a whole number from 0 to {MAX_SCORE - 1}"
    )


def _timeout(node: Node) -> float:
    text = node.text("`timeout`")
    try:
        seconds = round(parse_duration(text), 3)
    except ValueError as error:
        raise node.error(f"`timeout` cannot be {shown(text)}: {error}") from None
    if not 0 < seconds <= MAX_TIMEOUT:
        raise node.error(f"`timeout` cannot be {shown(text)}; write a time above zero and up to 24h")
    return seconds
