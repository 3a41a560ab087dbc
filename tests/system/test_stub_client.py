"""A client that knows nothing but the generated stubs and the comments in the .proto files."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from pserver_proto import model_pb2, optimizer_pb2, service_pb2_grpc
from pserver_proto import service_pb2 as pb
from tests.support.harness import join

BLOCK = 131_072


def sgd(lr):
    return optimizer_pb2.Optimizer(sgd=optimizer_pb2.SGD(lr=lr))


def tensor(name, array, **fields):
    array = np.asarray(array, "<f4")
    fields = {"shape": array.shape, "content": array.tobytes(), "dtype": model_pb2.FLOAT32} | fields
    return model_pb2.Tensor(name=name, **fields)


def fnv1a(name):
    digest = 2166136261
    for byte in name.encode():
        digest = (digest ^ byte) * 16777619 % 2**32
    return digest


@pytest.fixture
def stubs(stack, start_cluster):
    def start(shards):
        cluster = start_cluster(shards)
        channels = [stack.enter_context(grpc.insecure_channel(s.address)) for s in cluster.shards]
        return cluster, [service_pb2_grpc.ParameterServerStub(channel) for channel in channels]

    return start


def failure(method, request, **options):
    with pytest.raises(grpc.RpcError) as caught:
        method(request, **options)
    return f"{caught.value.code().name}: {caught.value.details()}"


def test_four_rpcs_train_and_client_reads_the_result(stubs, connect):
    cluster, (stub,) = stubs(1)
    rng = np.random.default_rng(0)
    inputs, truth = rng.standard_normal((64, 3)), np.array([1.0, -2.0, 0.5])
    stub.InitParam(pb.InitParamRequest(value=tensor("w", np.ones(9))))
    stub.InitParam(pb.InitParamRequest(value=tensor("w", np.zeros(3)), optimizer=sgd(0.3)))
    push = pb.SendGradRequest(gradients=[tensor("w", truth)])
    assert failure(stub.SendGrad, push) == "FAILED_PRECONDITION: pserver not fully initialized"
    with ThreadPoolExecutor() as pool:
        early = pool.submit(stub.GetParam, pb.GetParamRequest())
        assert "DEADLINE_EXCEEDED" in failure(stub.GetParam, pb.GetParamRequest(), timeout=0.3)
        stub.FinishInitParams(pb.FinishInitParamsRequest())
        assert early.result().values[0] == tensor("w", np.zeros(3))
    for _ in range(60):
        weights = np.frombuffer(
            stub.GetParam(pb.GetParamRequest(names=["w"])).values[0].content, "<f4"
        )
        gradient = inputs.T @ (inputs @ (weights - truth)) / 64
        stub.SendGrad(pb.SendGradRequest(gradients=[tensor("w", gradient)]))
    params = connect(cluster).get_params()
    assert params.version == 60
    assert np.allclose(params["w"], truth, atol=1e-4)
    for method, request in [
        (stub.InitParam, pb.InitParamRequest(value=tensor("v", [1]))),
        (stub.FinishInitParams, pb.FinishInitParamsRequest()),
    ]:
        assert failure(method, request) == "FAILED_PRECONDITION: pserver already initialized"


def test_a_block_index_serves_several_shards(stubs, connect):
    assert fnv1a("foobar") == 0xBF9CF968  # the published test vector
    cluster, shards = stubs(3)
    values = np.arange(4 * BLOCK + 5, dtype="f4")
    blocks = [
        (
            shards[(fnv1a("w") + k) % 3],
            tensor("w", values[k * BLOCK :][:BLOCK], shape=values.shape, block=k),
        )
        for k in range(5)
    ]
    assert "lives on shard" in failure(
        blocks[1][0].InitParam, pb.InitParamRequest(value=blocks[0][1])
    )
    shards[fnv1a("b") % 3].InitParam(pb.InitParamRequest(value=tensor("b", [7])))
    for stub, block in blocks:
        if block.block == 3:
            assert "block 3 of parameter w" in failure(
                stub.FinishInitParams, pb.FinishInitParamsRequest()
            )
        stub.InitParam(pb.InitParamRequest(value=block, optimizer=sgd(1)))
    for stub in reversed(shards):
        stub.FinishInitParams(pb.FinishInitParamsRequest())
    for stub, block in blocks:
        stub.SendGrad(pb.SendGradRequest(gradients=[block], lr=0.25))
    params = connect(cluster).get_params()
    assert np.array_equal(params["w"], values * 0.75) and params["b"] == [7]
    (last,) = blocks[4][0].GetParam(pb.GetParamRequest(names=["w"], block=4)).values
    assert last.content == (values[-5:] * 0.75).tobytes()


@pytest.mark.extended
def test_bad_messages_are_named_and_change_nothing(stubs, stack):
    cluster, (stub,) = stubs(1)
    for value, optimizer, message in [
        (tensor("w", [1]), sgd(-1), "parameter w: SGD's lr"),
        (tensor("w", [1]), optimizer_pb2.Optimizer(), "parameter w: the optimizer names no rule"),
        (tensor("w", [1], dtype=99), None, "parameter w: 99 is not"),
        (tensor("w", [1], shape=[1 << 39]), None, "has 4 bytes"),
        (tensor("w", [1], shape=[1 << 62, 4]), None, "past the limit"),
        (tensor("w", [np.inf]), sgd(1), "infinity"),
    ]:
        assert message in failure(
            stub.InitParam, pb.InitParamRequest(value=value, optimizer=optimizer)
        )
    for name in "vw":
        stub.InitParam(pb.InitParamRequest(value=tensor(name, np.zeros((2, 3))), optimizer=sgd(1)))
    stub.FinishInitParams(pb.FinishInitParamsRequest())
    ones, good = np.ones((2, 3)), tensor("v", np.ones((2, 3)))
    for bad, message in [
        (tensor("x", ones), "NOT_FOUND: parameter: x does not exist"),
        (tensor("x" * 20_000, ones), "NOT_FOUND: parameter: xxx"),
        (tensor("w", ones.T), "w has shape (2, 3), but its gradient has shape (3, 2)"),
        (tensor("w", ones, content=b"1234"), "w has 4 bytes, but 6 values of float32 take 24"),
        (tensor("w", ones, dtype=model_pb2.INT32), "type float32, but its gradient has type int32"),
        (tensor("w", ones * np.nan), "parameter w must be finite"),
        (tensor("w", ones, dtype=model_pb2.FLOAT64, content=(ones * 1e300).tobytes()), "finite"),
        (good, "two gradients"),
    ]:
        assert message in failure(stub.SendGrad, pb.SendGradRequest(gradients=[good, bad]))
    channel = stack.enter_context(grpc.insecure_channel(cluster.address))
    raw = channel.unary_unary("/pserver.v1.ParameterServer/SendGrad")
    assert "truncated" in failure(
        raw, pb.SendGradRequest(gradients=[good]).SerializeToString()[:-3]
    )
    reply = stub.GetParam(pb.GetParamRequest())
    assert (reply.version, list(reply.values)) == (0, [tensor(name, ones * 0) for name in "vw"])
    assert "pserver.v1.ParameterServer" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_sync_job_refuses_pushes_without_an_identity(stubs, connect):
    cluster, (stub,) = stubs(1)
    join(connect(cluster), {"w": np.zeros(1, "f4")})
    assert "needs an async job" in failure(stub.SendGrad, pb.SendGradRequest())
