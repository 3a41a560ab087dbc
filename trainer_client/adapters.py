"""What the framework adapters share: reading what a job holds, and comparing it with a model."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pserver_optimizers import Optimizer
from pserver_proto import release
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.lanes.payload import Call
from pserver_proto.model.specs import STEP, ParameterSpec, Policy
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import Array
from pserver_proto.service_pb2 import DescribeRequest, ShardInfo
from trainer_client.arrays.arguments import compression_type
from trainer_client.client import Client, SettingsByName, through_resizes
from trainer_client.operations import edits, state
from trainer_client.operations.forecast import Forecast
from trainer_client.operations.initialiser import RestartedError
from trainer_client.operations.model_files import Aliases
from trainer_client.operations.overlap import EarlyPush
from trainer_client.operations.tasks import Queues
from trainer_client.operations.weight_news import Stamps, WeightNews, read_weight_news
from trainer_client.params import Destinations, Params
from trainer_client.plans import Catalog
from trainer_client.transport.link import ResizedError

log = logging.getLogger(__name__)

_MAX_DIFFERENCES = 12
_ONE_MODEL = (
    "A job holds one model. Start new shards for another, or put all networks in one model, "
    "such as an nn.ModuleDict with a list of optimizers"
)

Specs = Mapping[str, ParameterSpec]


class Copy(ABC):
    """A model that can be read in place of a job: a `pserver.LocalCopy`."""

    _specs: Specs

    @abstractmethod
    def _table_spec(self, name: str) -> TableSpec | None: ...

    @abstractmethod
    def get_params(self, *, out: Mapping[str, Any] | None = None) -> Params: ...

    @abstractmethod
    def lookup(self, ids: Mapping[str, Any], *, create: bool = False) -> dict[str, Array]: ...


Source = Client | Copy


def held_specs(client: Source, *, wait: bool = True) -> Specs:
    """The job's parameters. Until it is initialised, wait, or without `wait` raise StateError."""
    if isinstance(client, Copy):
        return client._specs
    if not isinstance(client, Client):
        raise InvalidArgumentError(f"client must be a Client, not {type(client).__name__}")
    read = client._catalog if wait else partial(client._shards.catalog, wait=False)
    return client._shards.through_resizes(read).specs


def weight_changes(client: Client) -> int:
    """Grows with each call of this client that may have changed the job's weights."""
    return client._weight_changes


def note_aliases(client: Client, aliases: Aliases) -> None:
    """Tell `load_model` of the names that the job does not know."""
    client._aliases = aliases


@through_resizes
def weight_news(client: Client, held: Stamps) -> WeightNews:
    with client._reading() as catalog:
        client._shards.require(release.TABLES_IN_SERVICE, "LocalCopy")
        return read_weight_news(catalog, held, client._run)


@through_resizes
def is_sync(client: Client) -> bool:
    return client._catalog().policy.mode == "sync"


@through_resizes
def share_of_mean(client: Client) -> float:
    """The factor with which one push from each present trainer adds up to their mean."""
    if is_sync(client):
        return 1.0  # the shards take the mean
    with client._turn():
        return 1 / max(1, client._shards.count_trainers())


def on_missed_rounds(client: Client, method: Callable[[], None]) -> None:
    """Call `method`, while its object lives, when rounds went by as the client waited for tasks."""
    client._catch_up = weakref.WeakMethod(method)


def on_save(client: Client, method: Callable[[], None]) -> None:
    """Call `method`, while its object lives, before the client saves a model or a checkpoint."""
    client._before_save = weakref.WeakMethod(method)


def on_close(client: Client, function: Callable[[bool], None]) -> None:
    """Call `function` before the client closes: with True if the program is ending in success."""
    client._before_close.append(function)


def job_id(client: Client) -> str | None:
    return client._shards.links[0].job


def count_trainers(client: Client) -> int:
    """As of the trainer's last push or heartbeat."""
    return client._trainer.count if client._trainer else 1


def quorum(client: Client) -> int:
    """How many trainers this one expects at the job's start."""
    return client._trainer.quorum if client._trainer else 1


def trainer_name(client: Client) -> str:
    return client._name


def initialiser_rank(client: Client) -> int:
    """Of the trainer that gave the job its first weights. 0 if that is not known."""
    return client._trainer.initialiser_rank if client._trainer else 0


@through_resizes
def describe(client: Client) -> ShardInfo:
    shards = client._shards
    info: ShardInfo = shards.links[0].call("Describe", DescribeRequest(), shards.deadline())
    return info


@through_resizes
def read_counts(client: Client, names: Iterable[str]) -> dict[str, int]:
    """How many updates each of these parameters has had."""
    with client._reading() as catalog:
        counts = state.read(catalog, catalog.lookup(names), client._run, only_counts=True)
    return {name: slots[STEP] for name, slots in counts.items()}


def counts_writes(client: Client) -> bool:
    return client._shards.have(release.WRITE_COUNTS)


@through_resizes
def read_writes(client: Client) -> Counter[str]:
    """For each parameter, a number that changes when any client writes its weights."""
    shards, writes = client._shards, Counter[str]()
    with client._turn():
        for info in shards.describe(shards.deadline(), list_parameters=True):
            writes.update(dict(info.writes))
    return writes


@through_resizes
def drop_next_push(client: Client) -> None:
    """As after an eviction."""
    with client._turn():
        client._as_trainer(client._catalog()).stale = True


@through_resizes
def edit_params(client: Client, changes: Mapping[str, edits.Edit]) -> bool:
    """Write the values that have changed. False if the trainer had been evicted."""
    masked = client._shards.have(release.MASKED_WRITES)
    return _edit(client, lambda catalog: edits.calls(catalog, changes, masked=masked))


