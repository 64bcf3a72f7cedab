"""A checkpoint's tokenizer.json, used as it is."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from sluice.errors import CheckpointError, RequestError
from sluice.files import read_text

REPLACEMENT = "\ufffd"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        source = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error
        # Settings left over from training would silently change prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in added.items() if token.special}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        # Unlike `encode`, the batch form releases the GIL and computes no offsets.
        encodings = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=True))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for the rows that only pad a model's vocabulary."""
        return token_id not in self._special and self._tokenizer.id_to_token(token_id) is not None


class Detokenizer:
    """Turns tokens into text as they arrive, holding back the bytes of an unfinished character.

    A token's text can depend on the one before it (SentencePiece drops a leading space at the
    start), so each is decoded in a short window that begins with tokens already shown.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        last = next(([token] for token in reversed(prompt) if tokenizer.has_text(token)), [])
        self._restart([] if REPLACEMENT in tokenizer.decode(last) else last)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if not self._tokenizer.has_text(token):
            return ""
        self._pending.append(token)
        text = self._tokenizer.decode(self._context + self._pending)
        settled = text.rstrip(REPLACEMENT)
        new = settled[self._shown :]
        if settled == text:
            self._restart(self._pending)
        else:
            self._shown += len(new)
        return new

    def flush(self) -> str:
        """What was held back: U+FFFD for bytes that never became a character."""
        return self._tokenizer.decode(self._context + self._pending)[self._shown :]

    def _restart(self, context: list[int]) -> None:
        self._context = context
        self._pending: list[int] = []
        self._shown = len(self._tokenizer.decode(context))  # characters of the window's text
