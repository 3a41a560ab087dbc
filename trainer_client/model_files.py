"""A job's weights to and from one safetensors file, a few slabs at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pserver_proto.errors import InvalidArgumentError, PServerError, UnknownNameError
from pserver_proto.placement import Place
from pserver_proto.specs import ParameterSpec
from pserver_proto.tensor_files import create_tensor_file, open_tensor_file
from pserver_proto.tensors import Array
from trainer_client.arrays import cast
from trainer_client.catalog import Catalog, Fetch, Plan, Route
from trainer_client.payload import Call

_BATCH_BYTES = 32 << 20

Run = Callable[[list[list[Call]]], object]


class FileError(PServerError, OSError):
    pass


@contextmanager
def _file_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except PServerError:
        raise
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror}") from error


def _batches(plan: Plan, fetch: Fetch) -> Iterator[list[list[Call]]]:
    stops_each = max(1, (_BATCH_BYTES >> 20) // len(plan))
    for first in range(0, max(map(len, plan)), stops_each):
        yield [
            [stop.call(fetch, fetch) for stop in own[first : first + stops_each]] for own in plan
        ]


def save(catalog: Catalog, path: Path, pull: Run) -> None:
    specs = catalog.specs
    pieces: list[tuple[str, int, Array]] = []

    def make_room(name: str, start: int, stop: int) -> Array:
        pieces.append((name, start, np.empty(stop - start, specs[name].dtype)))
        return pieces[-1][2]

    shapes = {name: (spec.dtype, spec.shape) for name, spec in specs.items()}
    with _file_errors("write", path), create_tensor_file(path, shapes) as file:
        for calls in _batches(catalog.plan(Route(received=tuple(specs))), make_room):
            pull(calls)
            while pieces:
                file.write(*pieces.pop())


@contextmanager
def checked_values(specs: Mapping[str, ParameterSpec], path: Path) -> Iterator[Fetch]:
    """The file's values, once all of them have been read and found to fit."""
    with _file_errors("read", path), open_tensor_file(path) as file:
        if unknown := [name for name in file.entries if name not in specs]:
            raise UnknownNameError(f"parameter: {unknown[0]} does not exist, but {path} has it")
        if missing := [name for name in specs if name not in file.entries]:
            raise InvalidArgumentError(f"{path} lacks the parameters {', '.join(missing)}")

        def fetch(name: str, start: int, stop: int) -> Array:
            what = f"parameter {name} in {path}"
            return cast(file.read(name, start, stop), specs[name].dtype, what)

        for name, spec in specs.items():
            spec.check_shape(file.entries[name].shape, f"value in {path}")
            for block in Place(0, 1).blocks(spec):
                spec.check_values(fetch(name, block.start, block.stop))
        yield fetch


def load(catalog: Catalog, path: Path, write: Run) -> None:
    with checked_values(catalog.specs, path) as fetch:
        for calls in _batches(catalog.plan(Route(sent=tuple(catalog.specs))), fetch):
            write(calls)
