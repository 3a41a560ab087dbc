"""One shard: its identity, its model, and how the model comes to be."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pserver.discovery.peers import AddressBook
from pserver.lanes.requests import RequestCache
from pserver.logic.job import Job
from pserver.shard.shared_job import SharedJob
from pserver.storage.memory import Budget
from pserver.storage.model import Model, Staging
from pserver.storage.tables.registry import Tables
from pserver_optimizers.devices import Device
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError, StateError
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import Policy

log = logging.getLogger(__name__)


class Shard:
    def __init__(
        self, place: Place, device: Device, budget: Budget, *, boot: str, lease: float, cluster: str
    ) -> None:
        self.place, self.device, self.budget, self.cluster = place, device, budget, cluster
        self.boot = boot  # differs each time that a daemon starts
        self.job_id = self.boot
        self.gate = SharedJob(Job(arbiter=place.shard == 0, lease=lease))
        self.peers = AddressBook(place)
        self.tables = Tables(place, budget)
        self.orders = RequestCache(self, count=1 << 14, size=256)  # those that all lanes share
        self._model: Model | None = None
        self._staging = Staging(place, device, budget)
        self._staged_attempt = 0
        self._init_lock = threading.Lock()  # taken before the gate's

    @property
    def model(self) -> Model:
        model = self._model
        if model is None or not self.initialized:
            raise StateError("pserver not fully initialized")
        return model

    @property
    def initialized(self) -> bool:
        return self.gate.job.election.finished

    def has_parameter(self, name: str) -> bool:
        """Among those that initialisation has ended with."""
        model = self._model
        return model is not None and name in model.specs

    @contextmanager
    def staging(self, attempt: int) -> Iterator[Staging]:
        """The initial values of `attempt`, if it may change them."""
        with self._init_lock:
            yield self._staging_for(attempt)

    def _staging_for(self, attempt: int) -> Staging:
        with self.gate.locked() as job:
            job.election.admit(attempt)
        if attempt != self._staged_attempt:
            self._staged_attempt = attempt
            self._discard_values()
        return self._staging

    def _discard_values(self) -> None:
        self._staging.clear()
        self.tables.discard_provisional()
        if self._model:
            self.budget.claim(-self._model.stored_bytes, "the model")
            self._model = None

    def finish_init(self, request: pb.FinishInitParamsRequest) -> None:
        attempt, policy = request.attempt, Policy.from_proto(request.policy)
        with self._init_lock:
            if self.gate.job.election.has_finished(attempt):
                return
            staging = self._staging_for(attempt)
            if attempt == 0 and policy != Policy():
                raise StateError(f"a job begun with no election is async, not {policy}")
            if request.HasField("parameters") and request.parameters != len(staging):
                raise StateError(
                    f"{self.place} knows {len(staging)} of {request.parameters} parameters: "
                    "it has restarted, or an init_param was cut short"
                )
            self.peers.learn(request.addresses)
            self._model = staging.build()
            try:
                for name in self._model.specs:
                    self.tables.require_free(name)
                with self.gate.locked() as job:
                    job.finish_init(attempt, policy)
                    self.job_id = request.job
            except PServerError:  # a name is taken, or the initialiser was dropped meanwhile
                self._discard_values()
                raise
        log.info("initialised %d parameters in mode %s", len(self._model.specs), policy)

    def adopt(self, model: Model, job_id: str) -> None:
        """Start from a checkpoint's model. Call it before serving."""
        self._model, self.job_id = model, job_id

    def require_job(self, job_id: str) -> None:
        if not self.initialized:
            raise StateError(
                f"{self.place} holds no model: it has restarted with no checkpoint to restore, "
                "or belongs to another job"
            )
        if job_id != self.job_id:
            raise StateError(f"{self.place} holds another job's model")

    def elect(self, trainer: str, timeout: float) -> pb.ElectResponse:
        with self.gate.locked() as job:
            member, election = job.member(trainer), job.election
            self.gate.wait(lambda: member.dropped or election.is_open_to(trainer), timeout)
            member.require_present()
            attempt = election.elect(trainer, time.time_ns())
            return pb.ElectResponse(attempt=attempt, initialized=election.finished)

    def wait_for_model(self, timeout: float, newer_than: int = -1) -> bool:
        with self.gate.locked() as job:
            return self.gate.wait(lambda: self.initialized and job.version > newer_than, timeout)

    def describe(self, *, list_parameters: bool) -> pb.ShardInfo:
        with self.gate.locked() as job:
            info = pb.ShardInfo(
                index=self.place.shard,
                shards=self.place.shards,
                cluster=self.cluster,
                boot=self.boot,
                job=self.job_id,
                initialized=self.initialized,
                policy=job.policy.to_proto(),
                version=job.version,
            )
            specs = self.model.specs.values() if list_parameters and self.initialized else ()
        info.parameters.extend(spec.to_proto() for spec in specs)
        return info
