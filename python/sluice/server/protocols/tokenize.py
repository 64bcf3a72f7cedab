"""POST /tokenize and /detokenize, in vLLM's form."""

from typing import Annotated

from pydantic import Field

from sluice.server import limits
from sluice.server.protocols.base import BaseRequest
from sluice.server.protocols.chat import ChatFields
from sluice.server.protocols.fields import Items, Token


class TokenizeRequest(BaseRequest):
    return_token_strs: bool = False


class TokenizeTextRequest(TokenizeRequest):
    prompt: Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS)]
    add_special_tokens: bool = True


class TokenizeChatRequest(TokenizeRequest, ChatFields):
    pass


class DetokenizeRequest(BaseRequest):
    tokens: Annotated[Items[Token], Field(max_length=limits.DETOKENIZED_TOKENS)]
