"""OpenAI's API (responses, chat completions, realtime, batches) and the servers that are modelled on it.

The names follow the request types of the Python packages openai 3.77, groq 1.7, mistralai 3.14 and
cohere 7.4, with the search settings that other compatible servers add.
"""

import re

from outgate.proxy.content.model_api.api import Api, Members, by_key, folded, keys

_CLIENT_TOOLS = frozenset(
    {"function", "custom", "namespace", "local_shell", "apply_patch", "computer", "computer_use_preview"}
)
_RUN_BY_EITHER = frozenset({"tool_search", "video_read"})


def _provider_tools(tool: Members) -> list[str]:
    if tool.get("type") is None:  # Cohere's first API, and the listing of an MCP server
        return [] if "name" in tool or "function" in tool else list(tool)
    kind = str(tool["type"])
    if kind in _CLIENT_TOOLS or (kind in _RUN_BY_EITHER and tool.get("execution") == "client"):
        return []
    if kind == "shell" and _is_local(tool.get("environment")):
        return []
    if kind == "mcp" and not tool.get("serverurl"):  # it leads to a service that has no URL to judge
        return ["connector"]
    return [kind]


def _is_local(environment: object) -> bool:
    if not isinstance(environment, dict):
        return environment is None
    return [value for key, value in environment.items() if folded(key) == "type"] == ["local"]


def _error(status: int, reason: str, message: str) -> dict[str, object]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    # The outer `type` and `status` make it an error event on a WebSocket too.
    return {
        "type": "error",
        "status": status,
        "error": {"message": message, "type": kind, "param": None, "code": reason},
    }


API = Api(
    provider_tools=_provider_tools,
    error=_error,
    settings=by_key(
        {
            "web_search": "web_search_options search_settings search_parameters enable_search",
            "compound": "compound_custom",
            "connector": "connectors connector_id",
            "mcp": "mcp_servers",
            "plugin": ".plugins",
            "data_source": ".data_sources",
            # What is stored at the provider may hold any tool or URL, and the gateway cannot see it.
            "stored_prompt": "prompt.id",
            "cached_content": "cached_content",
            "batch": "input_file_id input_files",
            "fine_tuning": "training_file training_files",
            "agent": ".assistant_id .agent_id",
        }
    ),
    routes={
        "alpha search": "web_search",  # Codex's own search endpoint
        "wham apps": "connector",
        "evals": "evals",
        **dict.fromkeys(("agents", "threads", "wham tasks", "codex tasks"), "agent"),
    },
    inert=keys(
        """
        arguments action results tool_results functions parameters tool_choice allowed_tools headers
        annotations citations tool_reference:url document.data
        schema json_schema guided_json structured_outputs logit_bias metadata client_metadata
        """
    ),
    uploads=re.compile(r"(?:/[\w-]+)*/v1/(?:files|uploads/[\w-]+/parts)"),
    free_form=keys("documents prompt.variables"),
    maybe_urls=keys("file_data file_id input_audio input_audio.data image images audio video webhook"),
    models={
        "web_search": re.compile(r"(?<![a-z])(?:search|sonar|deep-research)(?![a-z])|:online"),
        "compound": re.compile(r"(?<![a-z])compound(?![a-z])"),
    },
)
