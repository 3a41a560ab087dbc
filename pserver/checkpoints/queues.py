"""The job's queues as JSON, in shard 0's entry of a manifest."""

from typing import Any

from pserver.logic.epochs import SavedEpoch, SavedLoader
from pserver.logic.queues import SavedQueues
from pserver.logic.tasks import SavedQueue


def queues_to_json(saved: SavedQueues) -> dict[str, Any]:
    return {
        "tasks": {name: _queue_to_json(queue) for name, queue in saved.tasks.items()},
        "loaders": {name: _loader_to_json(loader) for name, loader in saved.loaders.items()},
    }


def queues_from_json(fields: Any) -> SavedQueues:
    return SavedQueues(
        {name: _queue_from_json(queue) for name, queue in fields["tasks"].items()},
        {name: _loader_from_json(loader) for name, loader in fields["loaders"].items()},
    )


def _queue_to_json(queue: SavedQueue) -> dict[str, Any]:
    return {"count": queue.size, "fresh": queue.fresh, "open": queue.open}


def _queue_from_json(fields: Any) -> SavedQueue:
    size, fresh = as_count(fields["count"]), as_count(fields["fresh"])
    if fresh > size:
        raise ValueError(f"a queue of {size} tasks has dealt {fresh}")
    return SavedQueue(size, fresh, tuple([(as_count(e), as_count(n)) for e, n in fields["open"]]))


def _loader_to_json(loader: SavedLoader) -> dict[str, Any]:
    epochs = [
        {"number": number, "checksum": checksum, "ended": has_ended} | _queue_to_json(queue)
        for number, checksum, has_ended, queue in loader.epochs
    ]
    return {"seed": loader.seed, "begun": loader.begun, "epochs": epochs}


def _loader_from_json(fields: Any) -> SavedLoader:
    epochs = [
        SavedEpoch(
            as_count(epoch["number"]),
            as_count(epoch["checksum"]),
            bool(epoch["ended"]),
            _queue_from_json(epoch),
        )
        for epoch in fields["epochs"]
    ]
    return SavedLoader(as_count(fields["seed"]), as_count(fields["begun"]), tuple(epochs))


def as_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"{value!r} is not a count")
    return value
