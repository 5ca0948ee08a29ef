"""The `approvals` section: caps on what may wait, and the webhook. No error quotes the webhook's URL."""

from dataclasses import dataclass, field

from outgate.audit.sinks.settings import SinkSettings, SinkType, Tls
from outgate.base.errors import OutgateError
from outgate.base.yaml import Node
from outgate.config import values
from outgate.config.sinks import read_url
from outgate.sessions.approvals.store import PendingCaps

_CAPS = {"max_pending": "total", "max_pending_per_session": "session"}
_MOST_PENDING = 1000
_POST_SECONDS = 10


@dataclass(frozen=True)
class ApprovalSettings:
    caps: PendingCaps = field(default_factory=PendingCaps)
    webhook: SinkSettings | None = None


def read_approvals(node: Node) -> ApprovalSettings:
    if node.value is None:
        return ApprovalSettings()
    fields = node.fields("`approvals`", ("webhook", *_CAPS))
    caps = PendingCaps(**{name: _cap(fields[key], key) for key, name in _CAPS.items() if key in fields})
    return ApprovalSettings(caps, _webhook(fields["webhook"]) if "webhook" in fields else None)


def _cap(node: Node, key: str) -> int:
    if (count := values.count(node, f"`{key}`")) > _MOST_PENDING:
        raise node.error(f"`{key}` is more than people could decide; write at most {_MOST_PENDING}")
    return count


def _webhook(node: Node) -> SinkSettings:
    if not isinstance(node.value, dict) or "url" in node.value:
        raise node.error("a webhook's URL is a secret; write `webhook: {env: VARIABLE}` or `{file: PATH}`")
    fields = node.fields("`webhook`", (*values.SECRET_SOURCES, "ca"))
    text = values.secret(node, "`webhook`")
    try:
        url = read_url(Node(node.file, node.line, text), SinkType.HTTP)
    except OutgateError:
        raise node.error(
            "the source of `webhook` holds no http:// or https:// URL without a user; put the whole URL there"
        ) from None
    roots = values.paths(fields["ca"], "`ca`") if "ca" in fields else ()
    if missing := next((path for path in roots if not path.is_file()), None):
        raise fields["ca"].error(f"`ca` names {missing}, which is not a file; check the path")
    return SinkSettings("approvals", SinkType.HTTP, url=url, tls=Tls(roots), timeout=_POST_SECONDS)
