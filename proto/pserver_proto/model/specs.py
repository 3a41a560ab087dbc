"""The descriptions of a parameter (without its values) and of a job's mode."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, Self

from pserver_optimizers import Optimizer
from pserver_proto import limits, model_pb2
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.model import tensors
from pserver_proto.model.optimizer_config import optimizer_from_proto, optimizer_to_proto
from pserver_proto.model.tensors import DTYPES, FLOAT32, FLOATS, HALVES, INT64, Array, DType
from pserver_proto.parsing import parse_choice

WEIGHTS = ""  # the slot of a parameter's own values
STEP = "step"  # the slot of its update counts, one for each block
MASTER = "master"  # the slot of a half type's float32 copy

Settings = tuple[tuple[str, float], ...]


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f"a name must be a non-empty string, not {name!r}")
    try:
        length = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"the name {name!r} is not valid Unicode") from None
    if length > limits.MAX_NAME_BYTES:
        raise InvalidArgumentError(
            f"the name {name[:40]!r}... has {length} bytes; the limit is {limits.MAX_NAME_BYTES}"
        )
    if name == "__metadata__":
        raise InvalidArgumentError("the name __metadata__ is reserved by safetensors")
    return name


def require_one_kind(name: str, kind: str, of_other_kind: Container[str]) -> None:
    """Parameters and tables share one set of names."""
    if name in of_other_kind:
        other = "table" if kind == "parameter" else "parameter"
        raise InvalidArgumentError(f"{name} is a {other}, so it cannot be a {kind}")


def check_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise InvalidArgumentError(f"weight must be finite and at least 0, not {weight}")
    return weight


def require_same_job(shard: object, held: str | None, expected: str) -> None:
    """`held` is the id of the shard's job, or None if it has no model."""
    if held is None:
        raise StateError(
            f"{shard} holds no model: it has restarted with no checkpoint to restore, "
            "or belongs to another job"
        )
    if held != expected:
        raise StateError(f"{shard} holds another job's model")


@lru_cache(maxsize=1024)
def _for_push(optimizer: Optimizer, lr: float | None, settings: Settings) -> Optimizer:
    return optimizer.for_push(lr, settings)


@lru_cache(maxsize=1024)
def shared_optimizer(optimizer: Optimizer) -> Optimizer:
    """One object for equal optimizers, so that hot loops can compare them by identity."""
    return optimizer


