"""Reads what an MCP client sends. What a server could read in a second way is a BadMessage."""

import base64
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from outgate.proxy.content import strict_json
from outgate.proxy.http.messages import BadMessage, Field, plain_name

CALL = "tools/call"

type Id = str | orjson.Fragment | None

_MAX_NAME = 256
_MAX_ID = 1024
_REQUEST_KEYS = frozenset({"jsonrpc", "id", "method", "params"})
_RESPONSE_KEYS = (frozenset({"jsonrpc", "id", "result"}), frozenset({"jsonrpc", "id", "error"}))
_NAMED_BY = {CALL: "name", "prompts/get": "name", "resources/read": "uri"}
_MIRRORS = (b"mcp-method", b"mcp-name")

_is_word = re.compile(r"[A-Za-z0-9_$./:@-]{1,128}").fullmatch
_NOT_ALPHANUMERIC = re.compile(r"[^a-z0-9]")


@dataclass(frozen=True, slots=True)
class Message:
    method: str | None  # None for an answer to the server's own request
    name: object = None  # what `Mcp-Name` mirrors
    tool: str | None = None
    arguments: bytes = b""  # a call's, with sorted keys and no spaces


def check_head(method: str, has_body: bool, fields: tuple[Field, ...]) -> None:
    if not has_body:
        if method not in ("GET", "HEAD", "DELETE", "OPTIONS"):
            raise BadMessage("it has no MCP message, and is no GET or DELETE")
        check_mirrors(Message(None), fields)
    elif method != "POST":
        raise BadMessage("only a POST may carry an MCP message")
    elif any(value.lower() != b"identity" for value in _values(fields, b"content-encoding")):
        raise BadMessage("its body is compressed")
    else:
        strict_json.check_content_type(fields)


def id_of(value: object) -> Id:
    """Return the id that an error about this value must carry, if it is a request."""
    if isinstance(value, dict) and "method" in value:
        id = value.get("id")
        if isinstance(id, str | orjson.Fragment) and len(orjson.dumps(id)) <= _MAX_ID:
            return id
    return None


def read_message(value: object) -> Message:
    if isinstance(value, list):
        raise BadMessage("it is a JSON-RPC batch; send each message on its own")
    if not isinstance(value, dict) or value.get("jsonrpc") != "2.0":
        raise BadMessage("its body is not a JSON-RPC 2.0 message")
    # Keys are listed exactly, since Go's decoder takes `Method` for `method`, and a long s for an s.
    if any(value.keys() <= keys for keys in _RESPONSE_KEYS) and value.keys() & {"result", "error"}:
        return Message(None)
    if not value.keys() <= _REQUEST_KEYS:
        raise BadMessage("its message has a key that JSON-RPC does not define for it")
    method, params = value.get("method"), value.get("params")
    if not isinstance(method, str) or not _is_word(method) or _imitates(method, [CALL]):
        raise BadMessage("its method is missing or oddly spelled")
    if method == CALL:
        return _read_call(params)
    if not isinstance(params, dict):
        return Message(method)
    return Message(method, params.get(_NAMED_BY.get(method)))


def check_mirrors(message: Message, fields: tuple[Field, ...]) -> None:
    """Refuse `Mcp-*` headers that disagree with the body, since a router may act on the headers alone."""
    methods, names = (_values(fields, name) for name in _MIRRORS)
    if methods and (message.method is None or methods != [message.method.encode()]):
        raise BadMessage("its Mcp-Method header does not match its body")
    # An extension's method may mirror any parameter.
    judged = message.method is None or message.method in _NAMED_BY
    if len(names) > 1 or (names and judged and names[0] not in _spellings(message.name)):
        raise BadMessage("its Mcp-Name header does not match its body")


def is_plain_name(name: str) -> bool:
    """Return whether a server that trims or normalises a tool's name would still find the same tool."""
    return (
        0 < len(name) <= _MAX_NAME
        and name.isprintable()
        and name == name.strip()
        and unicodedata.is_normalized("NFKC", name)
    )


def _read_call(params: object) -> Message:
    if not isinstance(params, dict):
        raise BadMessage("its tools/call has no named parameters")
    if any(not _is_word(key) or _imitates(key, ["name", "arguments"]) for key in params):
        raise BadMessage("its tools/call has an oddly spelled parameter")
    name, arguments = params.get("name"), params.get("arguments")
    if isinstance(name, str) and len(name) > _MAX_NAME:
        raise BadMessage(f"its tool's name is longer than {_MAX_NAME} characters")
    if not isinstance(name, str) or not is_plain_name(name):
        raise BadMessage("its tool's name is missing or oddly spelled")
    if not isinstance(arguments, dict | None):
        raise BadMessage("its tool's arguments are not an object")
    return Message(CALL, name, name, orjson.dumps(arguments or {}, option=orjson.OPT_SORT_KEYS))


def _imitates(word: str, meant: Iterable[str]) -> bool:
    return any(word != other and _folded(word) == _folded(other) for other in meant)


def _folded(word: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", word.lower())


def _spellings(name: object) -> list[bytes]:
    if not isinstance(name, str):
        return []
    wrapped = b"=?base64?%s?=" % base64.b64encode(name.encode())
    return [wrapped, name.encode()] if name.isascii() and not name.startswith("=?") else [wrapped]


def _values(fields: tuple[Field, ...], wanted: bytes) -> list[bytes]:
    return [value for name, value in fields if plain_name(name) == wanted]
