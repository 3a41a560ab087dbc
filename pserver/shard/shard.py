"""One shard: its identity, its model, and how the model comes to be."""

import logging
import threading
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from pserver.discovery.peers import AddressBook
from pserver.logic.job import Job
from pserver.logic.members import Image
from pserver.logic.round import Unfinished
from pserver.shard.definitions import Definitions
from pserver.shard.journal import Journal
from pserver.shard.loads import Loads
from pserver.shard.shared_job import SharedJob
from pserver.shard.uptime import Uptime
from pserver.shard.warnings import Warnings
from pserver.storage.memory import Budget
from pserver.storage.model import Model, Staging, stored_bytes
from pserver.storage.overflows import Overflows
from pserver.storage.slab import Slab
from pserver.storage.tables.registry import Tables
from pserver_optimizers.devices import Device
from pserver_optimizers.weights import prepare
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import ExhaustedError, PServerError, StateError, UnavailableError
from pserver_proto.etcd.revisions import state_id_of
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import ParameterSpec, Policy, require_one_kind
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.progress import Work
from pserver_proto.release import THIS_RELEASE

log = logging.getLogger(__name__)


class Shard:
    """It has one place for good. A resize makes another Shard, which shares the journal and the
    clocks of the `earlier` one."""

    kind = "shard"

    def __init__(
        self,
        place: Place,
        device: Device,
        budget: Budget,
        *,
        boot_id: str,
        lease: float,
        cluster: str,
        earlier: "Shard | None" = None,
    ) -> None:
        self.place, self.device, self.budget, self.cluster = place, device, budget, cluster
        self.boot_id = boot_id  # differs for each daemon that serves the shard
        self.layout: int | None = None  # its number, if the job can be resized
        self.joins = ""  # the id of the resize that is to make it one of the job's shards
        self.is_resizing = self.is_closed = False
        self.has_seen_a_resize = earlier is not None
        self.await_backups: Callable[[], None] = lambda: None
        self.copies: Callable[[], pb.Copies | None] = lambda: None
        self.journal: Journal = earlier.journal if earlier else Journal()
        self.warnings: Warnings = earlier.warnings if earlier else Warnings()
        self.uptime: Uptime = earlier.uptime if earlier else Uptime()
        self.job = SharedJob(Job(place, boot_id, lease), self.journal)
        self.overflows = Overflows(self.warnings)
        self._loss: tuple[int, int] | None = None  # `note_loss`, with the journal's count then
        self.peers = AddressBook(place)
        self.work = Work()
        self.tables = Tables(place, budget, self.overflows, self.uptime)
        self.definitions = Definitions(place, self.tables, self.job, self._parameter_names)
        self.loads = Loads(self.job, self.journal, budget, self.uptime)
        self._model: Model | None = None
        self._staging = Staging(place, device, budget, self.overflows)
        self._staged_attempt = 0
        # The tables that the current initialiser has created or written to. If another
        # initialiser takes over, the former are removed and the latter cleared.
        self._staged_tables: set[str] = set()
        self._staged_rows: set[str] = set()
        # The tables that other clients have written to before initialisation ended.
        self._early_rows: set[str] = set()
        self.on_early_rows: Callable[[], None] = lambda: None
        self._init_lock = threading.Lock()  # taken before the job's lock

    def close(self) -> None:
        """Make all waits and replies fail."""
        self.is_closed = True
        self.job.close()
        self.loads.close()

    def require_open(self) -> None:
        if self.is_closed:
            raise UnavailableError("the shard is shutting down, or has been resized")

    def confirm(self) -> None:
        """Returns once a reply may leave: the backups have all changes so far, and this daemon
        still serves this shard. Otherwise it raises UnavailableError."""
        self.await_backups()
        self.require_open()

    def successor_at(self, place: Place, layout: int) -> "Shard":
        """An empty one, with no limit on its memory."""
        named = {"boot_id": self.boot_id, "cluster": self.cluster}
        shard = Shard(place, self.device, Budget(), lease=self.job.lease, earlier=self, **named)
        shard.layout = layout
        return shard

    @property
    def model(self) -> Model:
        model = self._model
        if model is None or not self.job.has_model:
            raise StateError("pserver not fully initialized")
        return model

    def parameters(self) -> list[ParameterSpec] | None:
        """None until the shard is initialised."""
        model = self._model
        return list(model.specs.values()) if model and self.job.initialized else None

    def continues(self, boot_id: str) -> bool:
        """Whether this daemon has all that the one with that boot id has acknowledged."""
        return state_id_of(boot_id) == state_id_of(self.boot_id)

    def note_loss(self, lost_before: int) -> None:
        """The last daemon has ended without saving. ShardInfo.lost_before_restart explains it."""
        self._loss = lost_before, self.journal.count

    @property
    def unreported_loss(self) -> int | None:
        """Whoever makes the first change after a restart is told of it."""
        return self._loss[0] if self._loss and self._loss[1] == self.journal.count else None

    def _parameter_names(self) -> Container[str]:
        return model.specs if (model := self._model) else ()

    def declare_table(self, spec: TableSpec, attempt: int) -> None:
        with self._changing_table(spec.name, attempt):
            if self.definitions.declare(spec) and attempt:
                self._staged_tables.add(spec.name)

    @contextmanager
    def setting_rows(self, spec: TableSpec, attempt: int) -> Iterator[None]:
        """`attempt` is 0, except from an initialiser."""
        with self._changing_table(spec.name, attempt):
            self.definitions.table(spec)
            if attempt:
                self._staged_rows.add(spec.name)
            elif not self.job.permanent:
                self._note_early_rows(spec.name)
            yield

    @contextmanager
    def _changing_table(self, name: str, attempt: int) -> Iterator[None]:
        with self.staging(attempt) if attempt else self.between_attempts():
            yield
            if not attempt:  # another client wants it too, so it outlasts the initialiser
                self._staged_tables.discard(name)

    def _note_early_rows(self, table: str) -> None:
        """No checkpoint can hold them yet, and their author may leave before they are lost."""
        if table not in self._early_rows:
            self.on_early_rows()
            self._early_rows.add(table)

    def warn_of_early_rows(self, cause: str) -> None:
        text = f"it lost rows that were set before initialisation ended, when {cause}"
        self.warnings.withdraw("early rows")  # a client may have heard of an earlier loss
        self.warnings.post("early rows", f"{text}; set them again")

    @contextmanager
    def staging(self, attempt: int) -> Iterator[Staging]:
        """The initial values of `attempt`, if it may change them."""
        with self._init_lock:
            yield self._staging_for(attempt)

    def between_attempts(self) -> AbstractContextManager[object]:
        """For another client's change to a table. Meanwhile no table is emptied or removed."""
        return nullcontext() if self.job.permanent else self._init_lock

    def _staging_for(self, attempt: int) -> Staging:
        self.job.admit_attempt(attempt)
        if attempt != self._staged_attempt:
            self._discard_values()
            self._staged_attempt = attempt
        return self._staging

    def _discard_values(self) -> None:
        self.journal.apply(self.forget_parameters)
        created, written = self._staged_tables.copy(), self._staged_rows
        for table in self.tables:
            if (name := table.spec.name) in created:
                self.job.change(self.tables.remove, name)
            if name in created or name in written:
                self.job.change(table.clear)
        self._staged_tables, self._staged_rows = set(), set()
        if emptied := self._early_rows & (created | written):
            self._early_rows -= emptied
            names = ", ".join(sorted(emptied))
            self.warn_of_early_rows(f"it emptied {names} after an initialiser failed")

    # Changes, which only the journal calls

    def changing(self, action: str) -> AbstractContextManager[object]:
        return nullcontext()  # their callers hold the initialisation's lock

    def build_model(self) -> Model:
        self._model = self._staging.build()
        return self._model

    def forget_parameters(self) -> None:
        self._staging.clear()
        if self._model:
            self.budget.claim(-self._model.stored_bytes, "the model")
            self._model = None

    # The model

    def finish_init(self, request: pb.FinishInitParamsRequest) -> None:
        attempt, policy = request.attempt, Policy.from_proto(request.policy)
        if request.boot and not self.continues(request.boot):
            raise StateError(f"{self.place} has restarted since it was given its values")
        with self._init_lock:
            if self.job.has_finished(attempt):
                return
            staging = self._staging_for(attempt)
            if attempt == 0 and policy != Policy():
                raise StateError(f"a job begun with no election is async, not {policy}")
            known = len(self._model.specs if self._model else staging)
            if request.HasField("parameters") and request.parameters != known:
                raise StateError(
                    f"{self.place} knows {known} of {request.parameters} parameters: "
                    "it has restarted, or an init_param was cut short"
                )
            self.peers.learn(request.addresses)
            model = self._model or self.journal.apply(self.build_model)  # a takeover may leave one
            try:
                for name in model.specs:
                    require_one_kind(name, "parameter", self.tables)
                self.job.finish_init(attempt, request.job, policy)
            except PServerError:  # a name is taken, or the initialiser was dropped meanwhile
                self._discard_values()
                raise
        log.info("initialised %d parameters in mode %s", len(model.specs), policy)

    def adopt(
        self,
        specs: Collection[ParameterSpec],
        what: str,
        fill: Callable[[Slab], None] = lambda _: None,
    ) -> None:
        """Make room for a model that exists elsewhere, as `what` says, before serving."""
        self.budget.claim(sum(stored_bytes(spec, self.place) for spec in specs), what)
        for spec in specs:
            prepare(self.device, spec.dtype, spec.optimizer)
        try:
            self._model = Model(specs, self.place, self.device, self.budget, self.overflows, fill)
        except MemoryError:
            raise ExhaustedError(f"{what} does not fit {self.device.name}") from None

    # Backups

    @property
    def parameter_stores(self) -> tuple[Staging, Model | None]:
        """Whatever the state of the initialisation. Use them `between_attempts`."""
        return self._staging, self._model

    def image(self) -> Image:
        """What is neither in the job's images nor in the journal."""
        names = self._staged_tables, self._staged_rows, self._early_rows
        staged = self._staged_attempt, *([] if self.job.permanent else map(sorted, names))
        losses = self.unreported_loss, self.warnings.get("early rows")
        return losses, self.peers.image(), staged, (self.layout, self.joins)

    def take_over(self, boot_id: str, images: Mapping[str, Image], unfinished: Unfinished) -> None:
        """Make a backup's shard the primary's. Call it before serving."""
        (loss, warning), address_lists, (self._staged_attempt, *names), layout = images[self.kind]
        self.boot_id, (self.layout, self.joins) = boot_id, layout
        if loss is not None:
            self.note_loss(loss)
        if warning:
            self.warnings.post("early rows", warning)
        for addresses in address_lists:
            self.peers.learn(addresses)
        if names:
            self._staged_tables, self._staged_rows, self._early_rows = map(set, names)
        self.loads.renew()
        self.job.take_over(images, unfinished)

    def describe(self, *, list_parameters: bool) -> pb.ShardInfo:
        report = self.job.report()
        model = self._model
        specs = self.parameters() if list_parameters and report.initialized else []
        return pb.ShardInfo(
            index=self.place.shard,
            shards=self.place.shards,
            cluster=self.cluster,
            boot=self.boot_id,
            job=report.job_id,
            initialized=report.initialized and specs is not None,
            policy=report.policy.to_proto(),
            version=report.version,
            parameters=[spec.to_proto() for spec in specs or ()],
            provisional=report.provisional,
            lost_before_restart=self.unreported_loss,
            copies=self.copies(),
            windows=report.windows.rounds,
            local_steps=report.windows.steps,
            writes=model.count_writes() if model and specs else None,
            release=THIS_RELEASE,
            layout=self.layout,
        )
