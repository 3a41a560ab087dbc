"""Reading a model as safetensors and transformers save one: in several files, and with tied
weights under only some of their names."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location, bytes_moved, read_start, size_of
from pserver_proto.files.tensor_files import NO_PICKLES, TensorFile, open_tensor_file
from pserver_proto.model.tensors import Array
from pserver_proto.progress import Work, showing

_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
_COMPARED_VALUES = 1 << 20

Ties = Iterable[Collection[str]]
"""Each collection has the names of one tensor."""


class SavedModel:
    """The tensors of one or more open files, addressed as flat arrays."""

    def __init__(self, path: Location, places: Mapping[str, tuple[TensorFile, str]]) -> None:
        """`places` has each tensor's file, and its name there."""
        self._path, self._places = path, places
        self.entries = {name: file.entries[stored] for name, (file, stored) in places.items()}
        files = dict.fromkeys(file for file, _ in places.values())
        self.metadata = {key: value for file in files for key, value in file.metadata.items()}

    def read(self, name: str, start: int, stop: int) -> Array:
        file, stored = self._places[name]
        return file.read(stored, start, stop)

    def under_names(self, wanted: Collection[str], ties: Ties) -> "SavedModel":
        """The same model, with each tied tensor under its `wanted` names only.

        Beside `ties`, those count that safetensors notes in a file's metadata.
        """
        noted = [pair for pair in self.metadata.items() if pair[1] in self.entries]
        places = dict(self._places)
        for names in _joined([*ties, *noted]):
            stored = [name for name in self._places if name in names]
            if stored and (targets := [name for name in names if name in wanted]):
                for name in stored:
                    if name not in wanted:
                        self._require_equal(name, stored)
                        del places[name]
                for name in targets:
                    places.setdefault(name, self._places[stored[0]])
        return SavedModel(self._path, places)

    def _require_equal(self, name: str, others: Iterable[str]) -> None:
        for other in others:
            if other != name and not self._are_equal(name, other):
                raise InvalidArgumentError(
                    f"{name} and {other} are one tied tensor, but differ in {self._path}; "
                    "untie them in the model, or remove one from the file"
                )

    def _are_equal(self, name: str, other: str) -> bool:
        own, theirs = self.entries[name], self.entries[other]
        if (own.dtype, own.shape) != (theirs.dtype, theirs.shape):
            return False
        for start in range(0, own.size, _COMPARED_VALUES):
            span = start, min(start + _COMPARED_VALUES, own.size)
            if self.read(name, *span).tobytes() != self.read(other, *span).tobytes():
                return False
        return True


def _joined(ties: Ties) -> list[set[str]]:
    """The ties, with those merged that share a name."""
    groups: list[set[str]] = []
    for tie in map(set, ties):
        merged = tie.union(*(group for group in groups if group & tie))
        groups = [*(group for group in groups if not group & tie), merged]
    return groups


@contextmanager
def open_saved_model(path: Location, passes: int = 1) -> Iterator[SavedModel]:
    """`path` is a safetensors file, the JSON index of several, or a folder with either. For the
    progress shown, the caller reads each tensor `passes` times."""
    source, work = _find_in(path) if path.is_dir() else path, Work()
    with showing(f"loading {path.name}", work.read), ExitStack() as stack:
        places: dict[str, tuple[TensorFile, str]] = {}
        parts = _read_index(source) if _is_index(source) else {source: []}
        size = sum(map(size_of, parts))
        work.begin(bytes_moved(source, size) + (passes - 1) * size)
        for part, listed in parts.items():
            file = stack.enter_context(open_tensor_file(part, work))
            if missing := [name for name in listed if name not in file.entries]:
                raise InvalidArgumentError(f"{source} puts {missing[0]} in {part}, which lacks it")
            places |= {name: (file, name) for name in listed or file.entries}
        yield SavedModel(source, places)


def _matches(folder: Location, pattern: str) -> list[Location]:
    return [folder / name for name in sorted(path.name for path in folder.glob(pattern))]


def _find_in(folder: Location) -> Location:
    """As in transformers, a whole file goes before an index."""
    usual = [folder / name for name in _USUAL_NAMES if (folder / name).exists()][:1]
    found = usual or _matches(folder, "*.safetensors.index*.json")
    found = found or _matches(folder, "*.safetensors")
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(path.name for path in found)
        raise InvalidArgumentError(f"{folder} has {names}; give the path of one, or of an index")
    problem = f"{folder} is a directory with no safetensors file"
    if pickles := [path for path in _matches(folder, "*") if path.suffix in _PICKLE_SUFFIXES]:
        problem += f"; {pickles[0].name} is a pickle, so {NO_PICKLES}"
    raise InvalidArgumentError(problem)


def _is_index(path: Location) -> bool:
    """A model file may have any name. Its eighth byte is 0, which no JSON text has."""
    if path.suffix != ".json":
        return False
    return b"\0" not in read_start(path, 8)


def _read_index(index: Location) -> dict[Location, list[str]]:
    """The tensors that it lists in each file."""
    parts: dict[Location, list[str]] = {}
    try:
        for name, part in json.loads(index.read_bytes())["weight_map"].items():
            parts.setdefault(index.parent / part, []).append(name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InvalidArgumentError(
            f"{index} is not an index of safetensors files, whose weight_map has each tensor's file"
        ) from None
    for part in parts:
        if part.parent != index.parent or not part.is_file():
            raise InvalidArgumentError(f"{index} lists {part}, which is not a file beside it")
    return parts
