"""Reading only the slabs whose weights have changed since a reader's last time."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pserver_proto import lane_pb2 as pb
from pserver_proto.lanes.payload import NOTHING, Call, Inbox
from pserver_proto.model.tensors import Array
from pserver_proto.wire.messages import Outcome
from trainer_client.plans import Catalog, PlanKey

Stamps = Mapping[tuple[int, int], int]  # by shard and slab


class WeightNews(NamedTuple):
    version: int
    stamps: Stamps
    pieces: list[tuple[str, int, Array]]  # a parameter's name, a flat offset, and values


class _Stamped(Inbox):
    stamp = 0

    def note(self, reply: Outcome) -> None:
        self.stamp = reply.stamp


def read_weight_news(
    catalog: Catalog, held: Stamps, run: Callable[[Sequence[list[Call]]], int]
) -> WeightNews:
    requests = catalog.plan(PlanKey(received=tuple(catalog.specs))).requests
    calls: list[list[Call]] = [[] for _ in requests]
    replies = {}
    for shard, own in enumerate(requests):
        for slab, message, _, layout in own:
            known, inbox = pb.Request(held=pb.Held(stamp=held.get((shard, slab)))), _Stamped()
            calls[shard].append(Call(message + known.SerializeToString(), NOTHING, inbox))
            replies[shard, slab] = layout, inbox
    version, pieces = run(calls), []
    for layout, inbox in replies.values():
        if layout and len(inbox.data):
            values = inbox.data.view(layout.dtype)
            for name, start, stop in layout.pieces:
                pieces.append((name, start, values[: stop - start]))
                values = values[stop - start :]
    return WeightNews(version, {key: inbox.stamp for key, (_, inbox) in replies.items()}, pieces)
