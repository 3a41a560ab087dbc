from pserver_proto import optimizer_pb2 as _optimizer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INT32: _ClassVar[DType]
    UINT32: _ClassVar[DType]
    INT64: _ClassVar[DType]
    UINT64: _ClassVar[DType]
    FLOAT32: _ClassVar[DType]
    FLOAT64: _ClassVar[DType]
    FLOAT16: _ClassVar[DType]
    BFLOAT16: _ClassVar[DType]
    BOOL: _ClassVar[DType]
    INT8: _ClassVar[DType]
    UINT8: _ClassVar[DType]
    INT16: _ClassVar[DType]
    UINT16: _ClassVar[DType]

class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ASYNC: _ClassVar[Mode]
    SYNC: _ClassVar[Mode]
    SSP: _ClassVar[Mode]
INT32: DType
UINT32: DType
INT64: DType
UINT64: DType
FLOAT32: DType
FLOAT64: DType
FLOAT16: DType
BFLOAT16: DType
BOOL: DType
INT8: DType
UINT8: DType
INT16: DType
UINT16: DType
ASYNC: Mode
SYNC: Mode
SSP: Mode

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "content", "block")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    content: bytes
    block: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., content: _Optional[bytes] = ..., block: _Optional[int] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("name", "dtype", "shape", "optimizer", "position")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    optimizer: _optimizer_pb2.Optimizer
    position: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., optimizer: _Optional[_Union[_optimizer_pb2.Optimizer, _Mapping]] = ..., position: _Optional[int] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("name", "dim", "optimizer", "init_std", "seed", "max_rows", "min_count", "ttl", "generation", "created", "dropped", "first")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    INIT_STD_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    name: str
    dim: int
    optimizer: _optimizer_pb2.Optimizer
    init_std: float
    seed: int
    max_rows: int
    min_count: int
    ttl: float
    generation: int
    created: int
    dropped: bool
    first: TableLimits
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., optimizer: _Optional[_Union[_optimizer_pb2.Optimizer, _Mapping]] = ..., init_std: _Optional[float] = ..., seed: _Optional[int] = ..., max_rows: _Optional[int] = ..., min_count: _Optional[int] = ..., ttl: _Optional[float] = ..., generation: _Optional[int] = ..., created: _Optional[int] = ..., dropped: bool = ..., first: _Optional[_Union[TableLimits, _Mapping]] = ...) -> None: ...

class TableLimits(_message.Message):
    __slots__ = ("max_rows", "min_count", "ttl")
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    max_rows: int
    min_count: int
    ttl: float
    def __init__(self, max_rows: _Optional[int] = ..., min_count: _Optional[int] = ..., ttl: _Optional[float] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("mode", "staleness")
    MODE_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    mode: Mode
    staleness: int
    def __init__(self, mode: _Optional[_Union[Mode, str]] = ..., staleness: _Optional[int] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("values",)
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, float]
    def __init__(self, values: _Optional[_Mapping[str, float]] = ...) -> None: ...
