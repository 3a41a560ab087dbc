"""Arrays of other libraries, as input and as `out`.

Without a GPU, a small C library stands in for NVIDIA's driver. Its addresses cannot be read from
the host, and it refuses copies that are out of bounds, unsynchronised or in the wrong context.
"""

import ctypes
import gc
import subprocess
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from pserver_optimizers import SGD
from pserver_proto.model.tensors import BFLOAT16, DTYPES
from tests.support.harness import Cluster, join
from tests.support.tools import require
from trainer_client import Client, PServerError
from trainer_client.arrays import cuda_driver
from trainer_client.arrays.conversion import as_array

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)

DRIVER = """
#include <string.h>
typedef unsigned long long address;
static const address BASE = 1ull << 62;
char memory[4096];
int depth, retained, busy;
static int refuses(address at, size_t n) { return !depth || busy || at - BASE + n > sizeof memory; }
int cuPointerGetAttribute(int *out, int what, address at) {
  *out = 1;
  return what != 9 || at - BASE >= sizeof memory;
}
int cuDeviceGet(int *device, int ordinal) { *device = 10 + ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
  *context = memory, ++retained;
  return device != 11;
}
int cuDevicePrimaryCtxRelease_v2(int device) { --retained; return device != 11; }
int cuCtxPushCurrent_v2(void *context) { busy = ++depth; return context != memory; }
int cuCtxPopCurrent_v2(void **context) { --depth; return busy; }
int cuCtxSynchronize(void) { busy = 0; return !depth; }
int cuMemcpyDtoH_v2(void *host, address at, size_t n) {
  return refuses(at, n) || !memcpy(host, memory + (at - BASE), n);
}
int cuMemcpyHtoD_v2(address at, void *host, size_t n) {
  if (refuses(at, n)) return 1;
  busy = 1;
  return !memcpy(memory + (at - BASE), host, n);
}
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_INVALID_VALUE"; return 0; }
"""


class OnlyDLPack:
    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OldDLPack:
    """From before DLPack 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class OnGpu:
    """Describes a view of the stand-in's memory."""

    def __init__(self, view, memory, **interface):
        self.dtype = view.dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": ((1 << 62) + view.ctypes.data - memory.ctypes.data, False),
            "shape": view.shape,
            "strides": None if view.flags.c_contiguous else view.strides,
            "typestr": view.dtype.str,
        } | interface


class OnGpuByDLPack:
    def __init__(self, view, memory):
        self._view, self._shift = view, (1 << 62) - memory.ctypes.data

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self):
        capsule = self._view.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(address).value += self._shift
        ctypes.c_int32.from_address(address + 8).value = 2
        return capsule


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    require("g++")
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(
        ["g++", "-xc", "-", "-shared", "-fPIC", "-o", path], input=DRIVER, text=True, check=True
    )
    return ctypes.CDLL(str(path))


@pytest.fixture
def gpu_memory(driver, monkeypatch):
    monkeypatch.setattr(cuda_driver, "_driver", lambda: driver)
    memory = np.ctypeslib.as_array((ctypes.c_float * 1024).in_dll(driver, "memory"))
    memory[:] = -7
    yield memory
    assert [ctypes.c_int.in_dll(driver, name).value for name in ("depth", "retained")] == [0, 0]


@pytest.fixture(scope="module")
def shared_client():
    with Cluster(1, device="cpu") as cluster, Client(cluster.address, timeout=60) as client:
        half = torch.zeros(2, 3, dtype=torch.bfloat16)
        params = {
            "w": torch.zeros(2, 3),
            "half": half,
            "scalar": jnp.zeros(()),
            "none": torch.zeros(0, 2),
        }
        yield join(client, params, SGD(1))


@pytest.fixture
def ps(shared_client):
    shared_client.set_params({"w": VALUES, "half": VALUES, "scalar": 5.0})
    return shared_client


HOST_ARRAYS = {
    "torch": torch.tensor,
    "torch-parameter": lambda array: torch.nn.Parameter(torch.tensor(array)),
    "torch-transposed": lambda array: torch.tensor(array.T.copy()).T,
    "torch-float64": lambda array: torch.tensor(array).double(),
    "dlpack": lambda array: OnlyDLPack(array.copy()),
    "dlpack-reversed": lambda array: OnlyDLPack(array[::-1].copy()[::-1]),
    "old-dlpack": lambda array: OldDLPack(array.copy()),
}


@pytest.mark.parametrize("make", HOST_ARRAYS.values(), ids=HOST_ARRAYS)
def test_host_arrays_in_and_out(ps, make):
    out = make(np.zeros_like(VALUES))
    assert ps.step({"w": make(3 * VALUES)}, out={"w": out})["w"] is out
    written = out.detach().numpy() if torch.is_tensor(out) else np.from_dlpack(out)
    assert written.tolist() == ps.get_params()["w"].tolist() == (-2 * VALUES).tolist()


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_every_type_is_read_without_a_copy(dtype):
    tensor = torch.tensor([[0, 1], [1, 1]]).to(getattr(torch, dtype.name))[:, 1]
    array = as_array(OnlyDLPack(tensor), "it")
    assert (array.dtype, array.ctypes.data, array.tolist()) == (dtype, tensor.data_ptr(), [1, 1])


