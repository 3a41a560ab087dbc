"""What of a Job goes on when the number of shards changes."""

from collections.abc import Mapping

from pserver.logic.first_comers import FirstComers
from pserver.logic.members import Image
from pserver.logic.queues import Queues

_OF_QUEUES = ("tasks ", "loader ")


def for_new_layout(images: Mapping[str, Image], *, has_queues: bool) -> dict[str, Image]:
    """The images of a Job in which no round is half applied, less all that names a slab."""
    version, windows, pacing = images["rounds"]
    *election, _ = images["election"]
    kept: dict[str, Image] = {
        key: [] if key.startswith("units ") else image
        for key, image in images.items()
        if has_queues or not key.startswith(_OF_QUEUES)
    }
    return kept | {
        "rounds": (version, windows, pacing and pacing | {"trial": None}),
        "election": (*election, True),  # no later initialiser can replace the model
        "cursors": {},
        "first comers": FirstComers().image(version),
        "queues": images["queues"] if has_queues else Queues().image(),
    }
