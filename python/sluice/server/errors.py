"""Failures as HTTP sees them. Each protocol words them in its own format."""

import logging
import re
import traceback

from sluice.errors import CheckpointError, Error, QueueFullError, RequestError

_MAX_MESSAGE_LENGTH = 2000  # a message may quote the request
_LEADING_FIELD = re.compile(
    r"(messages|tools|tool_choice|chat_template_kwargs|structured_outputs)[\w.\[\]]*"
)


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message[:_MAX_MESSAGE_LENGTH]
        self.status = status
        self.field = field and field[:_MAX_MESSAGE_LENGTH]
        self.code = code


class ContextOverflowError(ApiError):
    """Agents shorten their history when they see their own API's words for this."""

    def __init__(self, size: int, limit: int, unit: str, field: str) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} {unit}. However, your {field} "
            f"resulted in {size} {unit}, which exceeds the context window or leaves no room for a "
            f"reply. Please reduce the length of the {field}.",
            field=field,
            code="context_length_exceeded",
        )
        self.size, self.limit, self.unit = size, limit, unit


def invalid(field: str, problem: str) -> ApiError:
    return ApiError(f"{field}: {problem}", field=field)


def overloaded(message: str) -> ApiError:
    return ApiError(message, status=429, code="rate_limit_exceeded")


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="server_error")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case QueueFullError():
            return overloaded(str(error))
        case RequestError() | CheckpointError():  # the latter: no tokenizer, or no template
            named = _LEADING_FIELD.match(str(error))
            return ApiError(str(error), field=named[0] if named else None)
        case Error():
            return unavailable(str(error))
    # A bug. Its message stays out of the log, because it may quote a prompt.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("unexpected %s\n%s", type(error).__name__, stack)
    return ApiError("internal error; see the server's log", status=500, code="server_error")
