"""Patterns for well-known token formats and private keys.

Each has a fixed prefix and length; none uses entropy. A pattern must suit both Hyperscan, which says whether
it occurs, and `re`, which then says where.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from outgate.audit.findings.settings import in_domains

REACH = 512  # no format needs more bytes to be recognised, with its context
_CONTEXT = 40

_GAP = rb"(?:\s|\\+[nr]|%0[ADad]|%20|\+)"  # a line break or a space: plain, in JSON or in a form
_SPACE = rb"(?: |\+|%20)"
_KEY_TEXT = rb"(?:[A-Za-z0-9+/=\s\\]|%[0-9A-Fa-f]{2})*"
_PLACEHOLDER = re.compile(rb"EXAMPLE|x{12}|X{12}")
# A signed request or URL names its key, and gives away nothing that can sign another.
_SIGNED_BEFORE = re.compile(rb"(?:Credential|AWSAccessKeyId)(?:=|%(?:25)?3D)\Z|AWS \Z", re.IGNORECASE)
_SIGNED_AFTER = re.compile(rb"(?:\\?/|%(?:25)?2F)\d{8}", re.IGNORECASE)


class TokenFormat(NamedTuple):
    name: str
    pattern: bytes
    services: tuple[str, ...] | None = ()  # the domains that take it as a client's credential; None is any
    rest: bytes = rb"[\w-]*"  # what is redacted with a match

    def spans(self, data: bytes, after: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the span of each token that ends beyond the offset `after`, except placeholders."""
        for found in re.finditer(b"(%s)%s" % (self.pattern, self.rest), data):
            start, end = found.span(1)
            if end > after and not _PLACEHOLDER.search(found[1]) and not self._harmless(data, start, end):
                yield found.span()

    def _harmless(self, data: bytes, start: int, end: int) -> bool:
        """Return whether an AWS key id is only part of a signature or of a longer word."""
        if self.name != "aws_access_key":
            return False
        before = data[max(start - _CONTEXT, 0) : start]
        within_word = before[-1:].isupper() or data[end : end + 1].isalnum()
        escaped = before[-3:-2] == b"%"
        signed = _SIGNED_BEFORE.search(before) or _SIGNED_AFTER.match(data, end)
        return bool(signed or (within_word and not escaped))


_ANY_REGISTRY = None  # a registry is at whichever host its user has configured
_GITHUB = ("github.com", "githubusercontent.com", "githubcopilot.com", "ghcr.io", "ghe.com")

FORMATS = (
    TokenFormat("github_token", rb"gh[pousr]_[A-Za-z0-9]{36}|github_pat_[A-Za-z0-9]{22}_\w{59}", _GITHUB),
    TokenFormat("gitlab_token", rb"glpat-[\w-]{20}", ("gitlab.com",), rb"[\w.-]*"),
    TokenFormat("aws_access_key", rb"A[KS]IA[A-Z2-7]{16}", ("amazonaws.com",), b""),
    TokenFormat("anthropic_key", rb"sk-ant-[a-z]{3,5}[0-9]{2}-[\w-]{80}", ("anthropic.com", "claude.ai")),
    TokenFormat(
        "openai_key",
        rb"sk-(?:proj|svcacct|admin)-[\w-]{48}|sk-[A-Za-z0-9]{20}T3BlbkFJ[A-Za-z0-9]{20}",
        ("openai.com", "chatgpt.com"),
    ),
    TokenFormat("google_api_key", rb"AIzaSy[\w-]{33}", ("googleapis.com", "google.com")),
    TokenFormat("slack_token", rb"xox[abeprs]-[0-9]{8,14}-[A-Za-z0-9-]{20}", ("slack.com",)),
    TokenFormat("stripe_key", rb"[sr]k_live_[A-Za-z0-9]{24}", ("stripe.com",)),
    TokenFormat("npm_token", rb"npm_[A-Za-z0-9]{36}", _ANY_REGISTRY),
    TokenFormat("pypi_token", rb"pypi-AgE[\w-]{60}", _ANY_REGISTRY),
    TokenFormat("hugging_face_token", rb"hf_[A-Za-z]{34}", ("huggingface.co", "hf.co")),
    TokenFormat(
        "private_key",
        # With the start of the key itself, since code that handles keys is full of the first line alone.
        rb"BEGIN%s(?:[A-Z]{2,9}%s)?PRIVATE%sKEY(?:%sBLOCK)?-----%s{0,24}[A-Za-z0-9+/%%]{32}"
        % (_SPACE, _SPACE, _SPACE, _SPACE, _GAP),
        rest=_KEY_TEXT,
    ),
)


def serves(name: str, host: str) -> bool:
    """Return whether `host` belongs to the service that issues tokens of the format `name`."""
    services = next(format.services for format in FORMATS if format.name == name)
    return services is None or in_domains(host, services)
