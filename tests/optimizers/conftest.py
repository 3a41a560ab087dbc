import functools
import importlib.util
import sys

import pytest

from pserver_optimizers.devices import open_device
from tests.optimizers.fake_cupy import FakeCupy
from tests.optimizers.gpu import require_gpu
from tests.support.tools import require, require_opencl


@pytest.fixture(scope="session")
def cuda_on_fake(tmp_path_factory):
    """cuda_on_fake(**options): the real CUDA device on a new FakeCupy, and that FakeCupy."""

    def build(**options):
        require("g++")
        cupy = FakeCupy(tmp_path_factory.mktemp("kernels"), **options)
        spec = importlib.util.find_spec("pserver_optimizers.cuda")
        module = importlib.util.module_from_spec(spec)  # a copy, so the real CuPy stays usable
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cupy", cupy)
            spec.loader.exec_module(module)
        return module.Cuda(1), cupy  # not the device that a new thread starts on

    return build


@pytest.fixture(scope="session")
def open_once(cuda_on_fake):
    @functools.cache
    def open_once(name):
        if name == "fake-cuda":
            return cuda_on_fake()[0]
        if name == "cuda":
            require_gpu()
        if name == "opencl":
            require_opencl()
        return open_device(name)

    return open_once


@pytest.fixture(params=["cpu", "opencl", "fake-cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, open_once):
    return open_once(request.param)
