"""Pytrees in, pytrees out. A leaf's name on the server is its path, joined with dots."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError, unknown_parameter
from pserver_proto.model.specs import ParameterSpec
from trainer_client import adapters
from trainer_client.client import Client

__all__ = ["init", "pull", "step"]

Tree = Any


def init(
    params: Tree,
    client: Client,
    optimizer: Optimizer | Tree,
    *,
    mode: str = "sync",
    trainers: int | None = None,
    staleness: int | None = None,
) -> Tree:
    """Join the job, initialise it from `params` if elected, and return the job's weights.

    `optimizer` is one for all leaves, or a prefix of the tree with an optimizer or None (frozen)
    for each branch. The other arguments are those of `Client.begin_init_params`.
    """
    leaves = _by_name(params)
    specs = {
        name: _spec(name, leaf, rule)
        for (name, leaf), rule in zip(leaves.items(), _spread(optimizer, params), strict=True)
    }

    def value_of(name: str) -> Any:
        return np.asarray(leaves[name], specs[name].dtype)

    adapters.join(client, specs, value_of, mode=mode, trainers=trainers, staleness=staleness)
    return _rebuild(params, client.get_params(leaves))


def step(
    grads: Tree,
    client: Client,
    *,
    weight: float = 1.0,
    lr: float | None = None,
    settings: Mapping[str, Mapping[str, float]] | None = None,
) -> Tree:
    """Push a tree of gradients, and return the new weights in the same structure.

    Gradients of frozen leaves are ignored. The other arguments are those of `Client.step`.
    """
    leaves, held = _by_name(grads), adapters.held_specs(client)
    if unknown := [name for name in leaves if name not in held]:
        raise unknown_parameter(unknown[0])
    pushed = {
        name: leaf
        for name, leaf in leaves.items()
        if held[name].optimizer and getattr(leaf, "dtype", None) != jax.dtypes.float0
    }
    # New arrays each time, since JAX may keep them as its own memory.
    out = {name: np.empty(held[name].shape, held[name].dtype) for name in leaves}
    pulled = client.step(jax.device_get(pushed), out=out, weight=weight, lr=lr, settings=settings)
    return _rebuild(grads, pulled)


def pull(like: Tree, client: Client, *, newer_than: int | None = None) -> Tree:
    """The job's weights in the structure of `like`, without joining the job.

    `like` may be part of the model, and its leaves may come from `jax.eval_shape`.
    """
    leaves, held = _by_name(like), adapters.held_specs(client)
    adapters.require_same(
        {name: _spec(name, leaf) for name, leaf in leaves.items()},
        {name: spec for name, spec in held.items() if name in leaves},
    )
    return _rebuild(like, client.get_params(leaves, newer_than=newer_than))


def _by_name(tree: Tree) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        name = ".".join(map(_key_name, path)) or "value"
        if name in leaves:
            raise InvalidArgumentError(f"two leaves of the tree have the name {name}")
        if isinstance(leaf, jax.core.Tracer):
            raise InvalidArgumentError(f"leaf {name} is being traced: call this outside jax.jit")
        leaves[name] = leaf
    return leaves


def _key_name(key: Any) -> str:
    fields = (getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
    return str(next(fields, key))


def _spec(name: str, leaf: Any, optimizer: Optimizer | None = None) -> ParameterSpec:
    """A leaf's spec, in the type that JAX computes in: float32 for float64, unless x64 is on."""
    try:
        dtype = np.dtype(jax.dtypes.result_type(leaf))
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"leaf {name} is not an array of numbers: {leaf!r}") from None
    return ParameterSpec(name, dtype, np.shape(leaf), optimizer)


def _spread(optimizer: Optimizer | Tree, params: Tree) -> list[Optimizer | None]:
    """The optimizer of each leaf of `params`."""
    branches: Any
    rules, branches = jax.tree.flatten(optimizer, is_leaf=lambda node: node is None)
    if strays := [rule for rule in rules if not isinstance(rule, Optimizer | None)]:
        raise InvalidArgumentError(
            f"the optimizer must come from pserver_optimizers, not be {strays[0]!r}"
        )
    try:
        subtrees = branches.flatten_up_to(params)
    except ValueError as error:
        raise InvalidArgumentError(f"the optimizers are no prefix of the tree: {error}") from None
    pairs = zip(rules, subtrees, strict=True)
    return [rule for rule, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _rebuild(like: Tree, arrays: Mapping[str, Any]) -> Tree:
    """Each array goes to the devices on which `like` has put its leaf."""
    leaves, structure = jax.tree.flatten(like)
    places = [
        getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
        for leaf in leaves
    ]
    return jax.tree.unflatten(structure, jax.device_put(list(arrays.values()), places))
