"""The tokenizer and the templates in a GGUF file's metadata."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from sluice import _core
from sluice.errors import CheckpointError

_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "▁"


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class _Pipeline:
    """What tokenizer.json says of a byte-level BPE, for which the file has only a name."""

    pattern: str | None = None  # in place of GPT-2's
    splits_digits: bool = False
    nfc: bool = False
    is_llama3: bool = False  # a word that is a token needs no merges, and texts begin with BOS


def _pattern(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_QWEN2 = _Pipeline(_pattern(r"\p{L}", r"\p{N}"), nfc=True)
_CL100K = _pattern(r"\p{L}", r"\p{N}{1,3}")
_PIPELINES = {
    "qwen35": _Pipeline(_pattern(r"\p{L}\p{M}", r"\p{N}"), nfc=True),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _Pipeline(_CL100K, is_llama3=True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Pipeline(_CL100K)),
    **dict.fromkeys(["smollm", "refact", "starcoder"], _Pipeline(splits_digits=True)),
    "olmo": _Pipeline(nfc=True),
    "gpt-2": _Pipeline(),
}


class GgufVocabulary:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._metadata: dict[str, Any] = json.loads(_core.gguf_metadata_json(path))
        self._tokens: list[str] = self._list("tokens", str)
        self.eos_token_ids: list[int] = self._metadata["eos_token_id"]

    def settings(self) -> dict[str, Any]:
        """As tokenizer_config.json."""
        prefix = "tokenizer.chat_template"
        templates = [
            {"name": key.removeprefix(prefix).lstrip(".") or "default", "template": source}
            for key, source in self._metadata.items()
            if key == prefix or key.startswith(f"{prefix}.")
        ]
        named = {f"{name}_token": self._token(kind) for name, kind in _SPECIAL_TOKENS.items()}
        return named | {"chat_template": templates}

    def tokenizer(self) -> Tokenizer | None:
        kind = self._setting("model", "none")
        if kind in ("none", "no_vocab") or not self._tokens:
            return None
        if kind not in ("gpt2", "llama"):
            raise self._error("model", f"is {kind!r}; only gpt2 and llama are implemented")
        types = self._list("token_type", int) or [_TokenType.NORMAL] * len(self._tokens)
        if len(types) != len(self._tokens):
            raise self._error("token_type", "must have an entry for each token")
        # The last ids may only pad the model's vocabulary.
        used = max(
            (i + 1 for i, type_ in enumerate(types) if type_ != _TokenType.UNUSED), default=0
        )
        vocab = {token: index for index, token in enumerate(self._tokens[:used])}
        try:
            tokenizer, adds_bos = (
                self._byte_level(vocab) if kind == "gpt2" else self._sentencepiece(vocab, types)
            )
            tokenizer.add_tokens(list(self._added_tokens(types)))
            self._add_post_processor(tokenizer, self._setting("add_bos_token", adds_bos))
        except CheckpointError:
            raise
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"{self._path} holds no valid tokenizer: {error}") from error
        return tokenizer

    def _byte_level(self, vocab: dict[str, int]) -> tuple[Tokenizer, bool]:
        name = self._setting("pre", "")
        if name not in _PIPELINES:
            raise self._error("pre", f"is {name!r}; those implemented are {', '.join(_PIPELINES)}")
        # llama.cpp files Granite under StarCoder's name, but Granite does not split digits first.
        is_granite = name == "refact" and self._metadata.get("general.architecture") == "granitemoe"
        pipeline = _PIPELINES["gpt-2" if is_granite else name]

        merges = [merge.partition(" ")[::2] for merge in self._list("merges", str)]
        for first, second in merges:  # the library would panic
            if first + second not in vocab:
                raise self._error("merges", f"makes {first + second!r}, which is no token")
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=pipeline.is_llama3))
        if self._setting("normalizer.nfc", pipeline.nfc):
            tokenizer.normalizer = normalizers.NFC()
        steps: list[pre_tokenizers.PreTokenizer] = []
        if pipeline.splits_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if pipeline.pattern:
            steps.append(pre_tokenizers.Split(Regex(pipeline.pattern), "isolated"))
        steps.append(
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pipeline.pattern)
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, pipeline.is_llama3

    def _sentencepiece(self, vocab: dict[str, int], types: list[int]) -> tuple[Tokenizer, bool]:
        """The file has no merges: any two pieces that spell a third join, by that one's score."""
        scores = self._list("scores", float) or [0.0] * len(types)
        pieces = [piece for piece, index in vocab.items() if types[index] == _TokenType.NORMAL]
        pieces.sort(key=lambda piece: -scores[vocab[piece]])
        merges = [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(1, min(len(piece), 64))
            if piece[:cut] in vocab and piece[cut:] in vocab
        ]
        model = models.BPE(
            vocab, merges, unk_token=self._token("unknown"), fuse_unk=True, byte_fallback=True
        )
        tokenizer = Tokenizer(model)
        adds_space = self._setting("add_space_prefix", True)
        prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(adds_space))])
        return tokenizer, True

    def _added_tokens(self, types: list[int]) -> Iterator[AddedToken]:
        for token, type_ in zip(self._tokens, types, strict=True):
            if _TokenType.UNKNOWN <= type_ <= _TokenType.USER_DEFINED:
                yield AddedToken(token, special=type_ != _TokenType.USER_DEFINED, normalized=False)

    def _add_post_processor(self, tokenizer: Tokenizer, adds_bos: bool) -> None:
        wanted = {"bos": adds_bos, "eos": self._setting("add_eos_token", False)}
        ids = {k: self._setting(f"{k}_token_id", 0) for k in wanted if wanted[k] and self._token(k)}
        template = [name for name in ("bos", "$A", "eos") if name in ids or name == "$A"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=list(ids.items())
        )

    def _token(self, kind: str) -> str | None:
        index = self._setting(f"{kind}_token_id", -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def _setting(self, key: str, default: Any) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if type(value) is not type(default):
            raise self._error(key, f"must be of type {type(default).__name__}")
        return value

    def _list(self, key: str, kind: type) -> list[Any]:
        values: list[Any] = self._setting(key, [])
        if values and type(values[0]) is not kind:  # an array has one type
            raise self._error(key, f"must be a list of {kind.__name__}")
        return values

    def _error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._path}: tokenizer.ggml.{key} {problem}")
