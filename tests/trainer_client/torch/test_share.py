"""`share` while no trainer fails."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from pserver_proto.errors import InvalidArgumentError, StateError
from tests.support.harness import in_threads
from tests.trainer_client.torch.sharing import Trainer, counts, flat, looking_ahead
from trainer_client import PServerWarning
from trainer_client.torch import share


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(1)


@pytest.fixture
def team(cluster, connect):
    """team(size, samples): trainers, the longest-serving first. `loader` makes each one's."""

    def team(size, samples, loader=lambda: None, where=cluster, **options):
        return [
            Trainer(connect(where), samples, loader=loader(), trainers=size, **options)
            for _ in range(size)
        ]

    return team


def together(trainers, run):
    return in_threads(lambda rank: run(trainers[rank]), len(trainers))


def test_sync_trainers_get_rows_of_batches_and_a_filler_has_no_weight(team):
    trainers = team(3, 14, lambda: DataLoader(range(14), 2))
    assert [len(trainer.loader) for trainer in trainers] == [3, 3, 3]
    assert together(trainers, Trainer.epoch) == [
        [[0, 1], [6, 7], [12, 13]],
        [[2, 3], [8, 9], [2, 3]],
        [[4, 5], [10, 11], [4, 5]],
    ]
    assert counts(trainers[0].client) == pytest.approx([1 / 3] * 12 + [1] * 2)


@pytest.mark.extended
def test_a_shuffled_run_repeats_and_takes_the_first_trainers_seed(team, start_cluster):
    def run(where, seeds):
        def loader():
            generator = torch.Generator().manual_seed(seeds.pop(0))
            return DataLoader(range(24), 2, shuffle=True, generator=generator)

        return together(team(2, 24, loader, where), lambda t: [t.epoch(), t.epoch()])

    first, second = runs = run(start_cluster(1), [5, 6])
    assert flat(first[0], second[0]) == flat(first[1], second[1]) == list(range(24))
    assert first[0] != first[1]
    assert run(start_cluster(1), [5, 7]) == runs != run(start_cluster(1), [6, 6])


class Globals(data.Sampler):
    def __len__(self):
        return 12

    def __iter__(self):
        order = np.random.permutation(12)[torch.randperm(12)].tolist()
        random.shuffle(order)
        return iter(order)


class ByEpoch(Globals):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(12).tolist())


def reversed_tensor(samples):
    return torch.tensor(samples[::-1])


LOADERS = {
    "workers": lambda: DataLoader(range(12), 2, True, num_workers=1, persistent_workers=True),
    "collate": lambda: DataLoader(range(12), 3, True, collate_fn=reversed_tensor),
    "set_epoch": lambda: DataLoader(range(12), 2, sampler=ByEpoch()),
    "unbatched": lambda: DataLoader(torch.arange(12), None, shuffle=True),
    "weighted": lambda: DataLoader(
        range(12), 2, sampler=data.WeightedRandomSampler([1] * 12, 12, replacement=False)
    ),
    "batch_sampler": lambda: DataLoader(
        range(12), batch_sampler=data.BatchSampler(data.SubsetRandomSampler(range(12)), 2, False)
    ),
}


def test_every_kind_of_loader_is_split(team):
    trainers = team(2, 12)
    for number, (kind, loader) in enumerate(LOADERS.items(), 1):
        shared = {trainer: share(loader(), trainer.optimizer) for trainer in trainers}
        one, two = (together(trainers, lambda t, s=shared: t.epoch(s[t])) for _ in range(2))
        assert flat(*one) == flat(*two) == list(range(12)) and one != two, kind
        assert counts(trainers[0].client) == [number] * 12, kind


def test_a_sampler_may_use_global_generators_and_does_not_advance_them(team):
    first, second = team(2, 12, lambda: DataLoader(range(12), 2, sampler=Globals()))
    before = random.getstate(), np.random.get_state()[1].tolist()
    runs = [[batch.tolist() for batch in trainer.loader] for trainer in (first, second)]
    assert flat(*runs) == list(range(12))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def accumulate(trainer):
    batches = iter(trainer.loader)
    return [trainer.step(*pair) for pair in iter(lambda: list(islice(batches, 2)), [])]


def look_ahead(trainer):
    return trainer.epoch(looking_ahead(trainer.loader))


def rebuild(trainer):
    loader = trainer.loader
    return trainer.epoch(
        looking_ahead(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))
    )


def step_twice(trainer):
    return [(trainer.step(batch), trainer.step(batch))[0] for batch in trainer.loader]


@pytest.mark.parametrize(
    ("loop", "weight"), [(accumulate, 1), (look_ahead, 1), (rebuild, 1), (step_twice, 2)]
)
def test_only_the_step_on_a_filler_has_no_weight_in_any_loop(team, loop, weight):
    trainers = team(2, 9, lambda: DataLoader(range(9)))
    for _ in range(2):
        assert flat(*together(trainers, loop)) == sorted([*range(9), 1])
    assert counts(trainers[0].client) == [weight] * 8 + [2 * weight]


