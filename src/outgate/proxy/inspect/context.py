"""What is known of one inspected request, and what a step may ask for it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from outgate.base.capacity import Caps
from outgate.policy.decision import Decision
from outgate.policy.model import Request
from outgate.proxy.admitted import Admitted
from outgate.proxy.denial import Fields, Refusal, Reply
from outgate.proxy.http.body_buffer import HeldBody, Share
from outgate.proxy.http.body_relay import Stage
from outgate.proxy.http.filters import ResponseFilter
from outgate.proxy.http.messages import HttpRequest, HttpResponse
from outgate.proxy.http.websocket import MessageJudge
from outgate.proxy.inspect.request_head import Caller
from outgate.sessions.session import Session

if TYPE_CHECKING:
    from outgate.secrets.cache import Value

type Granted = Callable[[], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Concern:
    """Why a step wants a person to approve the request."""

    cause: str
    facts: Mapping[str, str]
    granted: Granted | None


class RequestBody(Protocol):
    async def hold(self, limit: int) -> HeldBody: ...

    async def peek(self, size: int) -> bytes: ...


class Bearer(Protocol):
    """The exchange that carries the request."""

    @property
    def caps(self) -> Caps: ...

    def request_body(self) -> RequestBody: ...

    def client_left(self) -> bool: ...

    def nudge(self) -> None: ...

    def cut(self, problem: Refusal) -> None: ...


class _Reframing(ResponseFilter):
    """Has the origin's messages framed anew, so that the gateway can put one of its own between them."""

    keeps_length = True

    def wants_body(self, response: HttpResponse) -> bool:
        return response.status == 101


class Case:
    __slots__ = (
        "admitted",
        "bearer",
        "caller",
        "concerns",
        "decision",
        "destination",
        "facts",
        "filters",
        "identity",
        "leak_stage",
        "message_filters",
        "message_judge",
        "redirected",
        "reply",
        "request",
        "secret",
        "subject",
        "waiting",
    )

    bearer: Bearer  # until the exchange is over
    request: HttpRequest
    destination: Request  # once the head has been read
    decision: Decision  # from the steps of its duties on

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.admitted: Admitted | None = None  # once it is allowed and in the journal
        self.identity: Session | None = None
        self.subject: Fields = {"source": caller.source}  # goes on its events
        self.facts: dict[str, str] = {}  # for the approver, whatever the cause of asking
        self.secret: Value | None = None  # from when it is fetched until it is attached
        self.reply: Callable[[Refusal], Reply | None] | None = None  # words a refusal that is in the journal
        self.concerns: tuple[Concern, ...] = ()
        self.filters: tuple[ResponseFilter, ...] = ()
        self.message_filters: tuple[ResponseFilter, ...] = ()
        self.message_judge: tuple[MessageJudge, int] | None = None  # with the most bytes of a message
        self.leak_stage: Callable[[Share, bool], Stage] | None = None  # for what follows the head
        self.waiting = False
        self.redirected = False  # another host chose its URL, so it gets no secret
        if connection := caller.admitted:
            self.identity = connection.session
            self.subject |= {"host": connection.destination.host.text, "port": connection.destination.port}

    @property
    def session(self) -> Session:
        assert self.identity is not None
        return self.identity

    async def hold_body(self, limit: int) -> HeldBody:
        """Read the whole body, or raise a Refusal. Exactly these bytes leave afterwards, with no trailers."""
        with self.patience():
            return await self.bearer.request_body().hold(limit)

    async def peek_body(self, size: int) -> bytes:
        """The body's first `size` bytes, and fewer only if it ends. The rest streams as usual."""
        with self.patience():
            return await self.bearer.request_body().peek(size)

    def ask(self, cause: str, facts: Mapping[str, str], granted: Granted | None = None) -> None:
        """It needs approval. The `facts` are shown to the approver, and narrow a standing approval."""
        self.concerns += (Concern(cause, facts, granted),)

    def filter_response(self, filter: ResponseFilter) -> None:
        """Filters run in the order they were added. It changes the request's headers, so sign afterwards."""
        self.filters += (filter,)
        self.request.set_header(b"Accept-Encoding", "identity")
        self.request.remove_header(b"sec-websocket-extensions")  # they would compress the messages

    def filter_messages(self, filter: ResponseFilter) -> None:
        """Put the client's WebSocket messages through its `body`, `end` and `control`, as they stream."""
        self.message_filters += (filter,)
        self.request.remove_header(b"sec-websocket-extensions")

    def judge_messages(self, judge: MessageJudge, limit: int) -> None:
        """Hold each of the client's WebSocket messages, of up to `limit` bytes, until `judge` has passed it.

        A refusal ends the WebSocket, and the client gets its `reply` as the last message.
        """
        self.message_judge = judge, limit
        self.filter_response(_Reframing())

    def nudge(self) -> None:
        """While the response streams, soon give its filters an empty piece, for one that has more to say."""
        if hasattr(self, "bearer"):
            self.bearer.nudge()

    @contextmanager
    def patience(self) -> Iterator[None]:
        """Stops the clock of the decision, for a wait that has a time limit of its own."""
        self.waiting = True
        try:
            yield
        finally:
            self.waiting = False
