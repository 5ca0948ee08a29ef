"""Every place that a redirect's Location could send a client.

Browsers and Node read a URL as WHATWG does, curl and Python nearer to RFC 3986, and they differ on
backslashes, missing slashes and user names. A redirect is safe only if all the readings are.
"""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from outgate.policy.hosts import Host, InvalidHost, parse_authority
from outgate.policy.verdicts import Reason
from outgate.proxy.refusal import Refusal

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21, "ftps": 990}
_CONTROLS_AND_SPACE = "".join(map(chr, range(0x21)))
# Some clients also trim a no-break space or a byte order mark.
_IGNORED = re.compile(r"^[^!-~]+|[\t\r\n]")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):")
_PORTED = re.compile(r".*:[0-9]+")


@dataclass(frozen=True, slots=True)
class Place:
    authority: str  # not validated
    default_port: int
    web: bool  # not an application's own scheme, in which anything may stand for the host


def places(location: str, base_scheme: str) -> set[Place]:
    """Empty for a relative reference, which stays on the same origin."""
    location = _IGNORED.sub("", location).rstrip(_CONTROLS_AND_SPACE)
    named = _SCHEME.match(location)
    scheme = named[1].lower() if named else base_scheme
    rest = location[named.end() :] if named else location
    found = _after_scheme(scheme, rest, named is not None)
    if "." in scheme:  # to urllib3 that is no scheme: it follows a.localhost:81/ as plain HTTP
        found |= {Place(host, 80, _PORTED.fullmatch(host) is not None) for host in _hosts(location)}
    return found


def targets(location: str, scheme: str) -> dict[tuple[Host, int], bool]:
    """Each host and port, and whether its scheme is one that clients fetch."""
    found = {}
    for place in places(location, scheme):
        try:
            found[parse_authority(place.authority, place.default_port)] = place.web
        except InvalidHost as error:
            # 2130706433 and 0x7f.1 are among these, and a client would take both for 127.0.0.1.
            if place.web:
                detail = f"The origin redirected to a host that cannot be judged: {error}."
                raise Refusal.because(Reason.REDIRECT_BLOCKED, detail) from None
    return found


def _after_scheme(scheme: str, rest: str, named: bool) -> set[Place]:
    web = scheme in _DEFAULT_PORTS
    bare = rest.lstrip("/\\")
    slashes = len(rest) - len(bare)
    # After a web scheme, some clients take any number of slashes for two.
    if not (slashes == 2 or (web and (named or slashes > 2))):
        return set()
    return {Place(host, _DEFAULT_PORTS.get(scheme, 443), web) for host in _hosts(bare)}


def _hosts(bare: str) -> set[str]:
    authorities = (re.split(ends, bare, maxsplit=1)[0] for ends in (r"[/?#]", r"[/\\?#]"))
    return {unquote(authority.rpartition("@")[2]).removesuffix(":") for authority in authorities} - {""}
