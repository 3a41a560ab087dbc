"""Moving values in and out of a device, in every type."""

import numpy as np
import pytest

from pserver_optimizers import SGD, Adam, Sum, jit
from pserver_optimizers.accelerator import CHUNK_BYTES
from pserver_optimizers.cpu import HOST, Cpu
from pserver_optimizers.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES
from pserver_optimizers.weights import Weights, add_scaled, prepare
from tests.support.harness import in_threads
from tests.support.systems import linux_only

FLOATS = (*HALVES, FLOAT32, FLOAT64)


def frozen(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def contents(weights, size, dtype=None, state=None):
    out = np.empty(size, dtype or weights.dtype)
    weights.read(0, out, state)
    return out


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("wire", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32, FLOAT64], ids=str)
def test_any_float_type_updates_any_other(device, dtype, wire, echo):
    rng = np.random.default_rng(0)
    first, gradient = rng.standard_normal(77).astype(dtype), rng.standard_normal(70).astype(wire)
    weights = Weights(device, dtype, SGD(0.5), 77)
    weights.write(0, frozen(first))
    given = gradient.copy() if echo else frozen(gradient)
    weights.update(2, given, 0.5, SGD(0.5), 0, echo=echo)

    expected = first.astype(weights.dtype)
    expected[2:72] -= gradient.astype(weights.dtype) / 4
    np.testing.assert_array_equal(contents(weights, 77), expected)
    assert given.tobytes() == (expected[2:72].astype(wire) if echo else gradient).tobytes()


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_several_gradients_are_summed_in_their_order(device, dtype, echo):
    first, *given = np.random.default_rng(0).standard_normal((5, 77)).astype(dtype)
    factors, kept = (0.3, 1.0, 0.7), np.array(given)
    weights = Weights(device, dtype, SGD(0.5), 80)
    weights.write(2, first)
    addends = tuple(zip(factors, given[1:], strict=True))
    weights.update(2, given[0], 0.5, SGD(0.5), 0, echo=echo, addends=addends)

    total = kept[0]
    for factor, addend in zip(factors, kept[1:], strict=True):
        total = total + dtype.type(factor) * addend
    expected = first - total / 4
    np.testing.assert_array_equal(contents(weights, 80), [0, 0, *expected, 0])
    np.testing.assert_array_equal(given[1:], [expected] * 3 if echo else kept[1:])


