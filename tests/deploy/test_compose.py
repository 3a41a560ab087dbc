"""docker-compose.yml in real containers, under a project name of the test's own."""

import json
import os
import re
import secrets
import shutil
import subprocess

import pytest

from tests.support.harness import ROOT, wait_for

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]


def docker(*arguments, **variables):
    environment = os.environ | variables
    result = subprocess.run(
        ["docker", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Project:
    def __init__(self):
        self.name = f"pserver-test-{secrets.token_hex(4)}"

    def __call__(self, *arguments, **variables):
        return docker("compose", "-p", self.name, *arguments, **variables)

    def logs(self, service):
        """By container."""
        containers = self("ps", "-a", "-q", service).split()
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return {c: subprocess.run(["docker", "logs", c], **both).stdout for c in containers}

    def wait_for_step(self, step):
        wait_for(lambda: f"step {step}:" in "".join(self.logs("trainer").values()), timeout=300)

    def finish(self):
        """The trainers' output, once each has ended well and reached the demo's accuracy."""
        assert set(docker("wait", *self.logs("trainer")).split()) == {"0"}, self("logs")
        outputs = list(self.logs("trainer").values())
        for output in outputs:
            assert float(re.search(r"final held-out accuracy ([\d.]+)%", output)[1]) >= 95
        return outputs


@pytest.fixture(scope="module")
def built():
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        pytest.skip("there is no Docker engine")
    project = Project()
    project("build")
    yield project
    project("down", "--volumes", "--rmi=local")


@pytest.fixture
def compose(built):
    yield built
    print(built("logs"))
    built("down", "--volumes")


@pytest.mark.parametrize("index", [0, 1])
def test_a_killed_primary_loses_nothing(compose, index):
    compose("up", "-d", PSERVER_TOKEN=secrets.token_hex(16), PAUSE="0.02")
    compose.wait_for_step(300)
    serving = f"(?m)^shard {index} of 2 is listening"
    (victim,) = [c for c, log in compose.logs("shard").items() if re.search(serving, log)]

    docker("kill", victim)

    outputs, logs = compose.finish(), "\n".join(compose.logs("shard").values())
    assert len(outputs) == 2 and not any("PServerWarning" in output for output in outputs)
    assert logs.count(f"took over shard {index}") == 1 and "no copy of" not in logs
    assert logs.count(f"a backup of shard {index} of 2 is listening") == 2


def test_four_trainers_stop_and_later_go_on_where_they_were(compose):
    compose("up", "-d", "--scale=trainer=4", STEPS="1000000", CHECKPOINT_EVERY="0")
    compose.wait_for_step(200)
    wait_for(lambda: all("step" in log for log in compose.logs("trainer").values()), timeout=300)
    assert compose("exec", "-T", "shard", "id", "-u").strip() == "10001"

    compose("stop")

    for service, count, status in [("shard", 5, 0), ("trainer", 4, 143)]:  # and never SIGKILL
        containers = json.loads(docker("inspect", *compose.logs(service)))
        assert [each["State"]["ExitCode"] for each in containers] == [status] * count
        assert not any(each["HostConfig"]["PortBindings"] for each in containers)
    reached = max(map(int, re.findall(r"step (\d+):", "".join(compose.logs("trainer").values()))))

    compose("down")
    compose("up", "-d", STEPS=str(reached + 800))

    steps = [int(step) for step in re.findall(r"step (\d+):", "".join(compose.finish()))]
    assert (min(steps) > reached, max(steps)) == (True, reached + 800)


def test_the_gpu_override_changes_only_the_shards(built):
    plain = json.loads(built("config", "--format=json"))["services"]
    files = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")
    merged = json.loads(built(*files, "config", "--format=json"))["services"]

    assert [name for name in merged if merged[name] != plain[name]] == ["shard"]
    assert merged["shard"]["deploy"]["replicas"] == 5
    (device,) = merged["shard"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
