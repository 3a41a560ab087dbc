"""Runs the tests that need S3, which are left out wherever there is a network but loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import s3_server
from tests.support.loopback import has_only_loopback, only_loopback
from tests.support.systems import linux_only

pytestmark = [
    linux_only("network namespaces"),
    pytest.mark.skipif(has_only_loopback(), reason="the tests with S3 run directly here"),
    pytest.mark.timeout(3000),
]


@pytest.mark.parametrize(
    "which", ["not extended", pytest.param("extended", marks=pytest.mark.extended)]
)
def test_with_s3(which):
    s3_server.program()
    command = [*only_loopback(), sys.executable, "-m", "pytest", "-m", f"s3 and {which}"]
    result = subprocess.run([*command, Path(__file__).parent], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
