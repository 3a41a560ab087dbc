"""Daemons that are killed while they save, or remove old checkpoints."""

import random
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pserver_optimizers import Sum
from pserver_proto.service_pb2 import SaveRequest
from tests.support.harness import in_threads, join
from tests.system.checkpoints.saved import chain, exported

KILLS, ROWS = 50, 20_000


@pytest.mark.extended
@pytest.mark.timeout(1500)
@pytest.mark.filterwarnings("ignore:.*restarted from a checkpoint")
def test_kills_during_saves_always_leave_a_checkpoint(start_cluster, connect, root, tmp_path):
    rng, cluster = random.Random(0), start_cluster(2, checkpoint_dir=root, keep=1)
    request, few = SaveRequest(addresses=cluster.address.split(",")), np.arange(100)
    with connect(cluster) as ps:
        join(ps, {"w": np.zeros(300_000), "fixed": np.arange(1_000_000)}, mode="async")
        ps.init_table("t", 4, Sum())
        ps.set_rows("t", np.arange(ROWS), np.full((ROWS, 4), -1))

    def write(ps, value):
        ps.set_params({"w": np.full(300_000, value)})
        ps.set_rows("t", few, np.full((len(few), 4), value))

    interrupted = chained = 0
    for value in range(2, 2 * KILLS + 2, 2):
        with ThreadPoolExecutor() as pool, connect(cluster, timeout=20) as ps:
            for _ in range(2):  # the first after a restart is whole
                write(ps, value - 1)
                duration = timeit.timeit(ps.save_checkpoint, number=1)
            write(ps, value)
            # After a named checkpoint, retention removes the last of that name.
            request.name = rng.choice(["", "", "best"])
            saving = pool.submit(ps._shards.links[0].channel.call, "Save", request, 20)
            time.sleep(rng.random() * duration * 1.2)
            victims = rng.choice([[0], [0], [1], [0, 1]])
            for index in victims:
                cluster.kill(index)
            failed = saving.exception() is not None
        in_threads(lambda number, victims=victims: cluster.restart(victims[number]), len(victims))
        for log in map(cluster.log, victims):
            assert "restored checkpoint-" in log and "skipping" not in log
        model = exported(root, tmp_path)
        (found,) = np.unique(model["w"])
        assert found == value or (failed and found == value - 1)
        assert (model["fixed"] == np.arange(1_000_000)).all()
        assert sorted(model["t/ids"]) == [*range(ROWS)]
        assert (np.where(model["t/ids"] < len(few), found, -1) == model["t/values"].T).all()
        restored = log.partition("restored ")[2].partition(",")[0]
        chained += len(chain(root / restored, 0, "rows")) > 1
        interrupted += failed
    assert interrupted >= KILLS // 10 and chained >= KILLS // 10
    print(f"{interrupted} of {KILLS} saves were cut short")
