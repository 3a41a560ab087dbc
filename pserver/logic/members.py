"""Who belongs to a job, and for how long."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pserver.logic.round import Round, Unit
from pserver_proto.errors import EvictedError
from pserver_proto.model.specs import Policy

RECONNECT_SECONDS = 0.5
_IN_IMAGE = ("name", "round", "seniority", "may_repeat", "rest", "rank", "reading", "warnings")

Image = Any  # an object's state for a backup, in JSON's types. Nothing changes it afterwards


class Applicant(NamedTuple):
    trainer: str
    client: str
    name: str
    policy: Policy
    trainers: int
    rank: int | None = None


class Progress(NamedTuple):
    version: int
    trainers: int


class Confirmation(NamedTuple):
    """The round that a trainer pushes next, on all shards. It travels as a SeatRequest."""

    job_id: str
    round: int
    seniority: int
    progress: Progress | None  # None if nothing shows that the job has started


class Cursor(NamedTuple):
    """What a shard has taken from a trainer: all before `round`, and of that all but `rest`."""

    round: int
    rest: list[Unit] | None = None


@dataclass(eq=False)
class Member:
    """A trainer, or a temporary member: a checkpoint, or a push that has no identity."""

    id: str
    name: str
    round: int  # the one that it pushes next
    is_trainer: bool
    seniority: int = 0
    last_seen: float = 0.0
    expires: float = float("inf")
    connection: int = 0  # counts its Attend streams, so that an old one's end is ignored
    may_repeat: bool = False  # whether a push of its previous round can be a retry
    open: Round | None = None
    rest: list[Unit] | None = None  # from a restored Cursor, or after a takeover
    announced: Collection[Unit] = ()  # the units that its latest push owed
    dropped: str | None = None  # why
    rank: int | None = None
    reading: int | None = None  # the round of a push whose weights it has yet to read
    warnings: tuple[str, ...] = ()  # for this trainer alone

    def renew(self, now: float, lease: float) -> None:
        self.last_seen, self.expires = now, now + lease

    def disconnect(self, connection: int, now: float) -> None:
        if connection == self.connection:
            self.expires = min(self.expires, now + RECONNECT_SECONDS)

    def require_present(self) -> None:
        if self.dropped:
            raise EvictedError(f"{self.name} was dropped from the job: {self.dropped}")

    def cursor(self) -> Cursor:
        return Cursor(self.round, self.open.unsettled() if self.open else self.rest)

    def image(self) -> Image:
        return [getattr(self, name) for name in _IN_IMAGE]

    @classmethod
    def from_image(cls, trainer: str, image: Image) -> Self:
        fields = dict(zip(_IN_IMAGE, image, strict=True))
        fields["warnings"] = tuple(fields["warnings"])
        return cls(trainer, is_trainer=True, **fields)
