"""Choosing a device, filling it, and all that can be checked of CUDA without a GPU."""

import dataclasses
import gc
import itertools
import logging
import sys

import numpy as np
import pytest

from pserver.flags import Settings
from pserver_optimizers import Adam, Sum, c_source, devices
from pserver_optimizers.accelerator import CHUNK_BYTES
from pserver_optimizers.cpu import HOST
from pserver_optimizers.devices import open_device
from pserver_optimizers.dtypes import FLOAT32, FLOAT64, WORKING
from pserver_optimizers.weights import Weights
from pserver_proto.model.placement import SLAB_BYTES
from tests.optimizers.table import CASES
from tests.support.systems import linux_only
from tests.support.tools import require_opencl


def every_program():
    """For each combination of each rule's switches, also those that the table leaves out."""
    for optimizer in {type(case.optimizer): case.optimizer for case in CASES.values()}.values():
        switches = {
            name: ("l2", "l1") if isinstance(value, str) else (False, True)
            for name, value in dataclasses.asdict(optimizer).items()
            if isinstance(value, bool | str)
        }
        for values in itertools.product(*switches.values()):
            settings = dict(zip(switches, values, strict=True))
            settings |= {"momentum": 0.9, "dampening": 0} if "nesterov" in settings else {}
            yield from dataclasses.replace(optimizer, **settings).programs


@pytest.mark.mostly_extended
@linux_only("NVRTC")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_every_kernel(architecture):
    from cupy_backends.cuda.libs import nvrtc

    from pserver_optimizers.cuda import OPTIONS

    kernels = dict.fromkeys(
        c_source.kernel_source(program, dtype, c_source.CUDA)
        for program in every_program()
        for dtype in WORKING
    )
    # One unit, since NVRTC takes longer to start than to compile a kernel.
    source = "".join(
        kernel.replace(c_source.KERNEL_NAME, f"kernel_{n}_") for n, kernel in enumerate(kernels)
    )
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", *OPTIONS])
    finally:
        log = nvrtc.getProgramLog(program)
        assert "error" not in log and "warning" not in log, log
    binary = nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)
    assert len(kernels) > 100
    assert all(f"kernel_{n}_".encode() in binary for n in range(len(kernels)))


@linux_only("CuPy")
def test_the_real_cupy_has_what_the_fake_has():
    import cupy

    cuda = cupy.cuda
    for function, start in [
        (cuda.MemoryPointer.copy_from_host_async, "(self, mem, size_t size, stream=None)"),
        (cuda.MemoryPointer.copy_to_host_async, "(self, mem, size_t size, stream=None)"),
        (cuda.alloc_pinned_memory, "(size_t size)"),
        (cuda.runtime.getDeviceProperties, "(int device)"),
        (cuda.Device.use, "(self)"),
        (cuda.Device.synchronize, "(self)"),
        (cuda.Stream.synchronize, "(self)"),
        (cupy.RawKernel.compile, "(self"),
        (cupy.RawKernel.__call__, "(self, grid, block, args"),
    ]:
        assert start in function.__doc__
    assert issubclass(cuda.memory.OutOfMemoryError, MemoryError)
    assert hasattr(cuda.MemoryPointer, "__add__") and hasattr(cuda.PinnedMemoryPointer, "ptr")
    assert cupy.RawKernel("", "name", options=("--fmad=false",)).options == ("--fmad=false",)


def test_the_fake_punishes_what_hardware_would(cuda_on_fake):
    device, cupy = cuda_on_fake()
    kernel, queue = device._kernel(Sum().program, FLOAT32), device._pipes[0].queues[0]
    small = cupy.empty(4, np.uint8)
    memories, scalars = [small, queue.gradient], [*np.int32([0, 1, 0, 1]), *np.float32([1, 9])]
    with pytest.raises(AssertionError, match="float c1 got 1"):
        queue.run(kernel, memories, [*scalars[:-1], 1.0], 1)
    with pytest.raises(AssertionError, match="int start got 0"):
        queue.run(kernel, memories, [0, *scalars[1:]], 1)
    with pytest.raises(AssertionError, match="leaves its allocation"):
        queue.upload(small, 0, 8)
    cupy.cuda.Device(0).use()
    with pytest.raises(AssertionError, match="wrong current device"), queue._stream:
        kernel((1,), (1,), (*memories, *scalars))


def test_cuda_returns_while_several_streams_are_at_work(cuda_on_fake):
    device, cupy = cuda_on_fake()
    size = 2 * CHUNK_BYTES // 4
    slabs = [Weights(device, FLOAT32, Sum(), size) for _ in range(2)]
    for weights in slabs:
        weights.update(0, np.ones(size, FLOAT32), 1, Sum(), 0)
    assert sum(len(stream.pending) == 3 for stream in cupy.streams) == 4  # up, run, and down


