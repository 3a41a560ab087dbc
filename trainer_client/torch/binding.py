"""Binds a model to a job: joining, pushing, and deciding when a trainer may overwrite the job."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pserver_optimizers import Optimizer
from pserver_proto.model.specs import MASTER, STEP
from trainer_client import adapters
from trainer_client.client import Client, SettingsByName
from trainer_client.cluster.losses import PServerWarning
from trainer_client.operations.forecast import Forecast
from trainer_client.operations.state import State
from trainer_client.params import Params
from trainer_client.torch.listeners import StepListeners
from trainer_client.torch.mirror import Entry, Mirror
from trainer_client.torch.state import Slots, from_torch
from trainer_client.torch.tensors import to_array

_SMALL = 1 << 16  # values


class ModelBinding:
    """The server updates the `trained` entries. The trainer sends the others when they change.

    Until its first push, a trainer may overwrite only a job that has had no update: a replacement
    that runs the same script must not take the others back to the checkpoint that it loads.
    """

    def __init__(self, client: Client, mirror: Mirror, rules: Mapping[str, Optimizer]) -> None:
        self.client, self._mirror = client, mirror
        self.specs = {entry.name: entry.spec(rules.get(entry.name)) for entry in mirror.entries}
        self.trained = [entry for entry in mirror.entries if entry.name in rules]
        self._carried = [entry for entry in mirror.entries if entry.name not in rules]
        self._parameters = [entry for entry in mirror.entries if entry.is_parameter]
        self.listeners = StepListeners()
        self._version = 0
        self._earlier = 0  # updates before these shards, in a job that was resumed from files
        self._has_pushed = False
        self._handed_out: int | None = None  # digest of the state last read, until the next change

    @property
    def updates(self) -> int:
        return self._earlier + self._version

    def join(self, *, resuming: bool, **policy: Any) -> None:
        """A trainer that is `resuming` gives a fresh job its weights, whoever was elected."""
        entries = self._mirror.entries
        tensors = {entry.name: entry.tensor for entry in entries}
        if adapters.join(self.client, self.specs, lambda name: to_array(tensors[name]), **policy):
            self._mirror.mark(entries)
        elif resuming and self.may_overwrite():
            self._send(entries)
        else:
            count = self._read_count()
            self.refill()
            self._earlier = max(0, count - self._version)

    def _read_count(self) -> int:
        """The highest update count of the small parameters, which are cheap to read with state."""
        sizes = {entry.name: self.specs[entry.name].size for entry in self.trained}
        limit = max(_SMALL, min(sizes.values(), default=0))
        return _count_of(self.client.get_state([n for n, size in sizes.items() if size <= limit]))

    def refill(self) -> None:
        entries = self._mirror.entries
        pulled = self._mirror.fill(entries, partial(adapters.pull_trained, self.client))
        self._version = pulled.version
        self._mirror.mark(entries)

    def note_pull(self, pulled: Sequence[Entry]) -> None:
        """Mark pulled tensors as unedited. Sending them back would undo the job's later updates."""
        tensors = {id(entry.tensor) for entry in pulled}
        self._mirror.mark(entry for entry in self._mirror.entries if id(entry.tensor) in tensors)

    def push(
        self,
        grads: Mapping[str, Any],
        weight: float,
        settings: SettingsByName = None,
        max_grad_norm: float | None = None,
        forecast: Forecast | None = None,
    ) -> Params:
        self.send_carried()
        step = partial(
            adapters.step,
            self.client,
            grads,
            weight=weight,
            settings=settings,
            max_grad_norm=max_grad_norm,
            forecast=forecast,
        )
        pulled = self._mirror.fill(self.trained, step)
        self._version = pulled.version
        self._mirror.mark(self.trained)
        self._has_pushed, self._handed_out = True, None
        return pulled

    def send_carried(self) -> None:
        self._send(self._mirror.changed(self._carried))

    def send_edits(self) -> bool:
        """Send the parameters that the program has changed. If it may not, the model takes the
        job's weights again and this returns False."""
        edited = self._mirror.changed(self._parameters)
        if not edited or self.may_overwrite():
            self._send(edited)
            return True
        own = [to_array(entry.tensor).copy() for entry in edited]
        self.refill()
        if all(map(np.array_equal, own, (to_array(entry.tensor) for entry in edited))):
            return True
        self.listeners.after_discard()
        self._warn_of_kept("weights")
        return False

    def _send(self, entries: Sequence[Entry]) -> None:
        if entries:
            self.client.set_params({entry.name: to_array(entry.tensor) for entry in entries})
            self._mirror.mark(entries)

    def read_state(self) -> State:
        state = self.client.get_state([entry.name for entry in self.trained])
        self._handed_out = _digest(state)
        return state

    def write_state(self, saved: Callable[[Entry], tuple[Slots, Any]]) -> None:
        """`saved` gives a trained entry's state in torch's form, and the weights it belongs to.

        The state that was just read is not written back, since others may have pushed since.
        """
        state: State = {}
        for entry in self.trained:
            slots, weights = saved(entry)
            state[entry.name] = from_torch(slots, self.specs[entry.name], weights)
        digest = _digest(state)
        if not state or digest == self._handed_out:
            return
        if self.may_overwrite():
            self.client.set_state(state)
            self._version = self.client.get_params([]).version
            self._earlier, self._handed_out = _count_of(state) - self._version, None
        elif digest != _digest(self.read_state()):
            self._warn_of_kept("optimizer state")

    def may_overwrite(self) -> bool:
        return self._has_pushed or self.client.get_params([]).version == 0

    def _warn_of_kept(self, what: str) -> None:
        warnings.warn(
            f"this trainer has joined a job that is already under way, so the job keeps its {what} "
            "and what the trainer loaded is ignored; to go back to a checkpoint, start new shards",
            PServerWarning,
            stacklevel=2,
        )


def _count_of(state: State) -> int:
    return max((int(slots[STEP]) for slots in state.values()), default=0)


def _digest(state: State) -> int:
    digest = 0
    for slots in state.values():
        for slot in sorted(slots.keys() - {MASTER}):
            digest = zlib.crc32(np.ascontiguousarray(slots[slot]).data, digest)
    return digest
