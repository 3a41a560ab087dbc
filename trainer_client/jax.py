"""Pytrees in, pytrees out. A leaf's name on the server is its path, joined with dots."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError, unknown_parameter
from pserver_proto.model.specs import ParameterSpec
from trainer_client import adapters
from trainer_client.arrays.conversion import require_unmasked
from trainer_client.client import Client

__all__ = ["init", "pull", "step"]

Tree = Any


class _Form(NamedTuple):
    """What the server does not know of a leaf."""

    sharding: Any  # None if JAX may put it anywhere
    key_impl: Any  # None unless it is a random key, which the server holds as its integers


# By client and name. A gradient does not tell its weight's form.
_forms: WeakKeyDictionary[Client, dict[str, _Form]] = WeakKeyDictionary()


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
        leaf = leaves[name]
        return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, specs[name].dtype)

    adapters.join(client, specs, value_of, mode=mode, trainers=trainers, staleness=staleness)
    forms = _forms[client] = {name: _form(leaf) for name, leaf in leaves.items()}
    return _rebuild(params, adapters.pull_trained(client, _new_arrays(leaves, specs)), forms)


def step(
    grads: Tree,
    client: Client,
    *,
    weight: float = 1.0,
    lr: float | None = None,
    settings: Mapping[str, Mapping[str, float]] | None = None,
    max_grad_norm: float | None = None,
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
    pulled = client.step(
        jax.device_get(pushed),
        out=_new_arrays(leaves, held),
        weight=weight,
        lr=lr,
        settings=settings,
        max_grad_norm=max_grad_norm,
    )
    known = _forms.get(client, {})
    forms = {name: _weight_form(leaf, known.get(name)) for name, leaf in leaves.items()}
    return _rebuild(grads, pulled, forms)


def pull(like: Tree, client: Client, *, newer_than: int | None = None) -> Tree:
    """The job's weights in the structure of `like`, without joining the job.

    `like` may be part of the model, and its leaves may come from `jax.eval_shape`.
    """
    leaves, held = _by_name(like), adapters.held_specs(client)
    adapters.require_same(
        {name: _spec(name, leaf) for name, leaf in leaves.items()},
        {name: spec for name, spec in held.items() if name in leaves},
    )
    forms = {name: _form(leaf) for name, leaf in leaves.items()}
    _forms[client] = forms | _forms.get(client, {})
    return _rebuild(like, client.get_params(leaves, newer_than=newer_than), forms)


def _new_arrays(names: Iterable[str], specs: adapters.Specs) -> dict[str, Any]:
    """For a pull to fill. They are new each time, since JAX may keep them as its own memory."""
    return {name: np.empty(specs[name].shape, specs[name].dtype) for name in names}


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
    require_unmasked(leaf, f"leaf {name}")
    if _is_key(leaf):
        if optimizer:
            raise InvalidArgumentError(
                f"leaf {name} is a random key, which cannot be trained: "
                "give it the optimizer None, or keep it out of the tree"
            )
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    try:
        dtype = np.dtype(jax.dtypes.result_type(leaf))
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"leaf {name} is not an array of numbers: {leaf!r}") from None
    return ParameterSpec(name, dtype, np.shape(leaf), optimizer)


def _is_key(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    is_numpy = dtype is None or isinstance(dtype, np.dtype)
    return not is_numpy and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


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


def _form(leaf: Any) -> _Form:
    sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
    impls = []
    if _is_key(leaf):  # tracing also reaches a leaf that has only a shape and a type
        jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), leaf)
    return _Form(sharding, impls[0] if impls else None)


def _weight_form(gradient: Any, known: _Form | None) -> _Form:
    """The form that `init` saw, unless the program has since moved to other devices."""
    own = _form(gradient)
    if known is None:
        return own
    stayed = known.sharding and (
        not own.sharding or own.sharding.device_set == known.sharding.device_set
    )
    return known if stayed else known._replace(sharding=own.sharding)


def _rebuild(like: Tree, arrays: Mapping[str, Any], forms: Mapping[str, _Form]) -> Tree:
    leaves = [
        jax.random.wrap_key_data(arrays[name], impl=form.key_impl)
        if form.key_impl
        else arrays[name]
        for name, form in forms.items()
    ]
    placed = jax.device_put(leaves, [form.sharding for form in forms.values()])
    return jax.tree.unflatten(jax.tree.structure(like), placed)
