"""Ids, rows and values from data frames and masked arrays."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from pserver_optimizers import SGD
from tests.support.harness import Cluster, join
from trainer_client import Client, InvalidArgumentError, Rows

IDS = [2**62 + 1, 7, -3]  # float64 would round the first
PAIRS = [[2**62 + 1, 7], [2**53 + 1, -3]]
UNSIGNED = [[2**64 - 1, 7], [2**63 + 1, 0]]
ROWS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
GAP = [2**62 + 1, None, 7]


@pytest.fixture(scope="module")
def client():
    with Cluster(1, device="cpu") as cluster, Client(cluster.address) as client:
        client.init_table("items", 2, SGD(lr=1))
        yield join(client, {"w": np.zeros(2)}, {"w": SGD(lr=1)})


def test_ids_are_read_exactly(client):
    for plain, given in [
        (IDS, pd.Series(IDS, index=[2, 0, 1], dtype="Int64")),
        (IDS, pd.Series(IDS, dtype="int64[pyarrow]")),
        (IDS, pd.Series(IDS, dtype="category")),
        (IDS, pd.Series(IDS, dtype=object)),
        (IDS, pl.Series(IDS)),
        (IDS, pa.array([0, *IDS])[1:]),
        (IDS, pa.array(IDS).dictionary_encode()),
        (IDS, pa.chunked_array([IDS[:1], IDS[1:]])),
        (IDS, np.ma.array(IDS, mask=False)),
        (PAIRS, pd.DataFrame(PAIRS).convert_dtypes()),
        (PAIRS, pd.Series(PAIRS)),
        (PAIRS, pl.DataFrame(PAIRS, orient="row")),
        (PAIRS, pl.Series(PAIRS)),
        (PAIRS, pa.array(PAIRS)),
        (PAIRS, pa.table(list(zip(*PAIRS, strict=True)), names=["a", "b"])),
        (UNSIGNED, pd.DataFrame(UNSIGNED, dtype="UInt64")),
        ([], pd.Series([], dtype=object)),
    ]:
        expected = client.get_rows("items", plain)
        np.testing.assert_array_equal(client.get_rows("items", given), expected, strict=True)


def test_rows_come_from_frames_and_from_columns_of_lists(client):
    for given in [
        pd.DataFrame(ROWS).astype("Float32"),
        pd.Series(list(np.array(ROWS))),
        pl.DataFrame(ROWS, orient="row"),
        pl.Series(ROWS),
        pl.Series(ROWS, dtype=pl.Array(pl.Float32, 2)),
        pa.array(ROWS, pa.list_(pa.float32(), 2)),
        pa.chunked_array([ROWS[:1], ROWS[1:]]),
    ]:
        client.set_rows("items", IDS, given)
        assert client.get_rows("items", IDS).tolist() == ROWS
        client.send_grads({"items": Rows(IDS, given)})
        assert not client.get_rows("items", IDS).any()


def test_what_cannot_be_ids_is_named(client):
    gaps = [pd.Series(GAP, dtype=kind) for kind in ("Int64", "int64[pyarrow]", "category", object)]
    gaps += [
        GAP,
        pl.Series(GAP),
        pa.array(GAP),
        pa.array([GAP]),
        pd.DataFrame([GAP], dtype="Int64"),
    ]
    mixed = {"a": np.array([1], np.uint64), "b": np.array([-1])}
    for given, message in [
        *((gap, "missing value .* at flat index 1") for gap in gaps),
        (np.ma.array(IDS, mask=[0, 1, 0]), "masked"),
        ([np.ma.array(IDS, mask=[0, 1, 0])], "masked"),
        (pd.DataFrame(mixed), "one integer type"),
        (pl.DataFrame(mixed), "one integer type"),
        (pl.Series(IDS, dtype=pl.Int128), "128"),
        (pd.Series([1.0, 2.0]), "integers, not float64"),
        (pl.Series([[1], [2, 3]]), "inhomogeneous"),
        (set(IDS), "not a set"),
        (scipy.sparse.csr_array(np.eye(2)), "type csr_array"),
        (jax.random.key(0), "key_data|type PRNGKeyArray"),  # old JAX gives no advice
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            client.get_rows("items", given)


def test_what_a_mask_hides_never_reaches_the_job(client):
    masked = np.ma.masked_equal([1.0, -999.0], -999)
    for call in (
        lambda: client.send_grads({"w": masked}),
        lambda: client.set_params({"w": masked}),
        lambda: client.set_rows("items", 1, masked),
        lambda: client.get_params(out={"w": masked}),
    ):
        with pytest.raises(InvalidArgumentError, match="masked values"):
            call()
    assert client.get_params()["w"].tolist() == [0, 0]
