"""Keeps a session's secrets off the requests that another host's redirect causes.

Otherwise any allowed host could have an honest client call an API with the session's credentials (a confused
deputy, as in CSRF). The gateway remembers nothing for this. It writes a marker into the redirect's URL, and
whichever worker or gateway gets a request with the marker removes it and attaches no secret. A redirect of a
marked request is marked in turn. The marker needs no signature, since forging it only loses the secret.
"""

import re
from urllib.parse import quote

from outgate.policy.hosts import Host, authority
from outgate.policy.model import Connection, Handling, Reason
from outgate.proxy.context import RequestContext
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import HttpRequest, HttpResponse
from outgate.proxy.redirects import targets
from outgate.sessions.session import Session

MARKER = "outgate-redirected"

_MARKER_BYTES = MARKER.encode()
_PARAMETER = f"{MARKER}=1"
_VISIBLE = "".join(map(chr, range(0x21, 0x7F)))
# The one absolute form that browsers, curl, Node and Python all take for the same host.
_ABSOLUTE = re.compile(
    r"(?P<start>(?:(?P<scheme>https?|wss?):)?//)(?:(?P<user>[^/\\?#]*)@)?"
    r"(?P<authority>[^/\\?#@\x00-\x20]+)(?P<rest>[/?#].*)?",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)
_PLAIN_AUTHORITY = re.compile(r"[A-Za-z0-9._:\[\]-]+")
_GIT_DISCOVERY = re.compile(r"((?:[^?]*/)?)(info/refs\?service=git-[a-z-]+)")
# The steps for a Refresh header in the HTML standard.
_REFRESH = re.compile(
    r"""\s*(?P<delay>[0-9.]+)(?:(?=[;,\s])\s*[;,]?\s*(?:url\s*=\s*)?(?P<quote>['"]?)(?P<url>.*))?""",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)


def take_marker(request: HttpRequest, session: Session, host: Host) -> bool:
    """Return whether the request has the marker, and restore the target that the redirect named."""
    if _MARKER_BYTES not in request.path:
        return False
    path, mark, query = request.path.partition(b"?")
    parameters = query.split(b"&") if mark else []
    if _PARAMETER.encode() in parameters:
        parameters.remove(_PARAMETER.encode())
    path = path.replace(b"/%s/" % _MARKER_BYTES, b"/", 1)
    target = path + b"?" + b"&".join(parameters) if parameters else path
    marked: bool = target != request.path
    if _has_secret_for(session, host):  # otherwise a parent proxy wrote it, and needs it back
        request.path = target
    return marked


def mark_redirects(response: HttpResponse, ctx: RequestContext) -> None:
    """Rewrite each header that a client follows unasked, or raise a Refusal."""
    if 300 <= response.status < 400:
        for name in (b"location", b"uri"):
            response.set_header(name, *(_marked(url, ctx) for url in response.header_values(name)))
    if response.has_header(b"refresh"):
        # Browsers differ on quotes and on repeated headers, so they get only what was read here.
        refresh = _REFRESH.fullmatch(response.header_values(b"refresh")[0])
        if refresh is None:
            response.remove_header(b"refresh")
        elif url := refresh["url"].partition(refresh["quote"])[0] if refresh["quote"] else refresh["url"]:
            url = _marked(url.replace('"', "%22"), ctx)
            response.set_header(b"refresh", f'{refresh["delay"]}; url="{url}"')
        else:
            response.set_header(b"refresh", refresh["delay"])


def _marked(url: str, ctx: RequestContext) -> str:
    """Return the URL for the client, with the marker if it needs one and with an unambiguous host."""
    session, here, scheme = ctx.session, ctx.destination.host, ctx.request.scheme.decode()

    def needs_marker(host: Host) -> bool:
        return (ctx.redirected or host != here) and _has_secret_for(session, host)

    places = targets(url, scheme)
    absolute = _ABSOLUTE.fullmatch(url.strip(" \t"))
    if absolute is None or len(places) != 1:
        if not places:
            return _with_marker(url.strip(" \t"), ctx.normalized.target) if needs_marker(here) else url
        # An application's own scheme is not fetched. Any other form is relative to some clients only.
        hosts = [host for (host, _), web in places.items() if web]
        if hosts and (any(map(needs_marker, (here, *hosts))) or not url.isascii() or "%" in url):
            detail = (
                "The origin redirected to a URL that clients read differently, and that may get a secret."
            )
            raise Refusal.because(Reason.REDIRECT_BLOCKED, detail)
        return url
    ((host, port),) = places
    place, rest = absolute["authority"], absolute["rest"] or ""
    if not _PLAIN_AUTHORITY.fullmatch(place):  # IDNA 2003 reads "ß" as "ss", which is another host
        place = authority(host, port)
    if absolute["user"] is not None:
        place = _escaped(absolute["user"], "%:!$&'()*+,;=") + "@" + place
    tls = (absolute["scheme"] or scheme).lower() in ("https", "wss")
    if needs_marker(host) and not (tls and _is_uninspected(session, host, port)):
        rest = _with_marker(rest if rest.startswith("/") else "/" + rest, "")
    return absolute["start"] + place + rest


def _with_marker(reference: str, current_target: str) -> str:
    """Put the marker where no dot segment, fragment or white space can make a client drop it."""
    target, hash_mark, fragment = _escaped(reference, _VISIBLE).partition("#")
    if not target:  # it stands for the current URL, query included
        target = "".join(_escaped(current_target, _VISIBLE).partition("?")[1:])
    if git := _GIT_DISCOVERY.fullmatch(target):
        # git insists on this ending, and sends its further requests to whatever comes before it.
        return f"{git[1]}{MARKER}/{git[2]}{hash_mark}{fragment}"
    path, mark, query = target.partition("?")
    return f"{path}?{_PARAMETER}{mark and '&'}{query}{hash_mark}{fragment}"


def _escaped(text: str, safe: str) -> str:
    return quote(text, safe, errors="surrogateescape")


def _has_secret_for(session: Session, host: Host) -> bool:
    """Look at every port, since HSTS or the host's own redirect leads from one port to another."""
    return any(rule.secret for entry in session.policy.allow.for_host(host) for rule in entry.rules)


def _is_uninspected(session: Session, host: Host, port: int) -> bool:
    """A tunnel gets no secret, and nothing could remove a marker inside it."""
    decision = session.decide(Connection(host, port))
    return decision.passes and decision.handling in (Handling.TUNNEL, Handling.RAW)
