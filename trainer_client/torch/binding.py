"""Binds a model to a job: joining, pushing, and deciding when a trainer may overwrite the job."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pserver_optimizers import Optimizer
from pserver_proto.model.specs import MASTER, STEP
from pserver_proto.model.tensors import Array
from trainer_client import adapters
from trainer_client.client import Client
from trainer_client.cluster.losses import warn
from trainer_client.operations.state import State
from trainer_client.params import Params
from trainer_client.torch.cautions import caution, listed
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.frozen import Frozen
from trainer_client.torch.listeners import StepListeners
from trainer_client.torch.mirror import Entry, Mirror, Search, changed, edited, fill, values_of
from trainer_client.torch.state import Slots, from_torch, starts_with_state
from trainer_client.torch.tensors import are_identical, digest, to_tensor


def everything(_: Entry) -> bool:
    return True


class ModelBinding:
    """The server updates the `trained` entries. The trainer sends the others when they change.

    Until its first push, a trainer may overwrite only a job that has had no update: a replacement
    that runs the same script must not take the others back to the checkpoint that it loads.
    """

    def __init__(self, client: Client, mirror: Mirror, rules: Mapping[str, Optimizer]) -> None:
        self.client, self._entries, self._lookups = client, mirror.entries, mirror.lookups
        self.specs = {entry.name: entry.spec(rules.get(entry.name)) for entry in mirror.entries}
        self.trained = [entry for entry in mirror.entries if entry.name in rules]
        self._carried = [entry for entry in mirror.entries if entry.name not in rules]
        self._weights = [e for e in mirror.entries if e.is_parameter or e.name in rules]
        self.listeners = StepListeners()
        self.earlier = 0  # updates before these shards, in a job that was resumed from files
        self._version = 0
        self._frozen = Frozen(client)
        self._has_pushed = False
        self._behind: set[Entry] = set()  # not pulled since an eviction that another part has met
        self._client_changes = 0  # of the job's weights, as far as they came from here
        self._handed_out: dict[str, int] = {}  # digests of the state last read, until it changes

    @property
    def updates(self) -> int:
        return self.earlier + self._version

    @property
    def is_behind(self) -> bool:
        """Whether a part's next push will be dropped, since an eviction has outdated it."""
        return bool(self._behind)

    def join(
        self, table_rules: Mapping[Lookup, Optimizer], *, resuming: bool, **policy: Any
    ) -> bool:
        """Returns whether the model got other weights than it had. A trainer that is `resuming`
        gives a fresh job its weights, whoever was elected."""
        named = {entry.name: entry for entry in self._entries}
        join_tables = partial(self._join_tables, table_rules)

        def init_tables() -> None:
            join_tables(overwrites=True)

        elected = adapters.join(
            self.client,
            self.specs,
            lambda name: named[name].values(),
            init_tables=init_tables,
            **policy,
        )
        names = [entry.name for entry in self.trained]
        counts = dict.fromkeys(names, 0) if elected else adapters.read_counts(self.client, names)
        self._frozen.note_counts(counts)
        for entry in self._entries:
            entry.mark()
        replaced = []
        if overwrites := not elected and resuming and self.may_overwrite():
            held = self.client.get_params()
            self.write(e for e in self._entries if not _is_held(e, held[e.name]))
        elif not elected:
            self._frozen.note_writes()
            replaced = self.refill()
            self.earlier = max(0, max(counts.values(), default=0) - self._version)
        ignored = [] if elected else join_tables(overwrites=overwrites)
        for lookup in self._lookups:
            lookup._loaded = None
        self._client_changes = adapters.weight_changes(self.client)
        if ignored:
            _warn_of_ignored_rows(ignored)
        return bool(replaced)

    def _join_tables(self, rules: Mapping[Lookup, Optimizer], *, overwrites: bool) -> list[str]:
        """Rows that were loaded into the model go the way of its weights, or to a new table.
        Returns the tables that keep other rows instead."""
        ignored = set()
        for lookup in sorted(self._lookups, key=lambda lookup: lookup not in rules):
            sends = lookup._loaded is not None and (
                overwrites or adapters.held_table(self.client, lookup.name) is None
            )
            lookup._join(self.client, rules.get(lookup), self._may_load_rows)
            if sends:
                lookup._send_loaded(self.client)
            elif lookup._loaded_other_rows(self.client):
                ignored.add(lookup.name)
        return sorted(ignored)

    def _may_load_rows(self) -> bool:
        if not (may := self.may_overwrite()):
            _warn_of_kept("tables")
        return may

    # Pulling and pushing

    def refill(self, entries: Sequence[Entry] | None = None) -> list[Entry]:
        """Pull these, or all that are in no window of local steps. Returns those that changed."""
        if entries is None:
            entries = [entry for entry in self._entries if entry.is_watched]
        return self._fill(entries, partial(adapters.pull_trained, self.client))[1]

    def _fill(
        self,
        entries: Sequence[Entry],
        pull: Callable[[dict[str, Array]], Params],
        updated: Collection[str] = (),
    ) -> tuple[Params, list[Entry]]:
        try:
            pulled = fill(entries, pull)
        finally:  # what a failed pull has written is no edit either
            searched = set(changed([entry for entry in entries if entry.name not in updated]))
            written = [entry for entry in entries if entry.name in updated or entry in searched]
            for entry in written:
                entry.outdate_graphs()
                entry.mark()
        self._version = pulled.version
        self._behind.difference_update(entries)
        return pulled, written

    def pull_buffers(self) -> None:
        """Right after a sync step, this gives all trainers the same."""
        if buffers := [entry for entry in self._carried if not entry.is_parameter]:
            self._refresh(buffers)

    def note_pull(self, pulled: Sequence[Entry]) -> None:
        """Mark pulled tensors as unedited. Sending them back would undo the job's later updates."""
        tensors = {id(entry.tensor) for entry in pulled}
        for entry in self._entries:
            if entry.is_watched and id(entry.tensor) in tensors:
                entry.mark()
                self._behind.discard(entry)

    def push(self, entries: Sequence[Entry], grads: Mapping[str, Any], **terms: Any) -> Params:
        """Take a step that pulls `entries`. `terms` are those of `adapters.step`."""
        self.send_carried()
        has_other_changes = adapters.weight_changes(self.client) != self._client_changes
        pulled = [entry for entry in entries if self._frozen.is_pulled(entry)]
        if is_behind := not self._behind.isdisjoint(pulled):
            adapters.drop_next_push(self.client)
        params, _ = self._fill(pulled, partial(adapters.step, self.client, grads, **terms), grads)
        if not (params.applied or is_behind):  # pulling these now would outdate their graphs
            self._behind = set(filter(self._frozen.is_pulled, self.trained)).difference(pulled)
        self._has_pushed, self._handed_out = True, {}
        skipped = [entry for entry in entries if not self._frozen.is_pulled(entry)]
        if self._frozen.note_push(pulled, skipped):
            self._refresh(self._frozen.outdated(skipped))
        if has_other_changes:  # such as the program's own load_model
            self._refresh([entry for entry in self.trained if not self._frozen.is_pulled(entry)])
        self._client_changes = adapters.weight_changes(self.client)
        return params

    def _refresh(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._send(edited(entries, everything))
            self.refill(entries)

    def flush(self) -> None:
        self.send_edits(everything)
        self.send_carried()
        if self._has_pushed:
            self._refresh(self._frozen.outdated(self.trained))

    # Edits

    def send_carried(self, search: Search | None = None) -> None:
        self._send(edited(self._carried, search or self._frozen.is_searched))

    def send_edits(self, search: Search | None = None) -> bool:
        """Send the weights that the program has changed. If it may not, the model takes the job's
        weights again and this returns False. By default it searches all that are not frozen."""
        found = edited(self._weights, search or self._frozen.is_searched)
        if not found or self.may_overwrite():
            self._send(found)
            return True
        own = [digest(entry.tensor) for entry in found]
        for entry in found:
            entry.mark()
        self.refill()
        if own == [digest(entry.tensor) for entry in found]:
            return True
        self.listeners.after_discard()
        _warn_of_kept("weights")
        return False

    def _send(self, entries: Sequence[Entry]) -> None:
        """Others update the trained entries too, so of those only the edited values go."""
        if behind := [entry for entry in entries if entry in self._behind]:
            for entry in behind:
                entry.mark()
            _warn_of_dropped(listed([entry.name for entry in behind]))
        if not (entries := [entry for entry in entries if entry not in self._behind]):
            return
        edits = {e.name: edit for e in entries if self._is_trained(e) and (edit := e.edit())}
        whole = [entry for entry in entries if entry.name not in edits]
        self._warn_of_drift(whole)
        self.write(whole)
        if edits:
            is_taken = adapters.edit_params(self.client, edits)
            self._note_sent([entry for entry in entries if entry.name in edits])
            if not is_taken:
                _warn_of_dropped(listed(list(edits)))

    def _is_trained(self, entry: Entry) -> bool:
        return self.specs[entry.name].optimizer is not None

    def write(self, entries: Iterable[Entry]) -> None:
        """Send these whole."""
        if entries := list(entries):
            self.client.set_params(values_of(entries))
            self._note_sent(entries)

    def _note_sent(self, entries: Sequence[Entry]) -> None:
        self._client_changes += 1
        self._frozen.note_sent(entries)
        for entry in entries:
            entry.mark()

    def _warn_of_drift(self, entries: Sequence[Entry]) -> None:
        names = [e.name for e in entries if e.tensor.requires_grad and not self._is_trained(e)]
        if not (names and self._has_pushed and adapters.count_trainers(self.client) > 1):
            return
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            caution(
                f"each trainer changes {listed(names)} by itself, outside the wrapped optimizer, "
                "so their copies drift apart. If a second optimizer does that, wrap both: "
                "DistributedOptimizer(model, [first, second])"
            )

    # Optimizer state

    def read_state(self, entries: Sequence[Entry]) -> State:
        """It leaves out frozen parameters that have none."""
        unused = self._never_trained(entries)
        state = self.client.get_state([entry.name for entry in entries if entry not in unused])
        self._handed_out |= _digests(state)
        return state

    def write_state(
        self, entries: Sequence[Entry], saved: Callable[[Entry], tuple[Slots, Any]]
    ) -> None:
        """`saved` gives an entry's state in torch's form, and the weights that it belongs to.

        The state that was just read is not written back, since others may have pushed since.
        """
        state: State = {}
        unused = self._never_trained(entries)
        for entry in entries:
            slots, weights = saved(entry)
            if slots or entry not in unused:
                state[entry.name] = from_torch(slots, self.specs[entry.name], weights)
        digests = _digests(state)
        if digests.items() <= self._handed_out.items():
            return
        if self.may_overwrite():
            self.client.set_state(state)
            self._client_changes += 1
            self._version = self.client.get_params([]).version
            counts = {name: int(slots[STEP]) for name, slots in state.items()}
            self._frozen.note_counts(counts)
            self.earlier, self._handed_out = max(counts.values()) - self._version, {}
        elif digests != _digests(self.read_state(entries)):
            _warn_of_kept("optimizer state")

    def _never_trained(self, entries: Sequence[Entry]) -> set[Entry]:
        """Frozen ones, whose empty state would be twice the size of a base model."""
        frozen = [
            e for e in entries if e.is_frozen and not starts_with_state(self.specs[e.name].slots)
        ]
        counts = adapters.read_counts(self.client, [e.name for e in frozen]) if frozen else {}
        return {entry for entry in frozen if not counts[entry.name]}

    def edit_state(self, changes: State) -> None:
        self._handed_out = {}
        if not self.may_overwrite():
            _warn_of_kept("optimizer state")
            return
        self._client_changes += 1
        if not adapters.edit_state(self.client, changes):
            _warn_of_dropped("optimizer.state")

    def may_overwrite(self) -> bool:
        return self._has_pushed or self.client.get_params([]).version == 0


def _is_held(entry: Entry, held: Array) -> bool:
    return are_identical(to_tensor(held), entry.tensor)


def _warn_of_kept(what: str) -> None:
    caution(
        f"this trainer has joined a job that is already under way, so the job keeps its {what} "
        "and what the trainer loaded is ignored; to go back to a checkpoint, start new shards"
    )


def _warn_of_ignored_rows(tables: Sequence[str]) -> None:
    caution(
        "the job had begun before this trainer joined, so it keeps its rows of table "
        f"{listed(tables)}, and those that the model loaded are ignored; to replace them, call "
        "the client's load_model, or start new shards"
    )


def _warn_of_dropped(what: str) -> None:
    warn(f"an edit of {what} was dropped, since it rests on values from before the eviction")


def _digests(state: State) -> dict[str, int]:
    digests = dict.fromkeys(state, 0)
    for name, slots in state.items():
        for slot in sorted(slots.keys() - {MASTER}):
            digests[name] = zlib.crc32(np.ascontiguousarray(slots[slot]).data, digests[name])
    return digests
