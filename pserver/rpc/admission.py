"""Which calls a shard takes just now: only those for its layout, and for the right checkpoint."""

from collections.abc import Callable

from pserver.rpc.handlers import Context
from pserver.shard.shard import Shard
from pserver_proto.errors import StateError, UnavailableError
from pserver_proto.net.channels import LAYOUT_KEY

_ALWAYS = ("Status", "Leave", "Follow", "GetLayout")
_OF_RESIZES = ("Resize", "Move")
_OF_PLACING_CLIENTS = ("Attend", "OpenLane", "Exchange")  # they send blocks by their slab's number
_ABOUT_THE_LAYOUT = (
    "Describe",
    "Save",
    "Hold",
)  # the answer could be outdated by the time it arrives


class Admission:
    """`must_go_back` says whether the shard has restored the wrong checkpoint. It may be slow."""

    def __init__(self, shard: Shard, must_go_back: Callable[[], bool]) -> None:
        self._shard, self._must_go_back = shard, must_go_back

    def __call__(self, method: str, context: Context) -> None:
        if method in _ALWAYS:
            return
        shard, layout = self._shard, dict(context.invocation_metadata()).get(LAYOUT_KEY)
        if self._must_go_back():
            raise UnavailableError(f"{shard.place} is going back to an earlier checkpoint")
        if method in _OF_RESIZES:
            return
        is_switching = shard.joins or (shard.job.is_frozen and method in _ABOUT_THE_LAYOUT)
        if is_switching or shard.is_closed or layout not in (None, str(shard.layout)):
            raise UnavailableError("the job is being resized, or the shard is shutting down")
        if layout is None and shard.layout and method in _OF_PLACING_CLIENTS:
            raise StateError(
                f"the job has been resized to {shard.place.shards} shards, which a client of "
                "release 0.1.0 cannot follow; upgrade it"
            )
