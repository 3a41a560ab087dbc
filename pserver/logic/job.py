"""A job as one shard sees it: members, leases, rounds, and resuming after a rollback."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from pserver.logic.completion import Completion
from pserver.logic.election import Election
from pserver.logic.first_comers import FirstComers, warn_of_same_data
from pserver.logic.members import Applicant, Confirmation, Cursor, Image, Member, Progress
from pserver.logic.pacing import ALL, Bounded, Pacing
from pserver.logic.queues import Queues
from pserver.logic.quorum import Quorum
from pserver.logic.round import Applied, Round, Terms, Unfinished, Unit, Windows
from pserver.logic.tasks import Roster
from pserver.logic.trial import Trial
from pserver.logic.two_phase import TwoPhase
from pserver_proto.errors import EvictedError, ExhaustedError, InvalidArgumentError, StateError
from pserver_proto.limits import MAX_TRAINERS
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import Policy, require_same_job

_STALL_SECONDS = 0.25  # a longer gap between ticks means that the shard itself stood still


class Report(NamedTuple):
    """A copy of a Job's state at one instant."""

    job_id: str
    initialized: bool
    provisional: bool
    policy: Policy
    version: int
    lost: int
    was_restored: bool
    trainers: tuple[Member, ...]
    cursors: dict[str, Cursor]
    waiting_for: list[str]
    windows: Windows


