from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Caller(_message.Message):
    __slots__ = ("trainer", "boot", "wait_seconds")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    boot: str
    wait_seconds: float
    def __init__(self, trainer: _Optional[str] = ..., boot: _Optional[str] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class TakeRequest(_message.Message):
    __slots__ = ("caller", "name", "count", "epoch", "hand", "received", "finished", "failed", "round", "want", "action")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        POLL: _ClassVar[TakeRequest.Action]
        TAKE: _ClassVar[TakeRequest.Action]
        TAKE_OR_END: _ClassVar[TakeRequest.Action]
        LEAVE: _ClassVar[TakeRequest.Action]
        CANCEL: _ClassVar[TakeRequest.Action]
    POLL: TakeRequest.Action
    TAKE: TakeRequest.Action
    TAKE_OR_END: TakeRequest.Action
    LEAVE: TakeRequest.Action
    CANCEL: TakeRequest.Action
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    HAND_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    name: str
    count: int
    epoch: Epoch
    hand: int
    received: int
    finished: int
    failed: bool
    round: int
    want: int
    action: TakeRequest.Action
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., name: _Optional[str] = ..., count: _Optional[int] = ..., epoch: _Optional[_Union[Epoch, _Mapping]] = ..., hand: _Optional[int] = ..., received: _Optional[int] = ..., finished: _Optional[int] = ..., failed: bool = ..., round: _Optional[int] = ..., want: _Optional[int] = ..., action: _Optional[_Union[TakeRequest.Action, str]] = ...) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("number", "checksum", "lockstep", "done")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    LOCKSTEP_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    number: int
    checksum: int
    lockstep: bool
    done: int
    def __init__(self, number: _Optional[int] = ..., checksum: _Optional[int] = ..., lockstep: bool = ..., done: _Optional[int] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("number", "epoch", "filler")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    FILLER_FIELD_NUMBER: _ClassVar[int]
    number: int
    epoch: int
    filler: bool
    def __init__(self, number: _Optional[int] = ..., epoch: _Optional[int] = ..., filler: bool = ...) -> None: ...

class TakeResponse(_message.Message):
    __slots__ = ("state", "tasks", "holds_up_round", "waiting_for", "remaining", "late", "trainers")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OPEN: _ClassVar[TakeResponse.State]
        WAIT: _ClassVar[TakeResponse.State]
        END: _ClassVar[TakeResponse.State]
        LOST: _ClassVar[TakeResponse.State]
    OPEN: TakeResponse.State
    WAIT: TakeResponse.State
    END: TakeResponse.State
    LOST: TakeResponse.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_UP_ROUND_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    REMAINING_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    state: TakeResponse.State
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    holds_up_round: bool
    waiting_for: str
    remaining: int
    late: int
    trainers: int
    def __init__(self, state: _Optional[_Union[TakeResponse.State, str]] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., holds_up_round: bool = ..., waiting_for: _Optional[str] = ..., remaining: _Optional[int] = ..., late: _Optional[int] = ..., trainers: _Optional[int] = ...) -> None: ...

class ShareRequest(_message.Message):
    __slots__ = ("caller", "name", "seed", "needs_seed")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    NEEDS_SEED_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    name: str
    seed: int
    needs_seed: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., name: _Optional[str] = ..., seed: _Optional[int] = ..., needs_seed: bool = ...) -> None: ...

class ShareResponse(_message.Message):
    __slots__ = ("seed", "trainers", "started")
    SEED_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    seed: int
    trainers: int
    started: bool
    def __init__(self, seed: _Optional[int] = ..., trainers: _Optional[int] = ..., started: bool = ...) -> None: ...