@pytest.mark.parametrize(
    "options",
    [{"mode": "async"}, {"mode": "ssp", "staleness": 0}, {"local_seconds": 0.002}],
    ids=str,
)
def test_without_lockstep_there_are_no_fillers(team, options):
    def run(trainer):
        epochs = [trainer.epoch() for _ in range(3)]
        trainer.optimizer.close()
        trainer.client.close()
        return epochs

    for epoch in zip(*together(team(3, 26, **options), run), strict=True):
        assert flat(*epoch) == list(range(26))


def test_batches_that_a_loop_skips_are_not_taken_for_look_ahead_in_the_next(team):
    def run(trainer, skipped):
        return trainer.epoch(islice(looking_ahead(trainer.loader), skipped, None))

    trainers = team(2, 13, lambda: DataLoader(range(13)))
    together(trainers, lambda trainer: run(trainer, 3))
    before = counts(trainers[0].client)
    together(trainers, lambda trainer: run(trainer, 0))
    assert np.subtract(counts(trainers[0].client), before).tolist() == [0.5] * 12 + [1]


def test_windows_of_local_steps_may_span_epochs(team):
    trainers = team(2, 12, local_steps=2)
    together(trainers, lambda t: (t.epoch(), t.epoch(), t.epoch(), t.optimizer.flush()))
    assert counts(trainers[0].client) == [1.5] * 12


def test_len_counts_the_expected_trainers_until_the_job_starts(cluster, connect):
    first = Trainer(connect(cluster), 14, trainers=2)
    assert len(first.loader) == 4 and isinstance(first.loader, DataLoader)
    assert (first.loader.batch_size, first.loader.dataset) == (2, range(14))
    second = Trainer(connect(cluster), 14, trainers=2)
    together([first, second], Trainer.epoch)
    second.client.close()
    assert len(first.loader) == 7


def test_a_look_at_the_first_batch_does_not_count(team):
    first, second = trainers = team(2, 8, lambda: DataLoader(range(8), 2))
    kept_alive = iter(first.loader)
    assert next(iter(second.loader)).tolist() == [2, 3] and next(kept_alive).tolist() == [0, 1]
    assert together(trainers, Trainer.epoch) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    with pytest.raises(StateError, match="use one at a time"):
        next(kept_alive)


def test_the_rest_of_an_epoch_is_dropped_once_all_have_left_it(team, cluster, connect):
    first, second = trainers = team(2, 12, lambda: DataLoader(range(12)))
    assert together(trainers, lambda t: t.epoch(islice(t.loader, 2))) == [[[0], [2]], [[1], [3]]]

    def leave_early():
        steps = first.epoch(islice(first.loader, 1))
        first.client.close()
        return steps

    runs = in_threads(lambda rank: second.epoch() if rank else leave_early(), 2)
    assert runs[0] == [[0]] and flat(*runs) == list(range(12))
    assert len(second.epoch(islice(second.loader, 3))) == 3
    second.client.close()
    newcomer = Trainer(connect(cluster), 12, loader=DataLoader(range(12)))
    assert [len(newcomer.epoch()) for _ in range(4)] == [0, 0, 0, 12]


def test_set_epoch_names_the_epoch_on_the_loader_or_its_sampler(team):
    (trainer,) = team(1, 12, lambda: DataLoader(range(12), 12, sampler=ByEpoch()))

    def order(epoch):
        return [np.random.default_rng(epoch).permutation(12).tolist()]

    trainer.loader.set_epoch(3)
    assert [trainer.epoch(), trainer.epoch()] == [order(3), order(4)]
    trainer.loader.sampler.set_epoch(7)
    assert trainer.epoch() == order(7)
    for named, epoch in [(trainer.loader, 7), (trainer.loader.sampler, 5), (trainer.loader, 6)]:
        named.set_epoch(epoch)
        with pytest.warns(PServerWarning, match=f"gone back to epoch {epoch}"):
            assert trainer.epoch() == []


def test_what_cannot_be_split_is_refused(team):
    first, second = team(2, 12)

    class Stream(data.IterableDataset):
        def __iter__(self):
            yield 0

    class Endless(data.Sampler):
        pass

    halved = data.DistributedSampler(range(12), num_replicas=2, rank=0)
    for loader, words in [
        (DataLoader(Stream()), "IterableDataset.*Client.tasks"),
        (DataLoader(range(12), sampler=Endless()), "no len.*Client.tasks"),
        (DataLoader(range(12), sampler=halved), "DistributedSampler already splits"),
        ([1, 2], "must be a DataLoader"),
        (first.loader, "shared already"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            share(loader, first.optimizer)
    with pytest.raises(InvalidArgumentError, match="must be a DistributedOptimizer"):
        share(DataLoader(range(12)), torch.optim.SGD(first.model.parameters()))

    for samples, words in [
        (range(11), "11 batches here, but 12"),
        (range(12)[::-1], "other batch"),
    ]:
        next(iter(share(DataLoader(range(12)), first.optimizer)))
        with pytest.raises(InvalidArgumentError, match=words):
            next(iter(share(DataLoader(range(12), sampler=samples), second.optimizer)))
