"""The leak guard's matcher: each spelling is found at every boundary, and only the whole value is."""

import base64
import json
import random
import textwrap
from urllib.parse import quote, quote_plus

import pytest

from outgate.policy.hosts import parse_host
from outgate.secrets.definitions import AllowedHost
from outgate.secrets.leaks.guard import LeakGuard
from outgate.secrets.leaks.matcher import Leak
from outgate.secrets.leaks.tokens import FORMATS
from tests.secrets.leaks.samples import TOKENS

VALUE = 'tok_9f/Qz+Lm"7w x&Kd\\n41%41é~?>Zr8Tn2Vb5Yh0Jc6Ue3Gs'
FOUND = {Leak("KEY", True)}


def b64(text):
    return base64.b64encode(text.encode()).decode()


def each_byte(spelling, text):
    return "".join(spelling.format(byte) for byte in text.encode())


SPELLINGS = {
    "plain": lambda v: v,
    "percent": lambda v: quote(v, safe=""),
    "percent, partly": lambda v: "%74" + quote(v[1:]),
    "percent, wholly": lambda v: each_byte("%{:02x}", v),
    "percent, twice": lambda v: quote(quote(v, safe="")),
    "form": quote_plus,
    "json": json.dumps,
    "json in json": lambda v: json.dumps(json.dumps(v, ensure_ascii=False).replace("/", "\\/")),
    "json, wholly": lambda v: "".join(f"\\u{ord(char):04x}" for char in v),
    "json in a url": lambda v: quote(json.dumps(v)),
    "hex": lambda v: v.encode().hex(),
    "HEX": lambda v: v.encode().hex().upper(),
    "hex dump": lambda v: v.encode().hex(" "),
    **{f"base64 after {n}": lambda v, n=n: b64("x" * n + v + "tail") for n in range(3)},
    **{
        f"base64url after {n}": lambda v, n=n: base64.urlsafe_b64encode(("x" * n + v).encode()).decode()
        for n in range(3)
    },
    "base64, wrapped": lambda v: "\r\n".join(textwrap.wrap(b64("x" * 40 + v), 76)),
    "base64, wrapped in json": lambda v: json.dumps("\n".join(textwrap.wrap(b64("x" * 41 + v), 64))),
    "base64 in a url": lambda v: quote(b64(v), safe=""),
    "basic": lambda v: "Basic " + b64("user:" + v),
}


