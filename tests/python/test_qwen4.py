"""Qwen4: hyper-connections, sparse attention and n-gram embeddings."""

import sys
from functools import cache, partial

import ml_dtypes
import numpy as np
import pytest

import llama_cpp
from accuracy import BF16_LIMIT, W8A8_LIMIT, distance, random_tokens, relative_l2
from cache_sizes import cache_memory
from reference import import_transformers, load_reference, reference_model
from sluice import LLM, CheckpointError, PlanError, SamplingParams
from sluice.locate import plan_model
from synthetic.configs import EOS, QWEN4_TYPES, tiny_config
from synthetic.storage import COMPRESSED_TENSORS, Layout, dequantized, edit_json, write_json
from synthetic.vision import write_vision_model
from synthetic.weights import draft_head_tensors, ngram_heads, random_tensors
from test_speculation import NARROW, draft_logits, runs_until_drafted
from test_vision import Reference, distance_from

CONFIG = tiny_config("qwen4_exp")
PUBLISHED = Layout(stacked=True, nested=True, shards=3)
# Nearly five times the indexer's budget, and n-grams that meet the end of a text.
PROMPTS = [random_tokens(length) for length in (1, 2, 67, 381)]
PROMPTS[2][3::4] = [EOS] * 16
PROMPTS[3][5::7] = [EOS] * 54
# Rounding swaps near-tied blocks in the indexer, which is most of the error. Settings that do not
# concern it are compared where it keeps every block.
DENSE = {"indexer_budget": 512}
SETTINGS = {
    "silu gate": DENSE | {"output_gate_type": "silu"},
    "longer n-grams": DENSE | {"ngram_size": 4, "heads_per_ngram": 2, "ple_conv_kernel_size": 2},
    "seed": DENSE | {"seed": 7},
    "no table": DENSE | {"ple_layer_ids": []},
    "pairs": {"indexer_compress_ratio": 2, "indexer_n_heads": 6},
}


@pytest.fixture(autouse=True)
def _ties_go_to_the_lower_index(monkeypatch):
    """transformers leaves ties to torch.topk, unless it is asked not to."""
    models = import_transformers().models
    for name in QWEN4_TYPES:
        module = getattr(getattr(models, name), f"modeling_{name}")
        select = partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", select)


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return [llm.logits(prompt) for prompt in PROMPTS]


@cache
def expected_of(folder):
    return list(map(reference_model(folder), PROMPTS))


def is_near(actual, folder, limit=BF16_LIMIT):
    found = distance(actual, expected_of(folder), PROMPTS)
    assert found.within(limit), found
    return True


@pytest.fixture(scope="module")
def stored(make_model):
    return cache(lambda name="qwen4_exp": make_model(tiny_config(name), PUBLISHED))


@pytest.fixture(scope="module")
def with_head(make_model):
    config = CONFIG | {"mtp_num_hidden_layers": 1}
    return make_model(config, tensors=random_tensors(config) | draft_head_tensors(config))


@pytest.mark.parametrize("name", QWEN4_TYPES)
def test_matches_transformers(stored, name, isa):
    assert is_near(logits_of(stored(name)), stored(name))


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_settings_match_transformers(make_model, settings):
    folder = make_model(CONFIG | settings)
    assert is_near(logits_of(folder), folder)


def zero(pattern):
    def change(model, _monkeypatch):
        for name, parameter in model.named_parameters():
            if pattern in name:
                parameter.data.zero_()

    return change


def set_on(ending, **attributes):
    def change(model, _monkeypatch):
        for name, module in model.named_modules():
            if name.endswith(ending):
                vars(module).update(attributes)

    return change


def no_indexer_rope(model, monkeypatch):
    module = sys.modules[type(model).__module__]
    rotate = module.apply_rotary_pos_emb
    monkeypatch.setattr(
        module,
        "apply_rotary_pos_emb",
        lambda q, k=None, *rest, **named: q if k is None else rotate(q, k, *rest, **named),
    )


