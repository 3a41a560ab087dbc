"""`Embedding` and `EmbeddingBag`, whose rows live in a table on the shards."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.model.specs import check_name
from pserver_proto.parsing import parse_choice
from trainer_client import adapters
from trainer_client.client import Client
from trainer_client.rows import Rows
from trainer_client.torch.handle import Handle
from trainer_client.torch.tensors import never_compiled, to_array

_TABLE_OPTIONS = ("init_std", "seed", "max_rows", "min_count")


class Lookup(nn.Module):
    """Fetches a table's rows. `handle` stands for the table in an optimizer's groups."""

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
        self.padding_idx = None if padding_idx is None else operator.index(padding_idx)
        self.handle = Handle(torch.zeros(1))  # `.to` gives it the type of the output
        self._own_rule, self._options = optimizer, table
        self._client: Client | None = None
        self._is_trained = False

    def _join(self, client: Client, rule: Optimizer | None) -> None:
        """Create the table if it is absent. If `rule` is None, the table is not trained here."""
        if self._own_rule:  # pushes will not replace its settings, so they must match the table's
            client.init_table(self.name, self.embedding_dim, self._own_rule, **self._options)
        else:
            adapters.ensure_table(client, self.name, self.embedding_dim, rule, self._options)
        self._client, self._is_trained = client, rule is not None

    def _read_from(self, client: Client) -> None:
        held = adapters.held_table(client, self.name)
        if held is None or held.dim != self.embedding_dim:
            there = "is not" if held is None else f"has width {held.dim}"
            raise InvalidArgumentError(
                f"table {self.name}, of width {self.embedding_dim}, {there} on the server"
            )
        self._client = client

    @never_compiled
    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Fetch the distinct ids' rows. Returns `ids` as indices, the rows, the padding's index."""
        if self._client is None:
            raise StateError(
                f"table {self.name} has no client yet: "
                "wrap its model in a DistributedOptimizer, or pass it to pull"
            )
        if not torch.is_tensor(ids) or (array := to_array(ids)).dtype.kind not in "iu":
            found = ids.dtype if torch.is_tensor(ids) else type(ids).__name__
            raise InvalidArgumentError(f"ids of table {self.name} must be integers, not {found}")
        distinct, indices = np.unique(array.ravel(), return_inverse=True)
        padding = None
        if self.padding_idx is not None and len(at := np.flatnonzero(distinct == self.padding_idx)):
            padding = int(at[0])
            distinct = np.delete(distinct, padding)
        rows = torch.from_numpy(self._client.get_rows(self.name, distinct, create=self.training))
        if self._is_trained:
            rows = self.handle.track(torch.from_numpy(distinct.astype(np.int64)), rows)
        if padding is not None:
            rows = torch.cat([rows[:padding], rows.new_zeros(1, rows.shape[1]), rows[padding:]])
        positions = torch.from_numpy(indices.reshape(array.shape)).to(ids.device)
        return positions, rows.to(ids.device, self.handle.dtype), padding

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """The table is on the shards, and the handle holds nothing."""

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no job."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_client": None, "_is_trained": False}

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.embedding_dim}"


def gather_gradients(lookups: Iterable[Lookup]) -> dict[str, Rows]:
    """The lookups' gradients by table, with one row for each id."""
    parts: dict[str, list[Rows]] = {}
    for lookup in lookups:
        for rows in lookup.handle.gradients():
            parts.setdefault(lookup.name, []).append(rows)
    return {name: _coalesce(own) for name, own in parts.items()}


def _coalesce(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    ids, values = (torch.cat(column) for column in zip(*parts, strict=True))
    distinct, indices = torch.unique(ids, return_inverse=True)
    sums = values.new_zeros(len(distinct), values.shape[1])
    return Rows(distinct, sums.index_add_(0, indices, values))


class Embedding(Lookup):
    """Like nn.Embedding, for any 64-bit ids, on the table `name`.

    The table follows the group that holds this module's parameter, unless it has an `optimizer` of
    its own from pserver_optimizers. Further keywords go to `Client.init_table`.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        indices, rows, _ = self._fetch(input)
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
        indices, rows, padding = self._fetch(input)
        return nn.functional.embedding_bag(
            indices,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
