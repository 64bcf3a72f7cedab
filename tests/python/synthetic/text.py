"""Tiny tokenizers of the two kinds that these models use, and chat templates."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from synthetic.configs import EOS
from synthetic.storage import write_json

END_OF_TURN = EOS + 2

TAGS = ["<tool_response>", "</tool_response>", "<tool_call>", "</tool_call>", "</think>", "<think>"]
RESULT_START, RESULT_END, CALL_START, CALL_END, THINK_END, THINK_START = range(EOS - len(TAGS), EOS)

# With the habits of Qwen's, in few tokens. It keeps thinking only after the last user query, and
# refuses a later system message. enable_thinking opens thinking if true and closes it if false;
# without it the model chooses.
_TEMPLATE = r"""{% set query = namespace(last=-1) %}
{% for message in messages if message.role not in ["system", "user", "assistant", "tool"] %}
    {{ raise_exception("unknown role " + message.role) }}
{% endfor %}
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}
        {{ raise_exception("a system message must come first") }}
    {% elif message.role == "user" and not message.content.startswith("<tool_response>") %}
        {% set query.last = loop.index0 %}
    {% endif %}
{% endfor %}
{% if tools %}
<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ "user" if message.role == "tool" else message.role }}
    {% if message.role == "tool" %}
        {{- "<tool_response>\n" + message.content + "\n</tool_response>" -}}
    {% else %}
        {% if message.role == "assistant" and loop.index0 > query.last %}
            {% if message.reasoning_content or enable_thinking is defined %}
                {{- "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" -}}
            {% endif %}
        {% endif %}
        {{- message.content -}}
        {% for call in message.tool_calls | map(attribute="function") %}
            {{- (AFTER_TEXT if message.content else "") if loop.first else "\n" -}}
<tool_call>
CALL_BODY
</tool_call>
        {%- endfor %}
    {% endif %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
    {% if enable_thinking is defined %}
        {{- "<think>\n" if enable_thinking else "<think>\n\n</think>\n\n" -}}
    {% endif %}
{% endif %}
"""
_XML_BODY = """\
<function={{ call.name }}>
{% for key, value in call.arguments | items %}
<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>"""
_JSON_BODY = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'

CHAT_TEMPLATE = _TEMPLATE.replace("CALL_BODY", _XML_BODY).replace("AFTER_TEXT", r'"\n\n"')
JSON_CHAT_TEMPLATE = _TEMPLATE.replace("CALL_BODY", _JSON_BODY).replace("AFTER_TEXT", r'"\n"')


def byte_level_tokenizer(*, special_tags=False):
    """As Qwen's. Some tokens begin or end inside a character, and the last ids name no token."""
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab = {piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in (" the", " and", "ab", "hello", " world", "中文字", " 🦀🦀", "éa", "\n\n"):
        [(spelled, _)] = pre_tokenizer.pre_tokenize_str(word)
        for length in range(2, len(spelled) + 1):
            merges.append((spelled[: length - 1], spelled[length - 1]))
            vocab[spelled[:length]] = len(vocab)
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([f"<spare{i}>" for i in range(len(vocab), EOS - len(TAGS))])
    (tokenizer.add_special_tokens if special_tags else tokenizer.add_tokens)(TAGS)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    assert tokenizer.token_to_id("<|im_end|>") == END_OF_TURN
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: it adds BOS and a leading space, and spells rare characters in bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", "▁b"] + [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def write_text_files(folder, template=CHAT_TEMPLATE, *, special_tags=False):
    byte_level_tokenizer(special_tags=special_tags).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
