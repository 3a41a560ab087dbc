"""The examples that use no framework, against themselves in one process."""

import pytest
import torch
from torch.testing import assert_close

from tests.trainer_client.torch.frameworks.runs import run_alone

pytestmark = pytest.mark.extended

IN_ORDER = (", shuffle=True", "")
NOISE_OF_SAMPLE = ("torch.randn(len(real), NOISE)", "real[:, 18:34] - 0.5")


@pytest.mark.parametrize(
    ("name", "batch", "limit", "changes"),
    [("plain_loop.py", 16, 0.5, [IN_ORDER]), ("gan.py", 32, 0.2, [IN_ORDER, NOISE_OF_SAMPLE])],
    ids=["plain loop", "gan"],
)
def test_two_trainers_follow_one_process_across_a_resume(
    name, batch, limit, changes, example, run_trainers, tmp_path
):
    def weights(folder):
        return torch.load(folder / "epoch-2.pt")[0]

    def alone(folder, *more):
        doubled = f"batch_size={batch}", f"batch_size={2 * batch}"
        script = example(name, *changes, doubled, *more, plain=True)
        run_alone(script, "--epochs=2", "--output", tmp_path / folder)
        return weights(tmp_path / folder)

    clip = f"nn.utils.clip_grad_norm_(optimizer.param_groups[0]['params'], {limit})"
    expected = alone("clipped", ("optimizer.step()", f"{clip}; optimizer.step()"))
    with pytest.raises(AssertionError):
        assert_close(alone("unclipped"), expected, rtol=0, atol=1e-3)

    command = example(name, *changes), "--epochs=2", "--output", tmp_path
    output = run_trainers(*command)
    assert output.count("epoch 2:") == 1 and "Warning" not in output
    assert_close(whole := weights(tmp_path), expected, rtol=0, atol=1e-4)
    (tmp_path / "epoch-2.pt").unlink()
    run_trainers(*command, "--resume=1")
    assert_close(weights(tmp_path), whole, rtol=0, atol=0)
