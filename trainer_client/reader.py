"""Calls that belong to no trainer, and so wait for no round."""

from collections.abc import Sequence

from trainer_client.exchange import Strand, exchange
from trainer_client.payload import Call
from trainer_client.shards import Shards


def run_as_reader(shards: Shards, calls: Sequence[list[Call]]) -> int:
    """One list for each shard. Returns the version."""
    links = shards.links
    strands = [Strand(link, own) for link, own in zip(links, calls, strict=True) if own]
    return exchange(strands or [Strand(links[0], [])], shards.deadline())
