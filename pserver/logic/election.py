"""Who initialises, and which attempt's values a shard keeps."""

from pserver.logic.members import Image
from pserver_proto.errors import StateError


class Election:
    """Every shard has one. Only the arbiter's, on shard 0, chooses a leader.

    Attempts rise. A later attempt undoes a finish until the shard is `permanent`. The arbiter
    finishes last, and is permanent from the commit on. Attempt 0 has no election.
    """

    def __init__(self, *, arbiter: bool) -> None:
        self._arbiter = arbiter
        self.leader: str | None = None
        self.rank = 0  # of the latest leader
        self.attempt = 0
        self.finished = False
        self.permanent = False
        self.finishing = 0  # calls that may yet commit, although their leader is gone

    @property
    def announced(self) -> bool:
        """Whether clients are told that the shard is initialised."""
        return self.permanent if self._arbiter else self.finished

    @property
    def provisional(self) -> bool:
        return self.announced and not self.permanent and self.attempt != 0

    def is_open_to(self, trainer: str, *, may_lead: bool = True) -> bool:
        """Whether `elect` has an answer other than "wait"."""
        is_vacant = not (self.leader or self.finishing)
        return self.announced or self.leader == trainer or (is_vacant and may_lead)

    def elect(self, trainer: str, now_ns: int, rank: int = 0) -> int:
        """The trainer's attempt if it leads, else 0. Wall time keeps attempts rising over boots."""
        if not self._arbiter:
            raise StateError("only shard 0 holds elections")
        if self.announced or not self.is_open_to(trainer):
            return 0
        if self.leader is None:
            self.leader, self.attempt = trainer, max(self.attempt + 1, now_ns)
            self.rank, self.finished = rank, False
        return self.attempt

    def vacate(self, trainer: str) -> None:
        if self.leader == trainer:
            self.leader = None

    def admit(self, attempt: int) -> None:
        """Let `attempt` change the initial values, or raise. It supersedes earlier attempts."""
        if self.finished and (self.permanent or attempt <= self.attempt):
            raise StateError("pserver already initialized")
        if self._arbiter and attempt == 0:
            if self.leader is not None:
                raise StateError("another trainer was elected to initialise this job")
        elif attempt < self.attempt or (
            self._arbiter and (self.leader is None or attempt != self.attempt)
        ):
            raise StateError(
                "this trainer is no longer the initialiser: it lost touch, or another took over"
            )
        self.attempt, self.finished = attempt, False

    def has_finished(self, attempt: int) -> bool:
        """Whether a finish under `attempt` would only repeat one that succeeded."""
        return self.finished and attempt == self.attempt != 0

    def finish(self, attempt: int) -> None:
        self.admit(attempt)
        self.finished = True

    def commit(self) -> None:
        """Call it on every shard after `finish`. Only the arbiter's counts."""
        self.permanent |= self._arbiter

    def restore(self) -> None:
        self.finished = self.permanent = True

    def image(self) -> Image:
        return self.leader, self.rank, self.attempt, self.finished, self.permanent

    def take_over(self, image: Image) -> None:
        self.leader, self.rank, self.attempt, self.finished, self.permanent = image
