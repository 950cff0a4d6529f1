"""The gateway's OpenAPI document, from the types that it checks and answers with."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from starlette.routing import compile_path

from worker.gateway.api import Api

_MODE: JsonSchemaMode = "validation"


def document(apis: Sequence[Api], needs_key: bool) -> dict[str, Any]:
    endpoints = [(api, endpoint) for api in apis for endpoint in api.endpoints]
    types = (kind for api, each in endpoints for kind in (each.body, each.response, api.error_type))
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, _MODE, TypeAdapter(kind)) for kind in dict.fromkeys(types)],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[kind, _MODE]}}}

    paths = {}
    for api, endpoint in endpoints:
        _, path, names = compile_path(endpoint.path)
        operation = {
            "summary": endpoint.summary,
            "tags": [api.name],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in names
            ],
            "requestBody": {"required": True} | content(endpoint.body),
            "responses": {
                "200": {"description": "The answer"} | content(endpoint.response),
                "default": {"description": "Why there is none"} | content(api.error_type),
            },
        }
        paths[path] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Bucketline", "version": version("bucketline")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if needs_key else [],
    }