@pytest.mark.parametrize(
    "addend",
    [
        (1.0, np.ones(3, "f4")),
        (1.0, np.ones(4)),
        (1.0, np.ones(8, "f4")[::2]),
        (1, np.ones(4, "f4")),
    ],
)
def test_an_addend_that_the_kernel_would_misread_is_refused(addend):
    weights = Weights(HOST, FLOAT32, Sum(), 4)
    with pytest.raises(ValueError, match="a sum takes"):
        weights.update(0, np.ones(4, "f4"), 1, Sum(), 0, addends=(addend,))
    assert not contents(weights, 4).any()


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_types_convert_as_numpy_does(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    weights = Weights(HOST, FLOAT32, Sum(), 1 << 20)
    weights.write(0, every)
    np.testing.assert_array_equal(contents(weights, 1 << 16), every.astype(FLOAT32))

    # Each half, the ties between halves, and their neighbours.
    tie = 1 << (12 if half == FLOAT16 else 15)
    offsets = np.uint32([0, 1, tie - 1, tie, tie + 1, 2 * tie - 1])
    values = (every.astype(FLOAT32).view(np.uint32)[:, None] + offsets).view(FLOAT32).ravel()
    weights.write(0, values)
    with np.errstate(all="ignore"):
        expected = values.astype(half).astype(FLOAT32)
        np.testing.assert_array_equal(
            contents(weights, values.size, half).astype(FLOAT32), expected
        )


@pytest.mark.parametrize(
    "older", ["x86-64", "haswell"] if "+avx2" in jit._FEATURES else ["generic"]
)
def test_older_processors_give_the_same_bits(monkeypatch, older):
    def echoes(device):
        rng, results = np.random.default_rng(0), []
        for dtype, optimizer in [(FLOAT32, Adam()), (FLOAT64, Sum())]:
            weights = Weights(device, dtype, optimizer, 37)
            for k, wire in enumerate(FLOATS):
                gradient = rng.standard_normal(37).astype(wire)
                weights.update(0, gradient, 0.3, optimizer, k, echo=True)
                results.append(gradient.tobytes())
        return results

    expected = echoes(HOST)
    monkeypatch.setattr(jit, "_CPU", older)
    monkeypatch.setattr(jit, "_FEATURES", "")
    monkeypatch.setattr(jit, "CONVERTS_FLOAT16", older == "haswell")
    assert echoes(Cpu()) == expected


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_steps_too_small_for_a_half_type_add_up(device, half):
    weights = Weights(device, half, SGD(2**-14), 1)
    weights.write(0, np.ones(1, half))
    for k in range(256):
        weights.update(0, np.ones(1, half), 1, SGD(2**-14), k)
    assert contents(weights, 1, half)[0] == 1 - 2**-6


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_any_span_of_many_chunks(device, dtype):
    rng, size = np.random.default_rng(0), 3 * CHUNK_BYTES // dtype.itemsize + 101
    weights, expected = Weights(device, dtype, Sum(), size), np.zeros(size, dtype)
    for turn, (start, stop) in enumerate(
        [(0, size), (size, size), *rng.integers(size, size=(10, 2))]
    ):
        start, stop = sorted((int(start), int(stop)))
        values = rng.integers(99, size=stop - start).astype(dtype)
        if turn % 3 == 2:
            expected[start:stop] = values
            weights.write(start, values)
        else:
            expected[start:stop] += values
            weights.update(start, values, 1, Sum(), 0, echo=turn % 3 == 1)
            assert turn % 3 == 0 or np.array_equal(values, expected[start:stop])
        values[:] = np.nan  # it is free for reuse
    np.testing.assert_array_equal(contents(weights, size), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_preview_of_many_chunks_in_any_type(device, dtype):
    rng, size = np.random.default_rng(0), 3 * CHUNK_BYTES // 4 + 101
    weights = Weights(device, dtype, Adam(), size)
    weights.write(0, rng.standard_normal(size).astype(dtype))
    for count in range(2):  # the second preview follows an update that nobody has waited for
        gradient = frozen(rng.standard_normal(size - 7).astype(weights.dtype))
        previews = [np.empty(size - 7, wire) for wire in FLOATS]
        for preview in previews:
            weights.preview(7, gradient, 0.3, Adam(), count, preview)
        weights.update(7, gradient, 0.3, Adam(), count)
    for preview in previews:
        assert preview.tobytes() == contents(weights, size, preview.dtype)[7:].tobytes()


def test_threads_share_a_device_and_hand_weights_to_each_other(device):
    size, threads = 20_011, 6
    slabs = [Weights(device, FLOAT32, Sum(), size) for _ in range(threads)]
    for turn in range(threads):

        def push(thread, turn=turn):
            number = (thread + turn) % threads
            for _ in range(5):
                slabs[number].update(0, np.full(size, number, FLOAT32), 1, Sum(), 0)

        in_threads(push, threads)
    for number, weights in enumerate(slabs):
        assert (contents(weights, size) == 5 * threads * number).all()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integers_add_exactly(device, dtype):
    top = np.iinfo(dtype).max
    weights, pushed = Weights(device, np.dtype(dtype), Sum(), 2), np.array([1, 2], dtype)
    weights.write(0, np.array([top - 1, 0], dtype))
    weights.update(0, pushed, 1.0, Sum(), 0, echo=True)
    assert contents(weights, 2).tolist() == pushed.tolist() == [top, 2]


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(bool), np.dtype(np.int64)], ids=str)
def test_a_constant_comes_back_bit_for_bit(device, dtype):
    raw = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=8000, dtype="u1")
    weights = Weights(device, dtype, None, 8000 // dtype.itemsize)
    weights.write(0, raw.view(dtype))
    assert contents(weights, 8000 // dtype.itemsize).tobytes() == raw.tobytes()


def test_no_values(device):
    weights, nothing = Weights(device, FLOAT32, Adam(), 0), np.empty(0, FLOAT32)
    weights.update(0, nothing, 1, Adam(), 0, echo=True)
    assert contents(weights, 0).size == 0


def test_misuse_is_refused_and_changes_nothing(device):
    weights, ones = Weights(device, FLOAT32, Adam(), 4), np.ones(4, FLOAT32)
    for start in (-1, 1):
        with pytest.raises(IndexError, match="not among 4"):
            weights.update(start, ones, 1, Adam(), 0)
    with pytest.raises(ValueError, match="read-only"):
        weights.update(0, frozen(ones), 1, Adam(), 0, echo=True)
    with pytest.raises(ValueError, match="not made for"):
        weights.update(0, ones, 1, Adam(amsgrad=True), 0)
    with pytest.raises(ValueError, match="gradient's shape"):
        add_scaled(ones[:3], ones, 1)
    assert not contents(weights, 4).any()


def test_strided_and_unaligned_arrays(device):
    weights, strided = Weights(device, FLOAT32, Sum(), 40), np.arange(80, dtype=FLOAT32)
    weights.update(
        0, np.frombuffer(b"." + np.ones(40, FLOAT32).tobytes(), FLOAT32, 40, 1), 1, Sum(), 0
    )
    weights.update(0, strided[::2], 1, Sum(), 0, echo=True)
    assert strided.tolist() == [n | 1 for n in range(80)]


@pytest.mark.parametrize("wire", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_add_scaled(dtype, wire):
    gradient, total = frozen(np.arange(37).astype(wire)), np.ones(37, dtype)
    add_scaled(total, gradient, 0.5)
    add_scaled(total, gradient, 0.25)
    np.testing.assert_array_equal(total, 1 + 0.75 * np.arange(37))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT64], ids=str)
def test_nothing_compiles_after_prepare(device, dtype, monkeypatch):
    sgd = SGD(maximize=True, regularization="l1")
    prepare(device, dtype, sgd)
    monkeypatch.delattr(jit, "compile_function")
    monkeypatch.setattr(device, "_build", None, raising=False)
    weights = Weights(device, dtype, sgd, 5)
    for wire in FLOATS:
        for momentum in (0, 0.9):
            pushed = sgd.for_push(1, (("momentum", momentum), ("weight_decay", 0.01)))
            if device is not HOST:
                weights.preview(0, np.ones(5, weights.dtype), 1, pushed, 0, np.empty(5, wire))
            weights.update(0, np.ones(5, wire), 1, pushed, 0, echo=True)
        add_scaled(np.ones(5, weights.dtype), contents(weights, 5, wire), 2)
    assert (contents(weights, 5) > 7).all()


@linux_only("/proc")
def test_plain_sgd_never_writes_its_momentum_buffer():
    device, size = Cpu(), 1 << 18
    prepare(device, FLOAT32, SGD())
    slabs = [Weights(device, FLOAT32, SGD(), size) for _ in range(8)]
    for weights in slabs:
        weights.write(0, contents(weights, size, state="momentum_buffer"), "momentum_buffer")
        weights.update(0, np.ones(size, FLOAT32), 1, SGD(), 0)
    pages = np.arange(0, 4 * size, 4096)

    def written(state):
        """Bit 56 of a page's entry says that it is this process's own, and no shared zero page."""
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for weights in slabs:
                pagemap.seek(weights._named[state].ctypes.data // 4096 * 8)
                yield from (
                    np.frombuffer(pagemap.read(8 * len(pages)), np.uint64) >> np.uint64(56) & 1
                )

    assert all(written(None))
    assert not any(written("momentum_buffer"))
