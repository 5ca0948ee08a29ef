import base64
import html
import json
import string
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outgate.secrets.cache import KEPT_SECONDS, KEPT_VALUES, RecentValues
from outgate.secrets.redaction import CompressedMessage, MessageBoundaries, Range, Scrubber, SecretPattern

SECRET = "tok_4Zq9/Lm+Xw7&Rv2Ke8=="
ENCODERS = {
    "raw": str,
    "percent": quote,
    "percent, with slashes": lambda text: quote(text, safe=""),
    "percent, twice": lambda text: quote(quote(text, safe=""), safe=""),
    "form": quote_plus,
    "percent, every byte": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "json": lambda text: json.dumps(text)[1:-1],
    "json of PHP": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "json of Go and .NET": lambda text: (
        json.dumps(text)[1:-1].replace("&", "\\u0026").replace("+", "\\u002B")
    ),
    "html": html.escape,
    "hex": lambda text: text.encode().hex(),
    "HEX": lambda text: text.encode().hex().upper(),
    "hex with spaces": lambda text: text.encode().hex(" "),
    "backslashes": lambda text: "".join(f"\\x{byte:02x}" for byte in text.encode()),
}

thorough = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
secrets = st.text(string.ascii_letters + string.digits + "-_+/=&\"'\\% é", min_size=8, max_size=40)
boundaries = st.lists(st.integers(0, 400), max_size=30)


def scrubber(*texts):
    echoes = [SecretPattern("KEY", *texts)]
    return Scrubber(lambda: echoes, lambda name: None)


def streamed(scrubbing, data, boundaries):
    cuts = [0, *sorted(boundary % (len(data) + 1) for boundary in boundaries), len(data)]
    return b"".join(scrubbing.feed(data[start:end]) for start, end in pairwise(cuts)) + scrubbing.end()


@thorough
@given(secrets, st.sampled_from(list(ENCODERS)), st.binary(max_size=30), st.binary(max_size=30), boundaries)
def test_an_echo_is_masked_wherever_the_boundaries_fall(secret, encoder, before, after, boundaries):
    echo = ENCODERS[encoder](secret).encode()
    clean = streamed(scrubber(secret), before + b"\n" + echo + b"\n" + after, boundaries)
    assert clean == before + b"\n" + b"*" * len(echo) + b"\n" + after


@pytest.mark.parametrize("encoder", ENCODERS)
def test_an_echo_that_comes_a_byte_at_a_time(encoder):
    echo = ENCODERS[encoder](SECRET).encode()
    data = b"a" * 300 + echo + b"z" * 300
    assert streamed(scrubber(SECRET), data, range(len(data))) == b"a" * 300 + b"*" * len(echo) + b"z" * 300


@thorough
@given(secrets, st.binary(max_size=5), st.binary(max_size=5), st.booleans(), st.booleans(), boundaries)
def test_base64_at_any_alignment(secret, before, after, url_safe, escaped, boundaries):
    text = (base64.urlsafe_b64encode if url_safe else base64.b64encode)(before + secret.encode() + after)
    clean = streamed(scrubber(secret), quote(text, safe="").encode() if escaped else text, boundaries)
    # Less than a character on each side is left.
    assert b"*" * (len(secret.encode()) * 8 // 6 - 1) in clean


@thorough
@given(st.text("ab/", min_size=8, max_size=10), st.data(), boundaries)
def test_boundaries_never_change_the_result(secret, data, boundaries):
    parts = st.sampled_from([secret, secret[:5], secret[3:], quote(secret, safe=""), "a", "b", "%2", "\n"])
    text = "".join(data.draw(st.lists(parts, max_size=60))).encode()
    clean = streamed(scrubber(secret), text, boundaries)
    assert clean == scrubber(secret).whole(text)
    assert len(clean) == len(text) and secret.encode() not in clean


@thorough
@given(secrets, st.binary(max_size=200))
def test_a_line_that_has_ended_never_waits(secret, line):
    event = b"data: " + line + secret[:5].encode() + b"\n\n"
    assert len(scrubber(secret).feed(event)) == len(event)


def test_only_what_may_begin_an_echo_is_held_back():
    assert scrubber(SECRET).feed(b"progress...") == b"progress..."
    assert scrubber(SECRET).feed(b'{"a":"tok_4"}') == b'{"a":"tok_4"}'
    assert scrubber(SECRET).feed(b'{"a":"tok_4') == b'{"a":"'


def test_what_is_held_back_is_bounded():
    assert len(scrubber(SECRET).feed(b"to" * 50_000)) > 99_000


def test_holding_back_does_not_tell_a_right_guess_from_a_wrong_one():
    for known in range(2, len(SECRET) - 1):
        right, wrong = (f":{SECRET[:known]}{guess}".encode() for guess in (SECRET[known], "Y"))
        assert scrubber(SECRET).feed(right) == scrubber(SECRET).feed(wrong) == b":"


def test_replaced_values_are_scrubbed_for_a_while_also_in_an_open_stream():
    now, found = [0], []
    recent = RecentValues("KEY", lambda: now[0])
    scrubbing = Scrubber(recent.patterns, found.append)
    recent.learn(("first-value",))
    assert scrubbing.feed(b"first-value second-value\n") == b"*********** second-value\n"
    recent.learn(("second-value",))
    assert scrubbing.feed(b"first-value second-value\n") == b"*********** ************\n"
    now[0] += KEPT_SECONDS
    assert scrubbing.feed(b"first-value second-value\n") == b"first-value ************\n"
    assert set(found) == {"KEY"}


def test_few_values_are_kept_however_often_they_change():
    recent = RecentValues("KEY")
    for number in (*range(40), 30, 39):
        recent.learn((f"value-number-{number}",))
    assert len(recent.patterns()) == KEPT_VALUES


@thorough
@given(st.none() | st.integers(0, 120), st.none() | st.integers(0, 120), st.integers(1, 9))
def test_a_widened_range_is_trimmed_to_what_was_asked(first, last, step):
    whole = bytes(range(100))

    def served(wanted):
        if wanted.first is None:
            return whole[max(100 - wanted.last, 0) :]
        return whole[wanted.first : None if wanted.last is None else wanted.last + 1]

    asked = Range.parse(f"bytes={first}-{last}".replace("None", ""))
    if asked is None:
        assert (first is None and last is None) or last < first
        return
    wide = served(Range.parse(asked.widened(30)))
    trim = asked.within(f"bytes {wide[0]}-{wide[-1]}/100", 30)
    part = b"".join(trim.cut(wide[at : at + step]) for at in range(0, len(wide), step))
    assert part == served(asked) and trim.size == len(part)
    assert trim.content_range == (f"bytes {part[0]}-{part[-1]}/100" if part else "bytes */100")


@pytest.mark.parametrize("served", ["bytes 500-999/1000", "bytes 0-509/1000", "bytes 0-509/*"])
def test_a_range_without_its_margin_is_no_answer(served):
    assert Range(500, 509).within(served, 30) is None


def test_the_ends_of_grpc_messages():
    messages = MessageBoundaries()
    pieces = [b"\0\0\0", b"\0\3ab", b"c", b"\0\0\0\0\0", b"\0\0\0\0\1x\0"]
    assert [messages.ends_with(piece) for piece in pieces] == [False, False, True, True, False]
    with pytest.raises(CompressedMessage):
        MessageBoundaries().ends_with(b"\1\0\0\0\1x")
