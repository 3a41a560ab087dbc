from pserver_proto import lane_pb2 as _lane_pb2
from pserver_proto import model_pb2 as _model_pb2
from pserver_proto import optimizer_pb2 as _optimizer_pb2
from pserver_proto import resize_pb2 as _resize_pb2
from pserver_proto import status_pb2 as _status_pb2
from pserver_proto import tasks_pb2 as _tasks_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InitParamRequest(_message.Message):
    __slots__ = ("value", "optimizer", "attempt")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    value: _model_pb2.Tensor
    optimizer: _optimizer_pb2.Optimizer
    attempt: int
    def __init__(self, value: _Optional[_Union[_model_pb2.Tensor, _Mapping]] = ..., optimizer: _Optional[_Union[_optimizer_pb2.Optimizer, _Mapping]] = ..., attempt: _Optional[int] = ...) -> None: ...

class InitParamResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FinishInitParamsRequest(_message.Message):
    __slots__ = ("attempt", "policy", "job", "addresses", "parameters", "provisional", "boot")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    policy: _model_pb2.Policy
    job: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    parameters: int
    provisional: bool
    boot: str
    def __init__(self, attempt: _Optional[int] = ..., policy: _Optional[_Union[_model_pb2.Policy, _Mapping]] = ..., job: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., parameters: _Optional[int] = ..., provisional: bool = ..., boot: _Optional[str] = ...) -> None: ...

class FinishInitParamsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SendGradRequest(_message.Message):
    __slots__ = ("gradients", "lr", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _model_pb2.Settings
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_model_pb2.Settings, _Mapping]] = ...) -> None: ...
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    gradients: _containers.RepeatedCompositeFieldContainer[_model_pb2.Tensor]
    lr: float
    settings: _containers.MessageMap[str, _model_pb2.Settings]
    def __init__(self, gradients: _Optional[_Iterable[_Union[_model_pb2.Tensor, _Mapping]]] = ..., lr: _Optional[float] = ..., settings: _Optional[_Mapping[str, _model_pb2.Settings]] = ...) -> None: ...

class SendGradResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class GetParamRequest(_message.Message):
    __slots__ = ("names", "block")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    block: int
    def __init__(self, names: _Optional[_Iterable[str]] = ..., block: _Optional[int] = ...) -> None: ...

