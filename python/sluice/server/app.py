"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from sluice.server.access import SitePolicy, matched_key
from sluice.server.context import (
    ServeContext,
    error_response,
    escaped,
    is_anthropic,
    json_response,
    logger,
)
from sluice.server.errors import ApiError, unavailable
from sluice.server.generate import generate
from sluice.server.inputs import Conversation, Json
from sluice.server.openapi import describe_api
from sluice.server.protocols.base import GenerationRequest
from sluice.server.protocols.chat import ChatCompletionRequest
from sluice.server.protocols.completions import CompletionRequest
from sluice.server.protocols.encoding import to_json
from sluice.server.protocols.messages import CountTokensRequest, MessagesRequest
from sluice.server.protocols.openai import TokenNames
from sluice.server.protocols.responses import ResponsesRequest
from sluice.server.protocols.tokenize import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)
from sluice.server.state import ServerState

Handler = Callable[[ServeContext], Coroutine[Any, Any, None]]


_EXPOSED_HEADERS = ("request-id", "retry-after", "x-request-id", "x-sluice-ignored")


def make_app(state: ServerState, *, on_loopback: bool) -> ASGIApp:
    settings = state.settings
    policy = SitePolicy(settings, on_loopback=on_loopback)
    routes: ASGIApp = _make_routes(state)
    if settings.allowed_origins:
        routes = CORSMiddleware(
            routes,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            allow_private_network=True,
            expose_headers=_EXPOSED_HEADERS,
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{settings.root_path}/"):
            scope["path"] = scope["path"].removeprefix(settings.root_path)
        request, answer = Request(scope), routes
        try:
            policy.check(request.headers)
        except ApiError as error:
            answer = await _refuse(request, error)
        await answer(scope, receive, send)

    return app


def _make_routes(state: ServerState) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(ApiError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)

    @app.get("/health")
    async def health() -> Response:
        problem = "shutting down" if state.draining else await state.monitor.problem()
        if problem:
            raise unavailable(problem)
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        await state.monitor.probe()
        text = await asyncio.to_thread(generate_latest, state.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def check_key(request: Request) -> None:
        keys = state.settings.api_keys
        request.state.api_key = matched_key(request.headers, keys) if keys else ""
        if request.state.api_key is None:
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    api = APIRouter(dependencies=[Depends(check_key)])
    _add_model_routes(api, state)
    about = {"version": version("sluice")}
    document = cache(lambda: describe_api(app.routes))
    api.add_api_route("/version", lambda: about, name="version")
    api.add_api_route("/openapi.json", lambda: document(), include_in_schema=False)
    for path, handler in _POST_ROUTES.items():
        api.add_api_route(path, _endpoint(state, handler), methods=["POST"])
    app.include_router(api)
    return app


def _endpoint(state: ServerState, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return ServeContext(state, handler, request.state.api_key)

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
    where = f"{escaped(request.method)} {escaped(request.scope['path'])}"
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        error = ApiError(f"{error.detail}: {where}", status=error.status_code)
    assert isinstance(error, ApiError)
    cause = f" cause={error.message!a}" if error.status >= 500 or error.status == 403 else ""
    logger.info("%s %d%s", where, error.status, cause)
    return error_response(request, error, headers)


def _add_model_routes(api: APIRouter, state: ServerState) -> None:
    names = state.settings.model_names

    def describe(name: str, request: Request) -> Json:
        if is_anthropic(request):
            return {
                "id": name,
                "type": "model",
                "display_name": name,
                "created_at": datetime.fromtimestamp(state.created, UTC).isoformat(),
                "lifecycle": "active",
                "max_input_tokens": state.max_model_len - 1,
            }
        return {
            "id": name,
            "object": "model",
            "created": state.created,
            "owned_by": "sluice",
            "max_model_len": state.max_model_len,
        }

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        data = [describe(name, request) for name in names]
        return json_response(to_json({"object": "list", "data": data, **page}), 200, {})

    @api.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        state.settings.check_model(name)
        return describe(name, request)

    @api.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        """With this, lm-eval tokenises through the server."""
        return dict(state.settings.tokenizer_info)


async def _answer(work: Callable[[ServeContext, Json], Json], ctx: ServeContext) -> None:
    await ctx.send_json(await ctx.prepare(lambda fields: to_json(work(ctx, fields))))


def _count_tokens(kind: type[GenerationRequest], ctx: ServeContext, fields: Json) -> Json:
    request = ctx.read(kind, fields).to_input(ctx.parsing)
    assert isinstance(request.source, Conversation)
    prompt = ctx.state.input_processor.chat_prompt(request.source)
    label = {"object": "response.input_tokens"} if kind is ResponsesRequest else {}
    return {**label, "input_tokens": len(prompt.token_ids)}


def _tokenize(ctx: ServeContext, fields: Json) -> Json:
    input_processor, tokenizer = ctx.state.input_processor, ctx.state.text.require_tokenizer()
    body: TokenizeChatRequest | TokenizeTextRequest
    if "messages" in fields:
        body = ctx.read(TokenizeChatRequest, fields)
        tokens = input_processor.chat_prompt(body.conversation(ctx.parsing)).token_ids
    else:
        body = ctx.read(TokenizeTextRequest, fields)
        tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    result = {"tokens": tokens, "count": len(tokens), "max_model_len": ctx.state.max_model_len}
    if body.return_token_strs:
        result["token_strs"] = list(map(TokenNames(tokenizer).name, tokens))
    return result


def _detokenize(ctx: ServeContext, fields: Json) -> Json:
    tokens = ctx.read(DetokenizeRequest, fields).tokens
    ctx.state.input_processor.check_tokens(tokens, "tokens")
    tokenizer = ctx.state.text.require_tokenizer()
    return {"prompt": tokenizer.decode(tokens, skip_special_tokens=False)}


_POST_ROUTES: dict[str, Handler] = {
    "/v1/chat/completions": partial(generate, ChatCompletionRequest),
    "/v1/completions": partial(generate, CompletionRequest),
    "/v1/responses": partial(generate, ResponsesRequest),
    "/v1/messages": partial(generate, MessagesRequest),
    "/v1/responses/input_tokens": partial(_answer, partial(_count_tokens, ResponsesRequest)),
    "/v1/messages/count_tokens": partial(_answer, partial(_count_tokens, CountTokensRequest)),
    "/tokenize": partial(_answer, _tokenize),
    "/detokenize": partial(_answer, _detokenize),
}
