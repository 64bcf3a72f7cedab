"""`dispatch_ffn_combine` on its own, for programs with their own model code."""

import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from sluice import _core
from sluice.errors import Error, PlanError, RequestError
from sluice.options import fill

__all__ = ["Experts", "Ffn", "Group", "Int8"]

Tensor = Any
"""A numpy array, or anything in CPU memory that supports DLPack."""


class Int8(NamedTuple):
    """A matrix that is already quantised, with a scale for each output."""

    values: Tensor
    scales: Tensor


class Ffn(NamedTuple):
    """down(silu(gate(x)) * up(x)). Each matrix is a tensor or an `Int8`, as [outputs, inputs]."""

    gate: Tensor
    up: Tensor
    down: Tensor


class GroupOptions(TypedDict, total=False):
    """These mean what they do for `LLM`."""

    threads: int | None
    quantize: str | None
    moe: str | None
    dispatch_mode: str | None
    dispatch_dtype: str | None
    max_num_batched_tokens: int | None


class Communicator(Protocol):
    def py2f(self) -> int: ...


class Group:
    """One rank of a group that shares out the experts of any number of layers.

    With no arguments it is the only rank. Processes or threads of one host join by `name`, `rank`
    and `size`, within `timeout` seconds; or pass an mpi4py `communicator`. Every rank then makes
    the same calls in the same order, and bad arguments on one are a `RequestError` on all.
    """

    def __init__(
        self,
        name: str | None = None,
        rank: int = 0,
        size: int = 1,
        *,
        communicator: Communicator | None = None,
        timeout: float = 60,
        **options: Unpack[GroupOptions],
    ) -> None:
        if unknown := sorted(options.keys() - GroupOptions.__annotations__.keys()):
            known = ", ".join(GroupOptions.__annotations__)
            raise PlanError(f"unknown option {unknown[0]!r}; the options are {known}")
        core_options = fill(_core.MoeOptions(), options, PlanError)
        # In a list, so that it can be let go of at exit, before mpi4py ends MPI.
        self._held = [_join(name, rank, size, communicator, timeout, core_options)]
        weakref.finalize(self, self._held.clear)
        self.rank = self._open().rank()
        self.size = self._open().size()

    def local_experts(self, experts: int) -> range:
        """Those of a layer's experts that this rank holds."""
        return range(*self._open().local_experts(_count("experts", experts)))

    def pack(
        self, routed: Ffn, *, top_k: int, shared: Ffn | None = None, experts: int | None = None
    ) -> "Experts":
        """Copies this rank's part of a layer, for the life of the group.

        `routed` has a leading axis of all the experts. If `experts` says how many there are, it
        may hold `local_experts(experts)` alone. All the layers of a group have one shape.
        """
        with self._refusing_together():
            stacks = _matrices("", routed)
            shared_matrices = None if shared is None else _matrices("the shared ", shared)
            if experts is None:
                experts = next(iter(stacks[0][0].shape), 0)
            counts = _count("experts", experts), _count("top_k", top_k)
        return Experts(self, self._open().pack(*counts, stacks, shared_matrices))

    def close(self) -> None:
        """Leaves the group, and frees the weights."""
        self._held.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> _core.MoeGroup:
        if not self._held:
            raise Error("the group has been closed")
        return self._held[0]

    @contextmanager
    def _refusing_together(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            try:
                self._open().refuse(str(error))
            except Error as shared_error:
                raise shared_error from None


class Experts:
    """One packed layer, from `Group.pack`."""

    def __init__(self, group: Group, number: int) -> None:
        self._group = group
        self._number = number

    def __call__(
        self,
        hidden: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        shared_weights: Tensor | None = None,
    ) -> NDArray[np.float32]:
        """The weighted sum of each token's experts, in the shape of `hidden`: [tokens, size].

        `expert_ids` and `weights` are [tokens, top_k], and an id of -1 is skipped.
        `shared_weights` is [tokens], and is 1 if left out. A rank may have no tokens.
        """
        with self._group._refusing_together():
            rows = _tensor("hidden", hidden)
            routing = _tensor("expert_ids", expert_ids), _tensor("weights", weights)
            gates = None if shared_weights is None else _tensor("shared_weights", shared_weights)
        out = np.empty(rows.shape, np.float32)
        self._group._open().dispatch_ffn_combine(self._number, rows, *routing, gates, out)
        return out


def _join(
    name: str | None,
    rank: int,
    size: int,
    communicator: Communicator | None,
    timeout: float,
    options: _core.MoeOptions,
) -> _core.MoeGroup:
    if communicator is not None:
        if (name, rank, size) != (None, 0, 1):
            raise PlanError("give a communicator, or a name, rank and size, but not both")
        if not hasattr(communicator, "py2f"):
            raise PlanError(f"communicator must be mpi4py's, not {type(communicator).__name__}")
        return _core.MoeGroup.join_mpi(communicator.py2f(), options)
    if name is None:
        if (rank, size) != (0, 1):
            raise PlanError("ranks need a name to find each other by")
        return _core.MoeGroup(options)
    try:
        return _core.MoeGroup.join(name, rank, size, options, timedelta(seconds=timeout))
    except (TypeError, ValueError, OverflowError):
        raise PlanError(
            "name must be a string, rank and size integers, and timeout a number of seconds; "
            f"they are {name!r}, {rank!r}, {size!r} and {timeout!r}"
        ) from None


def _count(name: str, value: int) -> int:
    largest = 1 << 20
    if not isinstance(value, int | np.integer) or not 0 <= value <= largest:
        raise RequestError(f"{name} has the wrong type or is out of range: {value!r}")
    return operator.index(value)


def _tensor(name: str, value: Tensor) -> _core.Tensor:
    if getattr(value, "requires_grad", False):
        value = value.detach()
    holds_bf16 = isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"
    try:
        return _core.Tensor(name, value.view(np.uint16) if holds_bf16 else value, holds_bf16)
    except TypeError:
        kind = type(value).__name__
        raise RequestError(f"{name}, a {kind}, cannot be read through DLPack") from None


def _matrices(prefix: str, ffn: Ffn) -> list[tuple[_core.Tensor, _core.Tensor | None]]:
    if not isinstance(ffn, Ffn):
        raise RequestError(f"expected an Ffn, not {type(ffn).__name__}")
    return [
        (_tensor(prefix + name, matrix.values), _tensor(f"the scale of {name}", matrix.scales))
        if isinstance(matrix, Int8)
        else (_tensor(prefix + name, matrix), None)
        for name, matrix in ffn._asdict().items()
    ]
