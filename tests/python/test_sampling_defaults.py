"""What a request that sets nothing gets, from generation_config.json or for want of it."""

import shutil

import pytest

from sluice import LLM, SamplingParams
from sluice.locate import plan_model
from synthetic.configs import EOS, tiny_config
from synthetic.storage import write_json

PROMPT = [5, 6, 7]
TOKEN_IDS_ONLY = {"_from_model_config": True, "eos_token_id": EOS, "use_cache": True}


def plan_with(folder, settings, model_type="qwen3_5_moe", **config):
    write_json(folder / "config.json", tiny_config(model_type, **config))
    if settings is not None:
        write_json(folder / "generation_config.json", settings)
    return plan_model(folder, {})


def reply(llm, **params):
    [result] = llm.generate([PROMPT], SamplingParams(ignore_eos=True, **params))
    return tuple(result.outputs[0].token_ids)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("qwen3_5_moe", None, (1, 20, 0.95)),
        ("qwen3_5", TOKEN_IDS_ONLY, (1, 20, 0.95)),
        ("qwen3_next", None, (0.7, 20, 0.8)),
        ("qwen3_moe", {"repetition_penalty": 1.1}, (0.6, 20, 0.95)),
        ("qwen3", {"do_sample": False, "temperature": 0.7}, (0, None, None)),
        ("qwen3", {"do_sample": True}, (1, None, None)),
        ("qwen3", {"top_p": 0.5}, (1, None, 0.5)),
        ("llama", None, (1, None, None)),
        ("llama", {"temperature": 0.3}, (0.3, None, None)),
        ("granitemoe", TOKEN_IDS_ONLY, (0, None, None)),
    ],
)
def test_the_plan_shows_the_defaults(tmp_path, model_type, settings, expected):
    plan = plan_with(tmp_path, settings, model_type)
    assert tuple(plan["sampling"][name] for name in ("temperature", "top_k", "top_p")) == expected
    assert "generation_config.json" in plan["reasons"]["sampling.temperature"]
    assert not plan["warnings"]


@pytest.mark.parametrize(("do_sample", "temperature"), [(True, 0.4), (False, 1)])
def test_older_checkpoints_keep_their_settings_in_the_config(tmp_path, do_sample, temperature):
    plan = plan_with(tmp_path, None, do_sample=do_sample, temperature=0.4, max_length=20)
    assert (plan["sampling"]["temperature"], plan["warnings"]) == (temperature, [])


def test_without_the_file_replies_differ(make_model):
    folder = make_model()
    (folder / "generation_config.json").unlink()
    with LLM(folder) as llm:
        assert len({reply(llm, max_tokens=30) for _ in range(3)}) == 3
        advised = {"temperature": 1, "top_k": 20, "top_p": 0.95}
        assert reply(llm, max_tokens=30, seed=1) == reply(llm, max_tokens=30, seed=1, **advised)


def test_length_and_suppressed_tokens_are_obeyed(model, llm, tmp_path):
    greedy = reply(llm, max_tokens=3)
    folder = shutil.copytree(model, tmp_path / "model")
    settings = {"do_sample": False, "max_new_tokens": 3, "suppress_tokens": [*greedy, 10**6]}
    write_json(folder / "generation_config.json", settings)
    with LLM(folder) as limited:
        assert (limited.plan["sampling"]["max_tokens"], limited.plan["warnings"]) == (3, [])
        assert len(reply(limited)) == 3
        longer = reply(limited, max_tokens=20)
        assert (len(longer), set(longer) & set(greedy)) == (20, set())
        assert reply(limited, max_tokens=20, seed=1) == longer


@pytest.mark.parametrize(
    ("name", "neutral", "active"),
    [
        ("no_repeat_ngram_size", 0, 3),
        ("num_beams", 1, 4),
        ("typical_p", 1.0, 0.9),
        ("bad_words_ids", None, [[4, 5]]),
        ("begin_suppress_tokens", [], [4]),
        ("min_new_tokens", 0, 8),
        ("max_length", 20, 4096),
        ("stop_strings", None, ["\n"]),
    ],
)
def test_a_setting_that_is_not_applied_is_named(tmp_path, name, neutral, active):
    assert not plan_with(tmp_path, {name: neutral})["warnings"]
    assert plan_with(tmp_path, {name: active})["warnings"] == [
        f"generation_config.json sets {name}, which is not applied"
    ]
