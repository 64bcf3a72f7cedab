"""The document at /openapi.json."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

from sluice.server.inputs import Json
from sluice.server.protocols.base import BaseRequest
from sluice.server.protocols.chat import ChatCompletionRequest
from sluice.server.protocols.completions import CompletionRequest
from sluice.server.protocols.messages import CountTokensRequest, MessagesRequest
from sluice.server.protocols.responses import ResponsesRequest
from sluice.server.protocols.tokenize import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)

# The routes parse their own bodies, off the event loop, so FastAPI does not know these.
_BODIES: dict[str, list[type[BaseRequest]]] = {
    "/v1/chat/completions": [ChatCompletionRequest],
    "/v1/completions": [CompletionRequest],
    "/v1/responses": [ResponsesRequest],
    "/v1/responses/input_tokens": [ResponsesRequest],
    "/v1/messages": [MessagesRequest],
    "/v1/messages/count_tokens": [CountTokensRequest],
    "/tokenize": [TokenizeTextRequest, TokenizeChatRequest],
    "/detokenize": [DetokenizeRequest],
}


def describe_api(routes: Sequence[BaseRoute]) -> Json:
    document = get_openapi(title="sluice", version=version("sluice"), routes=routes)
    references, schemas = models_json_schema(
        [(kind, "validation") for kinds in _BODIES.values() for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, kinds in _BODIES.items():
        options = [references[kind, "validation"] for kind in kinds]
        content = {
            "application/json": {"schema": {"anyOf": options} if options[1:] else options[0]}
        }
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document
