"""Models with tensors that are scripted, expanded, resized, renamed or added late."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor

from pserver_optimizers import Adam
from tests.support.harness import join
from tests.trainer_client.torch.loops import assert_same, mlp, train, unwrapped
from trainer_client import PServerWarning, StateError
from trainer_client.torch import pull

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")


def unusual(seed=0):
    model = mlp(seed)
    model[0], model[2] = torch.jit.script(model[0]), checkpoint_wrapper(model[2])
    model.register_buffer("positions", (torch.arange(4) + seed).expand(3, 4))
    return model


def test_scripted_wrapped_and_expanded_tensors(wrap, cluster, connect, tmp_path):
    def run(wrap):
        model = unusual()
        return train(model, wrap(model, optim.Adam(model.parameters(), lr=0.05)), range(5))

    model, pulled, reader = run(wrap), unusual(1), connect(cluster)
    assert_same(model, run(unwrapped))
    pull(pulled, reader)
    assert_same(pulled, model, 0)
    reader.save_model(tmp_path / "model")
    assert_same(load_file(tmp_path / "model"), model, 0)


def test_a_job_and_a_file_may_have_the_checkpoint_wrapper_in_their_names(
    wrap, cluster, start_cluster, connect, tmp_path
):
    """Release 0.1.0 wrote such names."""

    def build(seed):
        return checkpoint_wrapper(mlp(seed))

    named = mlp().state_dict(prefix="_checkpoint_wrapped_module.")
    join(connect(cluster), named, Adam()).close()
    model, reference = build(1), mlp()
    train(model, wrap(model, optim.Adam(model.parameters())), range(3))
    assert_same(model, train(reference, optim.Adam(reference.parameters()), range(3)))

    save_file(named, tmp_path / "model")
    client = join(connect(start_cluster(1)), mlp(1).state_dict())
    pull(model, client)
    client.load_model(tmp_path / "model")
    pull(model, client)
    assert_same(model, mlp(), 0)


def test_what_the_job_cannot_hold_is_named(wrap, tmp_path):
    class Counting(nn.Identity):
        def get_extra_state(self):
            return 1

    model = mlp()
    model.register_buffer("seen", TwoTensor(torch.zeros(1), torch.zeros(1)))
    with pytest.raises(ValueError, match="seen is a TwoTensor"):
        wrap(model, optim.SGD(model.parameters()))
    model.seen = torch.zeros(1)
    model.register_buffer("empty", torch.zeros(0, 2))
    optimizer = wrap(model, optim.SGD(model.parameters()))
    model.append(Counting())
    with pytest.warns(PServerWarning, match="extra_state of 3"):
        pull(model, optimizer.client)
    del model[3]
    model[2] = nn.Linear(16, 3)
    with pytest.warns(PServerWarning, match=r"does not hold 2\.weight, 2\.bias"):
        optimizer.client.save_model(tmp_path / "model")
    model.seen.resize_(5)
    with pytest.raises(StateError, match=r"seen has changed its shape from \(1,\) to \(5,\)"):
        optimizer.step()
