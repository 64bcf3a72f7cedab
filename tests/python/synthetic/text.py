"""Tiny tokenizers of the two kinds that these models use, and a chat template."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from synthetic.configs import EOS
from synthetic.storage import write_json

END_OF_TURN = EOS + 2

CHAT_TEMPLATE = """\
{% if tools %}
<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{ raise_exception("unknown role " + message.role) }}
    {% endif %}
<|im_start|>{{ message.role }}
{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ "<think>" if enable_thinking }}
{%- endif %}
"""


def byte_level_tokenizer():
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
    tokenizer.add_tokens([f"<spare{i}>" for i in range(len(vocab), EOS - 1)] + ["<think>"])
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


def write_text_files(folder):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
