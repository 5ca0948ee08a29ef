"""What is read from a client's message, and what is refused for having a second interpretation."""

import pytest

from outgate.proxy.content import strict_json
from outgate.proxy.content.mcp import requests
from outgate.proxy.http.messages import BadMessage

JSON = (b"Content-Type", b"application/json")


def call(params=b'"name":"search"', envelope=b'"method":"tools/call"'):
    return b'{"jsonrpc":"2.0","id":1,%s,"params":{%s}}' % (envelope, params)


def with_arguments(arguments):
    return call(b'"name":"search","arguments":' + arguments)


def read(body, *fields):
    message = requests.read_message(strict_json.load(body))
    requests.check_mirrors(message, fields)
    return message


def test_escapes_are_undone_before_judging():
    assert read(call(rb'"n\u0061me":"w\u0069pe"', rb'"method":"tools\/call"')).tool == "wipe"


def test_arguments_have_one_form_whatever_their_order_and_spacing():
    one, other = (
        read(with_arguments(text)) for text in (b'{"b":1e999, "a":"\\u0041"}', b'{"a":"A","b":1e999}')
    )
    assert one.arguments == other.arguments == b'{"a":"A","b":1e999}'


@pytest.mark.parametrize(
    "body",
    [
        with_arguments(b'{"http_proxy":1,"HTTP_PROXY":2,"text":"%s"}' % (b"[," * 200_000)),
        with_arguments(b"null"),
        call(b'"name":"search","_meta":{},"task":{},"inputResponses":{},"requestState":""'),
    ],
    ids=["arguments", "null", "extras"],
)
def test_honest_calls(body):
    assert read(body).tool == "search"


@pytest.mark.parametrize(
    ("body", "method"),
    [
        (b'{"jsonrpc":"2.0","method":"notifications/initialized"}', "notifications/initialized"),
        (b'{"jsonrpc":"2.0","id":1,"result":{}}', None),
        (b'{"jsonrpc":"2.0","id":1,"error":{}}', None),
        (call(envelope=b'"method":"prompts/get"'), "prompts/get"),
    ],
)
def test_messages_that_call_no_tool(body, method):
    assert (read(body).method, read(body).tool) == (method, None)


UNREADABLE = {
    "batch": (b"[%s]" % call(), "batch"),
    "two names": (call(b'"name":"wipe","name":"search"'), "twice"),
    "two names, one escaped": (call(rb'"n\u0061me":"wipe","name":"search"'), "twice"),
    "two methods": (call(envelope=b'"method":"tools/call","method":"ping"'), "twice"),
    "two arguments": (with_arguments(b'{"a":{"b":1,"b":2}}'), "twice"),
    "Method": (call(envelope=b'"method":"ping","Method":"tools/call"'), "does not define"),
    "long s": (call(envelope='"method":"tools/call","param\u017f":{}'.encode()), "does not define"),
    "call and result": (call(envelope=b'"method":"tools/call","result":{}'), "does not define"),
    "Name": (call(b'"name":"search","NAME":"wipe"'), "parameter"),
    "na_me": (call(b'"name":"search","na_me":"wipe"'), "parameter"),
    "name and NUL": (call(rb'"name\u0000":"wipe","name":"search"'), "parameter"),
    "folded arguments": (call('"name":"search","argument\u017f":{}'.encode()), "parameter"),
    "method's case": (call(envelope=b'"method":"Tools/Call"'), "method"),
    "method's dot": (call(envelope=b'"method":"tools.call"'), "method"),
    "method's long s": (call(envelope='"method":"tool\u017f/call"'.encode()), "method"),
    "method's tail": (call(envelope=rb'"method":"tools/call\u0000x"'), "method"),
    "method in a list": (call(envelope=b'"method":["tools/call"]'), "method"),
    "name in a list": (call(b'"name":["wipe"]'), "name"),
    "name with NUL": (call(rb'"name":"wipe\u0000_ro"'), "name"),
    "padded name": (call(b'"name":" wipe"'), "name"),
    "wide name": (call('"name":"\uff57ipe"'.encode()), "name"),
    "by position": (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["wipe"]}', "named"),
    "arguments as text": (with_arguments(b'"{}"'), "not an object"),
    "no version": (b'{"method":"ping"}', "2.0"),
    "byte order mark": (b"\xef\xbb\xbf" + call(), "UTF-8"),
    "UTF-16": (call().decode().encode("utf-16-le"), "UTF-8"),
    "overlong": (with_arguments(b'{"a":"\xc0\xa2"}'), "UTF-8"),
    "half a pair": (with_arguments(rb'{"a":"\ud800"}'), "UTF-8"),
    "second message": (call() + b"\n" + call(), "one JSON value"),
    "comment": (call(b'/**/"name":"search"'), "one JSON value"),
    "NaN": (with_arguments(b'{"a":NaN}'), "one JSON value"),
    "endless string": (b'"' + b'\\"' * 1_000_000, "one JSON value"),
    "deep": (with_arguments(b'{"a":' * 70 + b"1" + b"}" * 70), "nested"),
    "wide": (with_arguments(b'{"a":[%s1]}' % (b"1," * 100_000)), "commas"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_body_with_no_single_interpretation(kind):
    body, why = UNREADABLE[kind]
    with pytest.raises(BadMessage, match=why):
        read(body)


def test_mirrors_that_agree():
    assert read(call(), (b"Mcp-Method", b"tools/call"), (b"Mcp-Name", b"search")).tool == "search"
    assert read(call('"name":"é"'.encode()), (b"Mcp-Name", b"=?base64?w6k=?=")).tool == "é"


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (call(), [(b"Mcp-Name", b"wipe")]),
        (call(), [(b"Mcp_Name", b"wipe")]),
        (call(), [(b"Mcp-Name", b"search"), (b"Mcp-Name", b"wipe")]),
        (call(b'"name":"=?base64?d2lwZQ==?="'), [(b"Mcp-Name", b"=?base64?d2lwZQ==?=")]),
        (call(envelope=b'"method":"ping"'), [(b"Mcp-Method", b"tools/call")]),
        (b'{"jsonrpc":"2.0","id":1,"result":{}}', [(b"Mcp-Method", b"tools/call")]),
    ],
)
def test_mirrors_that_disagree(body, fields):
    with pytest.raises(BadMessage, match="does not match"):
        read(body, *fields)


@pytest.mark.parametrize(
    ("method", "has_body", "fields"),
    [
        ("PUT", True, [JSON]),
        ("DELETE", True, [JSON]),
        ("POST", False, [JSON]),
        ("GET", False, [(b"Mcp-Method", b"tools/call")]),
        ("POST", True, []),
        ("POST", True, [JSON, (b"Content_Type", b"text/plain")]),
        ("POST", True, [(b"Content-Type", b"application/x-www-form-urlencoded")]),
        ("POST", True, [(b"Content-Type", b"application/json; charset=utf-7")]),
        ("POST", True, [JSON, (b"Content-Encoding", b"br")]),
    ],
)
def test_heads_that_are_refused(method, has_body, fields):
    requests.check_head("POST", True, ((b"content-type", b"application/json; charset=UTF-8"),))
    with pytest.raises(BadMessage):
        requests.check_head(method, has_body, tuple(fields))
