"""`share` in loops that do more than train on one batch after another."""

import warnings
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.harness import in_threads
from tests.trainer_client.torch.sharing import Trainer, counts, die, in_order
from trainer_client import PServerWarning
from trainer_client.torch import share


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(1)


def test_a_pass_with_no_step_is_not_taken_for_look_ahead(cluster, connect):
    first = in_order(connect(cluster), 6)
    assert sum(batch for batch in first.loader) == 15  # as for the data's mean
    first.epoch(islice(batches := iter(first.loader), 4))
    die(first)
    second = in_order(connect(cluster), 6)
    assert [second.epoch(), second.epoch()] == [[], [[4], [5]]] and batches


def test_an_evaluation_is_warned_that_it_saw_only_a_part(cluster, connect):
    first, _ = (in_order(connect(cluster), 4, trainers=2) for _ in range(2))
    with pytest.warns(PServerWarning, match="only this trainer's part"), torch.no_grad():
        assert list(first.loader) == [0, 2]


def test_training_on_one_look_after_another_is_warned_of(cluster, connect):
    trainer = Trainer(connect(cluster), 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PServerWarning)
        for _ in range(2):
            next(iter(trainer.loader)), next(iter(trainer.loader))
            for batch in trainer.loader:
                trainer.step(batch), next(iter(trainer.loader))
        trainer.step(next(iter(trainer.loader)))
    assert not caught and sum(counts(trainer.client)) == 18
    with pytest.warns(PServerWarning, match="same first batch"):
        trainer.step(next(iter(trainer.loader)))


def test_next_says_why_an_epoch_that_is_over_has_no_batch(cluster, connect):
    first = in_order(connect(cluster), 2)
    first.epoch()
    with pytest.raises(StopIteration, match="epoch that is over"):
        next(iter(in_order(connect(cluster), 2).loader))


def test_a_trainer_waits_for_no_batch_while_it_has_one_of_another_loader(cluster, connect):
    trainers = [in_order(connect(cluster, timeout=2), 1, mode="async") for _ in range(2)]
    loaders = [(t.loader, share(DataLoader([0]), t.optimizer)) for t in trainers]
    held = [iter(loaders[0][0]), iter(loaders[1][1])]
    batches = [next(each) for each in held]

    def run(rank):
        return trainers[rank].step(batches[rank], *loaders[rank][1 - rank])

    assert in_threads(run, 2) == [[0], [0]]


def test_a_filler_does_not_take_the_weight_of_steps_after_its_loop(cluster, connect):
    trainers = [in_order(connect(cluster), 3, trainers=2, local_steps=3) for _ in range(2)]

    def run(rank):
        trainers[rank].epoch()
        trainers[rank].step(torch.tensor([rank]))

    in_threads(run, 2)
    assert counts(trainers[0].client) == pytest.approx([2 * 3 / 5, 2 * 2 / 5, 3 / 5])


def test_a_subclass_keeps_its_methods(cluster, connect):
    class Shifted(DataLoader):
        shift = 0

        def set_epoch(self, epoch):
            self.shift = epoch

        def __iter__(self):
            return (batch + self.shift for batch in super().__iter__())

        def describe(self):
            return f"shifted by {self.shift}"

    trainer = Trainer(connect(cluster), 4, loader=Shifted(range(2)))
    trainer.loader.set_epoch(2)
    assert trainer.epoch() == [[2], [3]]
    assert (trainer.loader.shift, trainer.loader.describe()) == (2, "shifted by 2")
    trainer.loader.collate_fn = lambda samples: torch.tensor(samples) - 2
    assert trainer.epoch() == [[0], [1]]


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    "options",
    [{"overlap": True}, {"max_grad_norm": 9.0}, {"overlap": True, "max_grad_norm": 9.0}],
    ids=str,
)
def test_a_filler_has_no_weight_in_a_round_of_two_phases(start_cluster, connect, options):
    cluster = start_cluster(2)
    trainers = [in_order(connect(cluster), 3, trainers=2, **options) for _ in range(2)]
    in_threads(lambda rank: [trainers[rank].epoch() for _ in range(12)], 2)
    assert counts(trainers[0].client) == [6, 6, 12]