def optimizer_for_push(
    name: str,
    optimizer: Optimizer | None,
    lr: float | None,
    settings: Settings,
    kind: str = "parameter",
) -> Optimizer:
    """The optimizer of `name`, as one push's `lr` and settings change it."""
    if optimizer is None:
        setter = "set_params" if kind == "parameter" else "set_rows"
        raise InvalidArgumentError(
            f"{kind} {name} has no optimizer, so it takes no gradient; use {setter}"
        )
    if lr is None and not settings:
        return optimizer
    try:
        return _for_push(optimizer, lr, settings)
    except ValueError as error:
        raise InvalidArgumentError(f"{kind} {name}: {error}") from None


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter without its values. The constructor checks every field."""

    kind: ClassVar[str] = "parameter"

    name: str
    dtype: DType
    shape: tuple[int, ...]
    optimizer: Optimizer | None = None
    position: int = 0

    def __post_init__(self) -> None:
        check_name(self.name)
        if problem := self._problem():
            raise InvalidArgumentError(f"parameter {self.name}: {problem}")

    def _problem(self) -> str | None:
        if self.dtype not in DTYPES:
            return f"type {self.dtype} is not among {', '.join(sorted(map(str, DTYPES)))}"
        if len(self.shape) > limits.MAX_DIMENSIONS:
            return f"it has {len(self.shape)} dimensions; the limit is {limits.MAX_DIMENSIONS}"
        if math.prod(filter(None, self.shape)) > limits.MAX_VALUES:
            return f"shape {self.shape} is past the limit of {limits.MAX_VALUES} values"
        if self.optimizer is None:
            return None
        if not isinstance(self.optimizer, Optimizer):
            return f"the optimizer must come from pserver_optimizers, not be {self.optimizer!r}"
        if not self.optimizer.accepts(self.dtype):
            return (
                f"{type(self.optimizer).__name__} cannot update {self.dtype}; "
                "integers take only Sum, and bool takes no optimizer"
            )
        return None

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def slots(self) -> dict[str, DType]:
        """Every array that a shard keeps for this parameter, with its type."""
        slots = {WEIGHTS: self.dtype}
        if self.optimizer is not None:
            slots[STEP] = INT64
            if self.dtype in HALVES:
                slots[MASTER] = FLOAT32
            slots |= dict.fromkeys(self.optimizer.state_names, slots.get(MASTER, self.dtype))
        return slots

    def check_shape(self, shape: tuple[int, ...], what: str) -> None:
        if shape != self.shape:
            raise InvalidArgumentError(
                f"parameter {self.name} has shape {self.shape}, but its {what} has shape {shape}"
            )

    def check_type(self, dtype: DType, what: str, slot: str = WEIGHTS, *, casts: bool) -> None:
        """With `casts`, any float type will do for float weights."""
        own = self.slots[slot]
        if dtype != own and not (casts and slot == WEIGHTS and {dtype, own} <= FLOATS):
            raise InvalidArgumentError(
                f"parameter {self.name} has type {own}, but its {what} has type {dtype}"
            )

    def check_values(self, flat: Array, slot: str = WEIGHTS, where: str = "") -> None:
        """A trained parameter must be finite. A constant, such as a mask, may hold anything."""
        if self.optimizer is not None:
            tensors.require_finite(flat, f"{where}the {slot or 'value'} of parameter {self.name}")
        if slot == STEP and flat.size and flat.min() < 0:
            raise InvalidArgumentError(f"the step of parameter {self.name} must not be negative")

    def to_proto(self) -> model_pb2.Parameter:
        return model_pb2.Parameter(
            name=self.name,
            dtype=tensors.dtype_code(self.dtype),
            shape=self.shape,
            optimizer=optimizer_to_proto(self.optimizer) if self.optimizer else None,
            position=self.position,
        )

    @classmethod
    def from_proto(cls, message: model_pb2.Parameter) -> Self:
        name = check_name(message.name)
        try:
            dtype = tensors.dtype_from_code(message.dtype)
            trained = message.HasField("optimizer")
            optimizer = (
                shared_optimizer(optimizer_from_proto(message.optimizer)) if trained else None
            )
        except ValueError as error:
            raise InvalidArgumentError(f"parameter {name}: {error}") from None
        return cls(name, dtype, tuple(message.shape), optimizer, message.position)


def in_order(specs: Iterable[ParameterSpec]) -> dict[str, ParameterSpec]:
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: (spec.position, spec.name))}


@dataclass(frozen=True)
class Policy:
    """When a job applies pushes. Valid once built."""

    mode: str = "async"
    staleness: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", parse_choice(self.mode, ("sync", "async", "ssp"), "mode"))
        if self.mode != "ssp":
            if self.staleness is not None:
                raise InvalidArgumentError(f'staleness is for mode "ssp", not "{self.mode}"')
        elif not isinstance(self.staleness, int) or not 0 <= self.staleness < 1 << 32:
            raise InvalidArgumentError(
                f'mode "ssp" needs a staleness that is a whole number from 0, '
                f"not {self.staleness!r}"
            )

    def __str__(self) -> str:
        return self.mode if self.staleness is None else f"ssp with staleness {self.staleness}"

    def require_same(self, asked: Self) -> None:
        if asked != self:
            raise InvalidArgumentError(
                f"this job's mode is {self}, but the trainer asked for {asked}"
            )

    def to_proto(self) -> model_pb2.Policy:
        return model_pb2.Policy(mode=self.mode.upper(), staleness=self.staleness)

    @classmethod
    def from_proto(cls, message: model_pb2.Policy) -> Self:
        if message.mode not in model_pb2.Mode.values():
            raise InvalidArgumentError(f"{message.mode} is not the code of a mode")
        mode = model_pb2.Mode.Name(message.mode).lower()
        return cls(mode, message.staleness if mode == "ssp" else None)
