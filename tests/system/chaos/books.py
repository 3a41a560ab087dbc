"""Compares what clients were told with what the shards hold.

An acknowledged change may be missing from a shard only if that shard ended unsaved after the call
began, no acknowledged checkpoint came between, and a warning named the shard afterwards. The
warning must reach the author if it made another call; if it had left, any client will do.
For a sync push that was under way, a clean stop counts too, since its round may go by meanwhile.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tests.system.chaos.model import LIMITS, SHARDS


@dataclass
class Call:
    """`begin` and `end` are positions among the events."""

    client: int
    kind: str
    number: int
    begin: int
    end: float = math.inf
    acknowledged: bool = False
    seconds: float = 0.0


def calls_in(events):
    calls, latest = [], {}
    for event in events:
        if event.what == "begin":
            calls.append(call := Call(event.client, event.kind, event.number, event.at))
            latest[event.client] = call
        elif event.what == "end":
            call = latest[event.client]
            call.end, call.acknowledged = event.at, event.acknowledged
            call.seconds = event.time - events[call.begin].time
    return calls


class Death(NamedTuple):
    """The positions of an event before the signal, and of one before the restart."""

    begin: int
    end: int
    saved: bool


def _deaths(events, shard):
    own = [event for event in events if event.what in ("death", "dead") and event.shard == shard]
    pairs = zip(own[::2], own[1::2], strict=True)
    return [Death(before.at, after.at, after.status == 0) for before, after in pairs]


class Books:
    """`problems` is empty if they balance. `lost` has the kind and number of each reported loss."""

    def __init__(self, events, state, mode):
        self._state, self._mode, self._calls = state, mode, calls_in(events)
        self._deaths = [_deaths(events, shard) for shard in range(SHARDS)]
        self._warnings = [event for event in events if event.what == "warning"]
        self.problems, self.lost = [], set()
        for shard in range(SHARDS):
            self._check_changes(shard, self._check_bases(shard))

    def _acknowledged(self, kind):
        return [call for call in self._calls if call.kind == kind and call.acknowledged]

    def _check_bases(self, shard):
        """Returns the load that the shard holds whole, if there is one."""
        bases, loads = self._state.bases[shard], self._acknowledged("load")
        if not loads:
            finishes = [call for call in self._calls if call.kind == "finish_init_params"]
            # A finish that raised may have reached the first checkpoint all the same.
            due = self._acknowledged("finish_init_params") or finishes[-1:]
            if len(due) != 1 or bases != {due[0].number}:
                self.problems.append(f"shard {shard} has the bases {bases} after {due}")
        elif bases != {loads[-1].number}:
            self._explain(loads[-1], shard)
        return next((load for load in loads if bases == {load.number}), None)

    def _check_changes(self, shard, held_load):
        last_load = max((call.end for call in self._calls if call.kind == "load"), default=-1)
        made = set()
        for call in self._calls:
            if call.kind not in LIMITS:
                continue
            made.add((call.kind, call.number))
            times = self._state.times[call.kind][call.number, shard].tolist()
            loads_replace_it = call.kind != "set_state"
            if not set(times) <= {0, 1}:
                self.problems.append(f"shard {shard} applied {call} {times} times")
            elif loads_replace_it and call.begin < last_load:
                if held_load and call.end < held_load.begin and any(times):
                    self.problems.append(f"on shard {shard}, {call} outlasted {held_load}")
            elif call.acknowledged and not all(times):
                self._explain(call, shard)
        for kind, times in self._state.times.items():
            for number in times[:, shard].any(axis=-1).nonzero()[0].tolist():
                if (kind, number) not in made:
                    self.problems.append(f"shard {shard} has {kind} {number}, which nobody made")

    def _explain(self, call, shard):
        """For an acknowledged change that the shard lacks."""
        saved = min(
            (s.end for s in self._acknowledged("save") if s.begin > call.end), default=math.inf
        )
        deaths = [
            death for death in self._deaths[shard] if call.begin < death.end and death.begin < saved
        ]
        is_in_round = call.kind == "push" and self._mode == "sync"
        deaths = [d for d in deaths if not d.saved or (is_in_round and d.end < call.end)]
        if call.kind == "load":  # one that knows of a restart must begin again
            told = [w.at for w in self._naming(shard) if w.client == call.client]
            deaths = [d for d in deaths if not any(d.end < at < call.end for at in told)]
        # A death during the call may have come before the change. The next after it cannot have.
        deaths = deaths[: 1 + sum(death.begin < call.end for death in deaths)]
        if not deaths:
            self.problems.append(f"shard {shard} lacks {call}, and no restart explains that")
        elif not any(self._is_reported(call, shard, death) for death in deaths):
            self.problems.append(f"shard {shard} lost {call} in silence, at {deaths}")
        else:
            self.lost.add((call.kind, call.number))

    def _naming(self, shard):
        return [
            warning
            for warning in self._warnings
            if warning.text.startswith(f"shard {shard} at ") and " lost " in warning.text
        ]

    def _is_reported(self, call, shard, death):
        told = {warning.client for warning in self._naming(shard) if warning.at > death.end}
        author_stayed = any(
            other.client == call.client and other.begin > death.end and other.acknowledged
            for other in self._calls
        )
        return call.client in told if author_stayed else bool(told)
