"""Whether a job's trainers have all finished."""

import math

from pserver.logic.members import Image
from pserver.logic.quorum import RETURN_SECONDS
from pserver_proto.limits import MAX_TRAINERS


class Completion:
    """A job is done when the expected trainers have joined, and the last to go has finished."""

    def __init__(self) -> None:
        self._expected = 0
        self._clients: set[str] = set()
        self._restarted_at: float | None = None
        self._last_finished = False

    def arrive(self, client: str, trainers: int) -> None:
        self._expected = max(self._expected, trainers)
        if len(self._clients) < MAX_TRAINERS:
            self._clients.add(client)
        self._last_finished = False

    def note_restart(self, now: float) -> None:
        """After a restart, assume that all expected trainers have joined."""
        if self._restarted_at is None:
            self._restarted_at = now

    def leave(self, *, finished: bool, remaining: int) -> None:
        """Call it only for a trainer that says goodbye. One that dies cannot finish a job."""
        self._last_finished = finished and not remaining

    def is_done(self, now: float) -> bool:
        since = -math.inf if self._restarted_at is None else now - self._restarted_at
        if 0 <= since < RETURN_SECONDS:  # more trainers may still return
            return False
        return self._last_finished and (since >= 0 or len(self._clients) >= self._expected)

    def image(self) -> Image:
        has_restarted = self._restarted_at is not None
        return self._expected, [*self._clients], has_restarted, self._last_finished

    def take_over(self, image: Image, now: float) -> None:
        self._expected, clients, has_restarted, self._last_finished = image
        self._clients, self._restarted_at = set(clients), now if has_restarted else None
