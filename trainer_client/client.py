"""The client's public API. It checks arguments, and leaves the work to operations/."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, wraps
from typing import Any, Self, TypeVar, cast

from pserver_optimizers import Optimizer
from pserver_proto import release
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, StateError, UnknownNameError
from pserver_proto.files.locations import parse_location
from pserver_proto.files.targets import file_to_write
from pserver_proto.lanes.dialling import TRANSPORTS
from pserver_proto.lanes.payload import Call
from pserver_proto.limits import MAX_TASKS
from pserver_proto.model.placement import fnv1a
from pserver_proto.model.specs import WEIGHTS, Policy, check_name, require_one_kind
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import Array
from pserver_proto.net.credentials import Credentials
from pserver_proto.net.tls_files import TLS
from pserver_proto.parsing import parse_choice
from pserver_proto.progress import showing
from trainer_client.arrays import arguments
from trainer_client.arrays.arguments import Names, chosen_names, whole_number
from trainer_client.arrays.conversion import as_values
from trainer_client.cluster import forks
from trainer_client.cluster.shards import Shards
from trainer_client.cluster.status import read_latest_status, read_work
from trainer_client.membership.script_end import ScriptEnd, is_clean_exit
from trainer_client.membership.trainer import Trainer
from trainer_client.operations import model_files
from trainer_client.operations import state as optimizer_state
from trainer_client.operations.forecast import Forecast
from trainer_client.operations.initialiser import Initialiser, RestartedError
from trainer_client.operations.model_files import Mismatch
from trainer_client.operations.pushes import Outline, names_of
from trainer_client.operations.pushes import SettingsByName as SettingsByName
from trainer_client.operations.scans import Scan
from trainer_client.operations.steps import Steps
from trainer_client.operations.tables import Tables
from trainer_client.operations.tasks import Queues
from trainer_client.params import Destinations, Params
from trainer_client.plans import Catalog, PlanKey, calls_for
from trainer_client.transport.link import ResizedError

F = TypeVar("F", bound=Callable[..., Any])


def through_resizes(call: F) -> F:
    """Repeat a client's call if it meets a resize. It must read the catalog under the lock."""

    @wraps(call)
    def repeating(client: "Client", /, *arguments: Any, **named: Any) -> Any:
        while True:
            try:
                return call(client, *arguments, **named)
            except ResizedError:
                client._shards.follow_layout()

    return cast(F, repeating)


