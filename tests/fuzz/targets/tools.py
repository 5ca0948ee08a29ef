"""MCP: a client's JSON-RPC, and a server's lists of tools as JSON and as events."""

import json
import re

import orjson

from outgate.proxy.content import strict_json
from outgate.proxy.content.mcp.events import EventStream
from outgate.proxy.content.mcp.listing import Listing
from outgate.proxy.content.mcp.requests import CALL, id_of, read_message
from outgate.proxy.http.messages import BadMessage
from tests.fuzz.target import however_split, target

_WORDS = b'"name": "tools": "result": "method": "Method": "params": \\u006e \\ud800 \\" null 1e9 {} [] "no"'
_LIST = b'{"id":1,"result":{"tools":[{"name":"no"},{"x":{"name":"no"},"name":"a\\""},{"name":"b"}],"c":[]}}'


@target(
    b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"t","arguments":{"b":1.0,"a":[null]}}}',
    b'{"jsonrpc":"2.0","id":"a","method":"resources/read","params":{"uri":"file:///a"}}',
    b'{"jsonrpc":"2.0","id":1,"result":{}}',
    words=_WORDS,
)
def mcp_request(data):
    try:
        value = strict_json.load(data)
        message = read_message(value)
    except BadMessage:
        return False
    theirs = json.loads(data)
    assert json.loads(orjson.dumps(value)) == theirs
    assert json.loads(orjson.dumps(id_of(value))) in (None, theirs.get("id"))
    folded = {key.casefold(): item for key, item in theirs.items()}  # as Go reads keys
    assert message.method == folded.get("method")
    if (message.method or "").strip().casefold() == CALL:
        params = {key.casefold(): item for key, item in folded["params"].items()}
        assert message.tool == params["name"]
        assert json.loads(message.arguments) == (params.get("arguments") or {})
    return True


def _is_shown(name):
    return name != "no"


def _without_hidden_tools(text):
    """The message that a client should get; None unless `text` is one plain JSON object."""
    try:
        strict_json.load(text)
    except BadMessage:
        return None
    if not isinstance(message := json.loads(text), dict):
        return None
    if isinstance(result := message.get("result"), dict) and isinstance(tools := result.get("tools"), list):
        named = (tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str))
        result["tools"] = [tool for tool in named if _is_shown(tool["name"])]
    return message


@target(_LIST, b'{"result": {"content": [{"tools": [1]}]}}', words=_WORDS)
def mcp_listing(data):
    out = however_split(lambda pieces: b"".join(map(Listing(_is_shown).feed, pieces)), data)
    assert len(out) <= 2 * len(data)
    if (expected := _without_hidden_tools(data)) is None:
        return False
    assert json.loads(out) == expected
    return True


def _events(stream):
    """The data of each event, as the HTML standard reads it."""
    events, lines = [], []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        name, _, value = line.partition(b":")
        if name == b"data":
            lines.append(value.removeprefix(b" "))
        elif not line and lines:
            events.append(b"\n".join(lines))
            lines = []
    return events


@target(
    b"event: message\r\ndata: " + _LIST + b"\r\n\r\n",
    b'\xef\xbb\xbfdata:{"result":{"tools":[\rdata:{"name":"no"}]}}\r\r: note\n\n',
    b"event: endpoint\ndata: /post?a=1\n\n",
    words=_WORDS + b" \ndata: \r \n\n",
)
def mcp_events(data):
    def relayed(pieces):
        announced = []
        return b"".join(map(EventStream(_is_shown, announced.append).feed, pieces)), announced

    out, announced = however_split(relayed, data)
    assert len(announced) <= 1 and len(out) <= 2 * len(data)
    expected = [_without_hidden_tools(event) for event in _events(data)]
    # A mark that does not open the stream is a field's name to the standard, but some clients drop it.
    if not expected or None in expected or b"\xef\xbb\xbf" in data[1:]:
        return False
    assert list(map(json.loads, _events(out))) == expected
    return True
