"""Executors in processes of their own, under a standalone master.

The master and its workers each serve a page that cannot be turned off. SPARK_LOCAL_IP binds it.
"""

import re
import subprocess
from pathlib import Path

import pyspark
import pytest

from tests.support.harness import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]

# Executors that have nothing to do are released after a second, unless they hold a shard.
IDLE_EXECUTORS = """
import os, time
import numpy as np, psutil
import pserver.spark
from pserver_optimizers import Sum
from pyspark import SparkContext

def function(ps, rows):
    ps.begin_init_params()
    ps.init_param("w", np.zeros(1 << 20, np.int64), Sum())
    ps.finish_init_params()
    for _ in rows:
        ps.send_grads({"w": np.ones(1 << 20, np.int64)})
        time.sleep(1)  # a slow model, so that the other executor idles
    shards = [p for p in psutil.Process(driver).parent().children(recursive=True)
              if p.status() != "zombie" and "pserver serve" in " ".join(p.cmdline())]
    assert len({shard.cwd() for shard in shards}) == 2, "each executor has its own folder"

driver = os.getpid()
with SparkContext() as context:
    params = pserver.spark.train(context.parallelize(range(6), 1), function, device="cpu")
print("sums:", np.unique(params["w"]))
"""


@pytest.fixture
def submit(spark_environment, spark_settings, tmp_path):
    home = tmp_path / "spark"  # workers write under it
    home.mkdir()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    scala = next(home.glob("jars/spark-core_*")).name.split("_")[1].split("-")[0]
    environment = spark_environment | {"SPARK_HOME": str(home), "SPARK_SCALA_VERSION": scala}

    def submit(script, settings):
        settings = spark_settings | {"spark.executor.memory": "512m"} | settings
        command = [home / "bin/spark-submit", "--master", "local-cluster[2,1,1024]"]
        for name, value in settings.items():
            command += ["--conf", f"{name}={value}"]
        result = subprocess.run(
            [*command, script], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr[-5000:]
        return result.stdout

    return submit


def test_the_example_runs_under_spark_submit(submit):
    output = submit(ROOT / "examples/spark_digits.py", {})
    assert float(re.search(r"final held-out accuracy ([\d.]+)%", output)[1]) > 94


def test_shards_are_spread_out_and_survive_dynamic_allocation(submit, tmp_path):
    (tmp_path / "idle.py").write_text(IDLE_EXECUTORS)
    settings = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.initialExecutors": 2,
        "spark.dynamicAllocation.executorIdleTimeout": "3s",
    }
    assert "sums: [6]" in submit(tmp_path / "idle.py", settings)
