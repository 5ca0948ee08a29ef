"""Describes a route, and builds the OpenAPI 3.1 document from the table of routes."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from aiohttp import web
from pydantic import TypeAdapter

from outgate.base.version import __version__
from outgate.config.tokens import Role
from outgate.control import problems, requests, responses
from outgate.control.console.passes import Credential

JSON = "application/json"

_REFERENCE = "#/components/schemas/{model}"
_TEXT = {"type": "string"}


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    # With roles it is given a Call, and the body or the query if it takes one; without, the Services.
    handler: Callable[..., Awaitable[web.StreamResponse]]
    roles: frozenset[Role] | None  # None: it needs no token
    summary: str
    gives: type | None = None
    body: type[requests.Body] | None = None
    query: type[requests.Query] = requests.Query
    headers: tuple[str, ...] = ()
    status: int = 200
    media: tuple[str, ...] = (JSON,)
    also: Credential | None = None  # what it takes besides a token

    @property
    def operation(self) -> str:
        return self.handler.__name__


@functools.cache
def document(routes: tuple[Route, ...]) -> dict[str, Any]:
    used: list[type] = [
        model for route in routes for model in (route.body, route.gives, route.query) if model
    ]
    used.append(responses.Problem)
    _, found = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in dict.fromkeys(used)], ref_template=_REFERENCE
    )
    schemas = found["$defs"]
    queries = {query: schemas.pop(query.__name__)["properties"] for query in {one.query for one in routes}}
    paths: dict[str, dict[str, object]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, queries[route.query])
    return {
        "openapi": "3.1.0",
        "info": {"title": "Outgate control API", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, query: dict[str, dict[str, Any]]) -> dict[str, object]:
    parameters: list[dict[str, object]] = [
        {"name": name, "in": "query", "schema": _never_null(schema)} for name, schema in query.items()
    ]
    for name in route.headers:
        parameters.append({"name": name, "in": "header", "schema": _TEXT})
    if "{id}" in route.path:
        parameters.append({"name": "id", "in": "path", "required": True, "schema": _TEXT})
    success: dict[str, object] = {"description": HTTPStatus(route.status).phrase}
    if route.media:
        shape = _reference(route.gives) if route.gives else {"type": "object"}
        success["content"] = {media: {"schema": shape if media == JSON else _TEXT} for media in route.media}
    failure = {
        "description": "Why the call failed.",
        "content": {problems.MEDIA_TYPE: {"schema": _reference(responses.Problem)}},
    }
    operation: dict[str, object] = {
        "operationId": route.operation,
        "summary": route.summary,
        "parameters": parameters,
        "responses": {str(route.status): success, "4XX": failure, "503": failure},
        "security": [{"token": []}] if route.roles else [],
    }
    if route.roles:
        also = f" A console's {route.also.value} may stand for the token." if route.also else ""
        operation["description"] = f"Roles: {', '.join(sorted(route.roles))}.{also}"
    if route.body:
        required = any(field.is_required() for field in route.body.model_fields.values())
        operation["requestBody"] = {
            "required": required,
            "content": {JSON: {"schema": _reference(route.body)}},
        }
    return operation


def _reference(model: type) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def _never_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop null from a parameter's type, since a URL leaves an optional parameter out."""
    if "anyOf" not in schema:
        return schema
    return {**schema["anyOf"][0], **{key: schema[key] for key in schema.keys() - {"anyOf", "default"}}}
