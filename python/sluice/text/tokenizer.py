"""A checkpoint's tokenizer, used as it is."""

import codecs
import re
import secrets
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Self

import tokenizers

from sluice.errors import CheckpointError, RequestError
from sluice.files import read_text

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MARKUP = re.compile(r"<.+>")
# Stands before text that continues a prompt, so that SentencePiece adds no leading space.
_EARLIER_TEXT = f"<{secrets.token_hex(16)}>"

# Encoding takes some 200 bytes of memory for each character.
_PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 16  # more than cutting a text in two adds
_LONG_TEXT = 1 << 18
_one_long_text = threading.Lock()


class Tokenizer:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Settings left over from training would silently change prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)

        added = self._tokenizer.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self.special_tokens = {token_id for token_id, token in added.items() if token.special}
        self.control_tokens: dict[str, int] = {
            text: token_id
            for token_id, text in self._added.items()
            if token_id in self.special_tokens or _MARKUP.fullmatch(text)
        }
        """The special tokens, and the added ones such as <think> that mark structure."""
        self.size: int = max([self._tokenizer.get_vocab_size(False) - 1, *added]) + 1
        """One more than the highest id. A model's vocabulary may be padded beyond it."""

        self._plain = tokenizers.Tokenizer(self._tokenizer.model)  # shares the vocabulary
        self._plain.normalizer = self._tokenizer.normalizer
        self._plain.pre_tokenizer = self._tokenizer.pre_tokenizer
        self._plain.add_special_tokens([_EARLIER_TEXT])

    @classmethod
    def read(cls, path: Path) -> Self:
        source = read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error
        return cls(tokenizer)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_plain(self, text: str, *, at_start: bool = False) -> list[int]:
        """Spells any added token in `text` with ordinary ones."""
        if at_start:
            return _encode(self._plain, text, False)
        return _encode(self._plain, _EARLIER_TEXT + text, False)[1:]

    def estimate_if_too_long(self, text: str, limit: int) -> int | None:
        """About how many tokens the text has, if certainly over `limit`, which bounds the work."""
        if len(text) <= max(_PIECE_CHARACTERS, 4 * limit):
            return None
        tokens = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            piece = text[end - _PIECE_CHARACTERS : end]
            tokens += len(self.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            if tokens > limit:
                return tokens * len(text) // end
        return None

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def token_bytes(self, token_id: int, *, at_start: bool = False) -> bytes:
        """What a token adds to a text, be it special or part of a character. b"" for padding."""
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        piece = self._tokenizer.id_to_token(token_id)
        if piece is None:
            return b""
        if self._is_byte_level:
            if all(char in _BYTE_OF_CHAR for char in piece):
                return bytes(map(_BYTE_OF_CHAR.__getitem__, piece))
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        once = self.decode([token_id])  # SentencePiece drops a leading space at the start
        return (once if at_start else self.decode([token_id] * 2)[len(once) :]).encode()

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for the rows that only pad a model's vocabulary."""
        return (
            token_id not in self.special_tokens
            and self._tokenizer.id_to_token(token_id) is not None
        )


class IncrementalDetokenizer:
    """Turns tokens into text as they arrive, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._at_start = not any(map(tokenizer.has_text, reversed(prompt)))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if not self._tokenizer.has_text(token):
            return ""
        data = self._tokenizer.token_bytes(token, at_start=self._at_start)
        self._at_start = False
        return self._decoder.decode(data)

    def flush(self) -> str:
        """What was held back: U+FFFD for bytes that never became a character."""
        return self._decoder.decode(b"", final=True)


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None
    # Unlike `encode`, the batch form releases the GIL and computes no offsets.
    with _one_long_text if len(text) > _LONG_TEXT else nullcontext():
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(others)
    }


_BYTE_OF_CHAR = _byte_alphabet()
