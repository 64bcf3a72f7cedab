"""Chat templates render as in transformers, inside a sandbox."""

import codecs

import pytest

from reference import reference_tokenizer
from sluice import LLM, CheckpointError, RequestError, SamplingParams
from sluice.text import sandbox
from sluice.text.processor import TextProcessor
from synthetic.storage import edit_json, write_json
from synthetic.text import CHAT_TEMPLATE, JSON_CHAT_TEMPLATE, write_text_files

HI = [{"role": "user", "content": "hi"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Prévision <today> & 'tomorrow'",
            "parameters": {"type": "object", "properties": {"z": {"type": "string"}, "a": {}}},
        },
    }
]
CALL = {"name": "weather", "arguments": {"z": "Zürich\n", "a": [1, 2.5, True, None]}}
AGENT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nWhere?"},
    {"role": "user", "content": "Zürich"},
    {
        "role": "assistant",
        "content": "",
        "name": None,
        "reasoning": "I need the tool.",
        "tool_calls": [{"type": "function", "function": CALL}],
    },
    {"role": "tool", "content": "wet"},
    {"role": "tool", "content": "cold"},
]
EVERY_FEATURE = """\
{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ documents }}|{{ missing }}|{{ depth }}
{% set ns = namespace(count=0, self=1) %}
{% for message in messages %}
    {% if loop.first %}{% continue %}{% elif loop.index > 6 %}{% break %}{% endif %}
    {% set ns.count = ns.count + 1 %}
    {% generation %}{{ message | tojson }}{% endgeneration %} {{ "name" in message }}
{% endfor %}
{{ ns.count }} {{ dict(b=1, a=2) }} {{ dict.fromkeys("aba") | list }} {{ strftime_now("%C") }}
{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools | tojson(true, separators=[",", ":"]) }}
"""


@pytest.fixture
def folder(tmp_path):
    write_text_files(tmp_path)
    return tmp_path


def use_template(folder, source):
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")


def render(folder, messages=HI, tools=None, **variables):
    return TextProcessor(folder).chat_prompt(messages, tools, variables).text


def assert_as_transformers(folder, messages, tools=None, **variables):
    expected = reference_tokenizer(folder).apply_chat_template(
        messages, tools, tokenize=False, add_generation_prompt=True, **variables
    )
    prompt = TextProcessor(folder).chat_prompt(messages, tools, variables)
    assert prompt.text == expected
    assert prompt.token_ids == reference_tokenizer(folder).encode(expected)


def test_every_feature_as_transformers(folder):
    use_template(folder, EVERY_FEATURE)
    edit_json(
        folder / "tokenizer_config.json",
        bos_token={"__type": "AddedToken", "content": "<|im_start|>"},
        extra_special_tokens={"image_token": "<|endoftext|>"},
    )
    assert_as_transformers(folder, AGENT, TOOLS, depth=3)
    assert_as_transformers(folder, AGENT, eos_token="overridden")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
@pytest.mark.parametrize(
    "variables", [{}, {"enable_thinking": False}, {"enable_thinking": True}], ids=str
)
def test_published_template_as_transformers(folder, test_data, name, variables):
    use_template(folder, (test_data / f"published/chat_templates/{name}.jinja").read_text("utf-8"))
    assert_as_transformers(folder, HI, **variables)
    assert_as_transformers(folder, AGENT, TOOLS, **variables)


def test_where_the_template_comes_from(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="embedded")
    use_template(folder, "file")
    assert render(folder) == "file"

    (folder / "chat_template.jinja").unlink()
    assert render(folder) == "embedded"

    named = [
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
        {"name": "default", "template": "plain"},
    ]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert (render(folder), render(folder, tools=TOOLS)) == ("plain", "weather")
    assert TextProcessor(folder, "given").chat_prompt(HI).text == "given"


def test_special_tokens_of_an_older_save(folder):
    use_template(folder, "{{ eos_token }}")
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|endoftext|>"}})
    assert render(folder) == "<|endoftext|>"


def test_files_saved_on_windows(make_model, llm):
    folder = make_model()
    write_json(folder / "generation_config.json", {"do_sample": False})
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    with LLM(folder) as windows:
        actual = windows.chat(HI, SamplingParams(max_tokens=5))
    assert actual == llm.chat(HI, SamplingParams(max_tokens=5, temperature=0))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ messages.append(1) }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(_private=1) }}",
        "{% include 'config.json' %}",
    ],
)
def test_sandbox(folder, source):
    use_template(folder, source)
    with pytest.raises(RequestError, match="chat template"):
        render(folder)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("hi", "non-empty list"),
        (["hi"], r"messages\[0\]"),
        ([*HI, {"content": "hi"}], r"messages\[1\].*role"),
        ([{"role": "wizard", "content": "hi"}], "unknown role wizard"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}],
            "no image can be read",
        ),
        ([{"role": "user", "content": object()}], "JSON"),
    ],
)
def test_bad_conversation(llm, messages, cause):
    with pytest.raises(RequestError, match=cause):
        llm.chat(messages)


def test_bad_template(folder):
    use_template(folder, CHAT_TEMPLATE.replace("{% endfor %}", "{% endfour %}"))
    with pytest.raises(CheckpointError, match=r"line 4.*endfour"):
        render(folder)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(CheckpointError, match="no chat template"):
        render(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=[5])
    with pytest.raises(CheckpointError, match="chat_template must be"):
        render(folder)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran"),
        ("{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}", "ran"),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "wrote"),
        ("{{ 'a' * 10 ** 12 }}", "wrote"),
        (
            "{% set n = namespace(s='a') %}{% for _ in range(99) %}"
            "{% set n.s = n.s ~ n.s %}{% endfor %}",
            "wrote",
        ),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
    ],
)
def test_a_template_that_would_run_for_ever_is_stopped(folder, monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1 if cause == "ran" else 60)
    use_template(folder, source)
    with pytest.raises(RequestError, match=f"the chat template .*{cause}"):
        render(folder)


def test_the_call_format_is_that_of_the_prompt_as_rendered(folder):
    either = "{% if as_json %}" + JSON_CHAT_TEMPLATE + "{% else %}" + CHAT_TEMPLATE + "{% endif %}"
    model = TextProcessor(folder, either)
    for as_json in (False, True, False):
        prompt = model.chat_prompt(HI, TOOLS, {"as_json": as_json})
        assert prompt.call_format.is_xml != as_json


def test_a_template_in_the_file_of_the_processor(folder):
    expected = render(folder)
    (folder / "chat_template.jinja").unlink()
    write_json(folder / "chat_template.json", {"chat_template": CHAT_TEMPLATE})
    assert render(folder) == expected
