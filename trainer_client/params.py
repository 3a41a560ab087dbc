"""The result of a pull, and the arrays that it is written into."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pserver_proto.lanes.payload import NOTHING, Payload
from pserver_proto.machine.copying import copy_past_cache
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import Array
from trainer_client.arrays.aliasing import Footprint
from trainer_client.arrays.conversion import as_destination
from trainer_client.plans import Fetch, PayloadLayout, Piece, Plan, slices_of

_CACHED_BYTES = 16 << 20  # a larger pull has left the CPU's cache before it is read


class Params(dict[str, Any]):
    """Weights by name, in the order asked."""

    version: int = 0
    """The job's count of updates."""

    applied: bool = True
    """False if the step's push was dropped, because the trainer had been evicted."""

    grad_norm: float | None = None
    """After a step with `max_grad_norm`: the gradient's 2-norm before it was clipped."""


OnArrival = Callable[[list[Piece]], None]


class WatchedOut(dict[str, Array]):
    """An `out` whose owner may hear of pieces as they arrive, in the thread that pulls."""

    def __init__(self, arrays: Mapping[str, Array], on_arrival: OnArrival) -> None:
        super().__init__(arrays)
        self.on_arrival = on_arrival


class _WatchedPayload(Payload):
    def __init__(self, layout: PayloadLayout, fetch: Fetch, on_arrival: OnArrival) -> None:
        super().__init__(layout.load(fetch).parts, layout.dtype, layout.size)
        self._pieces, self._on_arrival = layout.pieces, on_arrival

    def note_filled(self) -> None:
        self._on_arrival(self._pieces)


class _UncachedPayload(Payload):
    def scatter(self, data: Array) -> None:
        values, start = data.view(self.dtype), 0
        for part in self.parts:
            copy_past_cache(part, values[start : (start := start + len(part))])


class Destinations:
    """The arrays that a pull fills: the caller's arrays in `out`, and new ones for other names.

    A loop passes the same arrays step after step, so one object may serve many pulls.
    """

    def __init__(self, specs: Iterable[ParameterSpec], out: Mapping[str, Any] | None) -> None:
        self.flats: dict[str, Array] = {}
        self._arrays: dict[str, Any] = {}
        self._copies = []
        self._loaded: tuple[Plan, list[list[Payload]]] | None = None
        given: dict[str, Array] = {}  # the host memory of `out`
        for spec in specs:
            name = spec.name
            if out is not None and name in out:
                array = self._arrays[name] = out[name]
                given[name], self.flats[name], copy_back = as_destination(array, spec)
                if copy_back:
                    self._copies.append(copy_back)
            else:
                array = self._arrays[name] = np.empty(spec.shape, spec.dtype)
                self.flats[name] = array.reshape(-1)
        self.names = tuple(self.flats)
        self.footprint = Footprint(given)
        # A pull without `out` gains nothing: the system clears new pages through the cache.
        self._is_large = sum([array.nbytes for array in given.values()]) > _CACHED_BYTES
        self._on_arrival = None
        if isinstance(out, WatchedOut) and not self._copies:  # those are made only at the end
            self._on_arrival = out.on_arrival
        # Reuse needs NumPy arrays: those cannot move while viewed, but another library's can.
        self.is_reusable = (
            len(given) == len(self.names) > 0
            and not self._on_arrival
            and all(map(operator.is_, given.values(), self._arrays.values()))
        )

    def are_for(self, out: Mapping[str, Any]) -> bool:
        return tuple(out) == self.names and all(
            map(operator.is_, out.values(), self._arrays.values())
        )

    def payloads(self, plan: Plan) -> list[list[Payload]]:
        """For each request of the plan, where its reply goes."""
        if self._loaded is None or self._loaded[0] is not plan:
            fetch = slices_of(self.flats)
            loaded = [[self._payload(s.received, fetch) for s in own] for own in plan.requests]
            self._loaded = plan, loaded
        return self._loaded[1]

    def _payload(self, layout: PayloadLayout | None, fetch: Fetch) -> Payload:
        if layout is None:
            return NOTHING
        if self._on_arrival:
            return _WatchedPayload(layout, fetch, self._on_arrival)
        return layout.load(fetch, _UncachedPayload if self._is_large else Payload)

    def finish(
        self, version: int, out: object, *, applied: bool = True, grad_norm: float | None = None
    ) -> Params:
        for copy_back in self._copies:
            copy_back()
        params = Params(self._arrays)
        params.version, params.applied, params.grad_norm = version, applied, grad_norm
        if isinstance(out, Params):
            out.version, out.applied, out.grad_norm = version, applied, grad_norm
        return params
