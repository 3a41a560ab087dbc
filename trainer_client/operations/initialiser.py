"""Giving a job its first values."""

from contextlib import suppress
from typing import Any

from pserver_optimizers import Optimizer
from pserver_proto import lane_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import ExhaustedError, PServerError, StateError
from pserver_proto.etcd.revisions import state_id_of
from pserver_proto.lanes.payload import NOTHING, Call, Payload, payload_of
from pserver_proto.model.placement import Block, Place
from pserver_proto.model.specs import ParameterSpec, Policy, check_name
from trainer_client.arrays.conversion import as_array
from trainer_client.cluster.shards import Shards
from trainer_client.plans import Fetch, slices_of

_BATCH_BLOCKS = 32  # for each shard; bounds the memory of values that come from a file


class RestartedError(StateError):
    """A shard has lost what this initialiser gave it."""


class Initialiser:
    """`attempt` comes from the election, and is 0 without one."""

    def __init__(self, shards: Shards, attempt: int = 0) -> None:
        self._shards, self.attempt = shards, attempt
        self._boot_ids = self._describe_boots() if attempt else []
        self.specs: dict[str, ParameterSpec] = {}
        self._positions: dict[str, int] = {}

    def add(self, name: str, value: Any, optimizer: Optimizer | None) -> None:
        self._shards.require_rule(optimizer)
        array = as_array(value, f"the value of parameter {check_name(name)}")
        position = self._positions.setdefault(name, len(self._positions))
        spec = ParameterSpec(name, array.dtype, array.shape, optimizer, position)
        flat = array.ravel()
        spec.check_values(flat)
        self._boot_ids = self._boot_ids or self._describe_boots()
        try:
            self.upload(spec, slices_of({name: flat}))
        except ExhaustedError:
            self.specs.pop(name, None)
            discard = [self._call(spec, discard=True)]
            with suppress(PServerError):  # other shards may have taken their part
                self._shards.run_as_reader([discard] * len(self._shards.links))
            raise
        self.specs[name] = spec

    def upload(self, spec: ParameterSpec, fetch: Fetch) -> None:
        count = len(self._shards.links)
        blocks = [Place(shard, count).blocks(spec) for shard in range(count)]
        # Every shard gets the declaration, since one that gets no block may hold an earlier value.
        declaration = [self._call(spec)]

        def fill(block: Block) -> Call:
            values = fetch(spec.name, block.start, block.stop)
            return self._call(spec, payload_of(values), block=block.number)

        for first in range(0, max(map(len, blocks)), _BATCH_BLOCKS):
            batches = [own[first : first + _BATCH_BLOCKS] for own in blocks]
            self._shards.run_as_reader([[*declaration, *map(fill, batch)] for batch in batches])
            declaration = []

    def _call(self, spec: ParameterSpec, sent: Payload = NOTHING, **fields: Any) -> Call:
        init = lane_pb2.Init(attempt=self.attempt, parameter=spec.to_proto(), **fields)
        return Call(lane_pb2.Request(init=init).SerializeToString(), sent)

    def finish(self, policy: Policy) -> None:
        """Shard 0 comes last. It commits with the first checkpoint, or else once it is known that
        every shard still has its part."""
        shards, deadline = self._shards, self._shards.deadline()
        job = shards.describe(deadline)[0].job
        self._boot_ids = self._boot_ids or self._describe_boots()

        def finish(index: int, *, provisional: bool = False) -> None:
            request = pb.FinishInitParamsRequest(
                attempt=self.attempt,
                policy=policy.to_proto(),
                job=job,
                addresses=shards.addresses,
                parameters=len(self.specs) if self.attempt else None,
                provisional=provisional,
                boot=self._boot_ids[index],
            )
            shards.links[index].call("FinishInitParams", request, deadline, slow=True)

        for index in reversed(range(1, len(shards.links))):
            finish(index)
        self.require_no_restart()
        finish(0, provisional=True)
        if not shards.describe(deadline)[0].initialized:
            self.require_no_restart()
            finish(0)

    def require_no_restart(self) -> None:
        if not self._boot_ids:
            return
        boots = zip(self._shards.links, self._boot_ids, self._describe_boots(), strict=True)
        for link, before, now in boots:
            if state_id_of(before) != state_id_of(now):
                raise RestartedError(
                    f"{link} restarted during initialisation, and may have lost the values that it "
                    "was given; initialise again, from the first call on"
                )

    def _describe_boots(self) -> list[str]:
        return [info.boot for info in self._shards.describe(self._shards.deadline())]
