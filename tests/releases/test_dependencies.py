"""Part of the suite, on the oldest versions that pyproject.toml allows and on Python 3.13.

Python and PyTorch come from conda-forge, which has CPU builds of old releases. Its Pythons lack
os.memfd_create, so these runs also go without shared memory. The environments stay in .tools/.
"""

import os
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import conda
from tests.support.harness import ROOT
from tests.support.tools import TOOLS, missing

pytestmark = [pytest.mark.extended, pytest.mark.timeout(2400)]

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
EXTRAS = ("cuda12", "demo", "jax", "opencl", "spark", "torch")  # cuda13 excludes cuda12
TEST_TOOLS = (
    *("editables", "hatchling", "hypothesis", "nvidia-cuda-nvrtc-cu12", "pandas", "polars"),
    *("psutil", "pyarrow", "pytest", "pytest-timeout", "safetensors"),
)
# Few, but between them they reach every dependency.
TESTS = (
    "optimizers/test_devices.py::test_the_real_cupy_has_what_the_fake_has",
    "optimizers/test_rows.py::test_rows_match_torch_with_sparse_gradients",
    "optimizers/test_weights.py::test_half_types_convert_as_numpy_does",
    "proto/machine/test_copying.py",
    "proto/test_parsing.py::test_secrets_and_certificates_as_windows_saves_them",
    "proto/wire/test_messages.py",
    "pserver/launch/test_run.py::test_the_demo_reaches_its_accuracy",
    "pserver/monitoring/test_monitoring.py::test_status_metrics_and_logs_show_who_holds_a_round_up",
    "pserver/spark/test_train.py::test_the_example_trains_the_digits_model",
    "releases/test_checkpoints.py",
    "system/test_security.py::test_mutual_tls",
    "system/test_security.py::test_the_token_guards_every_call_and_lane",
    "system/test_security.py::test_tls_and_a_password_toward_etcd",
    "system/test_stub_client.py",
    "trainer_client/arrays",
    "trainer_client/parallel/test_batches.py",
    "trainer_client/test_jax.py",
    "trainer_client/torch/test_overlap.py::test_tables_beside_dense_weights",
    "trainer_client/torch/test_embeddings.py::test_loss_scaling_and_clipping_cover_rows_and_dense_gradients",
    "trainer_client/torch/test_local_steps.py::test_two_trainers_match_a_replay_in_one_process",
    "trainer_client/torch/test_replicas.py",
    "trainer_client/torch/test_resuming.py::test_from_plain_torch_to_the_server_and_back",
    "trainer_client/torch/test_same_as_local.py",
)


def floors():
    """The oldest version that is declared of each dependency, by name."""
    lines = PYPROJECT["build-system"]["requires"] + PROJECT["dependencies"]
    lines += [line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    return {
        requirement.name: next(s.version for s in requirement.specifier if s.operator == ">=")
        for requirement in map(Requirement, lines)
    }


def oldest():
    versions = floors()
    versions["jaxlib"] = versions["jax"]
    python = PROJECT["requires-python"].removeprefix(">=")
    torch = f"pytorch=={versions.pop('torch')}=cpu_generic*"
    pins = [f"{name}=={version}" for name, version in versions.items()]
    # Of that time. The newest pyarrow needs NumPy 2, and does not declare it.
    return [f"python={python}", torch], [*pins, "pandas<2.2", "pyarrow<15"]


def python_3_13():
    return ["python=3.13", "pytorch=*=cpu_generic*"], []


@pytest.mark.parametrize("versions", [oldest, python_3_13])
def test_the_tests_pass_on(versions):
    if not conda.program():
        missing("other versions of Python and PyTorch need micromamba, mamba or conda")
    from_conda, pins = versions()
    home = TOOLS / versions.__name__
    recipe, wanted = home / "recipe", " ".join(from_conda)
    if not recipe.exists() or recipe.read_text() != wanted:
        shutil.rmtree(home, ignore_errors=True)
        conda.create(home, "pip", *from_conda)
        recipe.write_text(wanted)
    environment = os.environ | {"PATH": f"{home}/bin{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": "", "PYTHONNOUSERSITE": "1"}

    def run(*arguments):
        command = [home / "bin/python", "-m", *arguments]
        assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0

    install = ["pip", "install", "-q", "--no-compile", *pins]
    run(*install, *TEST_TOOLS)
    run(*install, "--no-build-isolation", "-e", f".[{','.join(EXTRAS)}]")  # with that hatchling
    # The empty -m keeps those of TESTS that are marked as extended.
    run("pytest", "-q", "-m", "", "-p", "no:cacheprovider", *(f"tests/{test}" for test in TESTS))
