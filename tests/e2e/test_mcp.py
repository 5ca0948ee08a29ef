"""`tools:` rules between the official MCP SDK's client and its server."""

import gzip
import json
import shutil
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from tests.lab.gateway import OUTGATE
from tests.lab.waiting import DEADLINE, wait_for

AGENT = Path(__file__).parents[1] / "lab/mcp_agent.py"
TOKEN = "mcp-token-7f3a9c1e5b"
POLICY = """
version: 1
allow:
  - host: mcp.test
    tools: [search, read_*, {name: delete_*, approval: always}]
"""
LISTED = ["search", "read_file", "delete_file"]
CALLS = [["search", {"words": "private words"}], ["wipe", {}], ["read_file", {}]]
# Each transport, in the revision with a handshake and the one without.
WAYS = [
    ("/mcp", "legacy"),
    ("/mcp", "auto"),
    ("/json", "legacy"),
    ("/json", "auto"),
    ("/resumed", "legacy"),
    ("/sse", "legacy"),
]


def plan(ways, calls):
    return json.dumps(
        [{"url": f"https://mcp.test{path}", "mode": mode, "calls": calls} for path, mode in ways]
    )


def visits(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_only_named_tools(done, events, mcp_origin):
    seen = visits(done)
    assert len(seen) == len(WAYS)
    assert len({visit["revision"] for visit in seen}) == 2
    for visit in seen:
        assert visit["tools"] == LISTED
        search, wipe, read = visit["answers"]
        assert (search, read) == ("search ran", "read_file ran")
        assert (wipe["code"], wipe["data"]["reason"]) == (-31403, "tool_not_allowed")
        assert "'wipe'" in wipe["message"]
        assert events(id=wipe["data"]["event"], verdict="deny", tool="wipe")
    assert [name for name, _ in mcp_origin.calls] == ["search", "read_file"] * len(WAYS)
    assert any(request.header("last-event-id") for request in mcp_origin.requests)
    searches, reads = (
        {event["arguments"] for event in events(kind="request", verdict="allow", tool=tool)}
        for tool in ("search", "read_file")
    )
    assert len(searches) == len(reads) == 1
    assert searches != reads
    assert "private words" not in json.dumps(events())


def test_the_sdk_sees_and_calls_only_the_named_tools(gateway, mcp_origin):
    gate = gateway(POLICY)
    assert_only_named_tools(gate.run(sys.executable, AGENT, plan(WAYS, CALLS)), gate.events, mcp_origin)


@pytest.mark.parametrize("runtime", ["gvisor", "namespace"], indirect=True)
def test_from_a_cell_with_a_token_that_it_never_sees(cell, runtime, mcp_origin):
    mcp_origin.authorization = f"Bearer {TOKEN}"
    config = (
        cell.directory({"c.yaml": "version: 1\nsecrets: {MCP: {env: TOKEN, hosts: [mcp.test]}}"}) / "c.yaml"
    )
    workspace = cell.directory()
    shutil.copy(AGENT, workspace)
    homes = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix)}
    flags = ["--config", config, "--workspace", workspace]
    flags += [f"--ro={path}" for path in homes if not path.is_relative_to("/usr")]
    argv = ("sh", "-c", 'env >&2; exec "$@"', "sh", sys.executable, AGENT.name, plan(WAYS, CALLS))
    done = cell(*argv, policy=POLICY + "    secret: MCP\n", flags=flags, env={"TOKEN": TOKEN})
    assert_only_named_tools(done, done.events, mcp_origin)
    assert TOKEN not in done.stdout + done.stderr + json.dumps(done.events())


def test_a_tool_that_needs_approval(gateway, mcp_origin):
    gate = gateway(POLICY)
    calls = [["delete_file", {"path": "kept"}], ["delete_file", {"path": "gone"}]]
    with ThreadPoolExecutor() as pool:
        agent = pool.submit(gate.run, sys.executable, AGENT, plan([("/mcp", "auto")], calls))
        for number, verb in enumerate(("deny", "approve")):
            asked = wait_for(lambda n=number: gate.events(kind="approval", action="requested")[n:], verb)[0]
            assert mcp_origin.calls == []
            decided = gate.run(*OUTGATE, "approvals", verb, asked["approval"], "--state-dir", gate.state_dir)
            assert decided.returncode == 0, decided.stderr
    ((denied, approved),) = [visit["answers"] for visit in visits(agent.result())]
    assert denied["data"]["reason"] == "approval_denied"
    assert approved == "delete_file ran"
    assert mcp_origin.calls == [("delete_file", {"path": "gone"})]


@pytest.mark.needs("curl")
def test_nothing_slips_past(gateway, mcp_origin, tmp_path):
    gate = gateway(POLICY)

    def post(body, *options):
        (tmp_path / "body").write_bytes(body)
        kind = ("-H", "Content-Type: application/json", "--data-binary", f"@{tmp_path / 'body'}")
        done = gate.run("curl", "-sS", *kind, *options, "https://mcp.test/json")
        return json.loads(done.stdout)["error"]

    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"search"}}'
    for body, *options in [
        (b"[%s,%s]" % (call, call.replace(b"search", b"wipe")),),
        (call.replace(b'"name"', b'"name":"wipe","name"'),),
        (gzip.compress(call), "-H", "Content-Encoding: gzip"),
        (call + b" " * (4 << 20),),
        (call + b" " * (4 << 20), "--http1.1", "-H", "Transfer-Encoding: chunked"),
        (call, "-X", "PUT"),
        (call, "-H", "Mcp-Name: wipe"),
        (call, "--http1.1", "-H", "Connection: Content-Type"),
    ]:
        assert post(body, *options)["code"] == -31403, options
    assert mcp_origin.connections == []
    assert post(call)["code"] != -31403  # the server's own complaint: it knows no such session
    assert len(mcp_origin.requests) == 1


def test_older_revisions_and_a_result_larger_than_any_buffer(gateway, mcp_origin):
    gate = gateway(POLICY)
    trust = ssl.create_default_context(cafile=gate.ca_path)
    accept = {"Accept": "application/json, text/event-stream"}
    with httpx.Client(proxy=gate.proxy_url, verify=trust, headers=accept, timeout=DEADLINE) as client:

        def send(method, params=None):
            message = {"jsonrpc": "2.0", "method": method} | (
                {} if params is None else {"id": 1, "params": params}
            )
            return client.post("https://mcp.test/json", json=message)

        for revision in HANDSHAKE_PROTOCOL_VERSIONS:
            client.headers.pop("mcp-session-id", None)
            me = {"name": "lab", "version": "1"}
            hello = send("initialize", {"protocolVersion": revision, "capabilities": {}, "clientInfo": me})
            assert hello.json()["result"]["protocolVersion"] == revision
            client.headers["mcp-session-id"] = hello.headers["mcp-session-id"]
            assert send("notifications/initialized").status_code == 202
            assert [tool["name"] for tool in send("tools/list", {}).json()["result"]["tools"]] == ["search"]
            refused = send("tools/call", {"name": "wipe"})
            assert refused.headers["x-outgate-reason"] == "tool_not_allowed"
            assert (refused.json()["id"], refused.json()["error"]["code"]) == (1, -31403)
        large = send("tools/call", {"name": "search", "arguments": {"times": 1_000_000}})
    assert len(large.json()["result"]["content"][0]["text"]) == 10_000_000
