"""A checkpoint of each format must open, whole, for good. Never regenerate tests/fixtures."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

from tests.support.harness import ROOT, reference_adam
from tests.support.tables import rows_of
from trainer_client import Rows

# Each was written by 2 shards in sync mode, after 3 pushes of GRADS.
GRADS = {
    "layer/weight": np.array([[1, -2, 3], [0.5, 0, -1]], np.float32),
    "half": np.array([1, 2], ml_dtypes.bfloat16),
    "count": np.int64(7),
    "items": Rows([5, -(2**63)], np.array([[1, 2], [4, -8]], np.float32)),
}
# Format 2 also has these, in the first files of its chains. Later ones delete the first three rows.
FIXED, ROWS = np.arange(20_000, dtype=np.int32), np.arange(100, 3100)


@pytest.mark.parametrize(
    ("format", "shards"),
    [(1, 2), (2, 3), *(pytest.param(*c, marks=pytest.mark.extended) for c in [(1, 3), (2, 2)])],
)
def test_each_format_opens_whole(start_cluster, connect, tmp_path, format, shards):
    shutil.copytree(ROOT / f"tests/fixtures/format-{format}", tmp_path, dirs_exist_ok=True)
    ps = connect(start_cluster(shards, checkpoint_dir=tmp_path))
    assert not ps.begin_init_params(mode="sync")
    params = ps.step(GRADS)
    assert (params.version, params["count"], params["mask"].tolist()) == (4, 28, [True, False])
    weight = {"layer/weight": GRADS["layer/weight"]}  # Adam(lr=0.1), from zeros
    expected = reference_adam({"layer/weight": np.zeros((2, 3))}, [weight] * 4, lr=0.1)
    assert np.allclose(params["layer/weight"], expected["layer/weight"], atol=1e-6)
    # SGD(lr=1, momentum=0.5, schedule=StepDecay(size=2, gamma=0.5)), from zeros
    travelled = 1 + 1.5 + 0.5 * (1.75 + 1.875)
    assert ps.get_state("half")["half"]["master"].tolist() == [-travelled, -2 * travelled]
    # Adagrad(lr=1) from zeros, admitted at the second push
    moved = -sum(n**-0.5 for n in (1, 2, 3)) * np.array([[1, 1], [1, -1]])
    assert np.allclose(ps.get_rows("items", GRADS["items"].ids), moved, atol=1e-6)
    if format > 1:
        rows = rows_of(ps, "items")
        assert {id_: rows[id_] for id_ in rows.keys() - {5, -(2**63)}} == {i: i for i in ROWS[3:]}
        assert (params["fixed"] == FIXED).all() and [*ps.tasks("files", 3)] == [1, 2]
        with pytest.raises(KeyError, match="was dropped"):
            ps.get_rows("gone", [1])


def test_the_fixture_of_format_2_is_as_its_documentation_says():
    """With no code of pserver's."""
    (folder,) = (ROOT / "tests/fixtures/format-2").iterdir()
    rows, lengths = {}, []
    for entry in json.loads((folder / "manifest.json").read_text())["checkpoint"]["shards"]:
        for record in entry["dense"] + entry["rows"]:
            data = (folder / record["name"]).read_bytes()
            start = 8 + int.from_bytes(data[:8], "little")
            hashed, header = xxhash.xxh3_128(data[:start]), json.loads(data[8:start])
            for first, end in (v["data_offsets"] for k, v in header.items() if k != "__metadata__"):
                if end > first:
                    hashed.update(xxhash.xxh3_128_digest(data[start + first : start + end]))
            assert (len(data), hashed.hexdigest()) == (record["bytes"], record["xxh3"])
        (table,) = entry["tables"]
        for position, record in enumerate(entry["rows"][table["first"] :]):
            tensors = load_file(folder / record["name"])
            for id_ in tensors["rows/removed/items"].tolist() if position else ():
                rows.pop(id_, None)
            rows.update(zip(tensors["rows/ids/items"], tensors["rows/values/items"], strict=True))
        lengths += [len(entry["dense"]), len(entry["rows"])]
    assert sorted(rows) == [-(2**63), 5, *ROWS[3:]] and rows[200][0].tolist() == [200, -200]
    assert max(lengths[::2]) > 1 < min(lengths[1::2])
