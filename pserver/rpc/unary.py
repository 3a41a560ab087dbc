"""InitParam, SendGrad and GetParam: whole tensors in protobuf messages, for clients of stubs."""

import secrets
from collections.abc import Sequence

import numpy as np

from pserver.logic.round import Terms
from pserver.shard.shard import Shard
from pserver.storage.gradients import Gradient
from pserver.storage.model import decode_blocks, local_blocks
from pserver_optimizers.weights import working_dtype
from pserver_proto import model_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import ExhaustedError, InvalidArgumentError, StateError
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.model.placement import Block, block_count
from pserver_proto.model.specs import ParameterSpec, optimizer_for_push
from pserver_proto.model.tensors import dtype_code, dtype_from_code, require_finite


def init_param(shard: Shard, request: pb.InitParamRequest) -> None:
    tensor, optimizer = request.value, request.optimizer if request.HasField("optimizer") else None
    parameter = model_pb2.Parameter(
        name=tensor.name, dtype=tensor.dtype, shape=tensor.shape, optimizer=optimizer
    )
    with shard.staging(request.attempt) as staging:
        parameter.position = staging.position_of(tensor.name)
        spec = ParameterSpec.from_proto(parameter)
        shard.journal.apply(staging.fill, spec, _block_number(tensor), tensor.content)


def send_grad(shard: Shard, request: pb.SendGradRequest) -> int:
    """Returns the version."""
    job, model = shard.job, shard.model
    if (policy := job.report().policy).mode != "async":
        raise StateError(f"SendGrad has no identity, so needs an async job, not {policy}")
    slabs = _gradients_by_slab(shard, request)
    member = job.add_temporary(secrets.token_hex(8), "SendGrad")
    try:
        push = job.begin_push(member.id, member.round, Terms(slabs))
        for number, gradient in slabs.items():
            job.contribute(push, number, gradient, model.slabs[number].apply)
    finally:
        job.leave(member.id)
    return job.report().version


def _gradients_by_slab(shard: Shard, request: pb.SendGradRequest) -> dict[int, Gradient]:
    model = shard.model
    for name in request.settings:
        model.spec(name)
    lr = request.lr if request.HasField("lr") else None
    slabs: dict[int, Gradient] = {}
    taken: set[tuple[int, int]] = set()
    for tensor in request.gradients:
        spec = model.spec(tensor.name)
        settings = request.settings[spec.name].values.items()
        optimizer = optimizer_for_push(spec.name, spec.optimizer, lr, tuple(settings))
        spec.check_shape(tuple(tensor.shape), "gradient")
        spec.check_type(dtype := dtype_from_code(tensor.dtype), "gradient", casts=True)
        blocks = decode_blocks(spec, _block_number(tensor), tensor.content, dtype, shard.place)
        for block, values in blocks:
            with np.errstate(over="ignore"):  # an infinity that the cast makes is refused too
                values = values.astype(working_dtype(spec.dtype, optimizer))
            require_finite(values, f"block {block.number} of the gradient of parameter {spec.name}")
            number, position = home = model.home(block)
            if home in taken:
                raise InvalidArgumentError(f"parameter {spec.name} has two gradients in one push")
            taken.add(home)
            gradient = slabs.setdefault(number, Gradient([], [], []))
            gradient.add((position, position + 1), optimizer, values)
    return slabs


def _block_number(tensor: model_pb2.Tensor) -> int | None:
    return tensor.block if tensor.HasField("block") else None


def get_param(shard: Shard, request: pb.GetParamRequest) -> pb.GetParamResponse:
    model, place = shard.model, shard.place
    response = pb.GetParamResponse(version=shard.job.report().version)
    tensors: list[tuple[Sequence[Block], int | None]] = []
    for spec in map(model.spec, request.names or model.specs):
        here = place.blocks(spec)
        if request.HasField("block"):
            tensors.append((local_blocks(spec, request.block, place), request.block))
        elif len(here) == block_count(spec) or (request.names and not here):
            tensors.append((local_blocks(spec, None, place), None))
        else:
            tensors += [([block], block.number) for block in here]
    size = sum(b.size * b.spec.dtype.itemsize for blocks, _ in tensors for b in blocks)
    if size > MAX_MESSAGE_BYTES:
        raise ExhaustedError(
            f"the reply would have {size} bytes, past the limit of {MAX_MESSAGE_BYTES}; "
            "ask for fewer parameters, or block by block"
        )
    for blocks, number in tensors:
        spec = blocks[0].spec
        response.values.add(
            name=spec.name,
            dtype=dtype_code(spec.dtype),
            shape=spec.shape,
            content=b"".join(_read(shard, block) for block in blocks),
            block=number,
        )
    return response


def _read(shard: Shard, block: Block) -> bytes:
    number, position = shard.model.home(block)
    values = np.empty(block.size, block.spec.dtype)
    shard.model.slabs[number].read([(position, position + 1)], values)
    return values.tobytes()
