"""Taking a batch's containers apart, and building their like around other values."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

# A container's children, and a function that builds its like around others. None for a leaf.
Opened = tuple[Sequence[Any], Callable[[list[Any]], Any]] | None


class Tree:
    """A value, and all that `open_` finds within it. One that contains itself is a leaf there."""

    def __init__(
        self, node: Any, open_: Callable[[Any], Opened], above: tuple[int, ...] = ()
    ) -> None:
        opened = None if id(node) in above else open_(node)
        children = opened[0] if opened else ()
        self._build = opened[1] if opened else None
        self.node = node
        self.children = [Tree(child, open_, (*above, id(node))) for child in children]
        self.leaves: list[Any] = [x for c in self.children for x in c.leaves] if opened else [node]

    def below(self) -> Iterator["Tree"]:
        for child in self.children:
            yield child
            yield from child.below()

    def rebuild(self, replacements: Mapping[int, Any]) -> Any:
        """New containers, in which each leaf whose id is in `replacements` is replaced."""
        if self._build is None:
            return replacements.get(id(self.node), self.node)
        return self._build([child.rebuild(replacements) for child in self.children])


def is_array(value: Any) -> bool:
    """Columns and tables of polars and pyarrow count, though they have no `ndim`."""
    if isinstance(value, Mapping | type):
        return False
    if hasattr(value, "ndim"):
        return bool(value.ndim)
    return hasattr(type(value), "__array__") and hasattr(type(value), "__len__")


def open_plain(node: Any) -> Opened:
    """Mappings, tuples, and lists of arrays. Any other list is data."""
    if isinstance(node, Mapping):
        return list(node.values()), partial(_mapping_like, node)
    if isinstance(node, tuple) or (isinstance(node, list) and _holds_arrays(node)):
        return node, getattr(type(node), "_make", type(node))
    return None


def open_any(node: Any) -> Opened:
    """Also records: the pytrees of PyTorch and JAX, dataclasses and namespaces."""
    if isinstance(node, Mapping | tuple | list | type) or is_array(node):
        return open_plain(node)
    if opened := _open_pytree(node):
        return opened
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    elif isinstance(node, SimpleNamespace):
        names = list(vars(node))
    else:
        return None
    return [getattr(node, name) for name in names], partial(_record_like, node, names)


def _holds_arrays(items: list[Any]) -> bool:
    """As a DataLoader's batch does, perhaps beside other containers."""
    nested = all(isinstance(item, Mapping | tuple | list) or is_array(item) for item in items)
    return nested and any(map(is_array, items))


def _open_pytree(node: Any) -> Opened:
    """A framework that is not imported has no registered types."""
    for name in ("torch.utils._pytree", "jax.tree_util"):
        if pytrees := sys.modules.get(name):
            children, structure = pytrees.tree_flatten(node, lambda other: other is not node)
            if children and children[0] is not node:
                return children, structure.unflatten
    return None


def _record_like(record: Any, names: list[str], values: list[Any]) -> Any:
    built = copy.copy(record)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(built, name, value)  # it may be frozen
    return built


def _mapping_like(mapping: Mapping[Any, Any], values: list[Any]) -> Any:
    """Of the same class if that can be built, and otherwise a dict."""
    items = dict(zip(mapping, values, strict=True))
    if type(mapping) is dict:
        return items
    with suppress(Exception):
        built: Any
        if isinstance(mapping, dict | UserDict):
            built = copy.copy(mapping)
            for key, value in items.items():
                built[key] = value
                if key in getattr(built, "__dict__", ()) and vars(built)[key] is mapping[key]:
                    vars(built)[key] = value  # the class has each item as an attribute too
        else:
            built = type(mapping)(items)  # type: ignore[call-arg]
        if list(built) == list(items):
            return built
    return items
