"""`sluice eval`, against the same sums in torch."""

import json

import pytest

from reference import import_transformers
from sluice import LLM
from sluice.evaluation import cut_windows
from sluice.text.tokenizer import Tokenizer
from synthetic.configs import tiny_config

TEXT = "The gate rose, and the river ran under it.\nIt turned the wheel all night. " * 4


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    return path


def test_matches_torch(cli, model, llm, text):
    import_transformers()
    import torch
    from torch.nn.functional import cross_entropy, kl_div

    flags = ["--quantize", "w4a8", "--against", model, "--window", 40, "--max-tokens", 100]
    result = cli("eval", model, "--text", text, "--json", *flags)
    assert "first 100 tokens" in result.stderr

    tokens = Tokenizer.read(model / "tokenizer.json").encode(TEXT, add_special_tokens=False)
    windows = [tokens[:40], tokens[40:80], tokens[80:100]]
    with LLM(model, quantize="w4a8") as quantized:
        own, other = (
            torch.cat([torch.tensor(each.logits(window)[:-1]) for window in windows]).double()
            for each in (quantized, llm)
        )
    targets = torch.tensor([token for window in windows for token in window[1:]])
    divergence = kl_div(own.log_softmax(1), other.softmax(1), reduction="batchmean")
    expected = {
        "tokens": 97,
        "perplexity": cross_entropy(own, targets).exp().item(),
        "reference_perplexity": cross_entropy(other, targets).exp().item(),
        "mean_kl": divergence.item(),
        "top1_agreement": (own.argmax(1) == other.argmax(1)).double().mean().item(),
    }
    measured = json.loads(result.stdout)
    assert {name: measured[name] for name in expected} == pytest.approx(expected)
    assert divergence > 0


def test_a_lossless_change_has_no_divergence(cli, model, text):
    flags = ["--quantize", "w8a8", "--against-quantize", "w8a8", "--against-dispatch-dtype", "bf16"]
    lines = [
        line.split() for line in cli("eval", model, "--text", text, *flags).stdout.splitlines()
    ]
    assert ["Mean", "KL", "divergence", "0.00000", "±", "0.00000"] in lines
    assert ["Top-1", "agreement", "100.00%"] in lines


def test_every_window_begins_with_the_start_token():
    assert cut_windows([1, 2, 3, 4, 5], [9], 3) == [[9, 1, 2], [9, 3, 4], [9, 5]]
    assert cut_windows([1, 2, 3], [], 2) == [[1, 2]]


def test_refusals(cli, model, make_model, text, tmp_path):
    (tmp_path / "empty.txt").touch()
    for flags, cause in [
        (["--text", tmp_path / "empty.txt"], "too little text"),
        (["--text", text, "--window", 510], "the context is 509"),
        (["--text", text, "--against", make_model(tiny_config(vocab_size=320))], "reference 320"),
    ]:
        result = cli("eval", model, *flags)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
