"""Holds a request to an MCP server until its message has been judged."""

from contextlib import suppress
from functools import partial
from urllib.parse import urljoin, urlsplit
from weakref import WeakValueDictionary

import orjson

from outgate.audit.recorder import Recorder
from outgate.policy.model import Reason
from outgate.proxy.content import strict_json
from outgate.proxy.content.mcp import requests
from outgate.proxy.content.mcp.responses import ToolFilter
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import BadMessage, end_to_end
from outgate.proxy.inspect.context import Case

REFUSED = -31403  # outside the range that JSON-RPC and MCP reserve

# These are final, so they come as a 200: some clients read no body of a 403, or start a login.
_FINAL = frozenset({Reason.TOOL_NOT_ALLOWED, Reason.APPROVAL_DENIED, Reason.APPROVAL_TIMEOUT})

type _Server = tuple[str, str, int]  # session, host and port


class ToolStep:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # The open streams of the older HTTP+SSE transport, by where their clients post.
        self._streams: WeakValueDictionary[tuple[_Server, str], ToolFilter] = WeakValueDictionary()

    async def check(self, case: Case) -> None:
        obligations = case.decision.obligations
        if obligations is None or not obligations.tools:
            return
        rules = obligations.tools

        def allowed(name: str) -> bool:
            return requests.is_plain_name(name) and all(rule.allows(name) for rule in rules)

        try:
            tool = await self._read(case)
        except BadMessage as fault:
            detail = f"The request cannot be checked against the policy's `tools`: {fault}."
            raise Refusal.because(Reason.TOOL_NOT_ALLOWED, detail) from None
        if tool is not None:
            if not allowed(tool):
                detail = f"The policy does not allow the tool {tool!r}; add it to the rule's `tools`."
                raise Refusal.because(Reason.TOOL_NOT_ALLOWED, detail)
            if any(rule.asks(tool) for rule in rules):
                case.ask("tool", {"tool": tool})
        announced = partial(self._file, _server(case), case.destination.target)
        case.filter_response(ToolFilter(allowed, announced, case.nudge))

    def _file(self, server: _Server, base: str, stream: ToolFilter, endpoint: bytes) -> None:
        with suppress(ValueError):
            url = urlsplit(urljoin(base, endpoint.decode("latin-1")))
            self._streams[server, url.path + ("?" if url.query else "") + url.query] = stream

    async def _read(self, case: Case) -> str | None:
        """The tool that the request calls, if any."""
        fields = end_to_end(case.request.headers)  # `Connection` can take a header away
        request = case.destination
        if request.has_body:
            case.reply = partial(self._reply, None, None)
        requests.check_head(request.method, request.has_body, fields)
        if not request.has_body:
            return None
        held = await case.hold_body(case.bearer.caps.mcp_message)
        value = strict_json.load(held.read(held.size))
        case.reply = partial(self._reply, requests.id_of(value), (_server(case), request.target))
        message = requests.read_message(value)
        case.subject["rpc"] = message.method
        if message.tool is not None:
            case.subject |= {"tool": message.tool, "arguments": self._recorder.digest(message.arguments)}
        requests.check_mirrors(message, fields)
        # Also where the rule asks, so that a standing approval of one tool or method covers no other.
        case.facts |= {"tool": message.tool} if message.tool else {"rpc": message.method or "response"}
        return message.tool

    def _reply(
        self, id: requests.Id, posted_to: tuple[_Server, str] | None, refusal: Refusal
    ) -> tuple[int, str, bytes]:
        reason = refusal.decision.reason
        error = {
            "code": REFUSED,
            "message": f"Refused by the egress gateway ({reason}). {refusal.decision.detail}",
            "data": {"reason": reason, "retry": refusal.answer.retry, "event": refusal.event},
        }
        body = orjson.dumps({"jsonrpc": "2.0", "id": id, "error": error})
        if id is None or posted_to is None:
            return refusal.answer.status, "application/json", body
        if (stream := self._streams.get(posted_to)) is not None and stream.tell(body):
            return 202, "application/json", body
        return 200 if reason in _FINAL else refusal.answer.status, "application/json", body


def _server(case: Case) -> _Server:
    return case.session.id, case.destination.host.text, case.destination.port
