"""Finding a batch's rows, and cutting it into parts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pserver_proto.errors import InvalidArgumentError
from trainer_client.parallel.containers import Tree, is_array, open_any, open_plain


class Batch:
    """The arguments of one step.

    Arrays and lists, also within tuples and mappings, are its rows. Records, such as dataclasses,
    are searched only if there are no such rows, since beside them a record may be a constant.
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._tree = Tree(arguments, open_plain)
        if not any(map(_must_be_cut, self._tree.leaves)):
            self._tree = Tree(arguments, open_any)
        leaves = self._tree.leaves
        counted = list(filter(_must_be_cut, leaves)) or list(filter(is_array, leaves))
        lengths = sorted(set(map(_count_rows, counted)))
        if not lengths:
            kinds = ", ".join(sorted({type(leaf).__name__ for leaf in leaves})) or "nothing"
            raise InvalidArgumentError(
                f"a batch is arrays or lists of one length, but these are missing: it has {kinds}. "
                "Put them in tuples, dicts, dataclasses or registered pytrees"
            )
        if len(lengths) > 1:
            raise InvalidArgumentError(
                f"a batch is arrays of one length, but these have {' and '.join(map(str, lengths))}"
                " rows. Bind what every replica needs whole to the function, as with partial()"
            )
        self.rows = lengths[0]

    def ambiguous(self) -> Any:
        """A value that is not cut, yet may have an item for each row. None if there is none."""
        return next((tree.node for tree in self._tree.below() if self._may_be_rows(tree)), None)

    def _may_be_rows(self, tree: Tree) -> bool:
        node = tree.node
        if any(map(self._is_cut, tree.leaves)) or isinstance(node, str | bytes) or callable(node):
            return False
        if isinstance(node, Sequence) and not hasattr(node, "_fields"):
            return len(node) == self.rows
        if tree.children or is_array(node):
            return False
        fields = [*getattr(node, "__dict__", {}).values(), *Tree(node, open_any).leaves]
        return any(map(self._is_cut, fields))

    def split(self, count: int) -> list["Part"]:
        """Up to `count` parts, whose sizes differ by one at most. None is empty."""
        size, longer = divmod(self.rows, count)
        arrays = list(filter(self._is_cut, self._tree.leaves))
        parts, start = [], 0
        for index in range(min(self.rows, count)):
            stop = start + size + (index < longer)
            pieces = {id(array): _cut(array, start, stop) for array in arrays}
            parts.append(Part(stop - start, self._tree, pieces))
            start = stop
        return parts

    def _is_cut(self, value: Any) -> bool:
        return (isinstance(value, list) or is_array(value)) and _count_rows(value) == self.rows


class Part(NamedTuple):
    rows: int
    tree: Tree
    pieces: dict[int, Any]  # by the id of the leaf that each was cut from

    def arguments(self, move: Callable[[Any], Any]) -> Any:
        """The step's arguments for these rows. `move` puts each piece on the replica's device."""
        return self.tree.rebuild({key: move(piece) for key, piece in self.pieces.items()})


def _must_be_cut(value: Any) -> bool:
    """A column without `ndim` need not be: at another length, it reaches every replica whole."""
    return isinstance(value, list) or (is_array(value) and hasattr(value, "ndim"))


def _count_rows(array: Any) -> int:
    return int(array.shape[0]) if hasattr(array, "shape") else len(array)  # sparse ones lack len


def _cut(array: Any, start: int, stop: int) -> Any:
    """A view where the library has one."""
    kind = type(array)
    if hasattr(kind, "iloc"):  # pandas, where a plain slice may go by label
        return array.iloc[start:stop]
    if hasattr(kind, "tocsr"):  # SciPy, where only some sparse formats can be sliced
        return array.tocsr()[start:stop].asformat(array.format)
    if hasattr(kind, "to_sparse_coo") and "sparse" in str(array.layout):  # PyTorch
        rows = array.to_sparse_coo().narrow_copy(0, start, stop - start)
        return rows.coalesce().to_sparse(layout=array.layout)
    return array[start:stop]
