"""The server's own options."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sluice.multimodal.sources import MediaAccess
from sluice.server.errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_names: Sequence[str]
    unlisted_names: Sequence[str] = ()  # accepted in requests, and never shown
    root_path: str = ""
    max_tokens_cap: int | None = None
    image_placeholders: bool = False
    media_access: MediaAccess = field(default_factory=MediaAccess)
    media_limits: Mapping[str, int] = field(default_factory=dict)  # images and videos in a prompt
    tokenizer_info: Mapping[str, str] = field(default_factory=dict)  # special tokens, template

    api_keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    tls: ssl.SSLContext | None = None

    # Defaults, which a request overrides.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of SamplingParams
    checkpoint_limits_tokens: bool = True  # its max_new_tokens is the default for max_tokens
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None

    stall_seconds: float = 300
    shutdown_seconds: float = 0
    interactive: bool = True  # someone waits for each token
    keep_alive_seconds: float = 3

    def check_model(self, name: str) -> None:
        if name not in self.model_names and name not in self.unlisted_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"The model {name[:200]!r} does not exist; this server has {served}"
            raise ApiError(message, status=404, field="model", code="model_not_found")