def test_a_slab_crosses_the_bus_once_each_way_with_one_wait(cuda_on_fake):
    device, cupy = cuda_on_fake()
    gradient = np.ones(SLAB_BYTES // 4, FLOAT32)
    weights = Weights(device, FLOAT32, Sum(), len(gradient))
    for count in range(2):
        cupy.counts.clear()
        weights.update(0, gradient, 1, Sum(), count, echo=True)
    assert (gradient == 2).all() and cupy.counts == {"copies": 2, "waits": 1}


def test_a_full_cuda_device_refuses_and_goes_on(cuda_on_fake):
    device, cupy = cuda_on_fake(capacity=32 << 20)
    held = device.reserve(cupy.free - 100)
    with pytest.raises(MemoryError):
        device.reserve(101)
    with pytest.raises(MemoryError):
        Weights(device, FLOAT32, Adam(), 10)
    del held
    gc.collect()
    gradient = np.ones(10, FLOAT32)
    Weights(device, FLOAT32, Adam(), 10).update(0, gradient, 1, Adam(), 0, echo=True)
    np.testing.assert_allclose(gradient, -1e-3, rtol=1e-5)


def test_opencl_keeps_account_of_its_memory():
    require_opencl()
    device = open_device("opencl")
    gc.collect()
    free = device._free
    held = device.reserve(free - 100)
    with pytest.raises(MemoryError):
        Weights(device, FLOAT32, Adam(), 10)
    del held
    gc.collect()
    assert device._free == free


def test_float64_stays_on_the_host_if_the_device_lacks_it(open_once, monkeypatch):
    device = open_once("opencl")
    monkeypatch.setattr(device, "computes_in", lambda dtype: dtype == FLOAT32)
    assert Weights(device, FLOAT64, Adam(), 1)._device is HOST
    assert Weights(device, FLOAT32, Adam(), 1)._device is device


@pytest.mark.parametrize("name", ["gpu", "", "cuda:", "cuda:-1", "cuda:x", "cpu:0"])
def test_an_unknown_device(name):
    with pytest.raises(ValueError, match="must be auto, cpu, cuda, cuda:N or opencl"):
        open_device(name)


@pytest.mark.parametrize(
    ("name", "library", "extra"), [("cuda", "cupy", "cuda12"), ("opencl", "pyopencl", "opencl")]
)
def test_a_missing_library_says_what_to_install(monkeypatch, name, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"pserver_optimizers.{name}", raising=False)
    with pytest.raises(ValueError, match=rf"{library} is not installed.*pserver\[{extra}\]"):
        open_device(name)


def test_a_missing_gpu_says_what_it_needs():
    with pytest.raises(ValueError, match=r"device cuda:99 cannot be used: .+ NVIDIA GPU"):
        open_device("cuda:99")


@pytest.mark.parametrize(("ratio", "chosen"), [(0.5, "cuda:1 (Fake)"), (0.9, "cpu"), (2, "cpu")])
def test_auto_takes_a_gpu_only_if_it_is_faster(monkeypatch, caplog, open_once, ratio, chosen):
    def seconds(device, measure=devices._step_seconds):
        assert measure(device) > 0
        return 0.01 if device is HOST else 0.01 * ratio

    monkeypatch.setattr(devices, "_first_cuda", lambda: open_once("fake-cuda"))
    monkeypatch.setattr(devices, "_step_seconds", seconds)
    monkeypatch.setattr(devices, "_SLABS", 1)
    with caplog.at_level(logging.INFO):
        assert open_device("auto").name == chosen
    assert f"chose {chosen} (a step takes {10 * ratio:.1f} ms on cuda:1" in caplog.text


def test_auto_takes_the_cpu_if_the_timing_fails(monkeypatch, open_once):
    monkeypatch.setattr(devices, "_first_cuda", lambda: open_once("fake-cuda"))
    monkeypatch.setattr(devices, "_step_seconds", lambda device: 1 / 0)
    assert open_device("auto") is HOST


def test_copies_of_a_shard_never_choose_by_timing(tmp_path):
    def opened(**flags):
        return Settings(checkpoint_dir=tmp_path, **flags).device_to_open

    assert [opened(), opened(backups=1), opened(backups=1, device="cuda")] == [
        "auto",
        "cpu",
        "cuda",
    ]


def test_auto_passes_over_a_broken_gpu_and_over_pocl(monkeypatch, caplog, cuda_on_fake):
    require_opencl()
    broken, cupy = cuda_on_fake()
    monkeypatch.setattr(cupy, "RawKernel", lambda *_, **__: open("/missing/libnvrtc.so"))  # noqa: SIM115
    monkeypatch.setattr(devices, "_first_cuda", lambda: broken)
    monkeypatch.setattr("pserver_optimizers.opencl._is_gpu", lambda device: False)
    with caplog.at_level(logging.INFO):
        assert open_device("auto") is HOST
    assert "chose cpu (no CUDA: " in caplog.text and "libnvrtc.so" in caplog.text
    assert "no OpenCL driver shows a GPU" in caplog.text
