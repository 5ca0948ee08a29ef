"""AWS Signature Version 4 for a request that a client signed with placeholders, or not at all.

Only botocore's signer is used. No session is made, so it reads no AWS file or variable and asks no metadata
service. This module needs the `aws` extra, so import it late.
"""

import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from botocore.auth import UNSIGNED_PAYLOAD, S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest

from outgate.secrets.definitions import SigV4
from outgate.secrets.sources import Value

logging.getLogger("botocore.auth").disabled = True  # it logs what it signs, with the session token

type Field = tuple[bytes, bytes]

_SCOPE = re.compile(rb"Credential=[^/,\s]*/\d{8}/([a-z0-9-]{1,64})/([a-z0-9-]{1,64})/aws4_request")
_SIGNED = re.compile(rb"SignedHeaders=([^,\s]*)")
_PAYLOAD = re.compile(r"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_S3 = frozenset({"s3", "s3-outposts", "s3-object-lambda"})
_PAYLOAD_HEADER = b"x-amz-content-sha256"
_REPLACED = frozenset({b"authorization", b"x-amz-date", b"x-amz-security-token", b"date", _PAYLOAD_HEADER})
_ALWAYS_SIGNED = frozenset({b"host", b"content-type", b"content-md5"})
_PRESIGNED = re.compile(rb"X-Amz-(Algorithm|Credential|Date|Expires|SignedHeaders|Signature|Security-Token)=")


class Unsignable(Exception):
    """The message completes "The request cannot be signed: ...", and quotes nothing from the request."""


class _Credentials(NamedTuple):
    access_key: str | None
    secret_key: str
    token: str | None


@dataclass(frozen=True, slots=True)
class SigningParameters:
    """The parameters of one request's signature."""

    service: str
    region: str
    stated_payload: str | None  # the origin checks the body against it, so the body may stream
    client_signed: frozenset[bytes]

    @property
    def s3(self) -> bool:
        return self.service in _S3

    @property
    def needs_body(self) -> bool:
        return self.stated_payload is None and not self.s3


class Signed(NamedTuple):
    target: bytes
    fields: tuple[Field, ...]
    signature: str


def signing_parameters(form: SigV4, target: bytes, fields: tuple[Field, ...]) -> SigningParameters:
    """Read the signing parameters from a request.

    The definition's service and region override the client's.
    """
    authorization = b" ".join(value for name, value in fields if name.lower() == b"authorization")
    scope = _SCOPE.search(authorization) or _SCOPE.search(unquote_to_bytes(target.partition(b"?")[2]))
    region = form.region or (scope and scope[1].decode())
    service = form.service or (scope and scope[2].decode())
    if not (service and region):
        raise Unsignable(
            "it names no service and region; sign it with Signature Version 4 and the placeholder, "
            "or give the secret a `service` and a `region`"
        )
    stated = ",".join(value.decode("latin-1") for name, value in fields if name.lower() == _PAYLOAD_HEADER)
    if stated.startswith("STREAMING-AWS4-"):
        raise Unsignable("its body is signed chunk by chunk; turn off chunked encoding or payload signing")
    if stated and not _PAYLOAD.fullmatch(stated):
        raise Unsignable("its X-Amz-Content-SHA256 is not a digest in lower case")
    signed = _SIGNED.search(authorization)
    return SigningParameters(
        service, region, stated or None, frozenset(signed[1].split(b";") if signed else ())
    )


def sign(
    terms: SigningParameters,
    value: Value,
    method: str,
    target: bytes,
    fields: tuple[Field, ...],
    body_sha256: str | None,
) -> Signed:
    """Sign a request. `fields` must include Host, and `body_sha256` is required if `terms.needs_body`."""
    path, mark, query = target.partition(b"?")
    parameters = [part for part in query.split(b"&") if not _PRESIGNED.match(part)]
    kept = tuple(field for field in fields if field[0].lower() not in _REPLACED)
    s3 = terms.s3
    try:
        # S3 signs the path encoded once and not normalised. The others normalise it and encode it again.
        url_path = "/".join(map(_encoded, path.split(b"/"))) if s3 else path.decode()
        request = AWSRequest(method, f"https://host{url_path}?{_canonical_query(parameters)}")
        for name, text in kept:
            lower = name.lower()
            if lower in _ALWAYS_SIGNED or lower in terms.client_signed or lower.startswith(b"x-amz-"):
                request.headers[lower.decode()] = text.decode()  # which adds, and never replaces
    except UnicodeDecodeError:
        raise Unsignable("its path or a signed header is not UTF-8") from None
    payload = terms.stated_payload or body_sha256 or UNSIGNED_PAYLOAD
    if terms.stated_payload:
        request.headers["X-Amz-Content-SHA256"] = payload
    credentials = _Credentials(value.access_key_id, value.text, value.session_token)
    signer: Any = (S3SigV4Auth if s3 else SigV4Auth)(credentials, terms.service, terms.region)
    signer.payload = lambda _: payload
    signer.add_auth(request)
    made = ((name.encode(), text.encode()) for name, text in request.headers.items())
    return Signed(
        path + (mark + b"&".join(parameters) if parameters else b""),
        kept + tuple(field for field in made if field[0].lower() in _REPLACED),
        request.headers["Authorization"].rpartition("Signature=")[2],
    )


def _canonical_query(parameters: list[bytes]) -> str:
    """Encode the query as AWS does. botocore only sorts it, since its own clients encode it beforehand."""
    pairs = (parameter.replace(b"+", b" ").partition(b"=") for parameter in parameters if parameter)
    return "&".join(f"{_encoded(name)}={_encoded(value)}" for name, _, value in pairs)


def _encoded(part: bytes) -> str:
    return quote(unquote_to_bytes(part), safe="")
