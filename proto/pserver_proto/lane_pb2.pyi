from pserver_proto import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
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
    __slots__ = ("round", "header", "gradient", "write", "init", "table_call", "list_tables", "table_batch", "only_tables", "read", "last", "held")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    TABLE_CALL_FIELD_NUMBER: _ClassVar[int]
    LIST_TABLES_FIELD_NUMBER: _ClassVar[int]
    TABLE_BATCH_FIELD_NUMBER: _ClassVar[int]
    ONLY_TABLES_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    round: int
    header: Header
    gradient: Blocks
    write: Blocks
    init: Init
    table_call: TableCall
    list_tables: bool
    table_batch: TableBatch
    only_tables: _containers.RepeatedScalarFieldContainer[str]
    read: Blocks
    last: bool
    held: Held
    def __init__(self, round: _Optional[int] = ..., header: _Optional[_Union[Header, _Mapping]] = ..., gradient: _Optional[_Union[Blocks, _Mapping]] = ..., write: _Optional[_Union[Blocks, _Mapping]] = ..., init: _Optional[_Union[Init, _Mapping]] = ..., table_call: _Optional[_Union[TableCall, _Mapping]] = ..., list_tables: bool = ..., table_batch: _Optional[_Union[TableBatch, _Mapping]] = ..., only_tables: _Optional[_Iterable[str]] = ..., read: _Optional[_Union[Blocks, _Mapping]] = ..., last: bool = ..., held: _Optional[_Union[Held, _Mapping]] = ...) -> None: ...

class Held(_message.Message):
    __slots__ = ("stamp", "base")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    base: int
    def __init__(self, stamp: _Optional[int] = ..., base: _Optional[int] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("trainer", "boot", "push", "edits")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    boot: str
    push: Push
    edits: bool
    def __init__(self, trainer: _Optional[str] = ..., boot: _Optional[str] = ..., push: _Optional[_Union[Push, _Mapping]] = ..., edits: bool = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("weight", "slabs", "lr", "settings", "tables", "phase", "attempt", "order", "max_grad_norm", "norm", "local_steps", "digest")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PLAIN: _ClassVar[Push.Phase]
        TRIAL: _ClassVar[Push.Phase]
        COMMIT: _ClassVar[Push.Phase]
    PLAIN: Push.Phase
    TRIAL: Push.Phase
    COMMIT: Push.Phase
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SLABS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    weight: float
    slabs: _containers.RepeatedScalarFieldContainer[int]
    lr: float
    settings: _containers.RepeatedCompositeFieldContainer[_model_pb2.Settings]
    tables: _containers.RepeatedScalarFieldContainer[str]
    phase: Push.Phase
    attempt: int
    order: _containers.RepeatedScalarFieldContainer[int]
    max_grad_norm: float
    norm: float
    local_steps: int
    digest: int
    def __init__(self, weight: _Optional[float] = ..., slabs: _Optional[_Iterable[int]] = ..., lr: _Optional[float] = ..., settings: _Optional[_Iterable[_Union[_model_pb2.Settings, _Mapping]]] = ..., tables: _Optional[_Iterable[str]] = ..., phase: _Optional[_Union[Push.Phase, str]] = ..., attempt: _Optional[int] = ..., order: _Optional[_Iterable[int]] = ..., max_grad_norm: _Optional[float] = ..., norm: _Optional[float] = ..., local_steps: _Optional[int] = ..., digest: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("kind", "squares", "norm", "order")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REDO: _ClassVar[Verdict.Kind]
        CLEAN: _ClassVar[Verdict.Kind]
        ABSENT: _ClassVar[Verdict.Kind]
    REDO: Verdict.Kind
    CLEAN: Verdict.Kind
    ABSENT: Verdict.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    kind: Verdict.Kind
    squares: _containers.RepeatedScalarFieldContainer[float]
    norm: float
    order: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Verdict.Kind, str]] = ..., squares: _Optional[_Iterable[float]] = ..., norm: _Optional[float] = ..., order: _Optional[_Iterable[int]] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("slab", "spans", "dtype", "slot", "int8", "masked", "sparse")
    SLAB_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    INT8_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    slab: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    dtype: _model_pb2.DType
    slot: str
    int8: bool
    masked: bool
    sparse: bool
    def __init__(self, slab: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., dtype: _Optional[_Union[_model_pb2.DType, str]] = ..., slot: _Optional[str] = ..., int8: bool = ..., masked: bool = ..., sparse: bool = ...) -> None: ...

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

class TableCall(_message.Message):
    __slots__ = ("action", "table", "dtype", "settings", "part", "parts", "attempt", "load")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DECLARE: _ClassVar[TableCall.Action]
        READ: _ClassVar[TableCall.Action]
        USE: _ClassVar[TableCall.Action]
        WRITE: _ClassVar[TableCall.Action]
        GRADIENT: _ClassVar[TableCall.Action]
        CLEAR: _ClassVar[TableCall.Action]
        SCAN: _ClassVar[TableCall.Action]
        DELETE: _ClassVar[TableCall.Action]
        DEFINE: _ClassVar[TableCall.Action]
        START_SCAN: _ClassVar[TableCall.Action]
        SCAN_CHANGES: _ClassVar[TableCall.Action]
        BEGIN_LOAD: _ClassVar[TableCall.Action]
        LOAD_ROWS: _ClassVar[TableCall.Action]
        END_LOAD: _ClassVar[TableCall.Action]
    DECLARE: TableCall.Action
    READ: TableCall.Action
    USE: TableCall.Action
    WRITE: TableCall.Action
    GRADIENT: TableCall.Action
    CLEAR: TableCall.Action
    SCAN: TableCall.Action
    DELETE: TableCall.Action
    DEFINE: TableCall.Action
    START_SCAN: TableCall.Action
    SCAN_CHANGES: TableCall.Action
    BEGIN_LOAD: TableCall.Action
    LOAD_ROWS: TableCall.Action
    END_LOAD: TableCall.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    action: TableCall.Action
    table: _model_pb2.Table
    dtype: _model_pb2.DType
    settings: int
    part: int
    parts: int
    attempt: int
    load: int
    def __init__(self, action: _Optional[_Union[TableCall.Action, str]] = ..., table: _Optional[_Union[_model_pb2.Table, _Mapping]] = ..., dtype: _Optional[_Union[_model_pb2.DType, str]] = ..., settings: _Optional[int] = ..., part: _Optional[int] = ..., parts: _Optional[int] = ..., attempt: _Optional[int] = ..., load: _Optional[int] = ...) -> None: ...

class TableBatch(_message.Message):
    __slots__ = ("action", "groups", "dtype")
    class Group(_message.Message):
        __slots__ = ("tables", "settings")
        TABLES_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        tables: _containers.RepeatedCompositeFieldContainer[_model_pb2.Table]
        settings: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, tables: _Optional[_Iterable[_Union[_model_pb2.Table, _Mapping]]] = ..., settings: _Optional[_Iterable[int]] = ...) -> None: ...
    ACTION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    action: TableCall.Action
    groups: _containers.RepeatedCompositeFieldContainer[TableBatch.Group]
    dtype: _model_pb2.DType
    def __init__(self, action: _Optional[_Union[TableCall.Action, str]] = ..., groups: _Optional[_Iterable[_Union[TableBatch.Group, _Mapping]]] = ..., dtype: _Optional[_Union[_model_pb2.DType, str]] = ...) -> None: ...

