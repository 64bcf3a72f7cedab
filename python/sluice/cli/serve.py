"""`sluice serve`: OpenAI's and Anthropic's APIs over HTTP."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sluice.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, FlagGroup, ModelArgument
from sluice.cli.request_flags import (
    CHAT_FLAGS,
    media_access,
    strings,
    template_source,
    template_variables,
)
from sluice.cli.serve_args import VLLM_FLAGS
from sluice.cli.vllm_flags import translate
from sluice.errors import PlanError
from sluice.options import EngineOptions

_KEY_VARIABLES = ("SLUICE_API_KEY", "VLLM_API_KEY")

ACCESS_FLAGS = FlagGroup(
    "Access",
    {
        "api_key": (list[str], "Keys, of which a client needs one. By default, SLUICE_API_KEY."),
        "allowed_hosts": (list[str], "Names that a proxy or a container reaches the server by."),
        "allowed_origins": (list[str], "The web pages that may call the server. By default, none."),
        "allowed_methods": (list[str], "The methods that those pages may use. By default, all."),
        "allowed_headers": (list[str], "The headers that they may send. By default, all."),
        "allow_credentials": (bool, "Let them send cookies and client certificates."),
    },
)

TLS_FLAGS = FlagGroup(
    "TLS",
    {
        "ssl_certfile": (Path, "The certificate chain, in PEM."),
        "ssl_keyfile": (Path, "Its private key, unless that is in the same file."),
        "ssl_ca_certs": (Path, "The authorities that sign clients' certificates."),
        "ssl_cert_reqs": (int, "A client's certificate is 0 not asked for, 1 optional, 2 needed."),
        "ssl_ciphers": (str, "OpenSSL's list of ciphers, for TLS 1.2."),
    },
)


@ENGINE_FLAGS.passed_as("engine")
@SAMPLING_FLAGS.passed_as("sampling")
@TLS_FLAGS.passed_as("tls")
@ACCESS_FLAGS.passed_as("access")
@CHAT_FLAGS.passed_as("chat")
def serve(
    context: typer.Context,
    model: ModelArgument,
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    root_path: Annotated[str, typer.Option(help="A prefix that a proxy leaves on paths.")] = "",
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's names in the API, instead of MODEL.")
    ] = None,
    thinking_budget: Annotated[
        int | None, typer.Option(min=0, help="The most thinking tokens, unless a request says.")
    ] = None,
    images: Annotated[
        Literal["refuse", "placeholder"],
        typer.Option(help="Refuse what the model cannot see, or put a note in its place."),
    ] = "refuse",
    max_queued_requests: Annotated[
        int, typer.Option(min=0, max=1 << 20, help="Sequences that may wait; more get a 429.")
    ] = 1024,
    stall_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds of one step after which /health fails.")
    ] = 300,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
    ] = 30,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        typer.Option(case_sensitive=False, help="Above info, requests are not logged."),
    ] = "info",
    chat: dict[str, Any],
    access: dict[str, Any],
    tls: dict[str, Any],
    sampling: dict[str, Any],
    engine: EngineOptions,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Sampling flags set the defaults of requests.

    It also reads the flags of `vllm serve`, and --config FILE with flags in YAML. Each is obeyed,
    logged as having no meaning here, or refused with the reason.
    """
    vllm = translate(context.meta[VLLM_FLAGS], model, engine)
    os.environ.update(vllm.environment)
    vllm.engine["max_queued_requests"] = max_queued_requests
    keys, template = _api_keys(access.get("api_key")), template_source(chat)

    from sluice.server import main
    from sluice.server.settings import Settings
    from sluice.server.tls import tls_context

    settings = Settings(
        model_names=served_model_name or [model],
        root_path=f"/{root_path.strip('/')}".rstrip("/"),
        api_keys=keys,
        allowed_hosts=strings(access, "allowed_hosts", []),
        allowed_origins=list(map(_origin, strings(access, "allowed_origins", []))),
        allowed_methods=[method.upper() for method in strings(access, "allowed_methods", ["*"])],
        allowed_headers=strings(access, "allowed_headers", ["*"]),
        allow_credentials=access.get("allow_credentials", False),
        tls=tls_context(**tls),
        image_placeholders=images == "placeholder",
        media_access=media_access(chat),
        media_limits=vllm.media_limits,
        sampling=vllm.sampling | sampling,
        max_tokens_cap=vllm.max_tokens_cap,
        checkpoint_limits_tokens=vllm.checkpoint_limits_tokens,
        template_variables=template_variables(chat),
        thinking_budget=thinking_budget,
        stall_seconds=stall_timeout,
        shutdown_seconds=shutdown_timeout,
    )
    main.serve(
        model,
        vllm.engine,
        settings,
        host=host,
        port=port,
        chat_template=template,
        notes=vllm.notes,
        log_level=log_level.upper(),
    )


def _api_keys(flags: list[str] | None) -> list[str]:
    """A variable holds one key, whatever is in it."""
    sources = [("--api-key", flags)] if flags else []
    sources += [(name, [os.environ[name]]) for name in _KEY_VARIABLES if name in os.environ]
    source, keys = sources[0] if sources else ("", [])
    if not all(map(str.strip, keys)):
        raise PlanError(f"{source} is empty")
    return [key.strip() for key in keys]


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    scheme, separator, address = origin.partition("://")
    if origin not in ("*", "null") and (not separator or "/" in address or "*" in address):
        raise PlanError(
            f"--allowed-origins: {given!r} is neither * nor an origin like http://localhost:3000"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
