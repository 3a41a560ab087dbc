"""Takes a push through its round: in one exchange, or in the two phases of lane.proto."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import cast

from pserver_proto import lane_pb2 as pb
from pserver_proto.lane_pb2 import Verdict
from pserver_proto.model.clipping import clip_factor, norm_of
from pserver_proto.wire.messages import Outcome, announcement
from trainer_client.membership.trainer import Run, Trainer
from trainer_client.operations.overlap import EARLY_ATTEMPT, EarlyPush
from trainer_client.operations.pushes import Push
from trainer_client.operations.slab_calls import SlabCalls
from trainer_client.plans import PlanKey
from trainer_client.transport.exchange import ShardExchange


class Round:
    """`early` has sent some of this very push during backward."""

    norm: float | None = None  # of the gradient, if the push has a max_grad_norm
    version: int | None = None  # stays None if the trainer was evicted

    def __init__(
        self, trainer: Trainer, push: Push, slabs: SlabCalls, early: EarlyPush | None
    ) -> None:
        self._trainer, self._push, self._slabs, self._early = trainer, push, slabs, early
        self._plan = push.outline.catalog.plan
        self._holds = False  # whether the weights are held aside at first, as previews are

    def take(self) -> None:
        """Fill the push's destinations."""
        self.version = self._trainer.push(self._send)

    def _send(self, run: Run) -> None:
        push = self._push
        clips = push.outline.max_norm is not None
        if self._trainer.policy.mode != "sync":
            self.norm = push.norm() if clips else None
            self._send_plain(run)
        elif (clips or self._early) and (attempt := self._try(run)):
            self._commit(run, attempt)
        else:
            self._send_plain(run)
        factor = clip_factor(push.outline.max_norm, self.norm)
        self._slabs.advance_residuals(push.outline.group.specs, push.outline.weight, factor)
        self._slabs.deliver(self._plan(push.key), push.pulled, holds=self._holds)

    def _send_plain(self, run: Run, shards: Iterable[int] | None = None) -> None:
        terms = b"" if self.norm is None else announcement(norm=self.norm)
        run(self._parts(self._push.key, terms, shards))

    def _parts(
        self, key: PlanKey, terms: bytes, shards: Iterable[int] | None = None
    ) -> list[ShardExchange]:
        """Those of an exchange that sends all of the push's gradients."""
        push, plan = self._push, self._plan(key)
        calls = self._slabs.for_plan(plan, push.flats, push.pulled, holds=self._holds)
        terms, part = push.outline.terms + terms, self._trainer.part
        return [
            part(shard, calls[shard] + push.table_calls[shard], terms + plan.announcements[shard])
            for shard in (range(len(calls)) if shards is None else shards)
        ]

    def _try(self, run: Run) -> int | None:
        """Run trials until one is to be committed, and return its attempt. If nothing is clipped,
        a plain push does as well as a second trial, and this returns None."""
        attempt, allowed = EARLY_ATTEMPT, {Verdict.CLEAN}
        if early := self._early:
            verdicts = _verdicts(run, early.finish(self._push))
            early.note(verdicts)
            if self._decide(verdicts, allowed):
                self._holds = early.has_previews
                return attempt
        while self._push.outline.max_norm is not None:
            attempt += 1
            terms = announcement(phase=pb.Push.TRIAL, attempt=attempt)
            verdicts = _verdicts(run, self._parts(self._push.key._replace(received=()), terms))
            if self._decide(verdicts, allowed):
                return attempt
            if all(verdict.kind != Verdict.REDO for verdict in verdicts):
                allowed.add(Verdict.ABSENT)  # no other trainer has brought the norm
        return None

    def _decide(self, verdicts: Sequence[Verdict], allowed: Collection[int]) -> bool:
        """Whether to commit. If so, this has set `norm`."""
        for verdict in verdicts:
            if verdict.HasField("norm"):
                self.norm = verdict.norm
                return True
        if any(verdict.kind not in allowed for verdict in verdicts):
            return False
        if self._push.outline.max_norm is not None:
            self.norm = norm_of(chain.from_iterable(verdict.squares for verdict in verdicts))
        return True

    def _commit(self, run: Run, attempt: int) -> None:
        push = self._push
        terms = announcement(
            phase=pb.Push.COMMIT,
            attempt=attempt,
            max_grad_norm=push.outline.max_norm,
            norm=self.norm,
        )
        plan = self._plan(push.key._replace(sent=(), groups=()))
        calls = self._slabs.for_plan(plan, {}, push.pulled, holds=self._holds)
        parts = [self._trainer.part(shard, own, terms) for shard, own in enumerate(calls)]
        run(parts)
        refused = [
            n for n, part in enumerate(parts) if part.reply and part.reply.verdict is not None
        ]
        if refused:  # these have lost the trial
            self._send_plain(run, refused)


def _verdicts(run: Run, parts: Sequence[ShardExchange]) -> list[Verdict]:
    run(parts)
    return [cast(Verdict, cast(Outcome, part.reply).verdict) for part in parts]
