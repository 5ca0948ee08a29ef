"""Reads AWS credentials from one source for each part, or from one document so that they rotate together."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outgate.secrets.sources import Source, Value, seconds_until
from outgate.secrets.sources.errors import SourceFailed

if TYPE_CHECKING:
    from outgate.secrets.sources.web import Web


class _Assembled(Source):
    """A source whose inputs are the parts of its value, and not credentials that it logs in with."""

    @property
    def local(self) -> bool:
        return all(source.local for source in self.inputs)

    @property
    def logins(self) -> tuple[Source, ...]:
        return tuple(each for source in self.inputs for each in source.logins)


@dataclass(frozen=True)
class AwsKeys(_Assembled):
    access_key_id: Source
    secret_access_key: Source
    session_token: Source | None = None

    @property
    def inputs(self) -> tuple[Source, ...]:
        return self.access_key_id, self.secret_access_key, *filter(None, [self.session_token])

    async def fetch(self, web: "Web") -> Value:
        key_id, key, *token = [(await source.fetch(web)).text for source in self.inputs]
        return Value(key, key_id, token[0] if token else None)


@dataclass(frozen=True)
class AwsDocument(_Assembled):
    """Reads the JSON document that a `credential_process` prints."""

    document: Source

    @property
    def inputs(self) -> tuple[Source, ...]:
        return (self.document,)

    async def fetch(self, web: "Web") -> Value:
        from outgate.secrets.sources.web import json_object

        found = json_object((await self.document.fetch(web)).text)
        key_id, key, token = map(found.get, ("AccessKeyId", "SecretAccessKey", "SessionToken"))
        if not (
            key_id and isinstance(key_id, str) and isinstance(key, str) and isinstance(token, str | None)
        ):
            raise SourceFailed(
                "its source gave no JSON with AccessKeyId and SecretAccessKey; "
                "use `aws configure export-credentials`, or give each a source under `sigv4`"
            )
        expiry = found.get("Expiration")
        return Value(key, key_id, token or None, None if expiry is None else seconds_until(expiry))
