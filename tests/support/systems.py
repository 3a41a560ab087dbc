"""Tests that cannot run on every system."""

import sys

import pytest


def linux_only(what):
    return pytest.mark.skipif(sys.platform != "linux", reason=f"only Linux has {what}")
