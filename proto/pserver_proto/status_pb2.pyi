from pserver_proto import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("index", "device", "initialized", "policy", "version", "lost", "parameter_bytes", "memory_bytes", "trainers", "waiting_for")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INITIALIZED_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    index: int
    device: str
    initialized: bool
    policy: _model_pb2.Policy
    version: int
    lost: int
    parameter_bytes: int
    memory_bytes: int
    trainers: _containers.RepeatedCompositeFieldContainer[TrainerStatus]
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, index: _Optional[int] = ..., device: _Optional[str] = ..., initialized: bool = ..., policy: _Optional[_Union[_model_pb2.Policy, _Mapping]] = ..., version: _Optional[int] = ..., lost: _Optional[int] = ..., parameter_bytes: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., trainers: _Optional[_Iterable[_Union[TrainerStatus, _Mapping]]] = ..., waiting_for: _Optional[_Iterable[str]] = ...) -> None: ...

class TrainerStatus(_message.Message):
    __slots__ = ("name", "round", "staleness", "seconds_since_seen")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_SEEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    round: int
    staleness: int
    seconds_since_seen: float
    def __init__(self, name: _Optional[str] = ..., round: _Optional[int] = ..., staleness: _Optional[int] = ..., seconds_since_seen: _Optional[float] = ...) -> None: ...
