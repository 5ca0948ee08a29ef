"""Google's Gemini API: generateContent, interactions, caches, batches, Live and the OpenAI-compatible path.

The names follow the request types of the Python package google-genai, version 3.12. One description covers
all of them, so no spelling of a path can choose a more lenient one.
"""

import re

from outgate.proxy.content.model_api import openai
from outgate.proxy.content.model_api.api import Api, Members, by_key, folded, keys

_CLIENT_TYPES = frozenset({"function", "computer_use"})
_CLIENT_KEYS = keys("function_declarations computer_use function")
_PROVIDER_TOOLS = (
    "google_search google_search_retrieval google_maps url_context code_execution file_search retrieval "
    "enterprise_web_search parallel_ai_search exa_ai_search mcp_servers"
)
_PROVIDER_KEYS = {folded(name): name for name in _PROVIDER_TOOLS.split()}
_STATUSES = {403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}


def _provider_tools(tool: Members) -> list[str]:
    """In generateContent each key of an entry is a tool. The other calls give an entry a `type`."""
    present = [key for key, value in tool.items() if value is not None]
    if "type" not in present:
        return [_PROVIDER_KEYS.get(key, key) for key in present if key not in _CLIENT_KEYS]
    kind = str(tool["type"])
    by_client = kind in _CLIENT_TYPES or (kind == "tool_search" and tool.get("execution") == "client")
    return [_PROVIDER_KEYS[key] for key in present if key in _PROVIDER_KEYS] + ([] if by_client else [kind])


def _error(status: int, reason: str, message: str) -> dict[str, object]:
    name = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
    return {"error": {"code": status, "message": message, "status": name}}


API = Api(
    provider_tools=_provider_tools,
    error=_error,
    settings={
        **openai.API.settings,
        **by_key({"agent": "agent", "environment": "environment", "batch": "input_config.file_name"}),
    },
    routes={"agents": "agent", "triggers": "agent", "environments": "environment"},
    inert=keys(
        """
        function_call.args function_response.response function_responses.response
        tool_call.args tool_response.response part_metadata
        arguments annotations tool_choice allowed_tools headers labels metadata user_metadata
        schema json_schema response_schema response_json_schema properties $defs examples
        """
    ),
    uploads=re.compile(r"/upload/v1\w*/files"),
    free_form=keys("result"),
    maybe_urls=openai.API.maybe_urls | keys("sources.source"),
    own_files=re.compile(r"(?:https://generativelanguage\.googleapis\.com/v1[a-z0-9]*/)?files/[a-z0-9-]+"),
    # Google's front end takes a method, headers and a body from `$` parameters, and fields from dotted ones.
    overriding_query=re.compile(r"(?:^|[&;])(?:\$(?!(?:alt|fields|prettyPrint|\.xgafv)=)|[^&;=$]*\.)"),
)
