"""Whom a shard waits for before it takes its first push."""

from pserver.logic.members import Image
from pserver_proto.model.specs import Policy

# Trainers notice a restarted shard within a fraction of this, also during a slow step.
RETURN_SECONDS = 2.0


class Quorum:
    """A new sync job waits until `trainers` have joined, whether or not they stayed.

    A shard that finds the job already running, because it was restored, instead gives the job's
    trainers a moment to return.
    """

    def __init__(self) -> None:
        self.started = False
        self._arrivals: dict[str, tuple[Policy, int]] = {}
        self._returning: int | None = None
        self._deadline = 0.0
        self._first_tick: float | None = None
        self._is_young = True  # the daemon has run for less than RETURN_SECONDS

    @property
    def may_see_returns(self) -> bool:
        """Whether trainers of an earlier boot may be on their way, with a push for this shard."""
        return self._is_young and not self.started

    def arrive(self, client: str, policy: Policy, trainers: int) -> None:
        if not self.started:
            self._arrivals[client] = policy, trainers

    def expect_back(self, trainers: int, now: float) -> None:
        if self._returning is None:
            self._returning, self._deadline = trainers, now + RETURN_SECONDS
        elif now < self._deadline:
            self._returning = max(self._returning, trainers)

    def tick(self, now: float) -> None:
        if self._first_tick is None:
            self._first_tick = now
        self._is_young = now < self._first_tick + RETURN_SECONDS
        if self._returning and now >= self._deadline:
            self._returning = 0

    def shortfall(self, policy: Policy, present: int) -> int:
        """How many more trainers must come."""
        if self.started:
            return 0
        if self._returning is not None:
            return max(0, self._returning - present)
        if policy.mode != "sync":
            return 0
        expected = [trainers for asked, trainers in self._arrivals.values() if asked == policy]
        return max(0, max(expected, default=0) - len(expected))

    def start(self) -> None:
        self.started = True
        self._arrivals.clear()

    def image(self) -> Image:
        arrivals = [(c, p.mode, p.staleness, n) for c, (p, n) in self._arrivals.items()]
        return self.started, arrivals, self._returning

    def take_over(self, image: Image, now: float) -> None:
        self.started, arrivals, self._returning = image
        self._arrivals = {client: (Policy(*policy), n) for client, *policy, n in arrivals}
        self._deadline = now + RETURN_SECONDS
