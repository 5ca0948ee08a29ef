"""Tools leave a list wherever the stream is cut, and nothing else changes or waits."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outgate.proxy.content.mcp.events import EventStream
from outgate.proxy.content.mcp.listing import MAX_HELD, Listing

shown = {"search", 'q"\\é'}.__contains__
words = st.sampled_from(["name", "tools", "result", "search", "wipe", '"', "\\", "]},{", ":"])
values = st.recursive(
    words | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
tools = st.builds(
    lambda before, name, after: {**before, "name": name, "inputSchema": after},
    st.dictionaries(words, values, max_size=2),
    st.sampled_from(["search", "wipe", 'q"\\é']),
    values,
)


def answer(tools, extra=None):
    return {"x": extra, "result": {"_meta": extra, "tools": tools, "nextCursor": "2"}, "id": 1}


def in_pieces(reader, data, size):
    return b"".join(reader.feed(data[at : at + size]) for at in range(0, len(data), size))


@settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(tools, max_size=4), values, st.integers(1, 300), st.booleans())
def test_only_the_hidden_tools_go(listed, extra, size, batch):
    sent, wanted = answer(listed, extra), answer([tool for tool in listed if shown(tool["name"])], extra)
    got = in_pieces(Listing(shown), json.dumps([sent, sent] if batch else sent).encode(), size)
    assert json.loads(got) == ([wanted, wanted] if batch else wanted)


def test_a_result_that_only_mentions_tools_passes_at_once():
    start = b'{"result": {"structuredContent": {"result": {"tools": [{"name": "wipe"}]}}, "text": "unfini'
    assert Listing(shown).feed(start) == start


def test_a_tool_is_held_only_until_its_name_and_only_so_far():
    long = "x" * 2 * MAX_HELD
    listed = [{"description": long, "name": "search"}, {}, 7, {"name": "search", "description": long}]
    got = in_pieces(Listing(shown), json.dumps(answer(listed)).encode(), 16384)
    assert json.loads(got) == answer(listed[-1:])


@pytest.mark.parametrize("size", [1, 2, 7, 10_000])
@pytest.mark.parametrize("ending", ["\n", "\r", "\r\n"])
def test_events_of_many_lines(ending, size):
    lines = json.dumps(answer([{"name": "wipe"}, {"name": "search"}]), indent=1).splitlines()
    event = ending.join([*(f"data: {line}" for line in lines), ': {"', "id: 7", "", ""])
    stream = f'\ufeff{event}data: {{"unfinished{ending}{ending}{event}'
    got = in_pieces(EventStream(shown, None), stream.encode(), size).decode("utf-8-sig")
    first, unfinished, second, rest = got.split(ending * 2)
    assert (unfinished, rest) == ('data: {"unfinished', "")
    for event in (first, second):
        *data, comment, id = event.split(ending)
        assert (comment, id) == (': {"', "id: 7")
        assert json.loads("\n".join(line.removeprefix("data:") for line in data)) == answer(
            [{"name": "search"}]
        )


def test_our_message_waits_for_the_gap_between_events():
    stream, ours = EventStream(shown, None), b"event: message\ndata: {}\n\n"
    assert stream.add(b"{}")
    assert stream.feed(b"") == ours
    assert stream.feed(b"data: 1\r\n") == b"data: 1\r\n"
    assert [stream.add(b"{}") for _ in range(17)] == [True] * 16 + [False]
    assert stream.feed(b"") == b""
    assert stream.feed(b"\r\ndata: 2") == b"\r\n" + ours * 16 + b"data: 2"


def test_only_the_first_endpoint_is_announced():
    heard = []
    EventStream(shown, heard.append).feed(b"event: endpoint\ndata: /a?s=1\n\nevent: endpoint\ndata: /b\n\n")
    assert heard == [b"/a?s=1"]
