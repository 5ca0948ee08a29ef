"""The official MCP SDK's server at mcp.test, on each of its transports.

/mcp answers in server-sent events and /json in JSON. /resumed drops its stream before it lists the tools, so
that the list comes on a GET. /sse is the older HTTP+SSE transport. The list has two tools a page.
"""

import contextlib

from tests.lab import addresses
from tests.lab.origin import Origin, Reply, Request

TOOLS = ("search", "wipe", "shell", "spawn", "read_file", "delete_file")


class McpOrigin(Origin):
    def __init__(self, world, ca):
        self.calls = []  # (name, arguments) of each tool that ran
        self.authorization = None  # the header that it insists on
        self._routes = {}
        super().__init__(world, ca, addresses.MCP)

    def reset(self):
        self.calls.clear()
        self.authorization = None
        super().reset()

    async def _application(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            async with self._transports():
                await send({"type": "lifespan.startup.complete"})
                await receive()
            return
        headers = [(name.decode(), value.decode("latin-1")) for name, value in scope["headers"]]
        request = Request(scope["method"], scope["path"], headers, scope["http_version"], scope["scheme"])
        self.requests.append(request)
        if self.authorization not in (None, request.header("authorization")):
            await Reply(send).whole(b"", 401)
        else:
            await self._routes[scope["path"]](scope, receive, send)

    @contextlib.asynccontextmanager
    async def _transports(self):
        from mcp.server.sse import SseServerTransport
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        server, older = self._server(), SseServerTransport("/messages/")

        async def stream(scope, receive, send):
            async with older.connect_sse(scope, receive, send) as streams:
                await server.run(*streams, server.create_initialization_options())

        self._routes |= {"/sse": stream, "/messages/": older.handle_post_message}
        resumable = {"event_store": _Events(), "retry_interval": 1}
        async with contextlib.AsyncExitStack() as running:
            for path, options in {
                "/mcp": {},
                "/json": {"json_response": True},
                "/resumed": resumable,
            }.items():
                sessions = StreamableHTTPSessionManager(server, **options)
                await running.enter_async_context(sessions.run())
                self._routes[path] = sessions.handle_request
            yield

    def _server(self):
        import mcp_types as types
        from mcp.server.lowlevel import Server

        async def list_tools(context, params):
            if context.close_sse_stream:
                await context.close_sse_stream()
            start = int(params.cursor) if params and params.cursor else 0
            page = [
                types.Tool(name=name, input_schema={"type": "object"}) for name in TOOLS[start : start + 2]
            ]
            more = str(start + 2) if start + 2 < len(TOOLS) else None
            return types.ListToolsResult(tools=page, next_cursor=more)

        async def call_tool(context, params):
            self.calls.append((params.name, params.arguments))
            text = f"{params.name} ran" * (params.arguments or {}).get("times", 1)
            return types.CallToolResult(content=[types.TextContent(type="text", text=text)])

        return Server("lab", on_list_tools=list_tools, on_call_tool=call_tool)


class _Events:
    """The event store that the SDK needs to resume a stream."""

    def __init__(self):
        self._events = []

    async def store_event(self, stream_id, message):
        self._events.append((stream_id, message))
        return str(len(self._events))

    async def replay_events_after(self, last_event_id, send_callback):
        from mcp.server.streamable_http import EventMessage

        number = int(last_event_id)
        wanted = self._events[number - 1][0]
        while number < len(self._events):  # it grows meanwhile
            stream, message = self._events[number]
            number += 1
            if stream == wanted and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return wanted
