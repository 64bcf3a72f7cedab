"""`sluice serve`: OpenAI's and Anthropic's APIs over HTTP."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sluice.cli.flags import ENGINE_FLAGS, JSON_OBJECT, SAMPLING_FLAGS, FlagGroup, ModelArgument
from sluice.cli.serve_args import VLLM_FLAGS
from sluice.cli.values import parse_strings
from sluice.cli.vllm_flags import translate
from sluice.errors import PlanError
from sluice.files import read_text
from sluice.multimodal.sources import MediaAccess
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
        "allowed_local_media_path": (Path, "A folder whose images requests may name."),
        "allowed_media_domains": (list[str], "The hosts from which images may be fetched."),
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

CHAT_FLAGS = FlagGroup(
    "Chat",
    {
        "chat_template": (str, "A Jinja file, or its text, to use instead of the checkpoint's."),
        "default_chat_template_kwargs": (JSON_OBJECT, "Variables for the template."),
        "thinking": (bool, "Whether the model reasons first, unless a request says."),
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
    variables = chat.get("default_chat_template_kwargs", {})
    if "thinking" in chat:
        variables["enable_thinking"] = chat["thinking"]
    keys, template = _api_keys(access.get("api_key")), _template(chat.get("chat_template"))

    from sluice.server import main
    from sluice.server.settings import Settings
    from sluice.server.tls import tls_context

    settings = Settings(
        model_names=served_model_name or [model],
        root_path=f"/{root_path.strip('/')}".rstrip("/"),
        api_keys=keys,
        allowed_hosts=_strings(access, "allowed_hosts", []),
        allowed_origins=list(map(_origin, _strings(access, "allowed_origins", []))),
        allowed_methods=[method.upper() for method in _strings(access, "allowed_methods", ["*"])],
        allowed_headers=_strings(access, "allowed_headers", ["*"]),
        allow_credentials=access.get("allow_credentials", False),
        tls=tls_context(**tls),
        image_placeholders=images == "placeholder",
        media_access=_media_access(access),
        media_limits=vllm.media_limits,
        sampling=vllm.sampling | sampling,
        max_tokens_cap=vllm.max_tokens_cap,
        checkpoint_limits_tokens=vllm.checkpoint_limits_tokens,
        template_variables=variables,
        thinking_budget=thinking_budget,
        stall_seconds=stall_timeout,
        shutdown_seconds=shutdown_timeout,
    )
    main.serve(
        model, vllm.engine, settings, host=host, port=port, chat_template=template, notes=vllm.notes
    )


def _api_keys(flags: list[str] | None) -> list[str]:
    """A variable holds one key, whatever is in it."""
    sources = [("--api-key", flags)] if flags else []
    sources += [(name, [os.environ[name]]) for name in _KEY_VARIABLES if name in os.environ]
    source, keys = sources[0] if sources else ("", [])
    if not all(map(str.strip, keys)):
        raise PlanError(f"{source} is empty")
    return [key.strip() for key in keys]


def _media_access(flags: dict[str, Any]) -> MediaAccess:
    folder = flags.get("allowed_local_media_path")
    if folder is not None and not folder.is_dir():
        raise PlanError(f"--allowed-local-media-path: {folder} is not a folder")
    domains = [domain.lower() for domain in _strings(flags, "allowed_media_domains", [])]
    for domain in domains:
        if "/" in domain or "*" in domain or domain.count(":") == 1:
            raise PlanError(f"--allowed-media-domains: {domain!r} is not a name like example.com")
    return MediaAccess(folder and folder.resolve(), domains)


def _template(given: str | None) -> str | None:
    if given is None or ("{" in given and not os.path.exists(given)):
        return given
    return read_text(Path(given))


def _strings(flags: dict[str, Any], name: str, default: list[str]) -> list[str]:
    try:
        return [item for text in flags.get(name, default) for item in parse_strings(text)]
    except ValueError as error:
        raise PlanError(f"--{name.replace('_', '-')}: {error}") from None


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    scheme, separator, address = origin.partition("://")
    if origin not in ("*", "null") and (not separator or "/" in address or "*" in address):
        raise PlanError(
            f"--allowed-origins: {given!r} is neither * nor an origin like http://localhost:3000"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
