"""Whether the program is ending in success, which Python does not tell an atexit function."""

import dis
import functools
import gc
import sys
import threading
from types import FrameType

_exit_status: object = 1  # what the main thread last passed to sys.exit
_python_exit = sys.exit
_gc_switch = threading.Lock()


@functools.wraps(_python_exit)
def _exit(status: str | int | None = None, /) -> None:
    global _exit_status
    if threading.current_thread() is threading.main_thread():
        _exit_status = status
    _python_exit(status)


# On import, since `sys.exit(main())` looks the function up before `main` makes a Client.
sys.exit = _exit  # type: ignore[assignment]


def is_clean_exit(error: object = None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _main_frame() -> FrameType | None:
    """Python 3.11 can deadlock if it collects garbage in `_current_frames` (CPython gh-106883)."""
    with _gc_switch:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames().get(threading.main_thread().ident or 0)
        finally:
            if was_enabled:
                gc.enable()


class ScriptEnd:
    """Make it while the script runs, and ask it at exit."""

    def __init__(self) -> None:
        frame = _main_frame()
        while frame and frame.f_back:
            frame = frame.f_back
        self._frame = frame  # the outermost, which remembers its last instruction

    def is_success(self) -> bool:
        """Whether it ran to its end or called `sys.exit(0)`. `raise SystemExit` hides its status,
        and so counts as a failure."""
        frame = self._frame
        if frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return True
        return not hasattr(sys, "last_value") and is_clean_exit(SystemExit(_exit_status))
