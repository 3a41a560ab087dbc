"""Each replica gets its own rows of a batch, in the containers that the batch came in."""

import collections
import dataclasses
import types

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch.utils import _pytree

from tests.support.harness import Cluster, join
from trainer_client import Client, InvalidArgumentError, ParallelExecutor, PServerWarning

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")

X = np.arange(5)
Y = X * 10.0
HALVES = [([0, 1, 2], [0, 10, 20]), ([3, 4], [30, 40])]


@pytest.fixture(scope="module")
def client():
    with Cluster(1, device="cpu") as cluster, Client(cluster.address) as client:
        yield join(client, {"w": np.zeros(1)}, {"w": None})


def parts_of(client, *batch):
    parts = []
    with ParallelExecutor(client, lambda _, *p: parts.append(p) or (0, {}), replicas=2) as executor:
        executor.step(*batch)
    return parts


class Pair:
    def __init__(self, x, y):
        self.x, self.y = x, y


class TorchPair(Pair):
    pass


class JaxPair(Pair):
    pass


_pytree.register_pytree_node(TorchPair, lambda p: ([p.x, p.y], None), lambda v, _: TorchPair(*v))
jax.tree_util.register_pytree_node(JaxPair, lambda p: ([p.x, p.y], None), lambda _, v: JaxPair(*v))


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Encoding(collections.UserDict):
    x, y = property(lambda self: self["x"]), property(lambda self: self["y"])


class View(collections.abc.Mapping):
    x, y = Encoding.x, Encoding.y

    def __init__(self, items=(), **more):
        self._items = dict(items, **more)

    def __getitem__(self, key):
        return self._items[key][:]  # a new array at each access

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


Named = collections.namedtuple("Named", "x y")


@pytest.mark.parametrize(
    "kind",
    [Record, types.SimpleNamespace, TorchPair, JaxPair, OwnAttributes, Encoding, View, Named],
)
def test_containers_keep_their_class(client, kind):
    batch = kind(x=X, y=Y)
    parts = [part for (part,) in parts_of(client, batch)]
    assert sorted((part.x.tolist(), part.y.tolist()) for part in parts) == HALVES
    assert {type(part) for part in parts} == {kind}
    assert (len(batch.x), len(batch.y)) == (5, 5)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_columns_and_sparse_arrays_are_cut_with_the_rest(client):
    dense = torch.tensor(Y[:, None])
    for column, read in [
        (pd.Series(Y, index=Y[::-1]), np.asarray),
        (pl.Series(Y), np.asarray),
        (pl.DataFrame({"y": Y}), np.asarray),
        (pa.chunked_array([Y[:1], Y[1:]]), np.asarray),
        (pa.table({"y": Y}), np.asarray),
        (scipy.sparse.csr_array(Y[:, None]), lambda part: part.toarray()),
        (scipy.sparse.coo_matrix(Y[:, None]), lambda part: part.toarray()),
        (dense.to_sparse(), torch.Tensor.to_dense),
        (dense.to_sparse_csr(), torch.Tensor.to_dense),
    ]:
        parts = parts_of(client, X, column)
        assert sorted((x.tolist(), read(y).ravel().tolist()) for x, y in parts) == HALVES
        assert {type(y) for _, y in parts} == {type(column)}
    assert sorted(len(y) for (y,) in parts_of(client, pl.Series(Y))) == [2, 3]


def test_a_loaders_nested_batch_is_cut_within(client):
    (batch,) = torch.utils.data.DataLoader([(x, {"y": y}) for x, y in zip(X, Y, strict=True)], 5)
    parts = parts_of(client, batch)
    assert sorted((x.tolist(), rest["y"].tolist()) for ((x, rest),) in parts) == HALVES


def test_constants_of_another_length_reach_every_replica_whole(client):
    cycle = types.SimpleNamespace()
    cycle.parent = cycle
    constants = Record(np.ones(3), 0.1), pl.Series([1, 2]), jax.random.key(0), "label", cycle
    parts = parts_of(client, X, (0.9, 0.99), *constants)
    assert len(parts) == 2
    for _, betas, *others in parts:
        assert betas == (0.9, 0.99)
        assert list(map(id, others)) == list(map(id, constants))


@pytest.mark.parametrize("value", [tuple("abcde"), range(5), Record(Y, 0), Pair(Y, 0)])
def test_what_may_be_rows_or_a_constant_keeps_the_batch_whole(client, value):
    with pytest.warns(PServerWarning, match=f"5 rows has a {type(value).__name__}"):
        ((x, got),) = parts_of(client, X, value)
    assert (x.tolist(), got) == (X.tolist(), value)


def test_an_unknown_container_is_named(client):
    with pytest.raises(InvalidArgumentError, match="it has Pair"):
        parts_of(client, Pair(X, Y))
