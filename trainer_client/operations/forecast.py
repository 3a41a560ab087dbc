"""What a trainer with overlap expects of its next step, and when it gives overlap up."""

from collections import Counter, deque

from pserver_proto.model.clipping import clip_factor
from trainer_client.cluster.losses import warn
from trainer_client.operations.orders import orders_for
from trainer_client.operations.overlap import EarlyPush
from trainer_client.operations.pushes import Outline, Push
from trainer_client.plans import Orders, PlanKey

_WINDOW, _MOST_REDONE = 10, 6  # steps


class Forecast:
    """The next push is expected to be like the last one that had gradients."""

    def __init__(self) -> None:
        self.is_on = True
        self.early: EarlyPush | None = None  # of the step under way
        self.finished: dict[str, None] = {}  # in this step, the gradients as backward made them
        self.last: tuple[Outline, PlanKey] | None = None
        self.orders: Orders = ()
        self.wants_previews = True  # a step that is clipped has no use for them
        self._redone: deque[str | None] = deque(maxlen=_WINDOW)  # for recent steps, why

    def learn(self, push: Push, norm: float | None) -> None:
        """Call it after each step."""
        outline, early, finished = push.outline, self.early, list(self.finished)
        self.early, self.finished = None, {}
        if early:
            self.orders = early.orders
        if not outline.names:
            return
        last = self.last and self.last[0]
        if not last or last.names != outline.names or last.catalog is not outline.catalog:
            self.orders = orders_for(outline.catalog, outline.names, finished)
        self.last = outline, push.key
        self.wants_previews = clip_factor(outline.max_norm, norm) == 1
        if early:
            self._redone.append(early.redone)
            reasons = Counter(filter(None, self._redone))
            if reasons.total() >= _MOST_REDONE:
                ((reason, _),) = reasons.most_common(1)
                self.turn_off(f"most steps had to be sent twice: {reason}")

    def turn_off(self, reason: str) -> None:
        self.is_on = False
        warn(f"overlap is now off, since {reason}. The results are the same without it")
