"""Warning of parameters and tables in which finite gradients have overflowed."""

import threading
from typing import Protocol

from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import FLOATS

MAX_NAMED = 4  # every reply carries the warnings, and a model that diverges overflows everywhere

_PREVENT = "Clip or scale the gradients, or lower the learning rate"
_RESTART = "restart the shards from a checkpoint"


class Warnings(Protocol):
    def post(self, subject: str, text: str) -> None: ...

    def withdraw(self, subject: str) -> None: ...


class Overflows:
    """Thread-safe. A parameter's warning stands until it is written, and a table's for good."""

    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings
        self._standing: set[str] = set()
        self._named: set[str] = set()  # those that have a warning of their own
        self._lock = threading.Lock()

    def in_parameter(self, spec: ParameterSpec, state: str | None) -> None:
        what = f"the {state} of parameter {spec.name}" if state else f"parameter {spec.name}"
        if spec.dtype not in FLOATS:
            text = f"{what} has overflowed {spec.dtype} and wrapped around. Set it again"
            self._post(spec.name, f"{text}, or give it a wider type")
        else:
            text = f"{what} has overflowed, and holds infinity or NaN. {_PREVENT}"
            self._post(spec.name, f"{text}; then set its values and state again, or {_RESTART}")

    def in_row(self, table: str, id_: int) -> None:
        text = f"row {id_} of table {table} has overflowed, and holds infinity or NaN"
        self._post(table, f"{text} in its values or state. {_PREVENT}; then {_RESTART}")

    def _post(self, name: str, text: str) -> None:
        with self._lock:
            self._standing.add(name)
            if name in self._named or len(self._named) < MAX_NAMED:
                self._named.add(name)
                self._warnings.post(f"overflow of {name}", text)
            else:
                self._warnings.post("overflows", f"more have overflowed, the first being {name}")

    def forget(self, name: str) -> None:
        """If values are still not finite, the next update reports them again."""
        if name not in self._standing:
            return
        with self._lock:
            self._standing.discard(name)
            self._named.discard(name)
            self._warnings.withdraw(f"overflow of {name}")
            if self._standing == self._named:
                self._warnings.withdraw("overflows")
