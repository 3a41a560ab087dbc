"""`Embedding` and `EmbeddingBag`, whose rows live in a table on the shards, and a collection."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.model.specs import check_name
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, Array
from pserver_proto.parsing import parse_choice
from trainer_client import adapters
from trainer_client.arrays.arguments import optional_duration, require_mapping
from trainer_client.client import Client
from trainer_client.cluster.losses import PServerWarning
from trainer_client.rows import Rows
from trainer_client.torch.fetching import Found, Wanted, fetch
from trainer_client.torch.handle import Handle
from trainer_client.torch.tensors import never_compiled, to_array

_TABLE_OPTIONS = ("init_std", "seed", "max_rows", "min_count", "ttl")
_COMPARED_VALUES = 1 << 20  # at a time


class Lookup(nn.Module):
    """Fetches a table's rows. `handle` stands for the table in an optimizer's groups."""

    _takes_rows_as_they_are = False  # whether its output is just a row for each id
    _loaded: Array | None = None  # an nn.Embedding's rows, until there is a table for them
    # Once it has joined a job: whether it may still replace the job's rows.
    _may_load: Callable[[], bool] | None = None

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        padding_idx: int | None = None,
        optimizer: Optimizer | None = None,
        **table: Any,
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a table has a name and no fixed size: pass one for {name}")
        if not hasattr(dim, "__index__") or dim < 1:
            raise InvalidArgumentError(f"dim must be a whole number from 1, not {dim!r}")
        if unknown := [option for option in table if option not in _TABLE_OPTIONS]:
            raise InvalidArgumentError(
                f"a table has no option {unknown[0]}; it has {', '.join(_TABLE_OPTIONS)}"
            )
        if not isinstance(optimizer, Optimizer | None):
            raise InvalidArgumentError(
                f"the optimizer of table {name} must come from pserver_optimizers, "
                f"not be {type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        self.name, self.embedding_dim = check_name(name), operator.index(dim)
        _check_options(self.name, self.embedding_dim, table)
        self.padding_idx = None if padding_idx is None else operator.index(padding_idx)
        self.handle = Handle(_off_meta(torch.zeros(1)))  # `.to` gives it the type of the output
        self._own_rule, self._options = optimizer, table
        self._client: adapters.Source | None = None
        self._is_trained = False

    def _join(self, client: Client, rule: Optimizer | None, may_load: Callable[[], bool]) -> None:
        """Create the table if it is absent. If `rule` is None, the table is not trained here."""
        self.handle._stand_for(self.name)
        if isinstance(self._client, adapters.Copy) and not adapters.held_table(client, self.name):
            warnings.warn(
                f"table {self.name} starts empty, without the rows of the LocalCopy that filled "
                "its model; to go on from a model file, call the client's load_model",
                PServerWarning,
                stacklevel=1,
            )
        if self._own_rule:  # pushes will not replace its settings, so they must match the table's
            client.init_table(self.name, self.embedding_dim, self._own_rule, **self._options)
        else:
            adapters.ensure_table(client, self.name, self.embedding_dim, rule, self._options)
        self._client, self._is_trained, self._may_load = client, rule is not None, may_load

    def _send_loaded(self, client: Client) -> None:
        if self._loaded is not None:
            client.set_rows(self.name, np.arange(len(self._loaded)), self._loaded)

    def _loaded_other_rows(self, client: Client) -> bool:
        """Whether it has loaded rows that differ from the table's."""
        if (loaded := self._loaded) is None:
            return False
        size = _COMPARED_VALUES // self.embedding_dim
        for start in range(0, len(loaded), size):
            own = loaded[start : start + size]
            held = client.get_rows(self.name, start + np.arange(len(own)), create=False)
            if not np.array_equal(own, held):
                return True
        return False

    def _read_from(self, source: adapters.Source) -> None:
        held = adapters.held_table(source, self.name)
        if held is None or held.dim != self.embedding_dim:
            there = "is not" if held is None else f"has width {held.dim}"
            where = "in the LocalCopy" if isinstance(source, adapters.Copy) else "on the server"
            raise InvalidArgumentError(
                f"table {self.name}, of width {self.embedding_dim}, {there} {where}"
            )
        self._client, self._loaded = source, None

    def _wanted(self, ids: Any) -> Wanted:
        if (source := self._client) is None:
            raise StateError(
                f"table {self.name} has no client yet: "
                "wrap its model in a DistributedOptimizer, or pass it to pull"
            )
        handle, padding = self._parameters["handle"], self.padding_idx
        assert isinstance(handle, Handle)
        is_tracked = self._is_trained and handle.requires_grad and torch.is_grad_enabled()
        is_on_host = handle.dtype is torch.float32 and getattr(ids, "is_cpu", False)
        return Wanted(
            self.name,
            ids,
            padding and (padding + (1 << 63)) % (1 << 64) - (1 << 63),  # as an unsigned id would
            source,
            self.training and self._may_load is not None,
            handle if is_tracked else None,
            self._takes_rows_as_they_are and is_on_host,
        )

    def _output(self, wanted: Wanted, found: Found, *arguments: Any) -> torch.Tensor:
        (rows, numbers), ids, padding = found, wanted.ids, None
        if wanted.expands:
            return rows
        if self.padding_idx is not None:
            padding, numbers = 0, numbers + 1
            rows = torch.cat([rows.new_zeros(1, rows.shape[1]), rows])
        indices = torch.from_numpy(numbers.reshape(ids.shape)).to(ids.device)
        return self._combine(indices, rows.to(ids.device, self.handle.dtype), padding, *arguments)

    def _combine(
        self, indices: torch.Tensor, rows: torch.Tensor, padding: int | None, *arguments: Any
    ) -> torch.Tensor:
        raise NotImplementedError

    @never_compiled
    def _forward(self, ids: Any, *arguments: Any) -> torch.Tensor:
        wanted = self._wanted(ids)
        return self._output(wanted, fetch([wanted])[0], *arguments)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Torch would put a plain parameter in the handle's place, as it does for `to_empty`."""
        with torch.no_grad():
            moved = _off_meta(fn(self.handle.data))
        if self.handle.is_meta:
            self.handle = Handle(moved, self.handle.requires_grad)
        else:
            self.handle.data = moved
        self.handle._stand_for(self.name)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The table is on the shards, and the handle holds nothing."""
        if self._loaded is not None:
            destination[f"{prefix}weight"] = torch.from_numpy(self._loaded)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The `weight` of an nn.Embedding or nn.EmbeddingBag gives the rows of the ids from 0."""
        key = f"{prefix}weight"
        unexpected_keys += [name for name in state_dict if name.startswith(prefix) and name != key]
        if key not in state_dict:
            return
        if problem := self._problem_with(weight := state_dict[key]):
            error_msgs.append(f"{key} cannot be loaded into table {self.name}: {problem}")
            return
        self._loaded = np.array(to_array(weight), FLOAT32, order="C")
        if self._may_load and isinstance(self._client, Client):
            try:
                if self._may_load():
                    self._send_loaded(self._client)
            finally:
                self._loaded = None

    def _problem_with(self, weight: Any) -> str | None:
        if not torch.is_tensor(weight) or weight.shape[1:] != (self.embedding_dim,):
            shape = tuple(getattr(weight, "shape", ()))
            return f"its shape is {shape}, and the table has a width of {self.embedding_dim}"
        held = self._client and adapters.held_table(self._client, self.name)
        most = held.max_rows if held else self._options.get("max_rows")
        if most and len(weight) > most:
            return f"it has {len(weight)} rows, and the table has max_rows={most}"
        if self._client is not None and self._may_load is None:
            return "a model that `pull` has filled only reads the table"
        padding = self.padding_idx
        is_padded = self._takes_rows_as_they_are and padding in range(len(weight))
        if is_padded and weight[padding].any():
            return f"its row {padding} is not zeros, as padding_idx makes it here; leave that out"
        return None

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no job."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_client": None, "_is_trained": False, "_may_load": None}

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.embedding_dim}"


