from pserver_proto import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("header", "gradient", "write", "init", "read", "last")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    header: Header
    gradient: Blocks
    write: Blocks
    init: Init
    read: Blocks
    last: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., gradient: _Optional[_Union[Blocks, _Mapping]] = ..., write: _Optional[_Union[Blocks, _Mapping]] = ..., init: _Optional[_Union[Init, _Mapping]] = ..., read: _Optional[_Union[Blocks, _Mapping]] = ..., last: bool = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("trainer", "boot", "round", "push")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    boot: str
    round: int
    push: Push
    def __init__(self, trainer: _Optional[str] = ..., boot: _Optional[str] = ..., round: _Optional[int] = ..., push: _Optional[_Union[Push, _Mapping]] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("weight", "slabs", "lr", "settings")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SLABS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    weight: float
    slabs: _containers.RepeatedScalarFieldContainer[int]
    lr: float
    settings: _containers.RepeatedCompositeFieldContainer[_model_pb2.Settings]
    def __init__(self, weight: _Optional[float] = ..., slabs: _Optional[_Iterable[int]] = ..., lr: _Optional[float] = ..., settings: _Optional[_Iterable[_Union[_model_pb2.Settings, _Mapping]]] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("slab", "spans", "dtype", "slot")
    SLAB_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    slab: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    dtype: _model_pb2.DType
    slot: str
    def __init__(self, slab: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., dtype: _Optional[_Union[_model_pb2.DType, str]] = ..., slot: _Optional[str] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("first", "end", "settings")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    first: int
    end: int
    settings: int
    def __init__(self, first: _Optional[int] = ..., end: _Optional[int] = ..., settings: _Optional[int] = ...) -> None: ...

class Init(_message.Message):
    __slots__ = ("attempt", "parameter", "block", "discard")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    parameter: _model_pb2.Parameter
    block: int
    discard: bool
    def __init__(self, attempt: _Optional[int] = ..., parameter: _Optional[_Union[_model_pb2.Parameter, _Mapping]] = ..., block: _Optional[int] = ..., discard: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("error", "version", "trainers", "lost")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    error: Error
    version: int
    trainers: int
    lost: int
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., version: _Optional[int] = ..., trainers: _Optional[int] = ..., lost: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
