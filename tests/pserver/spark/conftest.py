import os
import sys

import psutil
import pytest

from tests.support.tools import require

# Spark listens on every interface, and serves a UI, unless it is told otherwise.
LOOPBACK = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "127.0.0.1"}
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",  # quicker for short runs
}


@pytest.fixture(scope="module")
def spark_environment():
    require("java")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (LOOPBACK | {"PYSPARK_PYTHON": sys.executable}).items():
            patch.setenv(name, value)
        yield dict(os.environ)


@pytest.fixture(scope="module")
def spark_settings():
    return SETTINGS


@pytest.fixture(scope="module")
def spark(spark_environment):
    """Two task slots, and two attempts for each task."""
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    with SparkSession.builder.master("local[2,2]").config(map=SETTINGS).getOrCreate() as session:
        yield session
        gateway = SparkContext._gateway
        workers = psutil.Process(gateway.proc.pid).children(recursive=True)
    gateway.shutdown()
    gateway.proc.stdin.close()  # which ends the JVM
    gateway.proc.wait()
    SparkContext._gateway = SparkContext._jvm = None
    psutil.wait_procs(workers, timeout=5)
