from pserver_proto import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResizeRequest(_message.Message):
    __slots__ = ("shards", "addresses")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    shards: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, shards: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class ResizeResponse(_message.Message):
    __slots__ = ("checkpoint", "checkpoint_error")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ERROR_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    checkpoint_error: str
    def __init__(self, checkpoint: _Optional[str] = ..., checkpoint_error: _Optional[str] = ...) -> None: ...

class LayoutRequest(_message.Message):
    __slots__ = ("newer_than",)
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    newer_than: int
    def __init__(self, newer_than: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("number", "shards")
    class Shard(_message.Message):
        __slots__ = ("address", "boot", "backups", "first_boot")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        BOOT_FIELD_NUMBER: _ClassVar[int]
        BACKUPS_FIELD_NUMBER: _ClassVar[int]
        FIRST_BOOT_FIELD_NUMBER: _ClassVar[int]
        address: str
        boot: str
        backups: _containers.RepeatedScalarFieldContainer[str]
        first_boot: str
        def __init__(self, address: _Optional[str] = ..., boot: _Optional[str] = ..., backups: _Optional[_Iterable[str]] = ..., first_boot: _Optional[str] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    number: int
    shards: _containers.RepeatedCompositeFieldContainer[Layout.Shard]
    def __init__(self, number: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[Layout.Shard, _Mapping]]] = ...) -> None: ...

class MoveRequest(_message.Message):
    __slots__ = ("resize", "step", "plan", "arrival", "rounds", "ending")
    class Step(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SURVEY: _ClassVar[MoveRequest.Step]
        BEGIN: _ClassVar[MoveRequest.Step]
        SEND: _ClassVar[MoveRequest.Step]
        ARRIVE: _ClassVar[MoveRequest.Step]
        HOLD: _ClassVar[MoveRequest.Step]
        DRAIN: _ClassVar[MoveRequest.Step]
        FREEZE: _ClassVar[MoveRequest.Step]
        PREPARE: _ClassVar[MoveRequest.Step]
    SURVEY: MoveRequest.Step
    BEGIN: MoveRequest.Step
    SEND: MoveRequest.Step
    ARRIVE: MoveRequest.Step
    HOLD: MoveRequest.Step
    DRAIN: MoveRequest.Step
    FREEZE: MoveRequest.Step
    PREPARE: MoveRequest.Step
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    resize: str
    step: MoveRequest.Step
    plan: MovePlan
    arrival: Arrival
    rounds: Rounds
    ending: MoveEnding
    def __init__(self, resize: _Optional[str] = ..., step: _Optional[_Union[MoveRequest.Step, str]] = ..., plan: _Optional[_Union[MovePlan, _Mapping]] = ..., arrival: _Optional[_Union[Arrival, _Mapping]] = ..., rounds: _Optional[_Union[Rounds, _Mapping]] = ..., ending: _Optional[_Union[MoveEnding, _Mapping]] = ...) -> None: ...

class MoveResponse(_message.Message):
    __slots__ = ("survey", "sent_bytes", "rounds", "ending")
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    survey: Survey
    sent_bytes: int
    rounds: Rounds
    ending: MoveEnding
    def __init__(self, survey: _Optional[_Union[Survey, _Mapping]] = ..., sent_bytes: _Optional[int] = ..., rounds: _Optional[_Union[Rounds, _Mapping]] = ..., ending: _Optional[_Union[MoveEnding, _Mapping]] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("boot", "parameters", "tables", "table_bytes", "memory_bytes", "memory_limit_bytes", "machine_bytes")
    class TableBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BOOT_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    TABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MACHINE_BYTES_FIELD_NUMBER: _ClassVar[int]
    boot: str
    parameters: _containers.RepeatedCompositeFieldContainer[_model_pb2.Parameter]
    tables: _containers.RepeatedCompositeFieldContainer[_model_pb2.Table]
    table_bytes: _containers.ScalarMap[str, int]
    memory_bytes: int
    memory_limit_bytes: int
    machine_bytes: int
    def __init__(self, boot: _Optional[str] = ..., parameters: _Optional[_Iterable[_Union[_model_pb2.Parameter, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[_model_pb2.Table, _Mapping]]] = ..., table_bytes: _Optional[_Mapping[str, int]] = ..., memory_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., machine_bytes: _Optional[int] = ...) -> None: ...

class MovePlan(_message.Message):
    __slots__ = ("resize", "layout", "parameters", "tables")
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    resize: str
    layout: Layout
    parameters: _containers.RepeatedCompositeFieldContainer[_model_pb2.Parameter]
    tables: _containers.RepeatedCompositeFieldContainer[_model_pb2.Table]
    def __init__(self, resize: _Optional[str] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., parameters: _Optional[_Iterable[_Union[_model_pb2.Parameter, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[_model_pb2.Table, _Mapping]]] = ...) -> None: ...

class Arrival(_message.Message):
    __slots__ = ("blocks", "rows")
    class Block(_message.Message):
        __slots__ = ("name", "number", "slots", "writes")
        class SlotsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: bytes
            def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        SLOTS_FIELD_NUMBER: _ClassVar[int]
        WRITES_FIELD_NUMBER: _ClassVar[int]
        name: str
        number: int
        slots: _containers.ScalarMap[str, bytes]
        writes: int
        def __init__(self, name: _Optional[str] = ..., number: _Optional[int] = ..., slots: _Optional[_Mapping[str, bytes]] = ..., writes: _Optional[int] = ...) -> None: ...
    class Rows(_message.Message):
        __slots__ = ("table", "store", "removed", "states", "columns", "are_new")
        class ColumnsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: bytes
            def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
        TABLE_FIELD_NUMBER: _ClassVar[int]
        STORE_FIELD_NUMBER: _ClassVar[int]
        REMOVED_FIELD_NUMBER: _ClassVar[int]
        STATES_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        ARE_NEW_FIELD_NUMBER: _ClassVar[int]
        table: str
        store: str
        removed: bytes
        states: _containers.RepeatedScalarFieldContainer[str]
        columns: _containers.ScalarMap[str, bytes]
        are_new: bool
        def __init__(self, table: _Optional[str] = ..., store: _Optional[str] = ..., removed: _Optional[bytes] = ..., states: _Optional[_Iterable[str]] = ..., columns: _Optional[_Mapping[str, bytes]] = ..., are_new: bool = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Arrival.Block]
    rows: _containers.RepeatedCompositeFieldContainer[Arrival.Rows]
    def __init__(self, blocks: _Optional[_Iterable[_Union[Arrival.Block, _Mapping]]] = ..., rows: _Optional[_Iterable[_Union[Arrival.Rows, _Mapping]]] = ...) -> None: ...

class Rounds(_message.Message):
    __slots__ = ("round", "trainers")
    class TrainersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    round: int
    trainers: _containers.ScalarMap[str, int]
    def __init__(self, round: _Optional[int] = ..., trainers: _Optional[_Mapping[str, int]] = ...) -> None: ...

class MoveEnding(_message.Message):
    __slots__ = ("job", "steps")
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    job: str
    steps: _containers.ScalarMap[str, int]
    def __init__(self, job: _Optional[str] = ..., steps: _Optional[_Mapping[str, int]] = ...) -> None: ...
