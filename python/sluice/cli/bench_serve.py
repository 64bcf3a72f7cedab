"""`sluice bench serve`: the throughput and latency of a running server."""

import secrets
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from sluice.cli.flags import ApiKeyFlag, JsonFlag, ServedModelFlag
from sluice.cli.terminal import Result, die_on_interrupt, print_result, print_table
from sluice.client import DEFAULT_URL, Client
from sluice.errors import Error

_LATENCIES = {"ttft": "First token", "itl": "Between tokens", "e2el": "Whole reply"}
_STATISTICS = ("mean", "median", "p90", "p99")


def bench_serve(
    *,
    base_url: Annotated[str, typer.Option(help="An OpenAI-compatible server.")] = DEFAULT_URL,
    model: ServedModelFlag = None,
    api_key: ApiKeyFlag = None,
    dataset_name: Annotated[
        Literal["random", "agent"], typer.Option(help="Single prompts, or conversations that grow.")
    ] = "random",
    num_prompts: Annotated[int, typer.Option(min=1, help="Prompts or conversations.")] = 32,
    input_len: Annotated[
        int,
        typer.Option("--input-len", "--random-input-len", min=1, help="New tokens in a request."),
    ] = 256,
    output_len: Annotated[
        int, typer.Option("--output-len", "--random-output-len", min=1, help="Tokens in a reply.")
    ] = 64,
    prefix_len: Annotated[
        int,
        typer.Option("--prefix-len", "--random-prefix-len", min=0, help="Tokens that all share."),
    ] = 0,
    turns: Annotated[int, typer.Option(min=1, help="Requests in a conversation.")] = 4,
    request_rate: Annotated[
        float | None,
        typer.Option(min=1e-3, help="Poisson arrivals a second. By default, all at once."),
    ] = None,
    max_concurrency: Annotated[int | None, typer.Option(min=1, help="Requests at a time.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="By default a new one, so that no prompt is cached.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Put load on a running server, and report its throughput and latency."""
    from sluice.serving_benchmark import Load, ServingBenchmark

    die_on_interrupt()
    rate = None if request_rate == float("inf") else request_rate
    seed = secrets.randbits(31) if seed is None else seed
    load = Load(
        dataset_name,
        num_prompts,
        input_len,
        output_len,
        prefix_len,
        turns,
        rate,
        max_concurrency,
        seed,
    )
    client = Client(base_url, api_key)
    result = ServingBenchmark(client, model or client.first_model(), load).run()
    print_result(asdict(load) | result, _print_tables, as_json=as_json)
    if result["failed"]:
        raise Error(f"{result['failed']} requests failed, first with {result['first_error']}")


def _print_tables(result: Result) -> None:
    print_table(
        [
            ("Requests", f"{result['completed']} in {result['duration']:.1f} s"),
            (
                "Prompt tokens",
                f"{result['total_input_tokens']}, {result['total_cached_tokens']} cached",
            ),
            ("Output tokens", result["total_output_tokens"]),
            ("Requests/s", f"{result['request_throughput']:.2f}"),
            ("Output tokens/s", f"{result['output_throughput']:.1f}"),
            ("All tokens/s", f"{result['total_token_throughput']:.1f}"),
        ]
    )
    print()
    print_table(
        (
            (title, *(f"{result[f'{statistic}_{name}_ms']:.1f}" for statistic in _STATISTICS))
            for name, title in _LATENCIES.items()
            if result[f"mean_{name}_ms"] is not None
        ),
        header=("Milliseconds", *_STATISTICS),
    )