def no_unfinished_block(model, monkeypatch):
    module = sys.modules[type(model).__module__]
    select = module.select_compression_indices

    def without_tail(scores, mask, budget, **named):
        indices = select(scores, mask, budget, **named)
        indices[:, 2 * budget :, budget:] = -1
        return indices

    monkeypatch.setattr(module, "select_compression_indices", without_tail)


REMOVALS = {
    "mixing gates": zero("input_mix_weight_up"),
    "injection weights": zero("block_inject_weight"),
    "stream norm weights": zero("hc_norm"),
    "norm of each stream": set_on("hc_norm", group_size=None),
    "sparsity": set_on("indexer", token_budget=512),
    "indexer key norm": zero("k_layernorm"),
    "indexer query norm": zero("q_layernorm"),
    "indexer RoPE": no_indexer_rope,
    "unfinished block": no_unfinished_block,
    "n-gram values": zero("value_proj"),
    "n-gram gate": zero("key_proj"),
    "n-gram convolution": zero("ple.conv1d"),
    "dilation": set_on("ple.conv1d", dilation=(1,)),
    "n-grams end at EOS": set_on("ple_embedding", eos_token_id=EOS + 1),
    "sigmoid gate": set_on("linear_attn.norm", activation="silu"),
}


@pytest.mark.parametrize("removal", REMOVALS.values(), ids=REMOVALS)
def test_removing_a_mechanism_would_be_noticed(stored, removal, monkeypatch):
    expected = expected_of(stored())
    without = reference_model(stored(), lambda model: removal(model, monkeypatch))
    found = distance(list(map(without, PROMPTS)), expected, PROMPTS)
    assert found.relative_l2 > BF16_LIMIT.relative_l2, found


def test_int8_matches_transformers(make_model, stored):
    floats = dequantized(random_tensors(CONFIG), COMPRESSED_TENSORS)
    exact = make_model(CONFIG, Layout("f32"), tensors=floats)
    assert is_near(logits_of(make_model(CONFIG, COMPRESSED_TENSORS)), exact, W8A8_LIMIT)


