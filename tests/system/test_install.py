"""The package as users get it: installed elsewhere, and run beside their own files."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.harness import ROOT


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+file://{ROOT}"


@pytest.mark.extended
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_examples_train_beside_a_users_own_modules(tmp_path, source):
    home, project = tmp_path / "venv", tmp_path / "project"
    venv.create(home)
    python = home / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path))
    # Dependencies are borrowed. A folder named in a .pth file has its own .pth files ignored, so
    # this does not bring in the editable checkout.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    project.mkdir()
    for example in "digits.py", "plain_loop.py":  # the second has the README's three lines
        shutil.copy(ROOT / "examples" / example, project)
    for name in ("optimizers.py", "proto.py"):
        (project / name).write_text("raise SystemExit('the wrong module was imported')")
    where = "import pserver_proto as a, pserver_optimizers as b; print(a.__file__, b.__file__)"
    assert run(python, "-c", where, cwd=project).count(str(home)) == 2
    launch = home / "bin/pserver", "run", "--shards=2", "--trainers=2"
    assert "final held-out accuracy 9" in run(*launch, "digits.py", "--steps=300", cwd=project)
    output = run(*launch, "plain_loop.py", "--output=saved", cwd=project)
    assert float(output.partition("epoch 4: held-out accuracy")[2].partition("%")[0]) > 85


def test_the_client_loads_nothing_heavy_and_the_daemon_no_client():
    for module, unwanted in [
        ("trainer_client", {"pserver", "numba", "cupy", "pyopencl", "torch", "jax"}),
        ("pserver.daemon", {"trainer_client", "torch", "jax"}),
    ]:
        listing = f"import sys, {module}; print(*sys.modules)"
        assert not unwanted & set(run(sys.executable, "-c", listing, cwd=ROOT).split())
