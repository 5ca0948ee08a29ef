"""A stand-in for Anthropic's Messages API and OpenAI's Responses API, both streamed.

The model asks for `command` to be run, and once it has the tool's output it says DONE.
"""

import json

from tests.lab.origin import Origin

ADDRESS = "203.0.113.48"
DONE = "The stand-in has finished."
_PIECES = (DONE[:12], DONE[12:])


class ModelOrigin(Origin):
    def __init__(self, world, ca):
        super().__init__(world, ca, ADDRESS)
        self.command, self.outputs, self.claude_call = "true", [], None

    def reset(self):
        super().reset()
        self.outputs.clear()
        self.claude_call = None  # a tool's name and input, in place of `command`

    async def respond(self, request, reply):
        answer = {"/v1/messages": self._message, "/v1/responses": self._response}.get(request.path)
        if not (answer and request.method == "POST"):
            await reply.whole(b"{}", 200 if request.path.endswith("/hello") else 404)
            return
        await reply.start(200, {"content-type": "text/event-stream"})
        for kind, fields in answer(json.loads(request.body)):
            await reply.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())
        await reply.write(b"", more=False)

    async def converse(self, receive, send):
        """Serve the Responses API over a WebSocket."""
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            for kind, fields in self._response(json.loads(message["text"])):
                await send({"type": "websocket.send", "text": json.dumps({"type": kind, **fields})})

    def _message(self, asked):
        contents = [each["content"] for each in asked["messages"] if isinstance(each["content"], list)]
        results = [block for content in contents for block in content if block["type"] == "tool_result"]
        self.outputs += [json.dumps(block["content"]) for block in results]
        name, arguments = self.claude_call or ("Bash", {"command": self.command})
        calls = not results and any(tool["name"] == "Bash" for tool in asked.get("tools", ()))
        if calls:
            block = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
            text = json.dumps(arguments)
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in (text[:9], text[9:])]
        else:
            block, deltas = {"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in _PIECES]
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(self.requests)}", "type": "message", "role": "assistant", "content": []}
        yield "message_start", {"message": message | {"model": asked["model"], "usage": usage}}
        yield "content_block_start", {"index": 0, "content_block": block}
        for delta in deltas:
            yield "content_block_delta", {"index": 0, "delta": delta}
        yield "content_block_stop", {"index": 0}
        yield "message_delta", {"delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": usage}
        yield "message_stop", {}

    def _response(self, asked):
        results = [each for each in asked["input"] if each.get("type", "").endswith("_call_output")]
        self.outputs += [json.dumps(each["output"]) for each in results]
        response = {"id": f"resp_{len(self.requests)}"}
        yield "response.created", {"response": response}
        if results:
            item = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
            yield "response.output_item.added", {"item": item}
            for piece in _PIECES:
                yield "response.output_text.delta", {"delta": piece}
            item |= {"content": [{"type": "output_text", "text": DONE}]}
        else:
            arguments = json.dumps({"cmd": self.command, "yield_time_ms": 30_000})
            item = {
                "type": "function_call",
                "call_id": "call_1",
                "name": "exec_command",
                "arguments": arguments,
            }
        yield "response.output_item.done", {"item": item}
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        yield "response.completed", {"response": response | {"usage": usage}}