@through_resizes
def edit_state(client: Client, slots: state.State) -> bool:
    """`set_state`, of which a sync round takes one trainer's. False if it had been evicted."""
    return _edit(client, lambda catalog: state.write_calls(catalog, slots))


def _edit(client: Client, calls_for: Callable[[Catalog], list[list[Call]]]) -> bool:
    with client._reading() as catalog, client._changing():
        calls = calls_for(catalog)
        client._weight_changes += 1
        return client._as_trainer(catalog).edit(calls)


def queues(client: Client, feature: str) -> Queues:
    """The client's way to the job's queues. The error of an older shard names `feature`."""
    return client._open_queues(feature)


def use_compression(client: Client, compression: str) -> None:
    """Give the client this compression, unless it has another."""
    client._steps.use_compression(compression_type(compression))


@through_resizes
def pull_trained(client: Client, out: Mapping[str, Any]) -> Params:
    """`get_params` for a trainer that joins: with int8, the rounded weights of the others."""
    with client._reading() as catalog:
        pulled = Destinations(catalog.lookup(out), out)
        return pulled.finish(client._steps.pull_trained(client._trainer, catalog, pulled), out)


def step(
    client: Client,
    grads: Mapping[str, Any],
    out: Mapping[str, Any],
    *,
    weight: float,
    settings: SettingsByName = None,
    max_grad_norm: float | None = None,
    forecast: Forecast | None = None,
    local_steps: int = 0,
) -> Params:
    """`Client.step`, which `forecast` may have begun and then learns from."""
    client._steps.local_steps = local_steps
    if forecast is None:  # a subclass of Client may override the public method
        return client.step(
            grads, out=out, weight=weight, settings=settings, max_grad_norm=max_grad_norm
        )
    return client._step(grads, out, weight, None, settings, max_grad_norm, forecast)


def is_closed(client: Client) -> bool:
    return client._shards.closed.is_set()


def begin_early(client: Client, forecast: Forecast, settings: SettingsByName) -> None:
    with client._turn(), suppress(ResizedError):  # the step follows it
        if client._trainer:
            client._steps.begin_early(client._trainer, forecast, settings)


def offer_early(client: Client, early: EarlyPush, name: str, gradient: Any) -> None:
    with client._turn():
        early.offer(name, gradient)


@through_resizes
def table_names(client: Client) -> list[str]:
    with client._turn():
        return [table.spec.name for table in client._tables.listed()]


def held_table(client: Source, name: str) -> TableSpec | None:
    if isinstance(client, Copy):
        return client._table_spec(name)
    with client._turn():
        return client._shards.through_resizes(partial(client._tables.find, name))


def ensure_table(
    client: Client, name: str, dim: int, rule: Optimizer | None, options: Mapping[str, Any]
) -> None:
    """Like `init_table`, but an existing table's rule may differ in numeric settings, since pushes
    replace those. If `rule` is None, an existing table may have any rule."""
    try:
        client.init_table(name, dim, rule, **options)
    except InvalidArgumentError:
        held = held_table(client, name)
        if held is None or (rule is not None and _kind(rule) != _kind(held.optimizer)):
            raise
        client.init_table(name, dim, held.optimizer, **options)


def join(
    client: Client,
    specs: Specs,
    value_of: Callable[[str], object],
    *,
    mode: str,
    trainers: int | None,
    staleness: int | None,
    rank: int | None = None,
    init_tables: Callable[[], None] = lambda: None,
) -> bool:
    """Join a job that holds just these parameters. If elected, initialise it and return True.

    With a `rank`, it leaves that to lower ones.
    """
    client._rank, client._steps.sends_digest = rank, Policy(mode, staleness).mode == "sync"
    # Compare before joining, or a running job would wait for a trainer that is then refused.
    with suppress(StateError):
        require_same(specs, held_specs(client, wait=False), optimizers=True)
    while client.begin_init_params(mode=mode, trainers=trainers, staleness=staleness):
        try:
            for spec in specs.values():
                client.init_param(spec.name, value_of(spec.name), spec.optimizer)
            init_tables()
            client.finish_init_params()
        except RestartedError as error:
            log.warning("%s", error)
        else:
            return True
    require_same(specs, held_specs(client), optimizers=True)
    return False


def require_same(own: Specs, held: Specs, *, optimizers: bool = False) -> None:
    """Optimizers are compared by kind only, since pushes may replace their settings."""
    differences = [f"{name} is only on the server" for name in held if name not in own]
    for name, spec in own.items():
        if name not in held:
            differences.append(f"{name} is not on the server")
            continue
        theirs = _traits(held[name])
        for trait, here in _traits(spec).items():
            if here != (there := theirs[trait]) and (optimizers or trait != "optimizer"):
                differences.append(f"{name} has {trait} {here} here, but {there} on the server")
    if len(differences) > _MAX_DIFFERENCES:
        differences[_MAX_DIFFERENCES:] = [f"and {len(differences) - _MAX_DIFFERENCES} more"]
    if differences:
        lines = "\n  ".join(["the model differs from the one on the server:", *differences])
        raise InvalidArgumentError(f"{lines}\n{_ONE_MODEL}" if optimizers else lines)


def _traits(spec: ParameterSpec) -> dict[str, object]:
    return {"shape": spec.shape, "type": spec.dtype, "optimizer": _kind(spec.optimizer)}


def _kind(rule: Optimizer | None) -> str:
    if rule is None:
        return "none"
    flags = [name for name, value in vars(rule).items() if value is True and name[0] != "_"]
    return " with ".join([type(rule).__name__, *flags])