class GetParamResponse(_message.Message):
    __slots__ = ("values", "version")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[_model_pb2.Tensor]
    version: int
    def __init__(self, values: _Optional[_Iterable[_Union[_model_pb2.Tensor, _Mapping]]] = ..., version: _Optional[int] = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("name", "addresses", "final", "if_changed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    IF_CHANGED_FIELD_NUMBER: _ClassVar[int]
    name: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    final: bool
    if_changed: bool
    def __init__(self, name: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., final: bool = ..., if_changed: bool = ...) -> None: ...

class SaveResponse(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("wait_seconds", "newer_than", "list_parameters")
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    LIST_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    wait_seconds: float
    newer_than: int
    list_parameters: bool
    def __init__(self, wait_seconds: _Optional[float] = ..., newer_than: _Optional[int] = ..., list_parameters: bool = ...) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("index", "shards", "cluster", "boot", "job", "initialized", "policy", "version", "parameters", "release", "provisional", "lost_before_restart", "windows", "local_steps", "writes", "copies", "layout")
    class WritesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    INITIALIZED_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    LOST_BEFORE_RESTART_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    index: int
    shards: int
    cluster: str
    boot: str
    job: str
    initialized: bool
    policy: _model_pb2.Policy
    version: int
    parameters: _containers.RepeatedCompositeFieldContainer[_model_pb2.Parameter]
    release: _status_pb2.Release
    provisional: bool
    lost_before_restart: int
    windows: int
    local_steps: int
    writes: _containers.ScalarMap[str, int]
    copies: Copies
    layout: int
    def __init__(self, index: _Optional[int] = ..., shards: _Optional[int] = ..., cluster: _Optional[str] = ..., boot: _Optional[str] = ..., job: _Optional[str] = ..., initialized: bool = ..., policy: _Optional[_Union[_model_pb2.Policy, _Mapping]] = ..., version: _Optional[int] = ..., parameters: _Optional[_Iterable[_Union[_model_pb2.Parameter, _Mapping]]] = ..., release: _Optional[_Union[_status_pb2.Release, _Mapping]] = ..., provisional: bool = ..., lost_before_restart: _Optional[int] = ..., windows: _Optional[int] = ..., local_steps: _Optional[int] = ..., writes: _Optional[_Mapping[str, int]] = ..., copies: _Optional[_Union[Copies, _Mapping]] = ..., layout: _Optional[int] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("trainer", "client", "name", "policy", "trainers", "addresses", "boot", "seat", "rank")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    client: str
    name: str
    policy: _model_pb2.Policy
    trainers: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    boot: str
    seat: SeatRequest
    rank: int
    def __init__(self, trainer: _Optional[str] = ..., client: _Optional[str] = ..., name: _Optional[str] = ..., policy: _Optional[_Union[_model_pb2.Policy, _Mapping]] = ..., trainers: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., boot: _Optional[str] = ..., seat: _Optional[_Union[SeatRequest, _Mapping]] = ..., rank: _Optional[int] = ...) -> None: ...

class Attendance(_message.Message):
    __slots__ = ("boot", "lease_seconds", "round", "seniority", "progress")
    BOOT_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SENIORITY_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    boot: str
    lease_seconds: float
    round: int
    seniority: int
    progress: Progress
    def __init__(self, boot: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., round: _Optional[int] = ..., seniority: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("version", "trainers")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    version: int
    trainers: int
    def __init__(self, version: _Optional[int] = ..., trainers: _Optional[int] = ...) -> None: ...

class ElectRequest(_message.Message):
    __slots__ = ("trainer", "wait_seconds", "awaits_rank_0")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AWAITS_RANK_0_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    wait_seconds: float
    awaits_rank_0: bool
    def __init__(self, trainer: _Optional[str] = ..., wait_seconds: _Optional[float] = ..., awaits_rank_0: bool = ...) -> None: ...

class ElectResponse(_message.Message):
    __slots__ = ("attempt", "initialized", "rank")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    INITIALIZED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    initialized: bool
    rank: int
    def __init__(self, attempt: _Optional[int] = ..., initialized: bool = ..., rank: _Optional[int] = ...) -> None: ...

class SeatRequest(_message.Message):
    __slots__ = ("trainer", "round", "seniority", "progress", "job")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SENIORITY_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    round: int
    seniority: int
    progress: Progress
    job: str
    def __init__(self, trainer: _Optional[str] = ..., round: _Optional[int] = ..., seniority: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., job: _Optional[str] = ...) -> None: ...

class SeatResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("trainer", "finished")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    finished: bool
    def __init__(self, trainer: _Optional[str] = ..., finished: bool = ...) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenLaneRequest(_message.Message):
    __slots__ = ("direct", "addresses", "last_ticket", "rdma")
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    LAST_TICKET_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    direct: bool
    addresses: _containers.RepeatedScalarFieldContainer[str]
    last_ticket: bytes
    rdma: bool
    def __init__(self, direct: bool = ..., addresses: _Optional[_Iterable[str]] = ..., last_ticket: _Optional[bytes] = ..., rdma: bool = ...) -> None: ...

class LaneOffer(_message.Message):
    __slots__ = ("ticket", "tcp_port", "unix_name", "shard", "lane_is_idle", "tls_port")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    UNIX_NAME_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    LANE_IS_IDLE_FIELD_NUMBER: _ClassVar[int]
    TLS_PORT_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    tcp_port: int
    unix_name: str
    shard: ShardInfo
    lane_is_idle: bool
    tls_port: int
    def __init__(self, ticket: _Optional[bytes] = ..., tcp_port: _Optional[int] = ..., unix_name: _Optional[str] = ..., shard: _Optional[_Union[ShardInfo, _Mapping]] = ..., lane_is_idle: bool = ..., tls_port: _Optional[int] = ...) -> None: ...

class HoldRequest(_message.Message):
    __slots__ = ("hold", "job", "index", "shards", "releases")
    HOLD_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    hold: str
    job: str
    index: int
    shards: int
    releases: bool
    def __init__(self, hold: _Optional[str] = ..., job: _Optional[str] = ..., index: _Optional[int] = ..., shards: _Optional[int] = ..., releases: bool = ...) -> None: ...

class HoldResponse(_message.Message):
    __slots__ = ("round", "changed", "acknowledged", "format")
    class AcknowledgedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    round: int
    changed: bool
    acknowledged: _containers.ScalarMap[str, int]
    format: int
    def __init__(self, round: _Optional[int] = ..., changed: bool = ..., acknowledged: _Optional[_Mapping[str, int]] = ..., format: _Optional[int] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("hold", "round", "folder", "final", "acknowledged", "format", "base")
    class AcknowledgedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    HOLD_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    hold: str
    round: int
    folder: str
    final: bool
    acknowledged: _containers.ScalarMap[str, int]
    format: int
    base: str
    def __init__(self, hold: _Optional[str] = ..., round: _Optional[int] = ..., folder: _Optional[str] = ..., final: bool = ..., acknowledged: _Optional[_Mapping[str, int]] = ..., format: _Optional[int] = ..., base: _Optional[str] = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("manifest",)
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    manifest: str
    def __init__(self, manifest: _Optional[str] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("wait_seconds", "revision")
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    wait_seconds: float
    revision: int
    def __init__(self, wait_seconds: _Optional[float] = ..., revision: _Optional[int] = ...) -> None: ...

class Copies(_message.Message):
    __slots__ = ("index", "shards", "cluster", "boot", "primary", "backups", "copy", "is_primary")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_FIELD_NUMBER: _ClassVar[int]
    BACKUPS_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    IS_PRIMARY_FIELD_NUMBER: _ClassVar[int]
    index: int
    shards: int
    cluster: str
    boot: str
    primary: str
    backups: _containers.RepeatedScalarFieldContainer[str]
    copy: str
    is_primary: bool
    def __init__(self, index: _Optional[int] = ..., shards: _Optional[int] = ..., cluster: _Optional[str] = ..., boot: _Optional[str] = ..., primary: _Optional[str] = ..., backups: _Optional[_Iterable[str]] = ..., copy: _Optional[str] = ..., is_primary: bool = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("copy", "candidate")
    COPY_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    copy: str
    candidate: Candidate
    def __init__(self, copy: _Optional[str] = ..., candidate: _Optional[_Union[Candidate, _Mapping]] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("address", "host", "pid", "flags", "memory_limit_bytes", "entries_version", "is_check")
    class FlagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_CHECK_FIELD_NUMBER: _ClassVar[int]
    address: str
    host: str
    pid: int
    flags: _containers.ScalarMap[str, str]
    memory_limit_bytes: int
    entries_version: int
    is_check: bool
    def __init__(self, address: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., flags: _Optional[_Mapping[str, str]] = ..., memory_limit_bytes: _Optional[int] = ..., entries_version: _Optional[int] = ..., is_check: bool = ...) -> None: ...

class FollowResponse(_message.Message):
    __slots__ = ("is_fed", "take_over", "is_in_sync")
    IS_FED_FIELD_NUMBER: _ClassVar[int]
    TAKE_OVER_FIELD_NUMBER: _ClassVar[int]
    IS_IN_SYNC_FIELD_NUMBER: _ClassVar[int]
    is_fed: bool
    take_over: bool
    is_in_sync: bool
    def __init__(self, is_fed: bool = ..., take_over: bool = ..., is_in_sync: bool = ...) -> None: ...

class EndRequest(_message.Message):
    __slots__ = ("cluster",)
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    def __init__(self, cluster: _Optional[str] = ...) -> None: ...

class EndResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
