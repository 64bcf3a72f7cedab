"""`sluice bench-moe`."""

import json

import pytest

SMALL = ["--hidden-size", 64, "--width", 32, "--shared-width", 32, "--repeat", 1, "--threads", 1]
# Every token goes to all four experts, so to every other rank.
EVERYWHERE = [*SMALL, "--experts", 4, "--top-k", 4]
ROW_BYTES = {"bf16": 128, "int8": 68, "fp8": 68, "mxfp8": 66, "mxfp4": 34}


def test_a_token_crosses_once_for_each_remote_rank(cli):
    sweep = ["--tokens", "1,70", "--ranks", "1,2,4", "--dispatch-dtype", ",".join(ROW_BYTES)]
    results = json.loads(cli("bench-moe", *EVERYWHERE, *sweep, "--json").stdout)["results"]
    assert len(results) == 2 * 3 * len(ROW_BYTES) * 2
    for result in results:
        tokens, ranks = result["tokens"], result["ranks"]
        assert result["dispatched_rows"] == tokens * (ranks - 1)
        row_bytes = ROW_BYTES[result["dispatch_dtype"]]
        assert result["dispatched_bytes"] == tokens * (ranks - 1) * row_bytes
        assert result["returned_bytes"] == tokens * (4 - 4 // ranks) * ROW_BYTES["bf16"]
        assert result["fused_ms"] > 0 < result["unfused_ms"]


def test_skew_loads_the_first_rank(cli):
    layer = [*SMALL, "--experts", 8, "--top-k", 2, "--ranks", 2, "--quantize", "none"]
    output = cli("bench-moe", *layer, "--tokens", 200, "--skew", "0,100", "--json").stdout
    even, skewed = json.loads(output)["results"]
    assert skewed["dispatched_rows"] == 100 < even["dispatched_rows"]


def test_trace_has_each_rank_and_its_link(cli, tmp_path):
    trace = tmp_path / "trace.json"
    case = ["--tokens", 100, "--ranks", 2, "--quantize", "w8a8", "--link", 1]
    output = cli("bench-moe", *EVERYWHERE, *case, "--trace", trace).stdout
    assert "Link MB/s" in output
    assert list(tmp_path.iterdir()) == [trace]

    events = json.loads(trace.read_text())["traceEvents"]
    tracks = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert tracks == ["rank 0", "rank 0 link", "rank 1", "rank 1 link"] * 2
    spans = [event for event in events if event["ph"] == "X"]
    assert {"compute", "rows", "results"} <= {span["name"] for span in spans}
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", "1,x"], "--tokens takes numbers"),
        (["--tokens", "0"], "tokens is 0"),
        (["--ranks", "0"], "ranks is 0"),
        (["--skew", "nan"], "skew is nan"),
        (["--top-k", "5"], "top_k is 5"),
        (["--dispatch-dtype", "bf16,fp6"], "fp6"),
        (["--trace", "missing/trace.json"], "cannot write the trace"),
    ],
)
def test_bad_flags_get_one_message(cli, flags, message):
    result = cli("bench-moe", *EVERYWHERE, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
