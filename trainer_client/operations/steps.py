"""A client's steps and its pulls of weights, in the compression that it has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pserver_proto import release
from pserver_proto.errors import InvalidArgumentError, StateError, UnknownNameError
from pserver_proto.lanes.payload import Call
from pserver_proto.model.tensors import INT8, DType
from pserver_proto.wire.messages import announcement
from trainer_client.arrays.arguments import chosen_names
from trainer_client.cluster.shards import Shards
from trainer_client.membership.trainer import Trainer
from trainer_client.operations.forecast import Forecast
from trainer_client.operations.overlap import EarlyPush
from trainer_client.operations.pushes import Outline, Push, SettingsByName
from trainer_client.operations.rounds import Round
from trainer_client.operations.slab_calls import SlabCalls
from trainer_client.params import Destinations, Params
from trainer_client.plans import Catalog, PlanKey
from trainer_client.transport.link import ResizedError

Out = Mapping[str, Any] | None


class Steps:
    """Call it with the client's lock. `run` runs the calls of a pull."""

    def __init__(self, shards: Shards, run: Callable[[Sequence[list[Call]]], int]) -> None:
        self.compression: DType | None = None
        self._shards, self._run = shards, run
        self._last_out: Destinations | None = None
        self._slabs = SlabCalls()
        # Whether this round has had an early push. Shards would take a second for its retry.
        self._has_begun = False
        self.local_steps = 0  # that the next push sums up
        self.sends_digest = False  # with the next push that has a gradient other than 0

    def use_compression(self, compression: DType | None) -> None:
        """Refused if it has another."""
        if self.compression is not None and self.compression is not compression:
            raise InvalidArgumentError(
                f"compression is {compression} here, but {self.compression} in the client; "
                "give just one"
            )
        if compression is INT8:
            self._shards.require(release.INT8, 'compression="int8"')
        self.compression = compression

    def free_buffers(self) -> None:
        self._last_out, self._slabs = None, SlabCalls()

    def destinations(self, catalog: Catalog, out: Out) -> Destinations:
        if isinstance(out, dict) and self._last_out and self._last_out.are_for(out):
            return self._last_out
        pulled = Destinations(catalog.lookup(chosen_names(None, out, catalog.specs)), out)
        if pulled.is_reusable:
            self._last_out = pulled
        return pulled

    def prepare(self, outline: Outline, grads: Mapping[str, Any], pulled: Destinations) -> Push:
        if outline.max_norm is not None:
            self._shards.require(release.TWO_PHASE, "max_grad_norm")
        push = Push(outline, grads, pulled, self.compression)
        if self.local_steps:
            outline.terms += announcement(local_steps=self.local_steps)
        if self.sends_digest and (digest := push.digest()):
            outline.terms += announcement(digest=digest)
            push.has_digest = True
        return push

    def take(self, trainer: Trainer, push: Push, out: Out, forecast: Forecast | None) -> Params:
        """After a ResizedError, prepare the push again and repeat this."""
        dropped = trainer.dropped_pushes
        try:
            round = self._take_round(trainer, push, forecast)
            if round.version is None:
                version = self.pull_trained(trainer, push.outline.catalog, push.pulled)
                return push.pulled.finish(version, out, applied=False)
        except ResizedError:
            trainer.stale |= trainer.dropped_pushes != dropped  # so that it stays dropped
            raise
        return push.pulled.finish(round.version, out, grad_norm=round.norm)

    def _take_round(self, trainer: Trainer, push: Push, forecast: Forecast | None) -> Round:
        early = forecast.early if forecast else None
        if not (early and early.stands_for(push)):
            early = None
            self._shards.free_lanes("the client took another step")
        round, is_over = Round(trainer, push, self._slabs, early), True
        self._has_begun = False
        try:
            round.take()
        except ResizedError:
            is_over = False
            raise
        finally:  # a round that fails has used up its early push too
            if is_over:
                self.local_steps, self.sends_digest = 0, self.sends_digest and not push.has_digest
                if forecast:
                    forecast.learn(push, round.norm)
            elif forecast:
                forecast.early = None
        return round

    def begin_early(self, trainer: Trainer, forecast: Forecast, settings: SettingsByName) -> None:
        """Start the push that `forecast` expects, with these settings, if the trainer can."""
        if self._has_begun or not (forecast.last and trainer.is_ready):
            return
        try:
            self._shards.require(release.TWO_PHASE, "overlap")
        except StateError as error:
            forecast.turn_off(str(error))
            return
        last, key = forecast.last
        if not self._shards.is_current(last.catalog):
            return
        try:
            outline = last.with_settings(settings)
        except (InvalidArgumentError, UnknownNameError):
            return  # such as for a dropped table. The step raises, if it has the same fault
        self._has_begun = True
        forecast.early = EarlyPush(
            self._shards,
            trainer,
            self._slabs,
            outline,
            key,
            forecast.orders,
            has_previews=forecast.wants_previews,
        )

    def pull(
        self, trainer: Trainer | None, catalog: Catalog, pulled: Destinations, **form: Any
    ) -> int:
        plan = catalog.plan(PlanKey(received=pulled.names, **form))
        version = self._run(self._slabs.for_plan(plan, {}, pulled))
        self._slabs.deliver(plan, pulled)
        if trainer and pulled.flats:
            trainer.stale = False
        return version

    def pull_trained(self, trainer: Trainer | None, catalog: Catalog, pulled: Destinations) -> int:
        """Pull the weights that the other trainers hold, which int8 rounds in a sync job."""
        if self.compression is INT8 and catalog.policy.mode == "sync":
            self._shards.free_lanes("the client pulled weights between backward and step")
            return self.pull(trainer, catalog, pulled, gradients=True, compression=INT8)
        return self.pull(trainer, catalog, pulled)
