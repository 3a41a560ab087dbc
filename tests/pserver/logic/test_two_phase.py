"""A backup takes over during a commit."""

from pserver.logic.round import Mean, Unfinished, Update
from pserver.logic.two_phase import TwoPhase
from pserver_proto.errors import unknown_table


def test_a_takeover_ends_a_commit_whose_table_has_been_dropped():
    def refuse(_):
        raise unknown_table("a", was_dropped=True)

    applied, update = [], Update([], 1.0)
    means = {"a": Mean(refuse, update, []), "b": Mean(applied.append, update, [])}
    trial = 1, [], [], [("trainer", 1, 1.0)], [*means]
    image = {"last_norm": [-1, None], "norm": None, "factor": 1.0, "trial": trial}
    pacing = TwoPhase([], 5, lambda: True)
    pacing.take_over(image, Unfinished({}, {(5, 1): means}))
    assert applied == [update] and pacing.version == 6
