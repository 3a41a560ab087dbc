"""`pserver status`, Client.status(), metrics and logs."""

import http.client
import json
import logging
import re
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from pserver.logic.round import Windows
from pserver.monitoring.metrics import Metrics
from pserver.monitoring.status import Reporter
from pserver.monitoring.terminal import OneLineFormatter, status_text
from pserver_proto.model.placement import shards_of_rows
from pserver_proto.model.specs import Policy
from pserver_proto.net.addresses import Address
from tests.support.daemons import ONES, PSERVER, by_role, command, join_counting
from tests.support.harness import TRANSPORTS, freeze, in_threads, wait_for
from tests.support.in_process import empty_shard

HOSTILE = 'slow\n2026 ERROR forged \x1b[2J"\u202e'


def scrape(log):
    address = re.search(r"metrics are at http://(\S+)/metrics", log)[1]
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    assert "forged" not in text and "users" not in text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {
        s.labels.get("phase", s.name.removeprefix("pserver_") + s.labels.get("table", "")): s.value
        for s in samples
    }


def test_status_metrics_and_logs_show_who_holds_a_round_up(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path, metrics_port=0, max_memory="1G")
    reader = connect(cluster)
    assert reader.status()["mode"] is None
    assert reader.status()["waiting_for"] == ["a trainer to initialise the job"]
    names = ["quick", "brisk", HOSTILE]
    trainers = [
        connect(cluster, name=n, transport=t) for n, t in zip(names, TRANSPORTS, strict=True)
    ]
    in_threads(lambda i: [join_counting(trainers[i], trainers=3).step(ONES) for _ in range(4)], 3)

    with ThreadPoolExecutor() as pool:
        steps = [pool.submit(trainer.step, ONES) for trainer in trainers[:2]]
        wait_for(lambda: trainers[0].status()["waiting_for"] == [HOSTILE])
        table = command("status", PSERVER_ADDRESS=cluster.address)
        printed = json.loads(command("status", cluster.address, "--json").stdout)
        trainers[2].step(ONES)
        assert [step.result().version for step in steps] == [5, 5]

    assert (printed["mode"], printed["version"], printed["waiting_for"]) == ("sync", 4, [HOSTILE])
    assert {(t["name"], t["round"]) for t in printed["trainers"]} == {(n, 4) for n in names}
    assert [shard["address"] for shard in printed["shards"]] == cluster.address.split(",")
    assert sum(shard["parameter_bytes"] for shard in printed["shards"]) == ONES["count"].nbytes
    assert table.returncode == 0 and "Mode sync, version 4, 3 trainers" in table.stdout
    assert re.search(r"\n1 +127.0.0.1:\d+ +cpu.* of 1.0 GiB +4 .*checkpoint-000001", table.stdout)
    assert r"Waiting for slow\n2026 ERROR forged \x1b[2J" in table.stdout
    for text in (table.stdout, cluster.log(0)):
        assert "forged" in text and not re.search("\x1b|\u202e|^2026 ERROR", text, re.MULTILINE)
    wait_for(lambda: all(shard["updates_per_second"] for shard in reader.status()["shards"]))

    both = [scrape(cluster.log(index)) for index in range(2)]
    assert sum(each["sent_bytes_total"] for each in both) == 15 * ONES["count"].nbytes
    assert sum(each["received_bytes_total"] for each in both) == 16 * ONES["count"].nbytes
    large = max(both, key=lambda each: each["memory_bytes"])
    assert min(large[phase] for phase in ("receiving", "waiting", "updating", "sending")) > 0
    assert (large["updates_total"], large["trainers"], both[0]["checkpoints_total"]) == (5, 3, 1)

    reader.init_table("users", 2, None)
    reader.get_rows("users", np.arange(1500))
    reader.get_rows("users", np.arange(1500, 1600))
    reader.alter_table("users", max_rows=1000)
    line = r"\nusers +1,000 +500 \+ 500 +62.5 KiB +1,600 +600 +0 +(\w+)\n"
    label = re.search(line, status_text(reader.status()))[1]
    admitted = np.count_nonzero(shards_of_rows(np.arange(1600), 2))
    shown, names = scrape(cluster.log(1)), ("admissions", "evictions", "expiries")
    assert [shown[f"table_{name}_total{label}"] for name in names] == [admitted, admitted - 500, 0]
    assert (shown[f"table_stored_rows{label}"], shown[f"table_bytes{label}"]) == (500, 500 * 64)

    freeze(cluster.shards[0].process)
    frozen, healthy = reader.status()["shards"]
    assert frozen["index"] == 0 and "does not answer" in frozen["error"]
    assert healthy["error"] is None and healthy["version"] == 5
    cluster.kill(0)
    result = command("status", cluster.address)
    assert result.returncode == 1 and "unreachable" in result.stdout and "quick" in result.stdout
    assert re.search(r"\nusers +\? +500 \+ \? ", result.stdout)  # shard 0 is last


def test_the_count_of_updates_starts_at_0_after_a_second_rollback():
    shard = empty_shard()
    shard.job.restore("job", Policy(), 50, {}, lost=7, windows=Windows())
    assert Reporter(shard, None).updates == 0


def test_a_name_stays_text_in_a_logged_traceback():
    error = KeyError()
    error.__cause__ = ValueError(HOSTILE)
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (KeyError, error, None)})
    text = OneLineFormatter().format(record)
    assert "forged" in text and not re.search("\x1b|\u202e|^2026 ERROR", text, re.MULTILINE)


def test_a_scraper_that_hangs_up_leaves_nothing_in_the_log(capfd):
    metrics = Metrics(Address("127.0.0.1", 0), lambda: 0)
    before = set(threading.enumerate())
    with socket.create_connection(metrics.address) as scraper:
        (handler,) = wait_for(lambda: set(threading.enumerate()) - before)
        scraper.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset
    wait_for(lambda: handler not in threading.enumerate())
    assert capfd.readouterr().err == ""


def test_watching_a_job_in_etcd(job, etcd, connect):
    watch = [*PSERVER, "status", job.address, "--watch", "--json"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        try:
            reports = map(json.loads, watcher.stdout)
            assert "has no ps_desired" in next(reports)["error"]
            etcd.call("kv/put", key=f"/{job.name}/ps_desired", value="1")
            unclaimed = next(report for report in reports if "shards" in report)
            assert unclaimed["shards"][0]["error"] == "no daemon has claimed it"

            shard, spare = by_role([job.serve(metrics_port=0) for _ in range(2)])
            fast, _ = (join_counting(connect(job), mode="ssp", staleness=5) for _ in range(2))
            for _ in range(3):
                fast.step(ONES)
            for status in (next(r for r in reports if r.get("version") == 3), fast.status()):
                assert (status["mode"], status["staleness"]) == ("ssp", 5)
                assert status["spares"] == [spare.address]
                assert [trainer["staleness"] for trainer in status["trainers"]] == [3, 0]
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.stderr.read() == b""
    assert [scrape(daemon.log)["serving"] for daemon in (shard, spare)] == [1, 0]
    wait_for(lambda: [scrape(shard.log)[name] for name in ("spares", "staleness")] == [1, 3])