class TableList(_message.Message):
    __slots__ = ("entries", "dropped")
    class Entry(_message.Message):
        __slots__ = ("table", "rows", "current")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        CURRENT_FIELD_NUMBER: _ClassVar[int]
        table: _model_pb2.Table
        rows: int
        current: _model_pb2.Table
        def __init__(self, table: _Optional[_Union[_model_pb2.Table, _Mapping]] = ..., rows: _Optional[int] = ..., current: _Optional[_Union[_model_pb2.Table, _Mapping]] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[TableList.Entry]
    dropped: _containers.RepeatedCompositeFieldContainer[_model_pb2.Table]
    def __init__(self, entries: _Optional[_Iterable[_Union[TableList.Entry, _Mapping]]] = ..., dropped: _Optional[_Iterable[_Union[_model_pb2.Table, _Mapping]]] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("history", "stamp", "removals", "seen")
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    REMOVALS_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    history: int
    stamp: int
    removals: int
    seen: int
    def __init__(self, history: _Optional[int] = ..., stamp: _Optional[int] = ..., removals: _Optional[int] = ..., seen: _Optional[int] = ...) -> None: ...

class ScanStart(_message.Message):
    __slots__ = ("job", "position", "slots", "continues", "removed")
    JOB_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    job: str
    position: Position
    slots: int
    continues: bool
    removed: bytes
    def __init__(self, job: _Optional[str] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., slots: _Optional[int] = ..., continues: bool = ..., removed: _Optional[bytes] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("error", "version", "trainers", "lost", "warnings", "verdict", "stamp", "base")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    error: Error
    version: int
    trainers: int
    lost: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    verdict: Verdict
    stamp: int
    base: int
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., version: _Optional[int] = ..., trainers: _Optional[int] = ..., lost: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., stamp: _Optional[int] = ..., base: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
