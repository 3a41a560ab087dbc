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
    __slots__ = ("index", "device", "initialized", "policy", "version", "lost", "parameter_bytes", "memory_bytes", "trainers", "waiting_for", "memory_limit_bytes", "updates_per_second", "checkpoint", "step_seconds", "received_bytes", "sent_bytes", "table_rows", "release", "warnings", "tables", "pid", "protection", "work_done", "work_total", "resizing")
    class TableRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TableStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TableStatus, _Mapping]] = ...) -> None: ...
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
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLE_ROWS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROTECTION_FIELD_NUMBER: _ClassVar[int]
    WORK_DONE_FIELD_NUMBER: _ClassVar[int]
    WORK_TOTAL_FIELD_NUMBER: _ClassVar[int]
    RESIZING_FIELD_NUMBER: _ClassVar[int]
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
    memory_limit_bytes: int
    updates_per_second: float
    checkpoint: CheckpointStatus
    step_seconds: StepSeconds
    received_bytes: int
    sent_bytes: int
    table_rows: _containers.ScalarMap[str, int]
    release: Release
    warnings: _containers.RepeatedScalarFieldContainer[str]
    tables: _containers.MessageMap[str, TableStatus]
    pid: int
    protection: Protection
    work_done: int
    work_total: int
    resizing: bool
    def __init__(self, index: _Optional[int] = ..., device: _Optional[str] = ..., initialized: bool = ..., policy: _Optional[_Union[_model_pb2.Policy, _Mapping]] = ..., version: _Optional[int] = ..., lost: _Optional[int] = ..., parameter_bytes: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., trainers: _Optional[_Iterable[_Union[TrainerStatus, _Mapping]]] = ..., waiting_for: _Optional[_Iterable[str]] = ..., memory_limit_bytes: _Optional[int] = ..., updates_per_second: _Optional[float] = ..., checkpoint: _Optional[_Union[CheckpointStatus, _Mapping]] = ..., step_seconds: _Optional[_Union[StepSeconds, _Mapping]] = ..., received_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., table_rows: _Optional[_Mapping[str, int]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., tables: _Optional[_Mapping[str, TableStatus]] = ..., pid: _Optional[int] = ..., protection: _Optional[_Union[Protection, _Mapping]] = ..., work_done: _Optional[int] = ..., work_total: _Optional[int] = ..., resizing: bool = ...) -> None: ...

class Protection(_message.Message):
    __slots__ = ("wanted", "shards", "epoch", "primary", "backups")
    WANTED_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_FIELD_NUMBER: _ClassVar[int]
    BACKUPS_FIELD_NUMBER: _ClassVar[int]
    wanted: int
    shards: int
    epoch: int
    primary: str
    backups: _containers.RepeatedCompositeFieldContainer[BackupStatus]
    def __init__(self, wanted: _Optional[int] = ..., shards: _Optional[int] = ..., epoch: _Optional[int] = ..., primary: _Optional[str] = ..., backups: _Optional[_Iterable[_Union[BackupStatus, _Mapping]]] = ...) -> None: ...

class BackupStatus(_message.Message):
    __slots__ = ("address", "pid", "in_sync", "lag_seconds")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    IN_SYNC_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    address: str
    pid: int
    in_sync: bool
    lag_seconds: float
    def __init__(self, address: _Optional[str] = ..., pid: _Optional[int] = ..., in_sync: bool = ..., lag_seconds: _Optional[float] = ...) -> None: ...

class TableStatus(_message.Message):
    __slots__ = ("rows", "bytes", "admissions", "evictions", "expiries", "label")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    EXPIRIES_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    rows: int
    bytes: int
    admissions: int
    evictions: int
    expiries: int
    label: str
    def __init__(self, rows: _Optional[int] = ..., bytes: _Optional[int] = ..., admissions: _Optional[int] = ..., evictions: _Optional[int] = ..., expiries: _Optional[int] = ..., label: _Optional[str] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("version", "capabilities", "lane_version")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    LANE_VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    lane_version: int
    def __init__(self, version: _Optional[str] = ..., capabilities: _Optional[_Iterable[str]] = ..., lane_version: _Optional[int] = ...) -> None: ...

class CheckpointStatus(_message.Message):
    __slots__ = ("name", "age_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    age_seconds: float
    def __init__(self, name: _Optional[str] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class StepSeconds(_message.Message):
    __slots__ = ("receiving", "waiting", "updating", "sending")
    RECEIVING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    SENDING_FIELD_NUMBER: _ClassVar[int]
    receiving: float
    waiting: float
    updating: float
    sending: float
    def __init__(self, receiving: _Optional[float] = ..., waiting: _Optional[float] = ..., updating: _Optional[float] = ..., sending: _Optional[float] = ...) -> None: ...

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
