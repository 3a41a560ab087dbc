"""The checks of the Take and Share RPCs."""

from pserver.shard.shard import Shard
from pserver_proto import tasks_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, StateError, UnavailableError
from pserver_proto.limits import MAX_TASKS, MAX_TASKS_AT_ONCE
from pserver_proto.model.specs import check_name


def check_take(shard: Shard, request: pb.TakeRequest) -> None:
    _check_call(shard, request.caller, request.name)
    _require_at_most(request.count, MAX_TASKS, "a queue's count")
    _require_at_most(request.epoch.number, MAX_TASKS, "an epoch's number")
    _require_at_most(request.want, MAX_TASKS_AT_ONCE, "the number of tasks in one reply")
    if request.action not in pb.TakeRequest.Action.values():
        raise InvalidArgumentError(f"{request.action} is no action of Take")
    if not request.hand:
        raise InvalidArgumentError("a hand's number must be above 0")
    if request.action in (request.TAKE, request.TAKE_OR_END) and not request.want:
        raise InvalidArgumentError("a request that takes tasks must want at least one")


def check_share(shard: Shard, request: pb.ShareRequest) -> None:
    _check_call(shard, request.caller, request.name)
    _require_at_most(request.seed, (1 << 63) - 1, "a seed")


def _check_call(shard: Shard, caller: pb.Caller, name: str) -> None:
    if shard.place.shard != 0:
        raise StateError("only shard 0 holds queues")
    if caller.boot != shard.boot_id:
        raise UnavailableError("the shard has restarted, so the trainer must rejoin")
    check_name(name)


def _require_at_most(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise InvalidArgumentError(f"{what} is {value}, past the limit of {limit}")