@pytest.fixture
def guard():
    guard = LeakGuard()
    guard.add("KEY", VALUE, [AllowedHost.parse("api.example.com")])
    return guard


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_found_and_redacted(guard, spelling):
    text = f"<<{SPELLINGS[spelling](VALUE)}>>"
    assert guard.search(text.encode(), parse_host("other.example")) == FOUND
    assert guard.search(text.encode(), parse_host("api.example.com")) == set()
    redacted = guard.redact(text)
    assert redacted.startswith("<<") and redacted.endswith(">>") and "[redacted:KEY]" in redacted
    assert not guard.search(redacted.encode())


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_found_at_every_boundary(guard, spelling):
    data = SPELLINGS[spelling](VALUE).encode()
    for cut in range(len(data)):
        stream = guard.stream()
        assert stream.feed(data[:cut]) | stream.feed(data[cut:]) == FOUND
    stream = guard.stream()
    assert any(stream.feed(data[at : at + 1]) for at in range(len(data)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_guess_that_is_wrong_in_one_bit_is_no_match(guard, spelling):
    for guess in (VALUE[:-1] + chr(ord(VALUE[-1]) ^ 1), chr(ord(VALUE[0]) ^ 64) + VALUE[1:]):
        if spelling != "percent, partly" or guess[0] == VALUE[0]:
            assert not guard.search(SPELLINGS[spelling](guess).encode())


def test_redaction_takes_exactly_the_value(guard):
    for spelling in ("plain", "percent", "percent, wholly", "hex"):
        assert guard.redact(f"/a%20b/{SPELLINGS[spelling](VALUE)}/é") == "/a%20b/[redacted:KEY]/é"


@pytest.mark.parametrize(
    "encode",
    [
        bytes.hex,
        lambda raw: raw.decode().replace("_", "-"),
        *(lambda raw, n=n: base64.b32encode(b"x" * n + raw).decode().rstrip("=") for n in range(5)),
    ],
)
def test_a_host_name_gives_a_value_away_across_its_labels(encode):
    guard = LeakGuard()
    guard.add("KEY", value := "tok_Zr8Tn2Vb5Yh0Jc6Ue3Gs")

    def name(text):
        return ".".join([*textwrap.wrap(encode(text.encode()).lower(), 11), "example.com"])

    assert guard.search_host(name(value)) == FOUND
    assert not guard.search_host(name(value.replace("5", "6")))
    assert "[redacted:KEY]" in guard.redact(name(value))
    assert guard.redact(name(value)).endswith(".example.com")


def test_values_come_and_go_while_a_stream_is_open(guard):
    stream = guard.stream()
    assert not stream.feed(b"added-later-1234")
    known = guard.add("LATER", "added-later-5678")
    assert stream.feed(b"added-later-5678") == {Leak("LATER", True)}
    guard.remove(known)
    assert not stream.feed(b"added-later-5678")


def test_a_value_of_two_secrets_may_go_to_the_hosts_of_both(guard):
    other = guard.add("SAME", VALUE, [AllowedHost.parse("*.other.example:8443")])
    assert not guard.search(VALUE.encode(), parse_host("a.other.example"))
    guard.remove(other)
    assert guard.search(VALUE.encode(), parse_host("a.other.example")) == FOUND


def test_the_longest_value_is_found_only_when_it_is_whole():
    guard, value = LeakGuard(), random.Random(0).randbytes(8 << 10).hex()
    guard.add("KEY", value)
    data, stream = value.encode().hex().encode(), guard.stream()
    assert [bool(stream.feed(data[at : at + 8192])) for at in range(0, len(data), 8192)] == [0, 0, 0, 1]
    assert not guard.search(b"-" + value[1:].encode())


def test_every_format_has_a_sample():
    assert set(TOKENS) == {format.name for format in FORMATS}


@pytest.mark.parametrize("name", TOKENS)
def test_a_token_format_is_found_and_redacted(name):
    guard, token = LeakGuard(), TOKENS[name]
    for text in (token, json.dumps("\n" + token), quote_plus("=" + token)):
        data = text.encode()
        for cut in range(0, len(data), 7):
            stream = guard.stream()
            assert stream.feed(data[:cut]) | stream.feed(data[cut:]) == {Leak(name, False)}
        assert f"[redacted:{name}]" in guard.redact(text)
        assert token[-45:-30] not in guard.redact(text) or len(token) < 45
    assert not guard.search(token[:16].encode())


@pytest.mark.parametrize(
    "text",
    [
        "AWS4-HMAC-SHA256 Credential={key}/20260102/us-east-1/s3/aws4_request, Signature=00",
        "https://b.s3.example/o?X-Amz-Credential={key}%2F20260102%2Fus-east-1%2Fs3%2Faws4_request",
        "https://b.s3.example/o?AWSAccessKeyId={key}&Signature=abc",
        'name="x-amz-credential"\r\n\r\n{key}/20260102/us-east-1',
        "AKIAIOSFODNN7EXAMPLE",
        "ghp_" + "x" * 36,
        "MKTAYIAKQRASIAQQLLDEAGKKVTMMRRSS",
        'if pem.startswith("-----BEGIN RSA PRIVATE KEY-----"):',
    ],
)
def test_what_only_resembles_a_credential_is_no_alarm(text):
    assert not LeakGuard().search(text.format(key=TOKENS["aws_access_key"]).encode())
