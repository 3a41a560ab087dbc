from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Optimizer(_message.Message):
    __slots__ = ("sum", "sgd", "adagrad", "adam", "adamw", "rmsprop", "adadelta", "ftrl", "delayed_nesterov", "nadam", "radam", "adamax", "lion")
    SUM_FIELD_NUMBER: _ClassVar[int]
    SGD_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    ADAMW_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_FIELD_NUMBER: _ClassVar[int]
    ADADELTA_FIELD_NUMBER: _ClassVar[int]
    FTRL_FIELD_NUMBER: _ClassVar[int]
    DELAYED_NESTEROV_FIELD_NUMBER: _ClassVar[int]
    NADAM_FIELD_NUMBER: _ClassVar[int]
    RADAM_FIELD_NUMBER: _ClassVar[int]
    ADAMAX_FIELD_NUMBER: _ClassVar[int]
    LION_FIELD_NUMBER: _ClassVar[int]
    sum: Sum
    sgd: SGD
    adagrad: Adagrad
    adam: Adam
    adamw: AdamW
    rmsprop: RMSprop
    adadelta: Adadelta
    ftrl: Ftrl
    delayed_nesterov: DelayedNesterov
    nadam: NAdam
    radam: RAdam
    adamax: Adamax
    lion: Lion
    def __init__(self, sum: _Optional[_Union[Sum, _Mapping]] = ..., sgd: _Optional[_Union[SGD, _Mapping]] = ..., adagrad: _Optional[_Union[Adagrad, _Mapping]] = ..., adam: _Optional[_Union[Adam, _Mapping]] = ..., adamw: _Optional[_Union[AdamW, _Mapping]] = ..., rmsprop: _Optional[_Union[RMSprop, _Mapping]] = ..., adadelta: _Optional[_Union[Adadelta, _Mapping]] = ..., ftrl: _Optional[_Union[Ftrl, _Mapping]] = ..., delayed_nesterov: _Optional[_Union[DelayedNesterov, _Mapping]] = ..., nadam: _Optional[_Union[NAdam, _Mapping]] = ..., radam: _Optional[_Union[RAdam, _Mapping]] = ..., adamax: _Optional[_Union[Adamax, _Mapping]] = ..., lion: _Optional[_Union[Lion, _Mapping]] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SGD(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "momentum", "dampening", "nesterov")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    momentum: float
    dampening: float
    nesterov: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., momentum: _Optional[float] = ..., dampening: _Optional[float] = ..., nesterov: bool = ...) -> None: ...

class Adagrad(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "lr_decay", "initial_accumulator_value", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    lr_decay: float
    initial_accumulator_value: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., lr_decay: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class RMSprop(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "alpha", "eps", "momentum", "centered")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    CENTERED_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    alpha: float
    eps: float
    momentum: float
    centered: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., alpha: _Optional[float] = ..., eps: _Optional[float] = ..., momentum: _Optional[float] = ..., centered: bool = ...) -> None: ...

class Adadelta(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "rho", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    RHO_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    rho: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., rho: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class Adam(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "betas", "eps", "amsgrad", "decoupled_weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    DECOUPLED_WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    amsgrad: bool
    decoupled_weight_decay: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., amsgrad: bool = ..., decoupled_weight_decay: bool = ...) -> None: ...

class AdamW(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "betas", "eps", "amsgrad")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    amsgrad: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., amsgrad: bool = ...) -> None: ...

class NAdam(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "betas", "eps", "decoupled_weight_decay", "momentum_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    DECOUPLED_WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    decoupled_weight_decay: bool
    momentum_decay: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., decoupled_weight_decay: bool = ..., momentum_decay: _Optional[float] = ...) -> None: ...

class RAdam(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "betas", "eps", "decoupled_weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    DECOUPLED_WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    decoupled_weight_decay: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., decoupled_weight_decay: bool = ...) -> None: ...

class Adamax(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "betas", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ...) -> None: ...

class Lion(_message.Message):
    __slots__ = ("lr", "weight_decay", "maximize", "regularization", "lr_mult", "decay_mult", "schedule", "betas")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    REGULARIZATION_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    DECAY_MULT_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    maximize: bool
    regularization: str
    lr_mult: float
    decay_mult: float
    schedule: Schedule
    betas: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., regularization: _Optional[str] = ..., lr_mult: _Optional[float] = ..., decay_mult: _Optional[float] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., betas: _Optional[_Iterable[float]] = ...) -> None: ...