class Client:
    """A connection to all shards of a job. Calls from several threads take turns.

    `address` lists the shards, and defaults to $PSERVER_ADDRESS. `name` stands for this trainer in
    logs and errors. `timeout` bounds every wait, in seconds. `transport` is "shm", "tcp", "grpc"
    or "rdma", which fail if they cannot be had, or "auto" for the best of the first three.
    `compression`, "float16", "bfloat16" or "int8", rounds what `send_grads` and `step` move.
    `token` defaults to $PSERVER_TOKEN.
    """

    def __init__(
        self,
        address: str | Iterable[str] | None = None,
        *,
        name: str | None = None,
        timeout: float | str | timedelta = 300.0,
        transport: str = "auto",
        compression: str | None = None,
        token: str | None = None,
        tls: TLS | bool | None = None,
    ) -> None:
        forks.require_usable_grpc()
        address = os.environ.get("PSERVER_ADDRESS") if address is None else address
        if address is None:
            raise InvalidArgumentError(
                "pass the shards' address, set PSERVER_ADDRESS, or start this with `pserver run`"
            )
        transport = parse_choice(transport, TRANSPORTS, "transport")
        if not isinstance(address, str | Iterable):
            raise InvalidArgumentError(f'address must be such as "host:7164", not {address!r}')
        timeout = arguments.duration(timeout, "timeout")
        self._name = check_name(arguments.default_name() if name is None else name)
        rounding = arguments.compression_type(compression)
        self._pid = os.getpid()
        self._trainer: Trainer | None = None
        self._queues: Queues | None = None
        self._weight_changes = 0  # calls that may have changed weights, which outdate a copy
        self._catch_up: Callable[[], Callable[[], None] | None] = lambda: None  # a weak reference
        self._before_save: Callable[[], Callable[[], None] | None] = lambda: None  # likewise
        # An adapter's, for work that it has not sent. It is told whether it may still send that.
        self._before_close: list[Callable[[bool], None]] = []
        self._rank: int | None = None  # if set, a lower rank initialises the job
        self._aliases = model_files.Aliases()
        self._shards = Shards(address, Credentials.for_client(token, tls), transport, timeout)
        self._initialiser = Initialiser(self._shards)
        self._steps = Steps(self._shards, self._run)
        self._tables = Tables(self._shards, self._run_on_tables, lambda: self._initialiser.attempt)
        forks.watch(self._shards)
        atexit.register(self._close_at_exit, ScriptEnd())
        try:
            self._shards.connect()
            self._steps.use_compression(rounding)
        except BaseException:
            self.close()
            raise

    @through_resizes
    def begin_init_params(
        self, *, mode: str = "sync", trainers: int | None = None, staleness: int | None = None
    ) -> bool:
        """Join the job as a trainer. One trainer gets True, and must then call `init_param` and
        `finish_init_params`; the others wait here for that, and get False.

        A sync job's first round waits until `trainers` (default: $WORLD_SIZE, else 1) have joined.
        """
        staleness = None if staleness is None else whole_number(staleness, "staleness")
        policy, count = Policy(mode, staleness), arguments.trainer_count(trainers)
        with self._turn():
            if self._trainer and self._trainer.policy != policy:
                raise InvalidArgumentError(
                    f"this client has joined in mode {self._trainer.policy}, not {policy}"
                )
            trainer = self._trainer or Trainer(self._shards, self._name, policy, count, self._rank)
            attempt = trainer.begin()
            self._trainer = trainer
            if attempt != self._initialiser.attempt:
                self._initialiser = Initialiser(self._shards, attempt)
            return attempt != 0

    def init_param(self, name: str, value: Any, optimizer: Optimizer | None = None) -> None:
        """Create a parameter of `value`'s type and shape. With no optimizer, only `set_params`
        changes it."""
        with self._changing():
            self._initialiser.add(name, value, optimizer)

    def finish_init_params(self) -> None:
        """End initialisation, which lets the other trainers go on."""
        with self._changing():
            self._initialiser.finish(self._trainer.policy if self._trainer else Policy())
            self._initialiser = Initialiser(self._shards)
            if self._trainer:
                self._shards.through_resizes(self._trainer.ensure_joined)
            # Of rows lost meanwhile; this may be its last call.
            self._shards.through_resizes(self._shards.report_warnings)

    def send_grads(
        self,
        grads: Mapping[str, Any],
        *,
        weight: float = 1.0,
        lr: float | None = None,
        settings: SettingsByName = None,
        max_grad_norm: float | None = None,
    ) -> bool:
        """Push gradients by name, and return once the update is applied. A table's is a `Rows`.

        `weight` is this trainer's share of a sync mean, usually its batch size; `{}` with weight 0
        sits a round out. `lr` and `settings` (name -> {setting: value}) replace the optimizers' own
        for this update. `max_grad_norm` clips the round's mean gradient by its 2-norm, and outside
        a sync job this push. Returns False, with a warning, if the push was dropped because the
        trainer had been evicted; it has then joined again.
        """
        return self.step(
            grads, out={}, weight=weight, lr=lr, settings=settings, max_grad_norm=max_grad_norm
        ).applied

    def step(
        self,
        grads: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        weight: float = 1.0,
        lr: float | None = None,
        settings: SettingsByName = None,
        max_grad_norm: float | None = None,
    ) -> Params:
        """`send_grads`, then `get_params` of every parameter in `out` (all, without it), in one
        round trip. A sync step with `max_grad_norm` takes two."""
        return self._step(grads, out, weight, lr, settings, max_grad_norm, None)

    @through_resizes
    def _step(
        self,
        grads: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        weight: float,
        lr: float | None,
        settings: SettingsByName,
        max_grad_norm: float | None,
        forecast: Forecast | None,
    ) -> Params:
        with self._turn():
            catalog = self._shards.catalog(wait=False)
            pulled = self._steps.destinations(catalog, out)
            names, table_names = names_of(grads)
            try:
                outline = Outline(
                    catalog,
                    self._tables,
                    names,
                    table_names,
                    weight=weight,
                    lr=lr,
                    settings=settings,
                    max_grad_norm=max_grad_norm,
                )
                push = self._steps.prepare(outline, grads, pulled)
                self._weight_changes += 1
                return self._steps.take(self._as_trainer(catalog), push, out, forecast)
            except (InvalidArgumentError, UnknownNameError):
                self._tables.forget(table_names)  # one may have been declared again
                raise

    def _as_trainer(self, catalog: Catalog, purpose: str = "pushing") -> Trainer:
        if self._trainer is None:
            if catalog.policy != Policy():
                raise StateError(
                    f"this job's mode is {catalog.policy}: call begin_init_params before {purpose}"
                )
            self._trainer = Trainer(self._shards, self._name, Policy(), 1)
        return self._trainer

    @through_resizes
    def get_params(
        self,
        names: Names = None,
        *,
        out: Mapping[str, Any] | None = None,
        newer_than: int | None = None,
    ) -> Params:
        """Pull `names`; by default those in `out`, or else all. It fills `out`'s arrays in place.

        It waits for initialisation to end and, with `newer_than`, for a later `.version`.
        """
        catalog = self._catalog()
        pulled = Destinations(catalog.lookup(chosen_names(names, out, catalog.specs)), out)
        catalog.lookup(out or ())  # a misspelt name would leave its array as it was
        if newer_than is not None and (version := whole_number(newer_than, "newer_than")) >= 0:
            self._shards.wait_for_version(version)
        with self._reading() as catalog:
            return pulled.finish(self._steps.pull(self._trainer, catalog, pulled), out)

    @through_resizes
    def set_params(self, values: Mapping[str, Any]) -> None:
        """Replace weights, and leave optimizer state as it is. The last writer wins."""
        arguments.require_mapping(values, "values")
        with self._changing():
            catalog = self._shards.catalog(wait=False)
            flats = {s.name: as_values(values[s.name], s, WEIGHTS) for s in catalog.lookup(values)}
            self._weight_changes += 1
            self._run(calls_for(catalog.plan(PlanKey(sent=tuple(flats))), flats, {}))

    @through_resizes
    def get_state(self, names: Names = None) -> dict[str, dict[str, Any]]:
        """Optimizer state by parameter: "step", its count of updates, and arrays under torch's
        names, such as "exp_avg". A half type also has "master", its float32 weights."""
        with self._reading() as catalog:
            specs = catalog.lookup(chosen_names(names, None, catalog.specs))
            return optimizer_state.read(catalog, specs, self._run)

    @through_resizes
    def set_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace all or part of what `get_state` returns. The last writer wins."""
        with self._changing():
            self._weight_changes += 1  # "master" sets them
            self._run(optimizer_state.write_calls(self._shards.catalog(wait=False), state))

    @through_resizes
    def init_table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer | None,
        *,
        init_std: float = 0.01,
        seed: int | None = None,
        max_rows: int | None = None,
        min_count: int = 1,
        ttl: float | str | timedelta | None = None,
    ) -> None:
        """Create an embedding table of float32 rows, unless it exists with the same settings.

        A row's first values are normal with deviation `init_std`, and depend only on `seed` (by
        default from the name) and its id. Past `max_rows`, the rows unused for longest are evicted,
        and any goes once it is unused for `ttl` seconds. An id gets a row only once it has come in
        `min_count` pushes. Any client may call this, at any time.
        """
        seed = fnv1a(check_name(name)) if seed is None else seed
        limits = max_rows, min_count, arguments.optional_duration(ttl, "ttl")
        spec = TableSpec(name, dim, optimizer, init_std, seed, *limits)
        with self._changing():
            require_one_kind(name, spec.kind, self._initialiser.specs)
            self._tables.declare(spec)

    @through_resizes
    def alter_table(self, name: str, **settings: Any) -> None:
        """Change `max_rows`, `min_count` or `ttl`, also during training. None lifts a limit."""
        if "ttl" in settings:
            settings["ttl"] = arguments.optional_duration(settings["ttl"], "ttl")
        with self._changing():
            self._tables.alter(check_name(name), settings)

    @through_resizes
    def drop_table(self, name: str) -> None:
        """Remove a table with all its rows. Only `init_table` brings the name back."""
        with self._changing():
            self._tables.drop(check_name(name))

    @through_resizes
    def get_rows(self, name: str, ids: Any, *, create: bool = True) -> Array:
        """The rows of integer `ids` of any shape, as float32 of shape `ids.shape + (dim,)`.

        An id with no row reads as its first value. With `create=False` nothing is stored, and no
        row is kept from eviction or expiry.
        """
        with self._turn():
            return self._tables.read({name: ids}, create=create)[name]

    @through_resizes
    def lookup(self, ids: Mapping[str, Any], *, create: bool = True) -> dict[str, Array]:
        """`get_rows` of many tables in one round trip. Ids and rows are by the tables' names."""
        arguments.require_mapping(ids, "ids")
        with self._turn():
            return self._tables.read(ids, create=create)

    @through_resizes
    def set_rows(self, name: str, ids: Any, values: Any) -> None:
        """Create or replace rows, and leave optimizer state as it is. The last writer wins."""
        with self._changing():
            self._tables.write(name, ids, values)

    @through_resizes
    def delete_rows(self, name: str, ids: Any) -> None:
        """Remove rows with their optimizer state. Their ids start again from their first values."""
        with self._changing():
            self._tables.delete(name, ids)

    @through_resizes
    def scan_rows(self, name: str, *, since: str | None = None) -> Scan:
        """Iterate over a table in chunks, each with `.removed`, `.ids` and `.values`.

        With `since`, the `.cursor` of an earlier scan, the chunks have only what has changed,
        unless the scan's `.whole` is True.
        """
        return Scan(self._tables, self._turn, name, since)

    def tasks(self, name: str, count: int) -> Iterator[int]:
        """Numbers below `count`, from a queue that the job's trainers share.

        A task is done when its trainer asks for the next. It goes back if the trainer dies or
        leaves the loop, or if a push is dropped meanwhile. The loop ends once all tasks are done;
        until then a trainer that has none sits out the others' rounds. A finished name yields
        nothing.
        """
        name, count = check_name(name), arguments.number_in(count, "count", 0, MAX_TASKS)
        return self._open_queues("Client.tasks").tasks(name, count)

    @through_resizes
    def _open_queues(self, feature: str) -> Queues:
        with self._turn():
            self._shards.require(release.TASKS, feature)
            trainer = self._as_trainer(self._shards.catalog(wait=False), f"you use {feature}")
            if self._queues is None:
                abstain = partial(self.send_grads, {}, weight=0)
                self._queues = Queues(self._shards, trainer, self._turn, abstain, self._refresh)
            return self._queues

    def _refresh(self) -> None:
        if catch_up := self._catch_up():
            catch_up()

    @through_resizes
    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write all weights and rows to one safetensors file, here or at a URL: all or nothing."""
        _, file = self._catalog(), file_to_write(path)
        self._prepare_save()
        with self._reading() as catalog:
            save = partial(model_files.save, catalog, self._tables, file, self._run)
            self._shards.between_restarts(save, str(file))

    @through_resizes
    def load_model(self, path: str | os.PathLike[str], *, strict: bool = True) -> Mismatch:
        """Replace all weights and rows with those of a file such as `save_model` writes.

        `path` may also be the JSON index of a model in several files, or a folder with either.
        The initialiser may call it before `finish_init_params`, so that nobody sees other values.
        Without `strict`, it loads the names that match, and returns those `.missing` from the file
        and those `.unexpected` in it.
        """
        file = parse_location(path)
        load = partial(model_files.load, self._tables, file, self._aliases, strict=strict)
        with self._changing():
            self._weight_changes += 1
            initialiser = self._initialiser
            if initialiser.specs or initialiser.attempt:
                return load(initialiser.specs, partial(model_files.stage, initialiser))
            catalog = self._shards.catalog(wait=False)
            replace = partial(load, catalog.specs, partial(model_files.replace, catalog, self._run))
            return self._shards.between_restarts(replace, f"the load of {file}")

    @through_resizes
    def save_checkpoint(self, name: str | None = None) -> str:
        """Have the shards write their whole state, and return its folder within --checkpoint-dir.

        A checkpoint with a name stays until the next of that name.
        """
        if name is not None:
            check_name(name)
        self._catalog()
        self._prepare_save()
        request = pb.SaveRequest(name=name, addresses=self._shards.addresses)
        with showing("saving a checkpoint", partial(read_work, self._shards)):
            reply = self._shards.links[0].call("Save", request, self._shards.deadline(), slow=True)
        self._shards.through_resizes(self._shards.report_restarts)  # it lacks what those lost
        return str(reply.name)

    def _prepare_save(self) -> None:
        if prepare := self._before_save():
            prepare()

    def status(self) -> dict[str, Any]:
        """What `pserver status --json` prints. It does not wait for a step in another thread."""
        self._turn()
        return read_latest_status(self._shards)

    def close(self) -> None:
        """Leave the job. It is safe to call twice, and ends other threads' waits."""
        self._close(finished=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(finished=kind is None or is_clean_exit(*details[:1]))

    def _close_at_exit(self, end: ScriptEnd) -> None:
        self._close(finished=end.is_success(), may_wait=end.is_success())

    def _close(self, *, finished: bool, may_wait: bool = False) -> None:
        if os.getpid() != self._pid or self._shards.closed.is_set():
            return
        try:
            while self._before_close:
                self._before_close.pop()(may_wait)
        finally:
            self._disconnect(finished=finished)

    def _disconnect(self, *, finished: bool) -> None:
        self._shards.closed.set()
        atexit.unregister(self._close_at_exit)
        with self._shards.lock:
            if self._trainer:
                self._trainer.leave(finished=finished)
            self._shards.close()
            self._steps.free_buffers()
        forks.note_close()

    def _turn(self) -> threading.RLock:
        """The lock that a call holds while it uses the lanes."""
        if os.getpid() != self._pid:
            raise StateError(
                f"this Client belongs to process {self._pid}, and a forked child cannot use it"
            )
        if self._shards.closed.is_set():
            raise StateError("the client is closed")
        return self._shards.lock

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """`_turn`, for a call that changes the job. If it fails for an initialiser because a shard
        has restarted, this says so, and lets another be elected."""
        with self._turn():
            try:
                yield
            except StateError:
                try:
                    self._initialiser.require_no_restart()
                except RestartedError as error:
                    self._initialiser = Initialiser(self._shards)
                    self._shards.losses.is_author = False  # the error reports this loss
                    if self._trainer:
                        self._trainer.resign()
                    raise error from None
                raise
            self._shards.losses.is_author = True

    def _catalog(self) -> Catalog:
        """Waits for initialisation without the lock, which the initialising thread may need."""
        self._turn()
        return self._shards.catalog(wait=True)

    @contextmanager
    def _reading(self) -> Iterator[Catalog]:
        """`_turn`, once the job is initialised."""
        self._catalog()
        with self._turn():
            yield self._shards.catalog(wait=False)

    def _run(self, calls: Sequence[list[Call]]) -> int:
        """Reads and writes. A trainer's come after its last round, and before its next."""
        if self._trainer:
            return self._trainer.pull(calls)
        return self._shards.run_as_reader(calls)

    def _run_on_tables(self, calls: Sequence[list[Call]]) -> int:
        """Tables can be used during initialisation, when the initialiser has no round yet."""
        return self._shards.run_as_reader(calls) if self._initialiser.attempt else self._run(calls)
