"""Keeps a control token that a message merely quotes from acting as one.

Before rendering, a random mark is put inside each quoted token, so that neither the template nor
the tokenizer recognises it. Text with a mark is then encoded with ordinary tokens only.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

from sluice.text.tokenizer import Tokenizer


class TokenEscaper:
    """For one conversation."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control_token = _any_of(tuple(tokenizer.control_tokens))
        self._mark = secrets.token_hex(8)  # ASCII, so it survives tojson and repr

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of JSON data in which no control token is left, but those in `keep`."""
        match value:
            case str():
                return self._control_token.sub(
                    lambda token: token[0] if token[0] in keep else self._marked(token[0]), value
                )
            case list():
                return [self.escape(item, keep) for item in value]
            case dict():
                return {self.escape(k, keep): self.escape(v, keep) for k, v in value.items()}
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered prompt. Without quotes, they are simply the tokenizer's."""
        token_ids: list[int] = []
        done = 0
        for start, end in self._escaped_spans(text):
            token_ids += self._tokenizer.encode(text[done:start], add_special_tokens=False)
            plain = self.unescape(text[start:end])
            token_ids += self._tokenizer.encode_plain(plain, at_start=start == 0)
            done = end
        return token_ids + self._tokenizer.encode(text[done:], add_special_tokens=False)

    def _marked(self, token: str) -> str:
        # The rest may hold a shorter control token.
        return token[0] + self._mark + str(self.escape(token[1:]))

    def _escaped_spans(self, text: str) -> Iterable[tuple[int, int]]:
        """The stretches between control tokens that hold a mark."""
        start = 0
        for token in self._control_token.finditer(text):
            if text.find(self._mark, start, token.start()) >= 0:
                yield start, token.start()
            start = token.end()
        if text.find(self._mark, start) >= 0:
            yield start, len(text)


@lru_cache(maxsize=8)
def _any_of(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(_trie_pattern(sorted(words)) if words else "(?!)")


def _trie_pattern(words: list[str]) -> str:
    """Shares prefixes, so that hundreds of tokens cost a search no more than one. Longest first."""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _trie_pattern([word[1:] for word in group]) if first else ""
        for first, group in groupby(words, lambda word: word[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})"
