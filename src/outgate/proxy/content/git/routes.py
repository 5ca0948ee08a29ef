"""Decides from a request's head whether any origin could take it for a push."""

import re
from urllib.parse import unquote

from outgate.policy.model import Request
from outgate.policy.normalization import Interpretations
from outgate.proxy.http.messages import BadMessage, Field, plain_name

_READS = frozenset({"GET", "HEAD", "OPTIONS"})
_WEBDAV = frozenset({"PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK"})
_SERVICE = "receive-pack"
_find_service = re.compile(rb"receive-pack[^/]*\Z|/git-receive-pack/").search
_find_repository_file = re.compile(
    rb"/refs/|/(?:head|packed-refs|info/refs)\Z|/objects/(?:[0-9a-f]{2}|pack|info)/"
    rb"|\.git/(?:config\Z|hooks/)"
).search


def is_push(request: Request, fields: tuple[Field, ...]) -> bool:
    """Return whether it is a smart HTTP push. Raise BadMessage for any other push, as its refs are unread."""
    interpretations = Interpretations(request)
    methods = interpretations.methods()
    if methods <= _READS and not request.has_body:
        return False
    paths = [path for path in interpretations.lenient_paths() if not path.endswith(b"/") or path == b"/"]
    if not paths:
        raise BadMessage("its path can be read in too many ways")
    # Some servers choose the service by these, whatever the path.
    hints = [unquote(target.partition("?")[2]) for target in (request.target, *request.path_overrides)]
    hints += [value.decode("latin-1") for name, value in fields if plain_name(name) == b"content-type"]
    smart = any(map(_find_service, paths)) or any(_SERVICE in hint.lower() for hint in hints)
    if smart and methods == {"POST"}:
        return True
    if smart:
        raise BadMessage("a push must be a plain POST")
    if methods & _WEBDAV or (methods != {"POST"} and any(map(_find_repository_file, paths))):
        raise BadMessage("it would write to a repository without git's smart HTTP protocol")
    return False


def is_gzipped(fields: tuple[Field, ...]) -> bool:
    codings = [value.lower() for name, value in fields if plain_name(name) == b"content-encoding"]
    if codings not in ([], [b"identity"], [b"gzip"], [b"x-gzip"]):
        raise BadMessage("its body has a coding other than gzip")
    return codings not in ([], [b"identity"])
