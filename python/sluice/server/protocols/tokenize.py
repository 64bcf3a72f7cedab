"""POST /tokenize and /detokenize, in vLLM's form."""

from typing import Annotated

from pydantic import Field

from sluice.server import limits
from sluice.server.protocols.base import Body
from sluice.server.protocols.chat import ChatFields
from sluice.server.protocols.fields import Items, Token


class TokenizeBody(Body):
    return_token_strs: bool = False


class TokenizeTextBody(TokenizeBody):
    prompt: Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS)]
    add_special_tokens: bool = True


class TokenizeChatBody(TokenizeBody, ChatFields):
    pass


class DetokenizeBody(Body):
    tokens: Annotated[Items[Token], Field(max_length=limits.DETOKENIZED_TOKENS)]