def as_fp8_table(stored):
    """One scale serves all the shards of a table."""
    for name in [name for name in stored if ".shard_" in name]:
        stored[name] = (stored[name].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
        stored[name.partition(".shard_")[0] + ".weight_scale"] = np.float32([1 / 64])


def test_an_fp8_table_gives_the_bits_of_its_values_also_after_quantize(make_model, cli, tmp_path):
    def as_floats(stored):
        as_fp8_table(stored)
        for name in [name for name in stored if ".ngram_embedding." in name]:
            values = stored.pop(name).astype(np.float32) / 64
            stored |= {name: values} if ".shard_" in name else {}

    fp8, floats = (make_model(CONFIG, damage=change) for change in (as_fp8_table, as_floats))
    expected = logits_of(floats)[3]
    for place in ("disk", "memory"):
        np.testing.assert_array_equal(logits_of(fp8, ngram_table=place)[3], expected)
    assert cli("quantize", fp8, tmp_path / "w8a8", "--to", "w8a8").returncode == 0
    assert relative_l2(logits_of(tmp_path / "w8a8")[3], expected) < 2 * W8A8_LIMIT.relative_l2


def with_hash(config, heads=None):
    """The constants that published checkpoints store. These differ from the derived ones."""

    def add(stored):
        for layer in config["ple_layer_ids"]:
            rows = np.int64(heads or ngram_heads(config, layer)[::-1])
            prefix = f"model.layers.{layer - 1}.ple.ple_embedding."
            stored[prefix + "layer_multipliers"] = np.int64([3**30, 5**20, 7**17])
            stored[prefix + "ngram_heads_vocab_sizes"] = rows
            stored[prefix + "ngram_heads_offsets"] = rows.cumsum() - rows

    return add


def test_a_stored_hash_wins_unless_it_leaves_the_table(make_model):
    folder = make_model(CONFIG, damage=with_hash(CONFIG))
    assert is_near(logits_of(folder), folder)
    with pytest.raises(CheckpointError, match=r"head 5 of .*ngram_embedding has 9000 rows"):
        LLM(make_model(CONFIG, damage=with_hash(CONFIG, [9] * 5 + [9000])))


def test_llama_cpps_files_match_their_source(make_model, tmp_path):
    if not llama_cpp.FOLDER.exists():
        pytest.skip("needs llama.cpp's converter: run tests/python/llama_cpp.py")
    config = CONFIG | {"ple_layer_ids": [3], "ple_embed_dim": 192, "mtp_num_hidden_layers": 1}
    tensors = random_tensors(config) | draft_head_tensors(config)
    folder = make_model(config, Layout("f32"), tensors=tensors, damage=with_hash(config))
    edit_json(folder / "config.json", architectures=["Qwen4ExpForCausalLM"])
    files = {kind: tmp_path / f"{kind}.gguf" for kind in ("f32", "q8_0")}
    llama_cpp.convert([folder, "--outtype", kind, "--outfile", f] for kind, f in files.items())
    expected, drafted = logits_of(folder)[3], draft_logits(folder, "cpu", PROMPTS[3])
    for file in files.values():
        assert (
            relative_l2(logits_of(file, ngram_table="disk")[3], expected) < BF16_LIMIT.relative_l2
        )
        assert relative_l2(draft_logits(file, "cpu", PROMPTS[3]), drafted) < BF16_LIMIT.relative_l2


def test_the_mtp_head_is_vllms(with_head, make_model):
    """The head's layer and mixer run as a transformers model, from streams that are made here."""
    import torch

    tokens, streams = torch.tensor([PROMPTS[3]]), CONFIG["hc_count"]
    head = {name.removeprefix("mtp."): v for name, v in draft_head_tensors(CONFIG).items()}
    config = CONFIG | {
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "ple_layer_ids": [],
    }
    tensors = {n: head.get(n.removeprefix("model."), v) for n, v in random_tensors(config).items()}
    model, drafter = load_reference(with_head), load_reference(make_model(config, tensors=tensors))

    def norm(x, name):
        return torch.rms_norm(
            x, x.shape[-1:], 1 + torch.tensor(head[f"pre_fc_norm_{name}.weight"]), 1e-6
        )

    def start(_layer, arguments):
        hidden = norm(seen[0], "hidden").unflatten(-1, (streams, -1))
        embedded = norm(model.model.embed_tokens(tokens[:, 1:]), "embedding")
        summed = hidden @ torch.tensor(head["fc_hidden.weight"]).T
        summed += (embedded @ torch.tensor(head["fc_embedding.weight"]).T).unsqueeze(-2)
        return (summed.flatten(-2), *arguments[1:])

    seen = []
    model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, a: seen.append(a[0]))
    drafter.model.layers[0].register_forward_pre_hook(start)
    with torch.inference_mode():
        model(tokens[:, :-1], use_cache=False)
        expected = drafter(tokens[:, 1:], use_cache=False).logits[0, -1].numpy()
    assert (
        relative_l2(draft_logits(with_head, "cpu", PROMPTS[3]), expected) < BF16_LIMIT.relative_l2
    )


def test_images_match_transformers(tmp_path):
    folder = write_vision_model(tmp_path, "qwen4_exp")
    with LLM(folder, max_num_batched_tokens=37) as llm:
        assert distance_from(Reference(folder), llm).within(BF16_LIMIT)


def two_turns(llm):
    params = [SamplingParams(temperature=t, seed=1, **NARROW) for t in (0, 1, 4)]
    first = llm.generate([PROMPTS[3][:n] for n in (101, 2, 250)], params)
    history = [[*turn.prompt_token_ids, *turn.outputs[0].token_ids, 7] for turn in first]
    second = llm.generate(history, params)
    return [turn.outputs for turn in first + second], sum(t.num_cached_tokens for t in second)


