"""The leak guard's step: it searches a request's head at once, and what follows as it streams.

Each piece is searched and then sent on whole, or withheld because it completes a leak. Nothing is held back
or delayed for a part of a value, or a cell could learn the value a byte at a time from which guesses wait.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial

from outgate.proxy.denial import Refusal
from outgate.proxy.http.body_buffer import Share
from outgate.proxy.http.messages import BadMessage, Field
from outgate.proxy.inspect.context import Case
from outgate.proxy.inspect.leak_readers import BodyReader, MessageReader, PlainReader, Reader, Search, Work
from outgate.secrets import placeholders
from outgate.secrets.leaks.guard import LeakGuard, LeakStream
from outgate.secrets.leaks.loader import SecretFollower
from outgate.secrets.leaks.matcher import Leak
from outgate.secrets.leaks.tokens import serves

_BETWEEN = b"\0"  # no head holds one


class LeakStep:
    def __init__(self, guard: LeakGuard, follower: SecretFollower) -> None:
        self._guard = guard
        self._follower = follower

    async def screen(self, case: Case) -> None:
        """Refuse a head that holds a leak, and have the body and any WebSocket messages searched."""
        if case.session.leaks.off:
            return
        if not self._follower.current:
            with case.patience():  # it has a time limit of its own
                await self._follower.refresh()
        request = case.request
        if self._search((request.method, request.authority, request.path), request.headers, case):
            self._judge_head(case)
        if case.destination.has_body or case.destination.upgrade:
            case.leak_stage = partial(LeakStage, self._guard, case)

    def _judge_head(self, case: Case) -> None:
        request, host = case.request, case.destination.host.text
        in_url = self._search((request.method, request.authority, request.path), (), case)
        in_headers = self._search((), request.headers, case)
        # A client may give a service its own credential, in the query or in a header that is meant for one.
        others = [field for field in request.headers if not placeholders.is_credential_header(*field)]
        misplaced = self._search((request.method, request.path.partition(b"?")[0]), others, case)
        own = {leak for leak in in_url | in_headers if not leak.known and serves(leak.name, host)} - misplaced
        _judge(self._guard, case, in_url - own, "the request's URL")
        _judge(self._guard, case, in_headers - own, "a header")

    def _search(self, texts: Iterable[bytes], fields: Iterable[Field], case: Case) -> set[Leak]:
        text = _joined(texts, fields)
        if b"asic " in text:  # a token is often the password
            text = _joined((text, *placeholders.basic_credentials(text)))
        return self._guard.search(text, case.destination.host)


class LeakStage:
    """The stage of a request's body, or of the client's side of its WebSocket."""

    def __init__(self, guard: LeakGuard, case: Case, window: Share, websocket: bool) -> None:
        """It takes what its decoders need from `window`."""
        self._guard = guard
        self._case = case
        self._window = window
        self._where = "a WebSocket message" if websocket else "the request's body"
        self._waiting: deque[bytes] = deque()
        self._work: Work | None = None  # on the first that waits
        self._passed: set[object] = set()
        self._reader: Reader
        if websocket:
            self._reader = MessageReader(self._new_search)
            return
        try:
            self._reader = body = BodyReader(case.request.headers, self._new_search)
        except BadMessage as cause:
            self._give_up(cause)
        else:
            if body.window:
                window.grow_to(body.window)

    @property
    def full(self) -> bool:
        return bool(self._waiting)

    def put(self, data: bytes) -> None:
        if data:
            self._waiting.append(data)

    def take(self) -> bytes | None:
        if not self._waiting:
            return None
        try:
            if self._work is None:
                self._work = self._reader.read(self._waiting[0])
            for _ in self._work:
                return b""
        except BadMessage as cause:
            self._give_up(cause)
            return b""
        self._work = None
        return self._waiting.popleft()

    def finish(self, trailers: tuple[Field, ...]) -> tuple[bytes, tuple[Field, ...]]:
        try:
            self._reader.finish()
        except BadMessage as cause:
            self._give_up(cause)
        if trailers:
            found = self._guard.search(_joined((), trailers), self._case.destination.host)
            _judge(self._guard, self._case, found, "a trailer")
        self._reader = PlainReader(lambda _: None)  # frees the decoders, as the response may last long
        self._window.close()
        return b"", trailers

    def _new_search(self) -> Search:
        return partial(self._search, self._guard.stream(self._case.destination.host))

    def _search(self, stream: LeakStream, data: bytes) -> None:
        settings = self._case.session.leaks
        if data and (found := stream.feed(data, settings)):
            new = {leak for leak in found if (leak, settings) not in self._passed}
            _judge(self._guard, self._case, new, self._where)
            self._passed |= {(leak, settings) for leak in new}

    def _give_up(self, cause: BadMessage) -> None:
        """An unknown or damaged coding must not be a way round the guard."""
        case = self._case
        event = case.admitted.id if case.admitted else None
        if refused := self._guard.unreadable(
            case.session, case.destination.host, self._where, str(cause), event
        ):
            raise Refusal(refused)
        self._reader, self._work = PlainReader(self._new_search()), None


def _judge(guard: LeakGuard, case: Case, leaks: set[Leak], where: str) -> None:
    event = case.admitted.id if case.admitted else None
    if leaks and (refused := guard.judge(case.session, leaks, case.destination.host.text, where, event)):
        raise Refusal(refused)


def _joined(texts: Iterable[bytes], fields: Iterable[Field] = ()) -> bytes:
    return _BETWEEN.join((*texts, *map(_BETWEEN.join, fields)))
