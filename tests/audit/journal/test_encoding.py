import ipaddress
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.audit.journal.encoding import MAX_FIELD, MAX_LINE, decode, encode
from outgate.base.errors import OutgateError

BASE = {"v": 1, "stream": "s", "seq": 1, "prev": "p", "time": "t", "kind": "dns", "id": "i", "session": None}
texts = st.text(st.characters(exclude_categories=()))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(texts | st.integers(), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(values)
def test_any_value_gives_one_printable_line_that_reads_back(value):
    line = encode(BASE | {"value": value})
    assert line.endswith(b"\n")
    assert all(0x20 <= byte < 0x7F for byte in line[:-1])
    assert BASE.items() <= decode(line).items()


@pytest.mark.parametrize(
    "text", ['"}\n{"v":1', "\0", "\x1b[2J", "\x7f", "\x9b", "\u2028", "\u202e", "bücher😀"]
)
def test_text_is_kept_exactly(text):
    line = encode(BASE | {"path": text})
    assert line[:-1].decode("ascii").isprintable()
    assert decode(line) == BASE | {"path": text}


def test_a_lone_surrogate_is_spelled_out():
    assert decode(encode(BASE | {"path": "/a\udc80"}))["path"] == "/a\\udc80"


def test_long_fields_are_cut_and_named():
    fields = {"path": "x" * 10**6, "host": "y" * MAX_FIELD, "labels": {str(n): "z" for n in range(10**4)}}
    event = decode(encode(BASE | fields))
    assert event["cut"] == ["path", "labels"]
    assert event["path"] == "x" * (MAX_FIELD - 3) + "..."
    assert event["host"] == fields["host"]
    assert 0 < len(event["labels"]) < 300


def test_the_largest_event_fits_the_line_limit():
    line = encode(BASE | {f"{n}{'😀' * 99}": "😀" * 10**4 for n in range(200)})
    assert len(line) < MAX_LINE
    assert decode(line)["cut"][-1] == "*"


def test_values_that_json_lacks_become_text():
    loop = []
    loop.append(loop)
    event = decode(encode(BASE | {"address": ipaddress.ip_address("::1"), "n": 10**5000, "loop": loop}))
    assert (event["address"], event["n"], event["cut"]) == ("::1", "<int>", ["loop"])


@pytest.mark.parametrize("change", [{"v": "1"}, {"v": 0}, {"seq": "1"}, {"time": 5}, {"id": None}])
def test_a_line_of_the_wrong_shape_is_damaged(change):
    assert decode(json.dumps(BASE | change).encode()) is None


def test_a_newer_format_is_refused():
    with pytest.raises(OutgateError, match=r"format version 2.*upgrade"):
        decode(b'{"v":2}\n')
