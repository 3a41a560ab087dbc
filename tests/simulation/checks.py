"""What must hold after any run. It rests on what clients saw and on checkpoints, and on no
daemon's memory."""

import itertools
import math
from collections import defaultdict

import numpy as np
from safetensors.numpy import load_file

from pserver.checkpoints.restore import export
from tests.simulation.job import MOVE
from trainer_client import PServerWarning


def check_all(job):
    saved = {folder: _read(folder) for folder in job.checkpoints()}
    pulls = [push.pulled for push in job.pushes if push.pulled is not None]
    models = [job.final, *pulls, *(model for model, _ in saved.values())]
    check_one_initialiser(job, models)
    check_at_most_once(job, [job.final, *(model for model, _ in saved.values())])
    check_at_most_once(job, pulls, _rounding(job))
    check_twins(job, models)
    check_at_least_once(job)
    check_losses_are_reported(job)
    check_versions(job)
    check_promises(job, saved)
    check_means(job)
    if job.max_norm:
        check_norms(job)
    if job.mode == "sync":
        check_pulls_hold_one_round(job)
        check_checkpoints_hold_one_round(job, saved)
    if job.mode == "ssp":
        check_staleness(job)


def check_one_initialiser(job, models):
    (number,) = {int(values[-1]) for model in models for values in model.values()}
    assert job.trainers[number - 1].was_elected
    assert {trainer.number for trainer in job.trainers if trainer.has_initialised} <= {number}
    job.fired["second election"] += sum(trainer.was_elected for trainer in job.trainers) > 1


def check_at_most_once(job, models, rounding=0):
    for shard in job.shards:
        for name in (shard.count, shard.mean):
            most = np.zeros(len(job.final[name]) - 1)
            most[[push.number for push in job.pushes if name in push.names]] = 1
            for model in models:
                values, slack = model[name][:-1], rounding * most
                wrong = np.flatnonzero((values > most + slack) | (values < -slack))
                assert not len(wrong), f"{name} has {model[name][wrong]} of pushes {wrong}"


def check_twins(job, models):
    """The parts of a slab change together."""
    for model, (twin, mean) in itertools.product(models, job.twins.items()):
        assert np.array_equal(model[twin], model[mean]), (twin, model[twin], model[mean])


def check_at_least_once(job):
    """Only a restart may lose an acknowledged push, and a dropped push comes with a warning."""
    for push in job.pushes:
        for shard in job.shards:
            if push.acknowledged and not _was_passed_over(job, shard, push):
                assert _holds(job.final, shard, push) or _ended(shard, push.began), (shard, push)
                assert _holds(push.pulled, shard, push) or _ended(shard, push.began, push.ended)
        if push.ended and not push.acknowledged:
            assert any(isinstance(warning, PServerWarning) for warning in push.warnings), push


def check_losses_are_reported(job):
    """To each trainer that lost a push, and went on training with the restarted shard."""
    for shard in job.shards:
        for push in _acknowledged(job):
            if _holds(job.final, shard, push):
                continue
            job.fired["lost push"] += 1
            trainer = push.trainer
            if any(p.trainer is trainer and p.began > shard.ends[-1] for p in _acknowledged(job)):
                assert _tell_of(shard, trainer.process.warnings), (shard, push)
                job.fired["reported loss"] += 1


def check_versions(job):
    """A shard's version, less what it reports as lost, is the number of its updates."""
    if job.sparsity or len(_acknowledged(job)) < len(job.pushes):
        return
    for shard, status in zip(job.shards, job.final_status["shards"], strict=True):
        applied = [push for push in job.pushes if job.final[shard.count][push.number]]
        kept = status["version"] - status["lost"]
        if job.mode == "sync":
            assert len({push.round for push in applied}) == kept, shard
        elif shard.ends:  # a push that straddles a checkpoint is reported, though a part survives
            assert len(applied) >= kept, shard
        else:
            assert len(applied) == kept, shard


def check_promises(job, saved):
    for folder, asked, made, by in job.promises:
        model, _ = saved[folder]
        for shard, push in itertools.product(job.shards, _acknowledged(job)):
            is_lost = _ended(shard, push.began, made) or _was_passed_over(job, shard, push)
            is_unknown = by and _ended(by, push.began, made)
            if push.ended <= asked and not (is_lost or is_unknown):
                assert _holds(model, shard, push), (folder.name, shard, push)


def check_means(job):
    """The naive model: group pushes by round, and take each group's weighted mean.

    A push that was not acknowledged may be in it or not, and so may one that a restart has hit.
    """
    for shard, pushes in itertools.product(job.shards, _rounds(job)):
        means, totals = job.final[shard.mean], {0}
        for push in pushes:
            is_hit = _ended(shard, push.began) or _tell_of(shard, push.warnings)
            is_sure = means[push.number] or (push.acknowledged and not is_hit)
            totals = {total + push.weight for total in totals} | (set() if is_sure else totals)
        applied = [push for push in pushes if means[push.number]]
        if not applied:
            continue
        moves = [MOVE * _factor(job, norm) / total for norm in _norms(pushes) for total in totals]
        if job.max_norm and (_are_hit(job, pushes) or not moves):  # no trainer may know the factor
            moves.append(min(means[applied[0].number] / applied[0].weight, MOVE / min(totals)))
        assert any(
            all(math.isclose(means[push.number], push.weight * move) for push in applied)
            for move in (moves if job.max_norm else [MOVE / total for total in totals])
        ), (shard, pushes, means[[push.number for push in pushes]])