class Job:
    """Shards agree on rounds without talking to each other.

    A newcomer is expected at the next round that has not started, which keeps that round from
    starting. Once it has heard from every shard, it confirms the highest of those rounds.
    A checkpoint does the same, as a temporary member.
    """

    def __init__(self, place: Place, job_id: str, lease: float) -> None:
        self.id, self.lease, self._place = job_id, lease, place
        self.election, self.completion = Election(arbiter=place.shard == 0), Completion()
        self.policy = Policy()
        self.members: dict[str, Member] = {}
        self.trainer_count = 0
        self.queues = Queues()
        self._pacing: Pacing = Bounded(self.members.values(), 0, None)
        self._quorum, self._first_comers = Quorum(), FirstComers()
        self._restored_version: int | None = None
        self._lost_before = 0  # by the time of the restored checkpoint
        self._restored_cursors: dict[str, Cursor] = {}
        self._first_version: int | None = None  # at the first push of this boot
        self._last_tick: float | None = None
        self.limits: Mapping[str, int] | None = None
        """During a resize, unless the job is sync: the first round that each may not push."""

    # Initialisation

    def may_lead(self, member: Member, *, awaits_rank_0: bool) -> bool:
        """Whether no trainer of a lower rank is here, or is still expected."""
        if not (rank := member.rank):
            return True
        if awaits_rank_0 or self._quorum.shortfall(Policy("sync"), self.trainer_count):
            return False
        return all(other.rank is None or other.rank >= rank for other in self.members.values())

    def finish_init(self, attempt: int, job_id: str, policy: Policy) -> None:
        self.election.finish(attempt)
        self.id = job_id
        self._begin(policy, 0)

    def restore(
        self,
        job_id: str,
        policy: Policy,
        version: int,
        cursors: Mapping[str, Cursor],
        lost: int,
        windows: Windows,
    ) -> None:
        self.id, self._lost_before, self._pacing.windows = job_id, lost, windows
        self.election.restore()
        self._restored_version, self._restored_cursors = version, dict(cursors)
        self._begin(policy, version)

    def _begin(self, policy: Policy, version: int) -> None:
        self.policy = policy
        members, windows = self.members.values(), self._pacing.windows
        if policy.mode == "sync":
            for member in members:
                member.round = max(member.round, version)
            self._pacing = TwoPhase(members, version, self._may_skip_rounds)
        else:
            self._pacing = Bounded(members, version, policy.staleness)
        self._pacing.windows = windows

    def _may_skip_rounds(self) -> bool:
        return not (self.was_restored and self._quorum.may_see_returns)

    def require_initialized(self) -> None:
        if not self.election.finished:
            raise StateError("pserver not fully initialized")

    def require_id(self, job_id: str) -> None:
        require_same_job(self._place, self.id if self.election.finished else None, job_id)

    # Membership

    def join(self, applicant: Applicant, now: float) -> Member:
        """Accept a new identity. It is expected at `member.round` until it confirms its round."""
        if applicant.trainer in self.members:
            return self.reconnect(applicant.trainer, now)
        if self.election.permanent:
            self.policy.require_same(applicant.policy)
        if self.trainer_count >= MAX_TRAINERS:
            raise ExhaustedError(f"the job has reached the limit of {MAX_TRAINERS} trainers")
        self._quorum.arrive(applicant.client, applicant.policy, applicant.trainers)
        self.completion.arrive(applicant.client, applicant.trainers)
        member = Member(applicant.trainer, applicant.name, self._pacing.first_round(), True)
        member.rank = applicant.rank
        member.renew(now, self.lease)
        self.trainer_count += 1
        return self._add(member)

    def reconnect(self, trainer: str, now: float) -> Member:
        member = self.member(trainer)
        member.connection += 1
        member.renew(now, self.lease)
        return member

    def resume(self, applicant: Applicant, last: Confirmation, now: float) -> Member:
        """Take back a trainer that an earlier boot had confirmed, and catch up with what it saw."""
        self.require_id(last.job_id)
        if applicant.trainer in self.members:
            return self.reconnect(applicant.trainer, now)
        sync = self.policy.mode == "sync"
        if sync and not self._quorum.started:
            self._begin(self.policy, max(self.version, last.round))
        elif sync and last.round < self._pacing.first_round():
            raise EvictedError(f"{applicant.name} came back after its round had gone by")
        member = self.join(applicant, now)
        member.may_repeat = True
        if not sync:
            # The checkpoint may hold a push whose acknowledgement died with the shard.
            member.round, member.rest = self._restored_cursors.pop(member.id, Cursor(last.round))
        self.confirm_round(member, last, now)
        self.completion.note_restart(now)
        return member

    def confirm_round(self, member: Member, confirmation: Confirmation, now: float) -> None:
        job_id, round, seniority, running = confirmation
        self.require_id(job_id)
        self.election.permanent, member.seniority = True, seniority
        if running:
            self._quorum.expect_back(running.trainers, now)
            if self.was_restored and not self._quorum.started:
                self.completion.note_restart(now)
                if self.policy.mode != "sync":
                    self._begin(self.policy, max(self.version, running.version))
        self.advance(member, round)
        self._pacing.changed(member)

    def add_temporary(self, member_id: str, name: str, expires: float) -> Member:
        """Like a newcomer, a temporary member keeps a sync job's next round from starting."""
        self.require_initialized()
        round = self._pacing.first_round(votes=False)
        member = Member(member_id, name, round, False, expires=expires)
        return self.members.get(member_id) or self._add(member)

    def _add(self, member: Member) -> Member:
        self.members[member.id] = member
        self._pacing.changed(member)
        return member

    def member(self, trainer: str) -> Member:
        if trainer not in self.members:
            raise EvictedError("this trainer was dropped from the job: it lost touch with a shard")
        return self.members[trainer]

    def drop(self, member: Member, reason: str, *, finished: bool = False) -> None:
        if member.dropped:
            return
        member.dropped = reason
        del self.members[member.id]
        self.trainer_count -= member.is_trainer
        self.election.vacate(member.id)
        self.queues.drop(member.id, finished=finished)
        if member.open:
            member.open.withdraw(member.id)
        self._pacing.changed(member)

    def leave(self, member_id: str, *, finished: bool) -> Member | None:
        """Drop a member at its own request, and return it. None if it is gone already."""
        if member := self.members.get(member_id):
            self.drop(member, "it finished" if finished else "it left", finished=finished)
            if member.is_trainer:
                self.completion.leave(finished=finished, remaining=self.trainer_count)
        return member

    def tick(self, now: float) -> list[Member]:
        """Drop and return those whose time is up. Call it several times a second."""
        gap = 0.0 if self._last_tick is None else now - self._last_tick
        self._last_tick = now
        if gap > _STALL_SECONDS:
            for member in self.members.values():
                member.expires = max(member.expires, min(member.expires + gap, now + self.lease))
        could_skip = self._may_skip_rounds()
        self._quorum.tick(now)
        if self._may_skip_rounds() and not could_skip:
            for member in self.members.values():
                self._pacing.changed(member)
        expired = [member for member in self.members.values() if member.expires <= now]
        for member in expired:
            silent = now - member.last_seen >= self.lease
            self.drop(member, "its lease ran out" if silent else "its connection closed")
        return expired

    # Rounds

    def advance(self, member: Member, round: int) -> None:
        """Note that the member will push no round before `round`."""
        if round > member.round:
            if member.open:
                raise InvalidArgumentError(f"{member.name} has not finished round {member.round}")
            member.round, member.rest = round, None
            self._pacing.changed(member)

    def has_reached(self, round: int) -> bool:
        return self._pacing.has_reached(round)

    def have_all_read(self, round: int) -> bool:
        """Whether no sync trainer is still reading the weights that came of an earlier round."""
        return self.policy.mode != "sync" or not any(
            member.is_trainer and member.reading is not None and member.reading < round
            for member in self.members.values()
        )

    def has_taken(self, rounds: Mapping[str, int]) -> bool:
        """Whether each of these trainers has pushed all rounds before its own here, or is gone."""
        members = self.members
        return all(members[t].round >= round for t, round in rounds.items() if t in members)

    def may_open(self, member: Member, round: int, terms: Terms) -> bool:
        if member.open:
            return True
        if self._quorum.shortfall(self.policy, self.trainer_count):
            return False
        is_held = self.limits is not None and round >= self.limits.get(member.id, 0)
        return round < member.round or (not is_held and self._pacing.admits(member, terms))

    def open(self, member: Member, round: int, terms: Terms) -> Round:
        """Start a push once `may_open`. A retry gets the same Round, or one with nothing to do."""
        if not self._quorum.started:
            self._quorum.start()
            self._first_version = self.version
            self.election.permanent = True
        if round < member.round - member.may_repeat:
            raise EvictedError(f"{member.name} pushed round {round} after it had gone by")
        if round < member.round:
            return self._pacing.repeat(round, terms)
        member.may_repeat = True
        twin = self.first_with(terms.digest, member) if terms.digest else member
        if twin is not member and self._place.shard == 0:
            warn_of_same_data(twin, member)
        opened = self._pacing.open(member, terms)
        self._pacing.changed(member)
        return opened

    def first_with(self, key: Hashable, member: Member) -> Member:
        """Who came first with this key in the member's round. Only sync members share one."""
        return self._first_comers.first_with(key, member) if self.policy.mode == "sync" else member

    def vote(self, member: Member, trial: Trial) -> None:
        if trial.verdict is None:
            trial.voters.add(member.id)
            self._pacing.settled(member)

    def settle(
        self, member: Member, round: Round, units: Iterable[Unit], failure: Exception | None
    ) -> None:
        for unit in units:
            round.settle(unit, failure)
        self._pacing.settled(member)

    # Resizes

    def limit_pushes(self) -> dict[str, int]:
        """Let no trainer begin another push, and return their next rounds. In a sync job, a
        temporary member does that."""
        if self.policy.mode == "sync":
            return {}
        self.limits = {
            member.id: member.round + (member.cursor().rest is not None)
            for member in self.members.values()
            if member.is_trainer
        }
        return self.limits

    def is_drained(self, round: int) -> bool:
        """Whether all pushes before this round and the `limits` have ended, and no other has begun
        to change the model."""
        if self.limits is None:
            return self.has_reached(round) and self.have_all_read(round)
        return self.has_taken(self.limits) and not any(m.open for m in self.members.values())

    # Takeovers

    def owner_of_round(self, member: Member) -> str:
        return ALL if self.policy.mode == "sync" else member.id

    def applied(self) -> dict[str, Applied]:
        return self._pacing.applied()

    def images(self) -> dict[str, Image]:
        """All but `Queues.images`, in parts that change at different times.

        Temporary members are left out, since their calls end with this daemon.
        """
        restored = self._restored_version, self._lost_before, self._first_version
        images = {
            "job": (self.id, self.policy.mode, self.policy.staleness, *restored),
            "rounds": (self.version, self._pacing.windows, self._pacing.image()),
            "cursors": self._restored_cursors.copy(),
            "election": self.election.image(),
            "quorum": self._quorum.image(),
            "completion": self.completion.image(),
            "first comers": self._first_comers.image(self.version),
            "queues": self.queues.image(),
        }
        for member in self.members.values():
            if member.is_trainer:
                images[f"member {member.id}"] = member.image()
                images[f"units {member.id}"] = [*member.announced]
        return images

    def take_over(self, images: Mapping[str, Image], unfinished: Unfinished, now: float) -> None:
        """Make a new Job go on from another's images, and from the updates that followed them."""
        self.id, mode, staleness, *restored = images["job"]
        self._restored_version, self._lost_before, self._first_version = restored
        self._restored_cursors = {t: Cursor(*cursor) for t, cursor in images["cursors"].items()}
        self.election.take_over(images["election"])
        self._quorum.take_over(images["quorum"], now)
        self.completion.take_over(images["completion"], now)
        for key, image in images.items():
            if (trainer := key.removeprefix("member ")) != key:
                member = self.members[trainer] = Member.from_image(trainer, image)
                member.announced = images[f"units {trainer}"]
                member.renew(now, self.lease)
        self.trainer_count = len(self.members)
        self._first_comers.take_over(images["first comers"], self.members)
        self.queues.take_over(images["queues"], images, self.members)
        version, windows, pacing = images["rounds"]
        self._pacing.windows = Windows(*windows)
        self._begin(Policy(mode, staleness), version)
        self._pacing.take_over(pacing, unfinished)
        for member in [*self.members.values()]:  # a retry must not pass a failure off as done
            own = unfinished.applied.get(self.owner_of_round(member))
            if own and member.round - own.round <= 1 and own.failed & {*member.announced}:
                self.drop(member, "its push was refused")

    # Reports

    @property
    def version(self) -> int:
        return self._pacing.version

    @property
    def was_restored(self) -> bool:
        return self._restored_version is not None

    @property
    def lost(self) -> int:
        """Updates that the job has made and this shard lacks, over all of its rollbacks."""
        if self._restored_version is None:
            return 0
        caught_up = self.version if self._first_version is None else self._first_version
        return self._lost_before + caught_up - self._restored_version

    def progress(self) -> Progress | None:
        return Progress(self.version, self.trainer_count) if self._quorum.started else None

    def roster(self, caller: Member) -> Roster:
        is_complete = not self._quorum.shortfall(self.policy, self.trainer_count) and all(
            member.seniority for member in self.members.values() if member.is_trainer
        )
        is_awaited = caller in self._pacing.laggards()
        return Roster(caller, self.members, self.trainer_count, is_complete, is_awaited)

    def cursors(self) -> dict[str, Cursor]:
        """For a checkpoint, taken while no update runs. In a sync job the version says it all."""
        if self.policy.mode == "sync":
            return {}
        present = {m.id: m.cursor() for m in self.members.values() if m.is_trainer}
        return present if self._quorum.started else self._restored_cursors | present

    def report(self) -> Report:
        return Report(
            self.id,
            self.election.announced,
            self.election.provisional,
            self.policy,
            self.version,
            self.lost,
            self.was_restored,
            tuple(replace(member) for member in self.members.values() if member.is_trainer),
            self.cursors(),
            self.waiting_for(),
            self._pacing.windows,
        )

    def waiting_for(self) -> list[str]:
        if not self.election.announced:
            leader = self.members.get(self.election.leader or "")
            is_ranked = any(member.rank for member in self.members.values())
            awaited = "rank 0" if is_ranked else "a trainer"
            return [f"{leader.name if leader else awaited} to initialise the job"]
        if shortfall := self._quorum.shortfall(self.policy, self.trainer_count):
            return [f"{shortfall} more trainer{'s' * (shortfall > 1)} to join"]
        return [member.name for member in self._pacing.laggards()]
