"""What `LLM.get_tokenizer` returns: the usual methods of transformers' tokenizers."""

from collections.abc import Sequence
from typing import Any

from sluice.text.processor import TextProcessor
from sluice.text.template import Message, Tool


class ChatTokenizer:
    def __init__(self, text: TextProcessor) -> None:
        self._text = text
        self._tokenizer = text.require_tokenizer()
        self.eos_token_id = next(iter(text.eos_token_ids), None)

    def __len__(self) -> int:
        return self._tokenizer.size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        return self._tokenizer.token_id(token)

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> list[int] | str:
        """The prompt as `LLM.chat` would make it."""
        variables["add_generation_prompt"] = add_generation_prompt
        prompt = self._text.chat_prompt(
            conversation, tools, variables, continue_final_message=continue_final_message
        )
        return prompt.token_ids if tokenize else prompt.text
