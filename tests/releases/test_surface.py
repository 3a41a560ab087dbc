"""A program written against a release keeps working. Never regenerate tests/fixtures."""

import pickle

import numpy as np
import pytest
import torch

from pserver_optimizers import Adam, CosineDecay
from tests.releases import surface
from tests.support.harness import ROOT
from trainer_client import TLS, Params, Rows
from trainer_client.torch import DistributedOptimizer

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("listing", sorted(FIXTURES.glob("release-*/surface.txt")), ids=str)
def test_no_public_name_argument_default_flag_or_field_goes_or_changes(listing):
    released = set(listing.read_text().splitlines())
    assert len(released) > 1000
    assert sorted(released - set(surface.facts())) == []


def test_a_model_pickled_by_the_first_release_loads_and_trains(start_cluster, connect):
    model = torch.load(FIXTURES / "release-1/model.pt", weights_only=False)
    ps = connect(start_cluster())
    optimizer = DistributedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.5), client=ps)
    ids = torch.tensor([[7, 3]])  # 3 is the padding
    output = model["head"](model["ids"](ids)).sum() + model["tags"](ids).sum()
    assert output == 0  # the tables were pickled with init_std=0
    output.backward()
    optimizer.step()
    np.testing.assert_array_equal(ps.get_rows("items", [7, 3]), [[-0.5, -1], [0, 0]])
    np.testing.assert_array_equal(ps.get_rows("tags", [7, 3]), np.full((2, 2), -2))  # its own rule


def test_values_pickled_by_the_first_release_load():
    params, rows, tls, rule = pickle.loads((FIXTURES / "release-1/values.pickle").read_bytes())
    assert (type(params), params, params.version) == (Params, {"w": [1.0]}, 5)
    assert (type(rows), rows) == (Rows, ([1], [[2.0]]))
    assert tls == TLS(ca="ca.pem")
    assert rule == Adam(lr=0.5, schedule=CosineDecay(10))
