"""A model in which every change has values of its own on each shard, so none hides another.

Changes of a kind are numbered from 0. A load or an initialisation sets all weights and the table
"loaded" to its base, a multiple of 10. A push adds 1 to its values, and a write sets its own to -1.
"""

import itertools

import numpy as np
from safetensors.numpy import save_file

from pserver_optimizers import SGD, Sum
from pserver_proto.model.placement import BLOCK_VALUES, fnv1a, shards_of_rows
from trainer_client import Rows

SHARDS = 2
LIMITS = {"push": 8192, "set_rows": 1024, "set_params": 128, "set_state": 128}
TABLES = ("rows", "loaded")
_BULK_BLOCKS = 10  # so that a load takes several frames on each shard


def _names(stem):
    """One for each shard, on which its first block lives."""
    by_shard = {fnv1a(name) % SHARDS: name for name in (f"{stem}.{n}" for n in range(10))}
    return [by_shard[shard] for shard in range(SHARDS)]


def _ids(count):
    """[number, shard] -> an id that lives on that shard."""
    ids = np.arange(4 * SHARDS * count)
    owners = shards_of_rows(ids, SHARDS)
    return np.stack([ids[owners == shard][:count] for shard in range(SHARDS)], axis=1)


_PUSHED, _BULK = _names("pushed"), _names("bulk")[0]
_WRITTEN = [_names(f"written{number}") for number in range(LIMITS["set_params"])]
_IDS = _ids(LIMITS["push"] + LIMITS["set_rows"])
_PUSHED_IDS, _WRITTEN_IDS = np.split(_IDS, [LIMITS["push"]])
_LOADED_IDS = _IDS[:16]


def _weights(base):
    shapes = dict.fromkeys(itertools.chain(*_WRITTEN), ()) | dict.fromkeys(_PUSHED, LIMITS["push"])
    shapes[_BULK] = _BULK_BLOCKS * BLOCK_VALUES
    return {name: np.full(shape, base, np.float32) for name, shape in shapes.items()}


def _loaded_rows(base):
    return _LOADED_IDS.ravel(), np.full((_LOADED_IDS.size, 1), base, np.float32)


def write_file(path, base):
    tensors = _weights(base)
    tensors["loaded/ids"], tensors["loaded/values"] = _loaded_rows(base)
    tensors["rows/ids"], tensors["rows/values"] = np.empty(0, np.int64), np.empty((0, 1), "f4")
    save_file(tensors, path)


def declare(ps, base):
    for name, value in _weights(base).items():
        ps.init_param(name, value, SGD(momentum=0.9) if value.ndim == 0 else Sum())
    for table in TABLES:
        init_table(ps, table)
    ps.set_rows("loaded", *_loaded_rows(base))


def init_table(ps, name):
    ps.init_table(name, 1, Sum(), init_std=0)


def push(ps, number):
    gradient = np.zeros(LIMITS["push"], np.float32)
    gradient[number] = 1
    rows = Rows(_PUSHED_IDS[number], np.ones((SHARDS, 1)))
    return ps.send_grads(dict.fromkeys(_PUSHED, gradient) | {"rows": rows})


def set_params(ps, number):
    ps.set_params(dict.fromkeys(_WRITTEN[number], -1))


def set_state(ps, number):
    ps.set_state({name: {"momentum_buffer": -1} for name in _WRITTEN[number]})


def set_rows(ps, number):
    ps.set_rows("rows", _WRITTEN_IDS[number], np.full((SHARDS, 1), -1))


def touch_all_shards(ps, _):
    ps.get_params(_PUSHED)


class State:
    """What the shards hold.

    `times[kind][number, shard]` lists how often each part of a change was applied there.
    `bases[shard]` is the set of bases found there.
    """

    def __init__(self, ps):
        weights, state = ps.get_params(), ps.get_state(list(itertools.chain(*_WRITTEN)))

        def rows(table, ids):
            return ps.get_rows(table, ids, create=False)[..., 0]

        pushed = np.stack([weights[name] for name in _PUSHED], axis=1)
        written = np.array([[weights[name] for name in names] for names in _WRITTEN])
        buffers = np.array([[state[n]["momentum_buffer"] for n in names] for names in _WRITTEN])
        parts = {
            "push": [pushed % 10, rows("rows", _PUSHED_IDS)],
            "set_params": [written == -1],
            "set_state": [-buffers],
            "set_rows": [-rows("rows", _WRITTEN_IDS)],
        }
        self.times = {kind: np.stack(arrays, axis=-1) for kind, arrays in parts.items()}
        bulk, loaded = weights[_BULK].reshape(-1, SHARDS, BLOCK_VALUES), rows("loaded", _LOADED_IDS)
        self.bases = []
        for shard in range(SHARDS):
            unwritten = written[written[:, shard] != -1, shard]
            found = [pushed[:, shard] // 10 * 10, unwritten, bulk[:, shard], loaded[:, shard]]
            self.bases.append(set(np.unique(np.concatenate(found, axis=None)).tolist()))
