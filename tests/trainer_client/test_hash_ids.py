import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from trainer_client import hash_ids

WORDS = ["", "abc", "Amélie", "東京"]


def test_ids_are_xxh3_of_the_utf8():
    # xxHash's published values for no bytes and for "abc"
    assert hash_ids(WORDS[:2]).view(np.uint64).tolist() == [0x2D06800538D394C2, 0x78AF5F94892F3950]
    assert hash_ids(WORDS).dtype == np.int64
    assert len({*hash_ids(["a", "a\0", "A", " a"]).tolist()}) == 4


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        np.array,
        pd.Series,
        pd.Categorical,
        pl.Series,
        pa.array,
        lambda words: pd.Series(words, dtype="string"),
        lambda words: pl.Series(words, dtype=pl.Categorical),
        lambda words: pa.chunked_array([words[:1], words[1:]]),
        lambda words: pa.array(words).dictionary_encode(),
        lambda words: [word.encode() for word in words],
        lambda words: np.array([word.encode() for word in words]),
        lambda words: dict.fromkeys(words).keys(),
    ],
)
def test_every_form_gives_the_same_ids(form):
    assert hash_ids(form(WORDS)).tolist() == [int(hash_ids(word)) for word in WORDS]


def test_the_shape_is_kept():
    assert hash_ids([WORDS[:2], WORDS[2:]]).tolist() == hash_ids(WORDS).reshape(2, 2).tolist()
    assert hash_ids(pd.DataFrame({"a": WORDS, "b": WORDS})).shape == (4, 2)
    assert hash_ids([]).shape == (0,) and hash_ids("abc").shape == ()


@pytest.mark.parametrize(
    "form", [list, pd.Series, pl.Series, pa.array, lambda v: pd.Series(v, dtype="string")]
)
def test_a_null_is_named(form):
    with pytest.raises(ValueError, match=r"missing value \(null.* at flat index 1"):
        hash_ids(form(["a", None, "b"]))


@pytest.mark.parametrize(
    "values, message",
    [
        (["a", 7], "not the int 7 at flat index 1"),
        (["a", float("nan")], "missing value"),
        ([["a"], ["b", "c"]], "not the list"),
        (["\ud800"], "not valid Unicode"),
        (np.ma.array(["a", "b"], mask=[0, 1]), "masked"),
    ],
)
def test_anything_else_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        hash_ids(values)
