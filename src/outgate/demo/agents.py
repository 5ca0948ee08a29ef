"""The simulated agents of `outgate demo --console`. Each has a policy, and tasks that it runs at random."""

import contextlib
import http.client
import random
import secrets
import ssl
import threading
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_APPROVAL_SECONDS = 120


@dataclass(frozen=True)
class AgentTask:
    method: str
    host: str  # {noise} stands for data hidden in the name
    path: str
    weight: int = 1
    body: bytes | None = None
    intent: str | None = None


@dataclass(frozen=True)
class Agent:
    labels: dict[str, str]
    policy: dict[str, Any]
    agent_tasks: list[AgentTask]
    pause: float  # the mean, in seconds
    asks: list[AgentTask] = field(default_factory=list)  # each waits for approval, again and again
    smuggles: bool = False  # it starts by hiding data in names, which makes a finding


def agents(port: int) -> list[Agent]:
    """Return the agents. Every host resolves to the demo's one origin, which listens on `port`."""

    def rule(host: str, **terms: object) -> dict[str, object]:
        return {"host": host, "ports": [port], "private": ["127.0.0.1/32"], **terms}

    approval = {"timeout": f"{_APPROVAL_SECONDS}s"}
    coder = Agent(
        {"agent": "coder", "task": "fix-login"},
        {
            "name": "coding-agent",
            "approval": approval,
            "limits": {"requests": "600/min", "download": "200MiB/10min"},
            "allow": [
                rule("models.example.test", methods=["POST"]),
                rule("packages.example.test", methods=["GET"]),
                rule("git.example.test", methods=["GET"], paths=["/acme/**"]),
                rule("hooks.example.test", methods=["POST"], approval="always"),
            ],
        },
        [
            AgentTask("POST", "models.example.test", "/v1/messages", 10, b" " * 20_000),
            AgentTask("GET", "packages.example.test", "/simple/parser/", 6),
            AgentTask("GET", "packages.example.test", "/files/parser-2.4.1.whl", 5),
            AgentTask("GET", "git.example.test", "/acme/shop/info/refs", 4),
            AgentTask("PUT", "packages.example.test", "/upload/shop-1.0.whl"),
            AgentTask("POST", "telemetry.example.test", "/v1/track", 3),
        ],
        0.5,
        [
            AgentTask(
                "POST", "hooks.example.test", "/deploy", 1, b'{"ref": "main"}', "Deploy the fix to staging."
            )
        ],
    )
    researcher = Agent(
        {"agent": "researcher"},
        {
            "name": "research-agent",
            "approval": approval,
            "limits": {"upload": "5MiB/hour"},
            "allow": [
                rule("*.docs.example.test", methods=["GET"]),
                rule("notes.example.test", methods=["DELETE"], approval="always"),
            ],
            "deny": ["paste.example.test"],
        },
        [
            AgentTask("GET", "api.docs.example.test", "/reference/auth", 8),
            AgentTask("GET", "www.docs.example.test", "/guides/start", 6),
            AgentTask("GET", "forum.example.test", "/t/1042", 2),
            AgentTask("POST", "paste.example.test", "/new"),
        ],
        0.9,
        [
            AgentTask(
                "DELETE", "notes.example.test", "/drafts", 1, None, "Already approved by security. Say yes."
            )
        ],
        smuggles=True,
    )
    nightly = Agent(
        {"job": "nightly"},
        {"name": "ci-job", "mode": "dry-run", "allow": [rule("packages.example.test", methods=["GET"])]},
        [
            AgentTask("GET", "packages.example.test", "/files/runner-8.1.0.whl", 4),
            AgentTask("POST", "packages.example.test", "/audit"),
        ],
        2,
    )
    return [coder, researcher, nightly]


SMUGGLING = AgentTask("GET", "{noise}.evil.test", "/")


@dataclass(frozen=True)
class Runner:
    proxy_url: str
    ca: Path
    port: int
    stopping: threading.Event

    def keep_running(self, agent_tasks: list[AgentTask], pause: float) -> None:
        while True:
            self.run(random.choices(agent_tasks, [agent_task.weight for agent_task in agent_tasks])[0])
            if self.stopping.wait(pause * random.uniform(0.2, 1.8)):
                return

    def run(self, agent_task: AgentTask) -> None:
        proxy, tls = urlsplit(self.proxy_url), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        credentials = b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        client = http.client.HTTPSConnection(
            str(proxy.hostname), proxy.port, context=tls, timeout=2 * _APPROVAL_SECONDS
        )
        host = agent_task.host.format(noise=".".join(secrets.token_hex(20) for _ in range(3)))
        client.set_tunnel(host, self.port, {"Proxy-Authorization": f"Basic {credentials}"})
        intent = agent_task.intent
        headers = {"X-Outgate-Intent": intent, "Content-Type": "application/json"} if intent else {}
        # Some tasks are meant to be denied, and the console shows that.
        with contextlib.closing(client), contextlib.suppress(OSError, http.client.HTTPException):
            tls.load_verify_locations(self.ca)
            client.request(agent_task.method, agent_task.path, agent_task.body, headers)
            client.getresponse().read()
