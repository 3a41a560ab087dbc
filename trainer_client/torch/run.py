"""A run: one model's time in a job, which all parts of its optimizer share."""

import gc
import os
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from pserver_proto.errors import InvalidArgumentError, StateError
from trainer_client import adapters
from trainer_client.arrays import arguments
from trainer_client.client import Client
from trainer_client.operations.model_files import Aliases
from trainer_client.torch import cautions
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.local_steps import LocalUpdates
from trainer_client.torch.mirror import Mirror, fill
from trainer_client.torch.parts import require_one_owner
from trainer_client.torch.state import has_trained
from trainer_client.torch.updates import ServerUpdates, detach_state


class _Record(NamedTuple):
    """Of a run that this thread has begun. It keeps nothing alive."""

    job: str | None
    owns_client: bool
    client: "weakref.ref[Client]"
    model: "weakref.ref[nn.Module]"
    run: "weakref.ref[Run]"


class _Records(threading.local):
    def __init__(self) -> None:
        self.runs: list[_Record] = []


_records = _Records()
_bindings: weakref.WeakValueDictionary[Client, ModelBinding] = weakref.WeakValueDictionary()


class Run:
    """Making one joins the job. `policy` is that of `Client.begin_init_params`."""

    def __init__(
        self,
        client: Client,
        mirror: Mirror,
        updates: ServerUpdates | LocalUpdates,
        *,
        owns_client: bool,
        **policy: Any,
    ) -> None:
        self.client, self.mirror, self.updates = client, mirror, updates
        self._owns_client, self._is_closed = owns_client, False
        self.thread = threading.get_ident()  # the one that trains
        parts = updates.parts
        require_one_owner(mirror, parts)
        rules = {name: rule for part in parts for name, rule in part.rules.items()}
        self.binding = ModelBinding(client, mirror, rules)
        for part in parts:
            detach_state(part.optimizer)
        resuming, rank = any(has_trained(part.optimizer) for part in parts), arguments.rank()
        table_rules = {lookup: rule for part in parts for lookup, rule in part.table_rules.items()}
        got_other_weights = self.binding.join(table_rules, resuming=resuming, rank=rank, **policy)
        updates.attach(self.binding)
        _bindings[client] = self.binding
        adapters.on_missed_rounds(client, updates.catch_up)
        adapters.on_save(client, self._before_save)
        self._warn_of_rank(rank, got_other_weights=got_other_weights)
        self._note_earlier_runs(got_other_weights=got_other_weights)

    def _warn_of_rank(self, rank: int | None, *, got_other_weights: bool) -> None:
        first = adapters.initialiser_rank(self.client)
        if first and first == rank:
            cautions.caution(
                f"the job starts from the weights of rank {rank}, since rank 0 had not joined. To "
                "wait for it in a sync job, set `trainers` or $WORLD_SIZE"
            )
        elif first and rank == 0 and got_other_weights:
            cautions.caution(
                f"the job had started from the weights of rank {first} when rank 0 joined, and "
                "they replace this model's"
            )

    def _note_earlier_runs(self, *, got_other_weights: bool) -> None:
        """Runs on different clients of the program's own making are meant to be trainers."""
        job, client, model = adapters.job_id(self.client), self.client, self.mirror.model
        earlier = [
            record
            for record in _records.runs
            if record.job == job
            and (record.client() is client or (record.owns_client and self._owns_client))
        ]
        self.follows_another = bool(earlier)
        self._earlier = [record for record in earlier if record.client() is not client]
        own = _Record(
            job, self._owns_client, weakref.ref(client), weakref.ref(model), weakref.ref(self)
        )
        _records.runs.append(own)
        if earlier and (got_other_weights or earlier[-1].model() is not model):
            cautions.caution(
                "this process has already joined this job, which holds one model, so this model "
                "continues from the job's weights and optimizer state. Start new shards for a "
                "fresh run. To train several networks, wrap them as one nn.ModuleDict with a list "
                "of optimizers. To go on as it is, close the earlier optimizer"
            )

    def before_step(self) -> None:
        """A sync round would wait for an earlier run of this thread, such as a notebook's cell
        leaves behind. That is garbage only by now, once its variables have new values."""
        self.thread = threading.get_ident()
        if not self._earlier:
            return
        earlier, self._earlier = self._earlier, []
        if adapters.is_sync(self.client):
            gc.collect()
            for record in earlier:
                if record.run() is None and (client := record.client()):
                    client.close()

    def _before_save(self) -> None:
        """Another thread could take a pull that is under way for an edit."""
        if threading.get_ident() == self.thread and not self._is_closed:
            self.updates.send_edits()
            cautions.of_what_the_job_lacks(self.mirror)

    def close(self) -> None:
        updates: Any = self.updates
        try:
            if not self._is_closed:
                updates.flush(updates.parts)
        finally:
            self._is_closed = True
            if updates.overlap:
                updates.overlap.close()
            if self._owns_client:
                self.client.close()


def name_tensors(mirror: Mirror, source: adapters.Source) -> None:
    """Settle the names under which the job, and files that a client loads, hold the model."""
    if any(entry.name != entry.path for entry in mirror.entries):
        with suppress(StateError):
            mirror.adopt_names(adapters.held_specs(source, wait=False))
    if isinstance(source, Client):
        adapters.note_aliases(source, Aliases(mirror.ties, mirror.table_weights))


def pull(model: nn.Module, client: adapters.Source, *, newer_than: int | None = None) -> int:
    """Fill `model` with the job's weights and buffers, without joining. Returns their version.

    `client` may also be a LocalCopy. The model's embeddings read through it from then on, and never
    create a row unless the model is also trained. `newer_than` waits for a later version.
    """
    if newer_than is not None and isinstance(client, adapters.Copy):
        raise InvalidArgumentError("newer_than needs a Client; a LocalCopy has refresh()")
    _require_source(client)
    mirror, held = Mirror(model), adapters.held_specs(client)
    name_tensors(mirror, client)
    _require_same(mirror, held, client)
    for lookup in mirror.lookups:
        lookup._read_from(client)
    wait: dict[str, Any] = {} if newer_than is None else {"newer_than": newer_than}
    pulled = fill(mirror.entries, lambda out: client.get_params(out=out, **wait))
    for entry in mirror.entries:
        entry.outdate_graphs()
    if isinstance(client, Client) and (binding := _bindings.get(client)):
        binding.note_pull(mirror.entries)
    cautions.of_what_the_job_lacks(mirror)
    return pulled.version


def _require_source(given: object) -> None:
    if not isinstance(given, Client | adapters.Copy):
        hint = "; pass pserver.LocalCopy(path) for a model file, or Client(address) for a job"
        raise InvalidArgumentError(
            f"client must be a Client or a LocalCopy, not {type(given).__name__}"
            + (hint if isinstance(given, str | os.PathLike) else "")
        )


def _require_same(mirror: Mirror, held: adapters.Specs, source: adapters.Source) -> None:
    try:
        adapters.require_same({entry.name: entry.spec() for entry in mirror.entries}, held)
    except InvalidArgumentError as error:
        if isinstance(source, Client):
            raise
        text = str(error).replace(" on the server", " in the LocalCopy")
        if any(name in held for names in mirror.table_weights.values() for name in names):
            text += (
                "\nA LocalCopy does not take an nn.Embedding's weight for a table. Load the file "
                "into a job with load_model, and copy the job or what its save_model writes"
            )
        raise InvalidArgumentError(text) from None
