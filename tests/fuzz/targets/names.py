"""Hosts, paths, URLs and amounts."""

import posixpath
import re
import socket
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from urllib3.util import parse_url

from outgate.base.units import MAX_AMOUNT, MAX_SECONDS, parse_count, parse_duration, parse_size, size_text
from outgate.policy.globs import Glob, PathSet, parse_path_pattern
from outgate.policy.hosts import InvalidHost, authority, parse_authority, parse_host
from outgate.policy.normalization import MAX_INTERPRETATION_BYTES, MAX_INTERPRETATIONS, path_interpretations
from outgate.policy.patterns import parse_host_pattern
from outgate.proxy.redirects import places
from tests.fuzz.target import target, text_of

_HOST_WORDS = "xn-- 0x :: ::ffff: 64:ff9b:: [ ] % . 。 ß １ ： \u00ad \u200d *. /24 :443 https://".encode()
_PATH_WORDS = b"/../ /./ // %2e %2f %25 %5c %u002e %c0%ae \xef\xbc\x8e ; \\ * ** %00 %20"
_WILDCARDS = {b"*": rb"[^/]*", b"**": rb".*", b"**/": rb"(?:.*/)?"}


@target(b"Origin.TEST.:443", b"[::ffff:203.0.113.9]:80", "bücher.test".encode(), b"0x7f.1", words=_HOST_WORDS)
def host(data):
    try:
        found, port = parse_authority(text_of(data), 443)
    except InvalidHost as error:
        assert str(error).isascii() and str(error).isprintable()
        return False
    assert parse_authority(authority(found, port), None) == (found, port)
    theirs = urlsplit(f"//{authority(found, port)}")
    assert (theirs.hostname, theirs.port) == (found.text, port)
    if found.address is None:
        with suppress(OSError):
            raise AssertionError(f"libc reads the name as {socket.inet_aton(found.text)}")
    else:
        family = socket.AF_INET if found.address.version == 4 else socket.AF_INET6
        assert socket.inet_pton(family, found.text) == found.address.packed
    return True


@target(b"*.origin.test:80-90", b"https://a.test/", b"10.20.0.0/16", b"[fd00::/8]:1", words=_HOST_WORDS)
def host_pattern(data):
    try:
        pattern, ports = parse_host_pattern(text_of(data))
    except ValueError as error:
        assert type(error) is ValueError and "; " in str(error)  # ours, with a fix
        return False
    again, _ = parse_host_pattern(pattern.text)
    assert (again, again.network) == (pattern, pattern.network)
    assert ports is None or all(1 <= first <= last <= 65535 for first, last in ports.spans)
    return True


@target(b"v1/items", b"a/%2e%2e/b;x", b"/a\\..%252fb", b"a/%u002e%c0%ae/b", words=_PATH_WORDS)
def path(data):
    if (interpretations := path_interpretations(sent := b"/" + data)) is None:
        return False
    assert (
        len(interpretations) <= MAX_INTERPRETATIONS
        and sum(map(len, interpretations)) <= MAX_INTERPRETATION_BYTES
    )
    assert all(reading.startswith(b"/") for reading in interpretations)
    theirs = posixpath.normpath(re.sub(b"/+", b"/", unquote_to_bytes(sent))).rstrip(b"/")
    respelled = (path_interpretations(theirs or b"/") or [theirs])[0].rstrip(b"/")  # as @ stands for %40
    assert respelled in {reading.rstrip(b"/") for reading in interpretations}
    return True


@target(b"/v1/*/a/**\n/v1/x/a/b\n/v1/x*/a/*", b"/**/a*.js\n/x/y/ab.js\n/x/**/a.js", words=_PATH_WORDS)
def path_pattern(data):
    written, sent, other = [*data[:120].split(b"\n"), b"", b""][:3]
    try:
        pattern = parse_path_pattern(text_of(written))
    except ValueError:
        return False
    if pattern.count("*") > 6:  # the regex would backtrack for too long
        return False
    assert pattern.isascii() and parse_path_pattern(pattern) == pattern
    glob = Glob(pattern.encode())
    parts = re.findall(rb"(?<=/)\*\*/|\*\*?|[^*]", pattern.encode())
    regex = b"".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
    assert glob.matches(sent) == bool(re.fullmatch(regex, sent, re.DOTALL))
    with suppress(ValueError):
        inner = Glob(parse_path_pattern(text_of(other)).encode())
        assert glob.matches(sent) or not (glob.covers(inner) and inner.matches(sent))
    if glob.literal:
        assert all(map(PathSet([pattern], lenient=False).matches, path_interpretations(pattern.encode())))
    return True


@target(
    b"https://user@other.test:8443/a?b#c",
    b"//other.test\\@third.test/",
    b"/relative",
    b"http:other.test",
    words=b"http: https: // \\ @ [::1] %2e %40 \t # ? : \xa0",
)
def location(data):
    text = data.decode("latin-1")
    judged = set()
    for place in places(text, "https"):
        try:
            judged.add(parse_authority(place.authority, place.default_port))
        except InvalidHost:
            if place.web:
                return False  # the redirect is refused
    for split in (urlsplit, parse_url):
        try:
            url = split(urljoin("https://base.test/a/b", text))
            port = {"http": 80, "https": 443, None: 80}[url.scheme]
            theirs = parse_host(url.hostname or ""), url.port or port
        except (ValueError, KeyError):
            continue
        assert theirs in judged or theirs == (parse_host("base.test"), 443), split
    return bool(judged)


@target(b"1h30m", b"1.5 GiB", b"1_000", b"0.5kB", words=b"ms weeks iB Mbit bytes _000 .5 999999999")
def units(data):
    text, accepted = text_of(data), False
    for parse, most in ((parse_duration, MAX_SECONDS), (parse_size, MAX_AMOUNT), (parse_count, MAX_AMOUNT)):
        try:
            amount = parse(text)
        except ValueError as error:
            assert "; " in str(error)  # ours, with a fix
            continue
        accepted = True
        assert 0 <= amount <= most
        assert parse is not parse_size or parse_size(size_text(amount)) == amount
        assert parse is not parse_count or int(text.strip()) == amount
    return accepted
