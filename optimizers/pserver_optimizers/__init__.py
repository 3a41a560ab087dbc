"""Update rules and schedules. Importing this package loads no compiler and no device library."""

import typing

from pserver_optimizers import rules, schedules
from pserver_optimizers.base import Optimizer as Optimizer
from pserver_optimizers.rules import *  # noqa: F403 - so that a new rule changes one file
from pserver_optimizers.schedules import *  # noqa: F403

if not typing.TYPE_CHECKING:  # type checkers follow the imports, but cannot read a computed list
    __all__ = ["Optimizer", *rules.__all__, *schedules.__all__]