class Ftrl(_message.Message):
    __slots__ = ("lr", "beta", "l1", "l2", "initial_accumulator_value")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    L1_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta: float
    l1: float
    l2: float
    initial_accumulator_value: float
    def __init__(self, lr: _Optional[float] = ..., beta: _Optional[float] = ..., l1: _Optional[float] = ..., l2: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ...) -> None: ...

class DelayedNesterov(_message.Message):
    __slots__ = ("lr", "momentum", "period")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    period: int
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., period: _Optional[int] = ...) -> None: ...

class Schedule(_message.Message):
    __slots__ = ("step", "multi_step", "exponential", "inverse", "polynomial", "sigmoid", "linear", "cosine", "warmup")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MULTI_STEP_FIELD_NUMBER: _ClassVar[int]
    EXPONENTIAL_FIELD_NUMBER: _ClassVar[int]
    INVERSE_FIELD_NUMBER: _ClassVar[int]
    POLYNOMIAL_FIELD_NUMBER: _ClassVar[int]
    SIGMOID_FIELD_NUMBER: _ClassVar[int]
    LINEAR_FIELD_NUMBER: _ClassVar[int]
    COSINE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    step: StepDecay
    multi_step: MultiStepDecay
    exponential: ExponentialDecay
    inverse: InverseDecay
    polynomial: PolynomialDecay
    sigmoid: SigmoidDecay
    linear: LinearDecay
    cosine: CosineDecay
    warmup: Warmup
    def __init__(self, step: _Optional[_Union[StepDecay, _Mapping]] = ..., multi_step: _Optional[_Union[MultiStepDecay, _Mapping]] = ..., exponential: _Optional[_Union[ExponentialDecay, _Mapping]] = ..., inverse: _Optional[_Union[InverseDecay, _Mapping]] = ..., polynomial: _Optional[_Union[PolynomialDecay, _Mapping]] = ..., sigmoid: _Optional[_Union[SigmoidDecay, _Mapping]] = ..., linear: _Optional[_Union[LinearDecay, _Mapping]] = ..., cosine: _Optional[_Union[CosineDecay, _Mapping]] = ..., warmup: _Optional[_Union[Warmup, _Mapping]] = ...) -> None: ...

class StepDecay(_message.Message):
    __slots__ = ("size", "gamma")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    size: int
    gamma: float
    def __init__(self, size: _Optional[int] = ..., gamma: _Optional[float] = ...) -> None: ...

class MultiStepDecay(_message.Message):
    __slots__ = ("milestones", "gamma")
    MILESTONES_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    milestones: _containers.RepeatedScalarFieldContainer[int]
    gamma: float
    def __init__(self, milestones: _Optional[_Iterable[int]] = ..., gamma: _Optional[float] = ...) -> None: ...

class ExponentialDecay(_message.Message):
    __slots__ = ("gamma",)
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    def __init__(self, gamma: _Optional[float] = ...) -> None: ...

class InverseDecay(_message.Message):
    __slots__ = ("gamma", "power")
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    POWER_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    power: float
    def __init__(self, gamma: _Optional[float] = ..., power: _Optional[float] = ...) -> None: ...

class PolynomialDecay(_message.Message):
    __slots__ = ("steps", "power")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    POWER_FIELD_NUMBER: _ClassVar[int]
    steps: int
    power: float
    def __init__(self, steps: _Optional[int] = ..., power: _Optional[float] = ...) -> None: ...

class SigmoidDecay(_message.Message):
    __slots__ = ("size", "gamma")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    size: int
    gamma: float
    def __init__(self, size: _Optional[int] = ..., gamma: _Optional[float] = ...) -> None: ...

class LinearDecay(_message.Message):
    __slots__ = ("steps", "floor")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    steps: int
    floor: float
    def __init__(self, steps: _Optional[int] = ..., floor: _Optional[float] = ...) -> None: ...

class CosineDecay(_message.Message):
    __slots__ = ("steps", "floor")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    steps: int
    floor: float
    def __init__(self, steps: _Optional[int] = ..., floor: _Optional[float] = ...) -> None: ...

class Warmup(_message.Message):
    __slots__ = ("steps", "then")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    THEN_FIELD_NUMBER: _ClassVar[int]
    steps: int
    then: Schedule
    def __init__(self, steps: _Optional[int] = ..., then: _Optional[_Union[Schedule, _Mapping]] = ...) -> None: ...
