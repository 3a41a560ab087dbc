"""`optimizer.state` as a view of the job's state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from pserver_proto.model.specs import MASTER, STEP
from trainer_client import adapters
from trainer_client.operations.state import State
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.cautions import caution, listed
from trainer_client.torch.parts import Part
from trainer_client.torch.state import Slots, from_torch, starts_with_state, to_torch

_NO_DEFAULT: Any = object()


class _DefaultMapping(MutableMapping[Any, Slots]):
    """Like torch's defaultdict, where reading any key succeeds."""

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, default: Any = _NO_DEFAULT) -> Any:
        return super().pop(key) if key in self or default is _NO_DEFAULT else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self))

    def __repr__(self) -> str:
        return repr(dict(self))


class LiveState(_DefaultMapping):
    """A parameter's state is fetched when it is first used after a step, and `send` writes back
    the slots that have changed. What the server's rule does not keep stays on the trainer."""

    def __init__(self, part: Part, binding: ModelBinding) -> None:
        self.is_attached = True
        self._entries, self._binding = part.dense, binding
        self._tables = [lookup.name for lookup in part.lookups.values()]
        self._slots: defaultdict[Any, Slots] = defaultdict(dict)
        self._fetched: dict[torch.Tensor, dict[str, int]] = {}  # with a digest of each slot

    def detach(self) -> None:
        """From now on it is an ordinary dict."""
        self.forget()
        self.is_attached = False

    def _unfetched(self, keys: Iterable[Any]) -> list[torch.Tensor]:
        if not self.is_attached or adapters.is_closed(self._binding.client):
            return []
        return [key for key in keys if key in self._entries and key not in self._fetched]

    def _fetch(self, keys: Iterable[Any]) -> None:
        if tensors := self._unfetched(keys):
            state = self._binding.read_state([self._entries[tensor] for tensor in tensors])
            for tensor in tensors:
                self._slots[tensor] |= to_torch(state.get(self._entries[tensor].name, {STEP: 0}))
                self._fetched[tensor] = _digests(self._for_server(tensor))

    def _is_on_server(self, tensor: torch.Tensor, slot: str) -> bool:
        return slot in self._binding.specs[self._entries[tensor].name].slots or slot == MASTER

    def _for_server(self, tensor: torch.Tensor) -> Slots:
        """Without the master copy, which would take the weights back too."""
        slots, spec = self._slots[tensor], self._binding.specs[self._entries[tensor].name]
        kept = {slot: slots[slot] for slot in spec.slots if slot in slots and slot != MASTER}
        return from_torch(kept, spec, tensor)

    def send(self) -> None:
        """After it, the state is fetched anew."""
        changes: State = {}
        for tensor, before in self._fetched.items():
            slots = self._for_server(tensor)
            if changed := _digests(slots).items() - before.items():
                changes[self._entries[tensor].name] = {slot: slots[slot] for slot, _ in changed}
        if changes:
            self._binding.edit_state(changes)
        self.forget()

    def forget(self) -> None:
        for tensor in self._fetched:
            slots = self._slots[tensor].items()
            self._slots[tensor] = {s: v for s, v in slots if not self._is_on_server(tensor, s)}
        self._fetched = {}

    def reset(self) -> None:
        """Drop all edits, as a load does."""
        self._slots.clear()
        self._fetched = {}

    def __getitem__(self, key: Any) -> Slots:
        self._fetch([key])
        return self._slots[key]

    def __setitem__(self, key: Any, slots: Slots) -> None:
        for tensor in self._unfetched([key]):
            self._fetched[tensor] = {}
        self._slots[key] = slots

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = {}

    def __contains__(self, key: object) -> bool:
        return bool(self[key])

    def __iter__(self) -> Iterator[Any]:
        self._fetch(self._entries)
        return iter([key for key, slots in self._slots.items() if slots])

    def __len__(self) -> int:
        """It fetches only the counts of updates."""
        keys = {key for key, slots in self._slots.items() if slots}
        if tensors := {self._entries[t].name: t for t in self._unfetched(self._entries)}:
            counts, specs = adapters.read_counts(self._binding.client, tensors), self._binding.specs
            keys |= {
                t for n, t in tensors.items() if counts[n] or starts_with_state(specs[n].slots)
            }
        return len(keys)

    def clear(self) -> None:
        for key in [*self._slots, *self._entries]:
            self[key] = {}
        if self._tables and self.is_attached:
            caution(f"clearing optimizer.state leaves the state of table {listed(self._tables)}")


class JoinedState(_DefaultMapping):
    """The states of several parts as one."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def _state_with(self, key: Any) -> Any:
        return next((p for p in self._parts if key in p.names), self._parts[0]).optimizer.state

    def __getitem__(self, key: Any) -> Slots:
        slots: Slots = self._state_with(key)[key]
        return slots

    def __setitem__(self, key: Any, slots: Slots) -> None:
        self._state_with(key)[key] = slots

    def __delitem__(self, key: Any) -> None:
        del self._state_with(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._state_with(key)

    def __iter__(self) -> Iterator[Any]:
        return (key for part in self._parts for key in part.optimizer.state)

    def __len__(self) -> int:
        return sum(len(part.optimizer.state) for part in self._parts)

    def clear(self) -> None:
        for part in self._parts:
            part.optimizer.state.clear()


def _digests(slots: Slots) -> dict[str, int]:
    return {
        slot: value if slot == STEP else xxhash.xxh3_64_intdigest(np.ascontiguousarray(value).data)
        for slot, value in slots.items()
    }
