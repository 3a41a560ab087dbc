"""A daemon ignores a variable that it does not know, so a renamed flag would go unnoticed."""

import re
from dataclasses import fields

import pytest

from pserver.flags import Settings
from tests.support.harness import ROOT

FILES = [
    "Dockerfile",
    "docker-compose.yml",
    "docker-compose.gpu.yml",
    "deploy/kubernetes/shards.yaml",
    "deploy/kubernetes/trainers.yaml",
]


@pytest.mark.parametrize("file", FILES)
def test_every_variable_is_one_that_pserver_reads(file):
    known = {setting.name.upper() for setting in fields(Settings)} | {"ADDRESS", "TOKEN"}
    used = set(re.findall(r"PSERVER_(\w+)", (ROOT / file).read_text()))
    assert used
    assert used <= known
