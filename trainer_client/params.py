"""The result of a pull, and the arrays that it is written into."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pserver_proto.specs import ParameterSpec
from pserver_proto.tensors import Array
from trainer_client.arrays import as_destination


class Params(dict[str, Any]):
    """Weights by name, in the order asked."""

    version: int = 0
    """The job's count of updates."""

    applied: bool = True
    """False if the step's push was dropped, because the trainer had been evicted."""


class Destinations:
    """Where a pull lands: the caller's arrays in `out`, and new ones for other names."""

    def __init__(self, specs: Iterable[ParameterSpec], out: Mapping[str, Any] | None) -> None:
        self.flats: dict[str, Array] = {}
        self.given: dict[str, Array] = {}  # the host memory of `out`
        self._out = out
        self._params = Params()
        self._copies = []
        for spec in specs:
            name = spec.name
            if out is not None and name in out:
                array = self._params[name] = out[name]
                self.given[name], self.flats[name], copy_back = as_destination(array, spec)
                if copy_back:
                    self._copies.append(copy_back)
            else:
                array = self._params[name] = np.empty(spec.shape, spec.dtype)
                self.flats[name] = array.reshape(-1)

    def finish(self, version: int, *, applied: bool = True) -> Params:
        for copy_back in self._copies:
            copy_back()
        for params in (self._params, self._out):
            if isinstance(params, Params):
                params.version, params.applied = version, applied
        return self._params
