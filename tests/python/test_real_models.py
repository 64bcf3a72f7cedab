"""Trained weights, which have outliers that random ones lack. `pytest -rP` shows the figures."""

from pathlib import Path

import huggingface_hub
import pytest

from accuracy import BF16_LIMIT, W8A8_LIMIT, distance
from chat_models import tool
from real_models import REAL_MODELS
from reference import reference_logits, reference_tokenizer
from sluice import LLM, RequestError, SamplingParams, ToolCall

TEXT = (
    "A sluice is a channel whose flow of water is controlled by a gate at its head. Millers used "
    "them to feed their wheels, and farmers still use them to flood rice fields in the spring. "
    "When the gate is raised, water rushes under it at a speed that depends on the depth of the "
    "pool behind it. Gold miners gave the same name to a long wooden box with ridges across its "
    "floor: the stream carries the light sand away, while the heavy gold settles behind the "
    "ridges. In 1849, about 90,000 people travelled to California in the hope of finding some.\n\n"
    "def flow(width, opening, depth):\n"
    '    """Cubic metres per second under a gate."""\n'
    "    return 0.61 * width * opening * math.sqrt(2 * 9.81 * depth)\n\n"
    "La Seine traverse Paris avant de se jeter dans la Manche. 长江是中国最长的河流。🦀"
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": TEXT},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "Rain <mm> & wind"}}]


@pytest.fixture(scope="module", params=REAL_MODELS)
def folder(request):
    weights = huggingface_hub.try_to_load_from_cache(request.param, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"needs {request.param}: run tests/python/real_models.py")
    return Path(weights).parent


@pytest.fixture(scope="module")
def prompts(folder):
    tokenizer = reference_tokenizer(folder)
    chat = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)
    return [tokenizer.encode(TEXT), chat["input_ids"]]


@pytest.fixture(scope="module")
def expected(folder, prompts):
    return reference_logits(folder, prompts)


def test_prompts_match_transformers(folder):
    tokenizer = reference_tokenizer(folder)
    params = SamplingParams(max_tokens=1)
    with LLM(folder) as llm:
        assert llm.generate(TEXT, params)[0].prompt_token_ids == tokenizer.encode(TEXT)
        for messages, tools in [(QUESTION, None), (QUESTION, TOOLS), (CONVERSATION, None)]:
            chat = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
            if tools and "tools" not in tokenizer.chat_template:  # transformers drops them silently
                with pytest.raises(RequestError, match="takes none"):
                    llm.chat(messages, params, tools=tools)
                continue
            assert llm.chat(messages, params, tools=tools)[0].prompt_token_ids == chat["input_ids"]


@pytest.mark.parametrize(
    ("quantize", "limit"), [("none", BF16_LIMIT), ("w8a8", W8A8_LIMIT), ("w4a8", None)]
)
def test_answers_and_logits(request, folder, quantize, limit):
    """One test, since loading takes most of its time. The logits need transformers."""
    with LLM(folder, quantize=quantize) as llm:
        [answer] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=200))[0].outputs
        assert "Paris" in answer.text
        assert answer.finish_reason == "stop"
        if limit:
            prompts, expected = map(request.getfixturevalue, ("prompts", "expected"))
            measured = distance([llm.logits(prompt) for prompt in prompts], expected, prompts)
            print(measured, "over", sum(map(len, prompts)), "positions")
            assert measured.within(limit)


CITIES = """Oslo Paris Lima Cairo Tokyo Berlin Madrid Rome Vienna Prague Dublin Lisbon Athens Warsaw
Helsinki Stockholm Copenhagen Amsterdam Brussels Zurich Moscow Istanbul Dubai Delhi Mumbai Bangkok
Singapore Jakarta Manila Seoul Beijing Shanghai Sydney Auckland Nairobi Lagos Casablanca Toronto
Chicago Boston Seattle Denver Houston Miami Havana Bogota Santiago Quito Reykjavik Kyiv"""


@pytest.mark.parametrize("folder", REAL_MODELS[:1], indirect=True)
def test_granite_calls_come_back_as_calls(folder):
    cities, weather = CITIES.split(), tool("get_weather", {"city": {"type": "string"}})
    weather["function"]["description"] = "Get the current weather in a city"
    questions = [[{"role": "user", "content": f"Weather in {city}?"}] for city in cities]
    with LLM(folder) as llm:
        results = llm.chat(questions, SamplingParams(max_tokens=48), tools=[weather])
    right = [
        (result.outputs[0].tool_calls, result.outputs[0].content)
        == ([ToolCall("get_weather", {"city": city})], "")
        for city, result in zip(cities, results, strict=True)
    ]
    print(sum(right), "of", len(right))
    assert sum(right) >= 49