def check_norms(job):
    """A round's trainers hear one norm, and it is that of what all shards have applied."""
    for pushes in _rounds(job):
        if (norms := _norms(pushes)) and not _are_hit(job, pushes):
            assert len(norms) == 1, (pushes, norms)
            (norm,), numbers = norms, [push.number for push in pushes]
            names = [*(shard.mean for shard in job.shards), *job.twins]
            moved = np.linalg.norm([job.final[name][numbers] for name in names])
            assert math.isclose(moved, norm * _factor(job, norm)), (pushes, moved, norm)
            job.fired["clipped round" if norm > job.max_norm else "round within the norm"] += 1


def _rounds(job):
    rounds = defaultdict(list)
    for push in job.pushes:
        rounds[push.round if job.mode == "sync" else push].append(push)
    return rounds.values()


def _norms(pushes):
    return {push.pulled.grad_norm for push in pushes if push.acknowledged} - {None}


def _factor(job, norm):
    return min(1, job.max_norm / (norm + 1e-6))


def _are_hit(job, pushes):
    """Whether a restart may have taken a part of their round, or have given its number again."""
    return any(
        _tell_of(shard, push.warnings)
        or (_ended(shard, push.began) and not _holds(job.final, shard, push))
        for shard, push in itertools.product(job.shards, pushes)
    )


def check_pulls_hold_one_round(job):
    for push in _acknowledged(job):
        assert push.pulled.version == push.round + 1, push
        _check_holds_rounds_before(job, push.pulled, push.round + 1, push, _rounding(job))
    for first, second in itertools.combinations(_acknowledged(job), 2):
        began = min(first.began, second.began)
        for shard in job.shards:
            if first.round == second.round and not _ended(
                shard, began, max(first.ended, second.ended)
            ):
                assert np.array_equal(first.pulled[shard.mean], second.pulled[shard.mean]), first


def check_checkpoints_hold_one_round(job, saved):
    """After all have gone back, a shard's version counts the lost rounds once a trainer returns."""
    for folder, (model, counts) in saved.items():
        versions, held = {version for version, _ in counts}, {v - lost for v, lost in counts}
        assert len(versions) == 1 or len(held) == 1, (folder.name, counts)
        _check_holds_rounds_before(job, model, min(versions), folder.name)


def _check_holds_rounds_before(job, model, round, what, rounding=0):
    for shard, push in itertools.product(job.shards, job.pushes):
        for name in (shard.count, shard.mean):
            if push.round >= round and not all(each.ends for each in job.shards):
                assert not model[name][push.number], (what, name, push)
            elif not shard.ends:
                error = abs(model[name][push.number] - job.final[name][push.number])
                assert error <= rounding, (what, name, push)


def _rounding(job):
    """The most by which a pulled weight may differ: half a step of int8, for a move of 1."""
    return 1 / 254 if job.compression else 0


def check_staleness(job):
    """A push comes after those that are more than `staleness` rounds before it, of all trainers
    that had joined by then."""
    if any(shard.ends for shard in job.shards):
        return
    for early, late in itertools.product(_acknowledged(job), repeat=2):
        if early.joined < late.began and late.round - early.round > job.staleness:
            assert early.began < late.ended, (early, late)
            assert all(_holds(late.pulled, shard, early) for shard in job.shards), (early, late)


def _read(folder):
    """A checkpoint's weights, and each shard's version and lost updates."""
    target = folder.parent / "exported.safetensors"
    manifest = export(folder, target).manifest
    dense = {name: values for name, values in load_file(target).items() if "/" not in name}
    return dense, [(entry.version, entry.lost) for entry in manifest.shards]


def _acknowledged(job):
    return [push for push in job.pushes if push.acknowledged]


def _holds(model, shard, push):
    names = (name for name in (shard.count, shard.mean) if name in push.names)
    return all(model[name][push.number] for name in names)


def _ended(shard, start, stop=math.inf):
    return any(start < end < stop for end in shard.ends)


def _tell_of(shard, warnings):
    return bool(shard.ends) and any(f"{shard} at" in str(warning) for warning in warnings)


def _was_passed_over(job, shard, push):
    """A restored shard starts at the highest round of the trainers that return. It acknowledges a
    push of an earlier round without applying it, and reports that round as lost."""
    is_reported = job.mode == "sync" and _tell_of(shard, push.warnings)
    return is_reported and not _holds(push.pulled, shard, push)
