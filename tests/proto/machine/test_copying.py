import subprocess
import sys

import numpy as np
import pytest

from pserver_proto.machine import copying
from pserver_proto.machine.copying import copy_past_cache

SIZE = 64 << 10
NOISE = np.random.default_rng(0).integers(1, 256, 2 * SIZE, np.uint8)


@pytest.mark.parametrize("size", [0, 1, 63, SIZE - 1, SIZE, SIZE + 1, SIZE + 63])
def test_a_copy_writes_its_bytes_and_no_others_at_any_alignment(size):
    assert copying._kernel()
    for start in range(64, 128):
        source = NOISE[start % 7 :][:size]
        actual, expected = np.zeros((2, size + 256), np.uint8)
        expected[start : start + size] = source
        copy_past_cache(actual[start : start + size], source)
        assert np.array_equal(actual, expected)


def test_casts_and_strides_are_as_in_numpy():
    floats, spaced, packed = np.zeros(SIZE, "f4"), np.zeros(2 * SIZE, "u1"), np.zeros(SIZE, "u1")
    copy_past_cache(floats, NOISE[:SIZE])
    copy_past_cache(spaced[::2], NOISE[:SIZE])
    copy_past_cache(packed, NOISE[::2])
    assert np.array_equal(floats, NOISE[:SIZE])
    assert np.array_equal(spaced[::2], NOISE[:SIZE]) and not spaced[1::2].any()
    assert np.array_equal(packed, NOISE[::2])


def test_a_short_source_or_a_read_only_target_is_refused():
    with pytest.raises(ValueError, match="broadcast"):
        copy_past_cache(np.zeros(SIZE, "u1"), NOISE[: SIZE - 1])
    with pytest.raises(ValueError, match="read-only"):
        copy_past_cache(np.frombuffer(bytes(SIZE), "u1"), NOISE[:SIZE])


FORBIDDEN_TO_GENERATE_CODE = """
import ctypes, sys
import numpy as np
from pserver_proto.machine.copying import copy_past_cache

PR_SET_MDWE = 65  # as systemd's MemoryDenyWriteExecute
if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0):
    sys.exit(77)
copy_past_cache(target := np.zeros(100_000), np.ones(100_000))
assert target.all()
"""


def test_a_process_that_may_not_generate_code_still_copies():
    status = subprocess.run([sys.executable, "-c", FORBIDDEN_TO_GENERATE_CODE]).returncode
    if status == 77:
        pytest.skip("forbidding generated code needs Linux 6.3")
    assert status == 0
