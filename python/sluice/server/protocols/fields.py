"""Checks the fields of a body, with errors that name them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from sluice.server import limits
from sluice.server.body import field_name
from sluice.server.errors import invalid
from sluice.server.inputs import UNLIMITED, Json
from sluice.text.capabilities import Effort

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
Name = Annotated[str, Field(min_length=1)]
Token = Annotated[int, Field(ge=0, lt=1 << 31)]
# llama.cpp's clients write -1 for no limit.
_MINUS_ONE_IS_UNLIMITED = BeforeValidator(lambda limit: UNLIMITED if limit == -1 else limit)
TokenLimit = Annotated[int, Field(ge=0), _MINUS_ONE_IS_UNLIMITED]
PositiveTokenLimit = Annotated[int, Field(ge=1), _MINUS_ONE_IS_UNLIMITED]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Tools = Annotated[Items[Json], Field(max_length=limits.TOOLS)]
Content = str | Items[Json]
Stops = Annotated[
    Items[Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOPS),
    BeforeValidator(lambda stops: [stops] if isinstance(stops, str) else stops),
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]
# A tiny value keeps only the likeliest token, as 0 does in OpenAI's API.
_TopP = Annotated[float, Field(ge=0, le=1), AfterValidator(lambda top_p: max(top_p, 1e-30))]
# To vLLM, llama.cpp and their clients, -1 is no seed.
_Seed = Annotated[
    int, Field(ge=-(1 << 63), lt=1 << 64), AfterValidator(lambda seed: None if seed == -1 else seed)
]


@dataclass
class ParseState:
    """The state of reading one body."""

    image_placeholders: bool
    takes_images: bool
    media_left: dict[str, int]  # how many more of a kind may come, where the operator has a limit
    ignored: list[str] = field(default_factory=list)  # reported in a header and in the log


class Fields(BaseModel):
    """A JSON object. A null is the same as an absent field, and 20.0 the same as 20."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: _whole(item) for name, item in value.items() if item is not None}
        return value

    @classmethod
    def read(cls, value: object, where: str = "") -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _first_problem(error, value, where) from None


class EffortConfig(Fields):
    effort: Effort | None = None


class Options(Fields):
    """An object in which a field that sluice does not read must not pass unnoticed."""

    NO_OP: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the reply."""
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, str]]] = {}
    """Fields that would: the one value that is accepted, and advice."""

    def check_unread(self, parsing: ParseState, prefix: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED:
                neutral, advice = self.UNSUPPORTED[name]
                if value != neutral:
                    raise invalid(prefix + name, f"not supported{advice and '; '}{advice}")
            elif name not in self.NO_OP:
                parsing.ignored.append(prefix + name)
        for name, value in vars(self).items():
            if isinstance(value, Options):
                value.check_unread(parsing, f"{prefix}{name}.")


class Sampling(Fields):
    """The fields of SamplingParams, within the ranges of OpenAI's API and vLLM's additions."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    top_p: _TopP | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: _Seed | None = None
    max_tokens: PositiveTokenLimit | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=1 << 31)] | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[Items[Token], Field(max_length=limits.STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None

    def sampling(self, **renamed: object) -> Json:
        """Those that are set. `renamed` are the ones that a protocol has other names for."""
        pairs = [*((name, getattr(self, name)) for name in Sampling.model_fields), *renamed.items()]
        return {name: value for name, value in pairs if value is not None}


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _first_problem(error: ValidationError, value: object, where: str) -> Exception:
    """A union fails once for each of its members; the one that got furthest is what was meant."""
    problems: dict[tuple[str | int, ...], list[str]] = {}
    for problem in error.errors(include_url=False, include_input=False):
        path = _path_in(value, problem["loc"])
        if problem["type"] == "missing":
            path = (*path, problem["loc"][-1])
        text = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        problems.setdefault(path, []).append(text[0].lower() + text[1:])
    first = next(iter(problems))
    path = max((path for path in problems if path[: len(first)] == first), key=len)
    name = field_name([where, *path] if where else list(path))
    return invalid(name, ", or ".join(dict.fromkeys(problems[path])))


def _path_in(value: Any, location: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Pydantic's location, without the names that it adds for the members of unions."""
    path = []
    for step in location:
        is_key = isinstance(value, dict) and value.get(step) is not None
        if is_key or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]
    return tuple(path)
