"""`pserver inspect`, and progress on a terminal."""

import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import numpy as np
import pytest

from pserver import cli
from pserver_proto.files.locations import size_of
from tests.support.harness import join
from tests.support.tables import ones
from tests.system.checkpoints.saved import chain, flip_a_bit


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        status = cli.main(["inspect", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def test_checkpoints_and_model_files(start_cluster, connect, root, inspect):
    ps = join(connect(start_cluster(1, checkpoint_dir=root)), {"w": np.zeros((2, 3), np.float32)})
    ps.init_table("users", 2, None)
    ps.set_rows("users", *ones(np.arange(1500), 2))
    ps.send_grads({})
    best = root / ps.save_checkpoint("best")
    ps.save_model(str(model := root.parent / "model.safetensors"))
    contents = {
        "parameters": {"w": {"dtype": "float32", "shape": [2, 3]}},
        "tables": {"users": {"rows": 1500, "dim": 2}},
    }
    (rows,), (dense,) = chain(best, 0, "rows"), chain(best, 0, "dense")

    newest, first = json.loads(inspect(root, "--json")[1])["checkpoints"]
    expected = {"name": "best", "version": 1, "bytes": size_of(rows) + size_of(dense)} | contents
    assert newest.items() >= expected.items() and first["version"] == 0
    assert 0 <= newest["age_seconds"] <= first["age_seconds"] < 180
    assert json.loads(inspect(model, "--json")[1])["model"].items() >= contents.items()
    for path in root, best, best / "manifest.json", model:
        status, text = inspect(path, "--verify")
        assert status == 0 and "users  1,500  2" in text and "(2, 3)" in text

    flip_a_bit(rows)
    assert inspect(root)[0] == 0
    status, text = inspect(root, "--verify")
    assert status == 1 and f"{rows} does not match its checksum" in text
    model.write_bytes(model.read_bytes()[:-1])
    assert "truncated" in inspect(model)[1] and inspect(model)[0] == 1
    assert inspect(root / "absent") == (2, f"pserver: {root / 'absent'} does not exist\n")


SLOW_WORK = """
import time
from pserver_proto.progress import Work, showing

work = Work()
with showing("saving", work.read), work.doing(4):
    work.add(1)
    time.sleep(2.5)
with showing("quick", work.read):
    pass
"""


def test_progress_shows_only_on_a_terminal_and_only_for_long_work():
    command, (screen, terminal) = [sys.executable, "-c", SLOW_WORK], pty.openpty()
    logged = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(command, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as file:
        while part := file.read(4096):
            shown += part
    assert b"saving:  25%" in shown and b"quick" not in shown
    assert logged.communicate()[0] == b""
