"""A client that comes, makes its calls and leaves. It records each call, and each warning."""

import itertools
import time
import warnings
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from pserver_proto.errors import PServerError
from tests.support.harness import wait_for
from tests.system.chaos import model
from tests.system.chaos.events import Events
from trainer_client import Client, PServerWarning
from trainer_client.operations import table_files

_TIMEOUT_SECONDS = 60
_PAUSE_SECONDS = 0.002  # between calls, so that those of several clients interleave


@dataclass
class Script:
    """`calls` are pairs of a kind and a number. A load's number is its base."""

    name: int
    address: str
    events: Events
    folder: Path
    transport: str
    calls: list = field(default_factory=list)
    policy: dict | None = None  # of a trainer
    loads_first: bool = False  # if elected, it gives its values by load_model
    lingers: bool = False  # it stays, idle, until the burst's other clients have left
    pauses_in: int | None = None  # the load that awaits a shard's death between weights and rows

    @contextmanager
    def call(self, kind, number=0):
        self.events.add("begin", client=self.name, kind=kind, number=number)
        outcome = {"acknowledged": True}
        try:
            yield outcome
        except PServerError as error:
            self.events.add("failure", client=self.name, kind=kind, text=str(error))
            raise
        self.events.add("end", client=self.name, kind=kind, number=number, **outcome)

    @contextmanager
    def connected(self):
        with warnings.catch_warnings(action="always", category=PServerWarning):
            warnings.showwarning = lambda text, *_: self.events.add(
                "warning", client=self.name, text=str(text)
            )
            with Client(self.address, transport=self.transport, timeout=_TIMEOUT_SECONDS) as ps:
                yield ps

    def run(self):
        with self.connected() as ps:
            if self.policy:
                self._join(ps)
            for kind, number in self.calls:
                self._make(ps, kind, number)
                time.sleep(_PAUSE_SECONDS)
            if self.lingers:
                self.events.add("lingers", client=self.name)
                wait_for(lambda: self.name in self.events.clients("wake"), 2 * _TIMEOUT_SECONDS)
                self._make(ps, "touch_all_shards", 0)

    def _join(self, ps):
        for attempt in itertools.count():
            if not ps.begin_init_params(**self.policy):
                return
            base = 10 * (100 * self.name + attempt)
            try:
                with self.call("init_param", base):
                    model.declare(ps, 0 if self.loads_first else base)
                    if self.loads_first:
                        ps.load_model(self._file(base))
                with self.call("finish_init_params", base):
                    ps.finish_init_params()
                return
            except PServerError as error:
                if "restarted during initialisation" not in str(error):
                    raise

    def _file(self, base):
        model.write_file(path := self.folder / f"model-{self.name}", base)
        return path

    def _pausing_before_rows(self):
        load, since = table_files.load, len(self.events.read())

        def pause_and_load(*arguments):
            if self.name not in self.events.clients("pauses"):
                self.events.add("pauses", client=self.name)
                wait_for(lambda: any(e.what == "dead" for e in self.events.read()[since:]), 120)
            load(*arguments)

        return mock.patch.object(table_files, "load", pause_and_load)

    def _make(self, ps, kind, number):
        if kind == "init_table":
            model.init_table(ps, "rows")
        elif kind == "load":
            path = self._file(number)
            pause = self._pausing_before_rows() if number == self.pauses_in else nullcontext()
            with pause, self.call(kind, number):
                ps.load_model(path)
        elif kind == "save":
            with suppress(PServerError), self.call(kind):  # it fails while a shard is away
                ps.save_checkpoint()
        else:
            with self.call(kind, number) as outcome:
                outcome["acknowledged"] = getattr(model, kind)(ps, number) is not False