@pytest.fixture(scope="module")
def plain(with_head):
    options = {"max_num_seqs": 1, "num_speculative_tokens": 0, "enable_prefix_caching": False}
    with LLM(with_head, threads=1, ngram_table="memory", **options) as llm:
        return two_turns(llm)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 1, "num_speculative_tokens": 0},
        {"max_num_batched_tokens": 7, "threads": 3, "ngram_table": "disk"},
        {"ep_size": 2},
        {"ep_size": 4, "tp_size": 2, "max_num_batched_tokens": 65},
        {"tp_size": 5, "ngram_table": "disk"},
    ],
    ids=str,
)
def test_same_bits_with_drafts_cached_prefixes_chunks_and_ranks(with_head, plain, options):
    with LLM(with_head, **{"threads": 1} | options) as llm:
        outputs, cached = two_turns(llm)
    assert outputs == plain
    assert cached > 351


def test_same_bits_after_preemption_and_rejected_drafts(with_head, plain):
    options = {"max_num_seqs": 3, "max_model_len": 384, "enable_prefix_caching": False}
    scarce = cache_memory(with_head, options, slots=7, pages=7)
    with LLM(with_head, cache_memory=scarce, **options) as llm:
        for outputs, _ in runs_until_drafted(llm, two_turns):
            assert outputs == plain
        assert llm._engine.stats().preemptions > 0


def test_a_dense_model_has_the_same_bits_on_several_ranks(stored):
    np.testing.assert_array_equal(
        logits_of(stored("qwen4"), tp_size=3)[3], logits_of(stored("qwen4"))[3]
    )


# The sizes of Qwen3.8-Flash-Next.
FLASH_NEXT = tiny_config(
    "qwen4_exp", vocab_size=248320, hidden_size=2560, num_hidden_layers=48, layer_types=None,
    max_position_embeddings=262144, num_attention_heads=24, num_key_value_heads=2, head_dim=256,
    linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128,
    linear_value_head_dim=128, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=640,
    shared_expert_intermediate_size=640, hc_count=4, hc_lowrank=320, indexer_n_heads=4,
    indexer_head_dim=128, indexer_budget=2048, ple_layer_ids=[2], ple_embed_dim=2560,
    heads_per_ngram=8, ngram_vocab_size_base=20_000_000, split_ngram_parts=128,
)  # fmt: skip


def test_the_plan_of_the_published_sizes(tmp_path):
    import torch

    transformers = import_transformers()
    write_json(tmp_path / "config.json", FLASH_NEXT)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    plan = plan_model(tmp_path, {"device_memory": "96GiB", "quantize": "w4a8"})
    assert plan["model"]["parameters"] == model.num_parameters()
    assert plan["fits"]
    assert plan["ngram_table"] == {
        "location": "disk",
        "parameters": 320001536 * 160,
        "bytes": 320001536 * 320,
    }
    plentiful = plan_model(tmp_path, {"device_memory": "384GiB", "quantize": "w4a8"})
    assert plentiful["ngram_table"]["location"] == "memory"
    assert plentiful["memory"]["weight_bytes"] - plan["memory"]["weight_bytes"] == 320001536 * 320


@pytest.mark.parametrize("device", ["cuda:h100", "ascend:a3"])
def test_a_device_without_the_ops_is_refused_by_name(stored, device):
    with pytest.raises(PlanError, match="lacks: hyper-connections, the attention indexer, n-gram"):
        plan_model(stored(), {"device": device})


@pytest.mark.parametrize(
    "settings",
    [
        {"hc_count": 1},
        {"indexer_kv_heads": 2},
        {"indexer_compress_ratio": 3},
        {"indexer_budget": 122},
        {"indexer_head_dim": 4},
        {"ple_layer_ids": [2]},
        {"ple_layer_ids": [0]},
        {"ple_embed_dim": 43},
        {"ngram_vocab_size_base": 1 << 30},
        {"output_gate_type": "gelu"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(tmp_path, settings):
    write_json(tmp_path / "config.json", CONFIG | settings)
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        plan_model(tmp_path, {})
