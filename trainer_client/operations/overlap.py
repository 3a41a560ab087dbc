"""Phase one of a round, begun while backward is still making its gradients."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import xxhash

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.lane_pb2 import Verdict
from pserver_proto.model.tensors import BYTE, Array
from pserver_proto.wire.messages import announcement
from trainer_client.arrays.conversion import as_gradient
from trainer_client.cluster.shards import Shards
from trainer_client.membership.trainer import Trainer
from trainer_client.operations.pushes import Outline, Push
from trainer_client.operations.slab_calls import SlabCalls
from trainer_client.plans import Orders, PlanKey, SlabRequest
from trainer_client.transport.background import BackgroundExchange
from trainer_client.transport.compressed import without_zeros
from trainer_client.transport.exchange import ShardExchange

# Other trials start from the next attempt, so that one trial has only one order.
EARLY_ATTEMPT = 1

_OTHER_GRADIENTS = "the parameters or tables that have a gradient differ from step to step"


class EarlyPush:
    """The trial of a push that is only expected. It counts if the real one turns out the same.

    `orders` become those of the other trainers. Call it with the client's lock.
    """

    def __init__(
        self,
        shards: Shards,
        trainer: Trainer,
        slabs: SlabCalls,
        outline: Outline,
        key: PlanKey,
        orders: Orders,
        *,
        has_previews: bool,
    ) -> None:
        self.has_previews, self.orders = has_previews, orders
        self._shards, self._slabs = shards, slabs
        self._outline, self._key = outline, key._replace(groups=outline.groups)
        self._flats: dict[str, Array] = {}
        self._digests: dict[str, int | None] = dict.fromkeys(outline.names)
        self._refusal: str | None = None
        received = key.received * has_previews
        plan = outline.catalog.plan(self._key._replace(received=received, orders=orders))
        # For each shard, the requests that are not yet sent, with the gradients that they await.
        self._queues: list[deque[tuple[SlabRequest, list[str]]]] = []
        parts = []
        for shard, order in enumerate(orders):
            requests = [request for request in plan.requests[shard] if request.sent]
            self._queues.append(deque((request, _sent_names(request)) for request in requests))
            terms = announcement(phase=pb.Push.TRIAL, attempt=EARLY_ATTEMPT, order=order)
            parts.append(
                trainer.part(shard, None, outline.terms + terms + plan.announcements[shard])
            )
        self._exchange = shards.background = BackgroundExchange(parts, shards.deadline)

    @property
    def redone(self) -> str | None:
        """Why it does not count, once that is known."""
        return self._exchange.cancelled or self._refusal

    def offer(self, name: str, gradient: Any) -> None:
        """Send each part that this gradient completes. Changing it later only costs a redo."""
        if self.redone:
            return
        if name not in self._digests:
            self._shards.free_lanes(_OTHER_GRADIENTS)
        elif name in self._flats:
            self._shards.free_lanes(
                "backward runs more than once in a step; put all but the last under no_sync()"
            )
        else:
            try:
                flat = as_gradient(
                    gradient, self._outline.catalog.specs[name], self._key.compression
                )
            except InvalidArgumentError as error:
                self._shards.free_lanes(str(error))
            else:
                flat = flat.copy()  # an edit that is undone before the step must not leave
                self._digests[name] = _digest(flat)
                self._send(name, flat)

    def _send(self, name: str, flat: Array) -> None:
        self._flats[name] = flat
        for shard, queue in enumerate(self._queues):
            while queue:
                request, awaited = queue[0]
                while awaited and awaited[-1] in self._flats:
                    awaited.pop()
                if awaited:
                    break
                queue.popleft()
                call = self._slabs.call(request, self._flats, None)
                self._exchange.add(shard, without_zeros(call))

    def stands_for(self, push: Push) -> bool:
        """Whether this is the real push's trial. If it is not, it is cancelled."""
        if not self.redone and (difference := self._difference(push)):
            self._shards.free_lanes(difference)
        return not self.redone

    def _difference(self, push: Push) -> str | None:
        expected, real = self._outline, push.outline
        if (expected.names, expected.table_names) != (real.names, real.table_names):
            return _OTHER_GRADIENTS
        if expected.weight != real.weight:
            return "the step's weight differs from step to step"
        if (expected.terms, expected.tables, self._key) != (real.terms, real.tables, push.key):
            return "the optimizer's settings change between backward and step; set them earlier"
        for name, digest in self._digests.items():
            if digest is not None and digest != _digest(push.flats[name]):
                return (
                    f"the gradient of {name} changes after backward, as under a GradScaler or "
                    "clip_grad_norm_; to clip, pass max_grad_norm instead"
                )
        return None

    def finish(self, push: Push) -> Sequence[ShardExchange]:
        """Add the rest of the push and the vote. The caller runs the parts to their end."""
        exchange = self._exchange
        for name in push.flats.keys() - self._flats.keys():
            self._send(name, push.flats[name])
        exchange.stop()
        if exchange.failure:
            raise exchange.failure
        self._shards.background = None
        for part, calls in zip(exchange.parts, push.table_calls, strict=True):
            part.end(calls)
        return exchange.parts

    def note(self, verdicts: Sequence[Verdict]) -> None:
        pairs = zip(verdicts, self.orders, strict=True)
        self.orders = tuple(tuple(verdict.order) or own for verdict, own in pairs)
        if any(verdict.kind != Verdict.CLEAN for verdict in verdicts):
            self._refusal = "other trainers redo their steps, or have no overlap"


def _sent_names(request: SlabRequest) -> list[str]:
    return [name for name, _, _ in request.sent.pieces] if request.sent else []


def _digest(flat: Array) -> int:
    return xxhash.xxh3_64_intdigest(flat.view(BYTE).data)