def test_bfloat16_scalars_and_empty_arrays(ps):
    out = {
        "half": torch.zeros(2, 3).bfloat16(),
        "scalar": torch.zeros(()),
        "none": torch.zeros(0, 2),
    }
    ps.step({name: torch.ones_like(array) for name, array in out.items()}, out=out)
    ps.step({"half": jnp.ones((2, 3), jnp.bfloat16), "scalar": jnp.ones(())}, out=out)
    assert (out["half"].tolist(), out["scalar"].item()) == ((VALUES - 2).tolist(), 3)


def test_an_export_lives_as_long_as_its_view_and_no_longer():
    source = VALUES.copy()
    alive, view = weakref.ref(source), as_array(OldDLPack(source), "it")
    del source
    gc.collect()
    assert alive() is not None and view.tolist() == VALUES.tolist()
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda: jnp.zeros((2, 3)), "read-only"),
        (lambda: OnlyDLPack(np.frombuffer(bytes(24), np.float32).reshape(2, 3)), "read-?only"),
        (lambda: torch.zeros(3).expand(2, 3), "broadcast"),
        (lambda: torch.zeros(3, 2), "shape"),
        (lambda: torch.zeros(2, 3, dtype=torch.int32), "cannot hold"),
        (lambda: torch.zeros(2, 3).to_sparse(), "cannot be written"),
        (lambda: torch.zeros(2, 3, device="meta"), "cannot be written"),
        (lambda: [[0] * 3] * 2, "must be an array"),
    ],
)
def test_a_bad_out_is_refused_before_the_push(ps, out, message):
    with pytest.raises(ValueError, match=message) as error:
        ps.step({"w": VALUES}, out={"w": out()})
    assert isinstance(error.value, PServerError)
    assert ps.get_params()["w"].tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda: torch.zeros(2, 3, dtype=torch.complex64), "real numbers"),
        (lambda: torch.zeros(2, 3, dtype=torch.float8_e4m3fn), "float8.* not supported"),
        (lambda: torch.zeros(2, 3).to_sparse(), "not an array"),
        (lambda: torch.zeros(2, 3, device="meta"), "not an array"),
        (lambda: torch.full((2, 3), torch.nan, dtype=torch.bfloat16), "NaN"),
    ],
)
def test_a_bad_gradient_is_refused(ps, gradient, message):
    with pytest.raises(PServerError, match=message):
        ps.send_grads({"w": gradient()})


def test_a_lazily_negated_tensor_keeps_its_sign(ps):
    negated = torch.complex(torch.zeros(2, 3), torch.tensor(VALUES)).conj().imag
    assert negated.is_neg()
    assert ps.step({"w": negated})["w"].tolist() == (2 * VALUES).tolist()
    with pytest.raises(PServerError, match="cannot be written"):
        ps.get_params(out={"w": negated})


def test_an_out_that_is_the_gradient_is_refused(ps):
    tensor = torch.ones(2, 3)
    with pytest.raises(ValueError, match="overlaps"):
        ps.step({"w": tensor}, out={"w": tensor})


GPU_VIEWS = {
    "contiguous": lambda memory: memory[-6:].reshape(2, 3),
    "transposed": lambda memory: memory[:6].reshape(3, 2).T,
    "with-gaps": lambda memory: memory[1:19].reshape(2, 9)[:, ::3],
    "reversed": lambda memory: memory[:6].reshape(2, 3)[::-1, ::-1],
    "float64": lambda memory: memory[:12].view(np.float64).reshape(2, 3),
}


@pytest.mark.parametrize("kind", [OnGpu, OnGpuByDLPack])
@pytest.mark.parametrize("view_of", GPU_VIEWS.values(), ids=GPU_VIEWS)
def test_gpu_arrays_in_and_out(ps, gpu_memory, view_of, kind):
    view, expected = view_of(gpu_memory), gpu_memory.copy()
    view[:] = 3 * VALUES
    ps.send_grads({"w": kind(view, gpu_memory)})
    ps.get_params(["w"], out={"w": kind(view, gpu_memory)})
    view_of(expected)[:] = VALUES - 3 * VALUES
    assert gpu_memory.tobytes() == expected.tobytes()


def test_gpu_arrays_that_interleave_or_hold_bfloat16_or_nothing(ps, gpu_memory):
    views = {
        "w": gpu_memory[:12:2].reshape(2, 3),
        "scalar": gpu_memory[1:2].reshape(()),
        "half": gpu_memory[20:23].view(BFLOAT16).reshape(2, 3),
        "none": gpu_memory[:0].reshape(0, 2),
    }
    ps.get_params(out={name: OnGpu(view, gpu_memory) for name, view in views.items()})
    assert views["w"].tolist() == views["half"].tolist() == VALUES.tolist()
    assert views["scalar"] == 5


def test_gpu_errors_are_named(ps, gpu_memory):
    view = gpu_memory[:6].reshape(2, 3)
    with pytest.raises(ValueError, match="read-only"):
        ps.get_params(out={"w": OnGpu(view, gpu_memory, data=(1 << 62, True))})
    with pytest.raises(ValueError, match="has a mask"):
        ps.send_grads({"w": OnGpu(view, gpu_memory, mask=view)})
    with pytest.raises(PServerError, match="cuMemcpyDtoH_v2 failed with CUDA_ERROR_INVALID_VALUE"):
        ps.send_grads({"w": OnGpu(view, gpu_memory, data=((1 << 62) + 4090, False))})
