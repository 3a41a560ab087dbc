"""`pserver run`, as a user's shell sees it."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from pserver import LocalCluster
from tests.support.harness import ROOT
from tests.support.systems import linux_only
from tests.support.tools import require
from trainer_client import PServerError

RUN = [sys.executable, "-m", "pserver", "run"]

LINGERING = """
import subprocess, sys, time
from trainer_client import Client
with Client() as ps:
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("ready")
    ps.get_params()
"""

# Rank 0 dies once rank 1 has joined. Rank 2 joins only well after the shard has dropped rank 0.
DYING_EARLY = """
import os, time
from pserver_optimizers import Sum
from trainer_client import Client

def wait_until_listed(ps, names):
    while {each["name"] for each in ps.status()["trainers"]} != names:
        time.sleep(0.01)

with Client() as ps:
    if os.environ["RANK"] == "2":
        while not os.path.exists(__file__ + ".died"):
            time.sleep(0.01)
        wait_until_listed(ps, {"trainer 1"})
        time.sleep(2)
    if ps.begin_init_params():
        ps.init_param("n", 0, Sum())
        ps.finish_init_params()
    if os.environ["RANK"] == "0":
        wait_until_listed(ps, {"trainer 0", "trainer 1"})
        open(__file__ + ".died", "w").close()
        os._exit(9)
    print("the sum is", ps.step({"n": 1})["n"])
"""


def run(*arguments):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def test_the_demo_reaches_its_accuracy():
    result = run("--shards", 2, "--trainers", 2, ROOT / "examples/digits.py")
    assert result.returncode == 0, result.stdout
    found = re.findall(r"\[trainer \d\] final held-out accuracy ([\d.]+)%", result.stdout)
    assert len(found) == 2 and min(map(float, found)) >= 95


def test_output_is_labelled_and_the_first_failure_is_the_status(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys\n"
        "print(os.environ['WORLD_SIZE'], os.environ['PSERVER_ADDRESS'].count(','), sys.argv[1:])\n"
        "sys.stderr.buffer.write(b'no newline \\xff')\n"
        "sys.exit(7 * int(os.environ['RANK']))\n"
    )
    result = run("--shards", 2, "--trainers", 2, script, "--shards", "x")
    assert result.returncode == 7
    for line in ["[trainer 0] 2 1 ['--shards', 'x']", "[trainer 1] no newline", "[shard 1] "]:
        assert line in result.stdout
    assert "missing.py is neither" in run(tmp_path / "missing.py").stderr


@pytest.mark.mostly_extended
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_is_left_behind(tmp_path, number):
    script = tmp_path / "train.py"
    script.write_text(LINGERING)
    with subprocess.Popen([*RUN, script], stdout=subprocess.PIPE, text=True) as launcher:
        assert any("ready" in line for line in launcher.stdout)
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(number)
        output = launcher.stdout.read()
    assert len(descendants) == 5  # a shard, a trainer, its child, and a watchdog for each group
    _, alive = psutil.wait_procs(descendants, timeout=20)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert launcher.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert ("KeyboardInterrupt" in output) == (number == signal.SIGINT)


@pytest.mark.parametrize("resumes", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_trainer_that_fails_before_joining_ends_the_job(tmp_path, resumes):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys\n"
        "if os.environ['RANK'] in sys.argv[1:]: sys.exit(3)\n"
        "import trainer_client, pserver_optimizers as o\n"
        "ps = trainer_client.Client()\n"
        "if ps.begin_init_params(): ps.init_param('n', 0, o.Sum()), ps.finish_init_params()\n"
        "ps.step({'n': 1})\n"
    )
    job = ["--trainers", 2, "--checkpoint-dir", tmp_path / "job", script]
    if resumes:
        assert run(*job).returncode == 0
    result = run(*job, 1)
    assert result.returncode == 3 and "ended before it joined" in result.stdout


@pytest.mark.extended
def test_the_job_goes_on_if_a_trainer_dies_after_joining_while_another_starts(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(DYING_EARLY)
    result = run("--trainers", 3, script)
    assert result.returncode == 9 and result.stdout.count("the sum is 2") == 2, result.stdout


@linux_only("affinity")
def test_trainers_share_the_cores_that_they_may_use(monkeypatch):
    require("taskset")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    core = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(core), *RUN, "printenv", "OMP_NUM_THREADS"]
    assert "[trainer 0] 1\n" in subprocess.check_output(command, text=True, timeout=120)


def test_a_cluster_that_cannot_start_says_why():
    with pytest.raises(PServerError, match="abacus"), LocalCluster(2, device="abacus"):
        pass