def _check_options(name: str, dim: int, options: Mapping[str, Any]) -> None:
    """As `init_table` will, so that the error comes from the line that has the mistake."""
    seed, ttl = options.get("seed"), optional_duration(options.get("ttl"), "ttl")
    limits = options.get("max_rows"), options.get("min_count", 1), ttl
    TableSpec(name, dim, None, options.get("init_std", 0), 0 if seed is None else seed, *limits)


def _off_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A handle has no values to load later, so it needs a real device from the start."""
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


def gather_gradients(lookups: Iterable[Lookup]) -> dict[str, Rows]:
    """The lookups' gradients by table, with one row for each id."""
    parts: dict[str, list[Rows]] = {}
    for lookup in lookups:
        for rows in lookup.handle._gradients():
            if isinstance(lookup._client, adapters.Copy):
                raise StateError(
                    f"table {lookup.name} reads from a LocalCopy, which no step changes; pull the "
                    "model from the optimizer's client before you train it"
                )
            parts.setdefault(lookup.name, []).append(rows)
    return {name: _coalesce(own) for name, own in parts.items()}


def _coalesce(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    ids, values = (np.concatenate(column) for column in zip(*parts, strict=True))
    distinct, indices = np.unique(ids, return_inverse=True)
    sums = torch.zeros(len(distinct), values.shape[1], dtype=torch.float32, device="cpu")
    sums.index_add_(0, torch.from_numpy(indices), torch.from_numpy(values))
    return Rows(distinct, sums.numpy())


class Embedding(Lookup):
    """Like nn.Embedding, for any 64-bit ids, on the table `name`.

    The table follows the group that holds this module's parameter, unless it has an `optimizer` of
    its own from pserver_optimizers. Further keywords go to `Client.init_table`.
    """

    _takes_rows_as_they_are = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._forward(input)

    def _combine(self, indices: torch.Tensor, rows: torch.Tensor, *_: Any) -> torch.Tensor:
        return nn.functional.embedding(indices, rows)


class EmbeddingBag(Lookup):
    """Like nn.EmbeddingBag, for any 64-bit ids. Further keywords are those of Embedding."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(name, dim, **options)
        self.mode = parse_choice(mode, ("sum", "mean", "max"), "mode")
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._forward(input, offsets, per_sample_weights)

    def _combine(
        self,
        indices: torch.Tensor,
        rows: torch.Tensor,
        padding: int | None,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *_: Any,
    ) -> torch.Tensor:
        return nn.functional.embedding_bag(
            indices,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


class EmbeddingCollection(nn.ModuleDict):
    """`Embedding` and `EmbeddingBag` modules by key, which get their rows in one lookup."""

    def __init__(self, modules: Mapping[str, Lookup]) -> None:
        super().__init__(modules)
        for key, module in self.items():
            if not isinstance(module, Lookup):
                raise InvalidArgumentError(
                    f"module {key} of an EmbeddingCollection must be an Embedding or EmbeddingBag "
                    f"from trainer_client.torch, not {type(module).__module__}."
                    f"{type(module).__name__}"
                )

    @never_compiled
    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """For any of the keys: the ids, or a bag's (ids, offsets) or (ids, offsets, weights)."""
        require_mapping(inputs, "the input of an EmbeddingCollection")
        outputs: dict[str, Any] = dict.fromkeys(inputs)
        together = []
        for key, given in inputs.items():
            ids, *arguments = given if isinstance(given, tuple | list) and given else (given,)
            if _is_plain(module := self._module_for(key, arguments)):
                together.append((key, module, module._wanted(ids), arguments))
            else:
                outputs[key] = module(ids, *arguments)
        all_found = fetch([wanted for _, _, wanted, _ in together])
        for (key, module, wanted, arguments), found in zip(together, all_found, strict=True):
            outputs[key] = module._output(wanted, found, *arguments)
        return outputs

    def _module_for(self, key: str, arguments: list[Any]) -> Any:
        if (module := self._modules.get(key)) is None:
            raise InvalidArgumentError(f"there is no module {key!r} among {', '.join(self)}")
        if arguments and len(arguments) > 2 * isinstance(module, EmbeddingBag):
            takes = "(ids, offsets, weights) at most" if isinstance(module, EmbeddingBag) else "ids"
            raise InvalidArgumentError(f"module {key} takes {takes}, each in one tensor")
        return module


def _is_plain(module: nn.Module) -> bool:
    """Whether calling it would run only the `forward` of this file."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    has_hooks = has_hooks or module._backward_hooks or module._backward_pre_hooks
    forward = vars(module).get("forward", type(module).forward)
    return not has_hooks and forward in (Embedding.forward, EmbeddingBag.forward)
