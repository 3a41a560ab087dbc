"""Values, names and arrays as people have them; and bad ones."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pserver_optimizers import SGD, Adam, Sum
from pserver_proto.model.tensors import DTYPES
from tests.support.harness import TRANSPORTS, Cluster, join
from trainer_client import Client, PServerError

SHAPES = [(), (0,), (3, 0, 2), (7,), (2, 3, 5), (131_073,)]
NAMES = ["a.b/c", "../x", "重み", "ω 1", "🙂", "a\nb", "x" * 1024]
CLEAN = np.arange(12, dtype=np.float32).reshape(3, 4) / 4


def random_bits(dtype, shape):
    rng, size = np.random.default_rng(0), int(np.prod(shape)) * dtype.itemsize
    return (
        rng.integers(0, 2 if dtype == np.bool_ else 256, size, np.uint8).view(dtype).reshape(shape)
    )


TYPED = {f"{dtype}{shape}": random_bits(dtype, shape) for dtype in DTYPES for shape in SHAPES}
TRAINED = {
    "w": CLEAN * 0,
    "big": np.zeros(400_000, np.float32),
    "scalar": np.float32(0),
    "empty": np.zeros((0, 3), np.float32),
    "half": np.ones(3, np.float16),
    "brain": np.ones(3, ml_dtypes.bfloat16),
    **{name: np.full(2, index, np.float32) for index, name in enumerate(NAMES)},
}
COUNTS = {"i32": np.zeros(2, np.int32), "u64": np.zeros(2, np.uint64)}


@pytest.fixture(scope="module")
def cluster():
    rules = dict.fromkeys(TRAINED, SGD(lr=1)) | dict.fromkeys(COUNTS, Sum()) | {"adam": Adam()}
    with Cluster(2, device="cpu") as cluster:
        with Client(cluster.address) as ps:
            join(ps, TYPED | TRAINED | COUNTS | {"adam": np.zeros(140_000)}, rules)
        yield cluster


@pytest.fixture
def ps(cluster, connect):
    client = join(connect(cluster), {})
    client.set_params(TRAINED | COUNTS)
    return client


def assert_same_bits(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert found[name].tobytes() == value.tobytes(), name


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_type_and_shape_comes_back_bit_for_bit(cluster, connect, transport):
    assert_same_bits(connect(cluster, transport=transport).get_params(TYPED), TYPED)


def test_a_pull_that_outgrows_the_cache_fills_out_bit_for_bit(connect):
    sizes = {"f4": 4_200_001, "u1": 100_003, "f2": 70_001, "i8": 5}
    values = {name: random_bits(np.dtype(name), (size,)) for name, size in sizes.items()}
    with Cluster(2, device="cpu") as cluster:
        join(connect(cluster), values, {})
        for transport in TRANSPORTS:
            out = {name: np.zeros(size + 1, name)[1:] for name, size in sizes.items()}
            connect(cluster, transport=transport).get_params(out=out)
            assert_same_bits(out, values)


def test_results_are_in_the_order_asked_or_initialised(ps):
    assert list(ps.get_params()) == [*TYPED, *TRAINED, *COUNTS, "adam"]
    assert_same_bits(ps.get_params(NAMES[::-1]), {name: TRAINED[name] for name in NAMES[::-1]})
    assert list(ps.get_params("big")) == ["big"]


UNTIDY = {
    "fortran": np.ascontiguousarray(CLEAN.T).T,
    "sliced": np.repeat(CLEAN, 2, axis=1)[:, ::2],
    "reversed": CLEAN[::-1].copy()[::-1],
    "read-only": np.frombuffer(CLEAN.tobytes(), np.float32).reshape(3, 4),
    "unaligned": np.frombuffer(b"\0" + CLEAN.tobytes(), np.float32, offset=1).reshape(3, 4),
    "big-endian": CLEAN.astype(">f4"),
    "float64": CLEAN.astype(np.float64),
    "float16": CLEAN.astype(np.float16),
    "lists": CLEAN.tolist(),
}


@pytest.mark.parametrize("gradient", UNTIDY.values(), ids=UNTIDY)
def test_arrays_as_people_have_them(ps, gradient):
    assert np.array_equal(ps.step({"w": gradient}, out={"w": np.empty((3, 4), "f4")})["w"], -CLEAN)
    ps.set_params({"w": gradient})
    assert np.array_equal(ps.get_params("w")["w"], CLEAN)


def test_scalars_empties_and_exact_integers(ps):
    params = ps.step(
        {"scalar": 2, "empty": np.zeros((0, 3)), "i32": [1.0, -2], "u64": [2**63 + 1, 1]}
    )
    assert (params["scalar"], params["empty"].shape) == (-2, (0, 3))
    assert (params["i32"].tolist(), params["u64"].tolist()) == ([1, -2], [2**63 + 1, 1])


@pytest.mark.parametrize(
    "out", [np.zeros((4, 3), "f4").T, np.zeros((3, 4), ">f4"), np.zeros((3, 4), "f8")]
)
def test_out_is_filled_in_place_whatever_its_layout(ps, out):
    assert ps.step({"w": CLEAN}, out={"w": out})["w"] is out
    assert np.array_equal(out, -CLEAN)


def test_half_types_train_on_a_float32_master(ps):
    for _ in range(64):  # each step alone is lost to rounding in either type
        grads = {"half": np.full(3, 2**-13, "f2"), "brain": np.full(3, 2**-13, "f4")}
        ps.send_grads(grads)
    params = ps.get_params(grads)
    assert (params["half"].dtype, params["brain"].dtype) == (np.float16, ml_dtypes.bfloat16)
    assert (params["half"] == 1 - 2**-7).all() and (params["brain"] == 1 - 2**-7).all()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("compression", ["float16", "bfloat16"])
def test_compression_rounds_gradients_and_training_pulls_alone(
    cluster, connect, compression, transport
):
    ps = join(connect(cluster, compression=compression, transport=transport), {})
    start, gradient = np.random.default_rng(0).standard_normal((2, 400_000), np.float32)
    ps.set_params(TRAINED | {"big": start, "i32": [0, 0]})
    params = ps.step({"big": gradient, "i32": [100_001, 3]})
    exact = start - gradient.astype(compression).astype(np.float32)
    assert np.array_equal(params["big"], exact.astype(compression).astype(np.float32))
    assert np.array_equal(ps.get_params("big")["big"], exact)
    assert params["i32"].tolist() == [100_001, 3]
    assert_same_bits({name: params[name] for name in TYPED}, TYPED)
    with pytest.raises(ValueError, match=f"parameter w .* too large for {compression}"):
        ps.send_grads({"w": CLEAN + (7e4 if compression == "float16" else 3.4e38)})


def with_value(value):
    return np.concatenate([np.zeros(399_999, np.float32), [np.float32(value)]])


def overlapping_step(ps):
    memory = np.zeros(400_011, "f4")
    ps.step({"big": memory[11:]}, out={"w": memory[:12].reshape(3, 4)})


GOOD = {"w": CLEAN}
NEW_STATE = {"adam": {"step": 1000, "exp_avg": np.full(140_000, 7.0)}}
REFUSED = [
    (lambda ps: ps.step(GOOD | {"nope": 1}), KeyError, "parameter: nope does not exist"),
    (lambda ps: ps.step(GOOD, out={"nope": CLEAN}), KeyError, "parameter: nope does not exist"),
    (lambda ps: ps.get_params(["nope"]), KeyError, "parameter: nope does not exist"),
    (lambda ps: ps.step({"w": CLEAN.T}), ValueError, r"w has shape \(3, 4\).*\(4, 3\)"),
    (lambda ps: ps.set_params({"w": CLEAN.ravel()}), ValueError, r"w has shape \(3, 4\).*\(12,\)"),
    (lambda ps: ps.step(GOOD | {"i32": [0.5, 1]}), ValueError, "i32.*float64 value 0.5.*int32"),
    (lambda ps: ps.step(GOOD | {"i32": [2**31, 1]}), ValueError, "i32.*int64 value 2147483648"),
    (lambda ps: ps.step(GOOD | {"u64": [-1, 1]}), ValueError, "u64.*-1.*uint64"),
    (lambda ps: ps.step(GOOD | {"scalar": 2**24 + 1}), ValueError, "scalar.*16777217.*float32"),
    (lambda ps: ps.step(GOOD | {"big": with_value("nan")}), ValueError, "big.*NaN.*399999"),
    (lambda ps: ps.step(GOOD | {"big": with_value("-inf")}), ValueError, "big.*infinity"),
    (lambda ps: ps.step(GOOD | {"half": np.full(3, -np.inf, "f2")}), ValueError, "half.*infinity"),
    (lambda ps: ps.step(GOOD | {"scalar": 1e300}), ValueError, "scalar.*1e\\+300.*float32"),
    (lambda ps: ps.set_params(GOOD | {"big": with_value("nan")}), ValueError, "big.*NaN"),
    (lambda ps: ps.step({"w": CLEAN * 1j}), ValueError, "w.*complex"),
    (lambda ps: ps.step({"w": None}), ValueError, "parameter w"),
    (lambda ps: ps.step({"w": [[1], [2, 3]]}), ValueError, "w is not an array"),
    (lambda ps: ps.step([CLEAN]), ValueError, "grads must be a dict"),
    (lambda ps: ps.step(GOOD | {"float32()": 1.0}), ValueError, r"float32\(\) has no optimizer"),
    (lambda ps: ps.step(GOOD, lr=-1), ValueError, "parameter w.*lr.*-1"),
    (lambda ps: ps.step(GOOD, lr=float("nan")), ValueError, "lr.*nan"),
    (lambda ps: ps.step(GOOD, weight=-1), ValueError, "weight.*-1"),
    (lambda ps: ps.step(GOOD, settings={"w": {"beta1": 0.5}}), ValueError, "w.*SGD.*beta1"),
    (lambda ps: ps.step(GOOD, out={"w": CLEAN}), ValueError, "overlaps"),
    (overlapping_step, ValueError, "'w'.*overlaps.*big"),
    (lambda ps: ps.step(GOOD, out={"w": np.zeros((3, 4), "i4")}), ValueError, "w.*float32.*int32"),
    (lambda ps: ps.step(GOOD, out={"w": UNTIDY["read-only"]}), ValueError, "read-only"),
    (lambda ps: ps.set_state({"adam": {"step": -1}}), ValueError, "step of parameter adam"),
    (
        lambda ps: ps.set_state({"adam": NEW_STATE["adam"] | {"m": 0}}),
        ValueError,
        "no state 'm'.*exp_avg",
    ),
    (lambda ps: ps.set_state(NEW_STATE | {"nope": {}}), KeyError, "nope does not exist"),
    (lambda ps: ps.step({"adam": np.ones(140_000), "w": 0}), ValueError, r"w has shape \(3, 4\)"),
    (lambda ps: ps.init_param("late", CLEAN), PServerError, "pserver already initialized"),
    (lambda ps: ps.finish_init_params(), PServerError, "pserver already initialized"),
    (lambda ps: ps.save_model("/no/such/folder/x"), OSError, "/no/such/folder"),
    (lambda ps: ps.get_params(5), ValueError, "names must be strings, not 5"),
    (lambda ps: ps.get_params([["w"]]), ValueError, "names must be strings"),
    (lambda ps: ps.get_params("w", out={"ww": CLEAN}), KeyError, "ww does not exist"),
    (lambda ps: ps.get_params(out={"u64": np.zeros(2)}), ValueError, "u64.*uint64.*float64"),
    (lambda ps: ps.save_model(None), ValueError, "path"),
    (lambda ps: ps.set_state({"adam": {"step": CLEAN}}), ValueError, "step of parameter adam"),
    (lambda ps: ps.step(GOOD, weight=10**400), ValueError, "weight must be a finite number"),
    (lambda ps: ps.save_checkpoint(), PServerError, "--checkpoint-dir"),
]


def weights_and_state(ps):
    state = {
        (name, slot): np.asarray(value)
        for name, slots in ps.get_state().items()
        for slot, value in slots.items()
    }
    assert ("adam", "exp_avg") in state
    return dict(ps.get_params()) | state


@pytest.mark.parametrize(("call", "kind", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_bad_input_is_named_and_changes_nothing(ps, call, kind, message):
    version = ps.step({"adam": np.ones(140_000)}, out={}).version  # so that a reset would show
    before = weights_and_state(ps)
    with pytest.raises(kind, match=message) as caught:
        call(ps)
    assert isinstance(caught.value, PServerError)
    assert_same_bits(weights_and_state(ps), before)
    assert ps.step(GOOD).version == version + 1


def test_large_finite_gradients_are_not_mistaken_for_infinite(ps):
    assert (ps.step({"w": np.full((3, 4), 3e38, "f4")})["w"] == np.float32(-3e38)).all()


def test_state_moves_both_ways(ps):
    ps.set_state({"adam": {"step": 0, "exp_avg": np.zeros(140_000)}})
    gradient = {"adam": np.linspace(-1, 1, 140_000)}
    start, state = ps.step(gradient), ps.get_state(["adam", "half", "bool()"])
    assert np.allclose(state["adam"]["exp_avg"], 0.1 * gradient["adam"])
    assert (state["adam"]["step"], state["bool()"]) == (1, {})
    assert state["half"]["master"].dtype == np.float32
    expected = ps.step({"adam": gradient["adam"] ** 2})["adam"]
    ps.set_params({"adam": start["adam"]})
    ps.set_state(state)
    assert np.array_equal(ps.step({"adam": gradient["adam"] ** 2})["adam"], expected)


def test_model_files_are_plain_safetensors(ps, tmp_path):
    path = tmp_path / "model.safetensors"
    saved = ps.step(GOOD)
    ps.save_model(path)
    loaded = load_file(path)
    assert_same_bits({name: loaded[name] for name in saved}, saved)

    save_file(loaded | {"w": CLEAN.astype("f8") * 2}, path)
    ps.load_model(path)
    assert_same_bits(ps.get_params(), saved | {"w": CLEAN * 2})

    for change, message in [
        ({"big": with_value("nan")}, "big.*NaN"),
        ({"big": CLEAN}, "big has shape"),
        ({"extra": CLEAN}, "extra does not exist"),
    ]:
        save_file(loaded | change, path)
        with pytest.raises(PServerError, match=message):
            ps.load_model(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        ps.load_model(path)
    assert_same_bits(ps.get_params(), saved | {"w": CLEAN * 2})
