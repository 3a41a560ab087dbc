"""The manifests, before a real API server on loopback. It has no nodes, so no pod runs."""

import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from pserver.launch.processes import ProcessGroup
from tests.support import conda
from tests.support.etcd_server import EtcdServer
from tests.support.harness import ROOT, reserve_port, wait_for

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

MANIFESTS = ROOT / "deploy/kubernetes"
DIGITS = ROOT / "examples/digits.py"
TOOLS = ROOT / ".tools/kubernetes"
PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34")


def fetch_tools():
    if (TOOLS / "bin/kube-apiserver").exists():
        return
    if not conda.program():
        pytest.skip("fetching kube-apiserver from conda-forge needs micromamba, mamba or conda")
    conda.create(TOOLS, *PACKAGES)


@pytest.fixture(scope="module")
def group():
    group = ProcessGroup()
    yield group
    group.kill()


@pytest.fixture(scope="module")
def etcd(group, tmp_path_factory):
    return EtcdServer(group, tmp_path_factory.mktemp("etcd")).start().wait_until_ready()


@pytest.fixture(scope="module")
def kubectl(group, etcd, tmp_path_factory):
    fetch_tools()
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    port = reserve_port()
    key, certificate = folder / "accounts.key", folder / "apiserver.crt"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    configuration = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(configuration))
    # No proxy, and none of the user's own clusters.
    environment = {"PATH": os.environ["PATH"], "HOME": folder, "KUBECONFIG": folder / "config"}

    def kubectl(*arguments, input=None):
        command = [TOOLS / "bin/kubectl", "--warnings-as-errors", *arguments]
        return subprocess.run(command, input=input, env=environment, capture_output=True, text=True)

    server = group.start(
        [
            TOOLS / "bin/kube-apiserver",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # which would refuse a loopback address
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--etcd-servers=http://{etcd.address}",
            "--anonymous-auth=false",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens.csv",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=192.0.2.0/24",  # only handed out, never dialled
        ],
        environment,
        print,
    )

    def ready():
        assert server.poll() is None
        return certificate.exists() and kubectl("get", "--raw=/readyz").returncode == 0

    wait_for(ready, timeout=180)
    return kubectl


@pytest.fixture(scope="module")
def applied(kubectl):
    """The objects as the server holds them, by kind and name, after the commands of the docs."""
    for arguments in [
        ("apply", "-f", MANIFESTS / "namespace.yaml", "-n", "pserver"),
        ("create", "secret", "generic", "pserver", "-n", "pserver", "--from-file=token=/dev/stdin"),
        ("apply", "-k", MANIFESTS, "--validate=strict", "-o", "json"),
    ]:
        result = kubectl(*arguments, input=secrets.token_hex(32))
        assert result.returncode == 0, result.stderr
    items = json.loads(result.stdout)["items"]
    return {(item["kind"], item["metadata"]["name"]): item for item in items}


def test_the_server_takes_every_object_without_a_warning(kubectl, applied):
    assert set(applied) == {
        ("Namespace", "pserver"),
        ("NetworkPolicy", "only-this-namespace"),
        ("Service", "etcd"),
        ("StatefulSet", "etcd"),
        ("PersistentVolumeClaim", "checkpoints"),
        ("Deployment", "shard"),
        ("PodDisruptionBudget", "shard"),
        ("Job", "trainer"),
    }
    again = kubectl("apply", "-k", MANIFESTS)
    assert again.returncode == 0, again.stderr


@pytest.mark.parametrize("workload", [("Deployment", "shard"), ("Job", "trainer")])
def test_pods_name_secrets_and_volumes_that_exist(kubectl, applied, workload):
    """The server checks neither: such pods would only fail to start."""
    pod = applied[workload]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    token = next(each for each in container["env"] if each["name"] == "PSERVER_TOKEN")
    reference = token["valueFrom"]["secretKeyRef"]
    secret = kubectl("get", "secret", reference["name"], "-n", "pserver", "-o", "json")
    assert reference["key"] in json.loads(secret.stdout)["data"]
    for volume in pod["volumes"]:
        if claim := volume.get("persistentVolumeClaim"):
            found = applied["PersistentVolumeClaim", claim["claimName"]]
            assert found["spec"]["accessModes"] == ["ReadWriteMany"]


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("livenessProbe", "livelinessProbe", "livelinessProbe"),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "PodSecurity"),
    ],
)
def test_the_server_would_notice_a_mistake(kubectl, applied, right, wrong, complaint):
    text = kubectl("kustomize", MANIFESTS).stdout.replace(right, wrong)
    result = kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", input=text)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_pods_commands_train_the_demo_as_processes(applied, group, etcd, tmp_path):
    """What a node would run, with only the addresses and the volume changed."""
    tools, token = Path(sys.executable).parent, secrets.token_hex(16)

    def container(*workload):
        return applied[workload]["spec"]["template"]["spec"]["containers"][0]

    def start(container, command, **own):
        variables = {each["name"]: each.get("value") or "" for each in container["env"]}
        assert own.keys() - {"PSERVER_LISTEN"} <= variables.keys()  # the image sets that one
        variables = {k: v.replace("etcd:2379", etcd.address) for k, v in variables.items()}
        environment = os.environ | variables | own | {"PSERVER_TOKEN": token}
        program, *arguments = [word.replace("digits.py", str(DIGITS)) for word in command]
        output = []
        return group.start([tools / program, *arguments], environment, output.append), output

    shard, trainer = container("Deployment", "shard"), container("Job", "trainer")
    shards = []
    for _ in range(applied["Deployment", "shard"]["spec"]["replicas"]):
        own = {
            "PSERVER_LISTEN": f"127.0.0.1:{reserve_port()}",
            "PSERVER_ADVERTISE": "127.0.0.1",
            "PSERVER_METRICS_PORT": "0",
            "PSERVER_CHECKPOINT_DIR": str(tmp_path),
        }
        shards.append((*start(shard, shard["command"], **own), own))
    ranks = range(applied["Job", "trainer"]["spec"]["parallelism"])
    trainers = [start(trainer, trainer["command"], RANK=str(rank)) for rank in ranks]

    for process, output in trainers:
        assert process.wait(300) == 0, output
        wait_for(lambda output=output: None in output)
        assert float(re.fullmatch(r"final held-out accuracy ([\d.]+)%", output[-2])[1]) >= 95
    wait_for(lambda: sum("a spare is listening" in str(output) for _, output, _ in shards) == 1)
    (probe,) = {tuple(shard[key]["exec"]["command"]) for key in shard if key.endswith("Probe")}
    assert [start(shard, probe, **own)[0].wait(60) for _, _, own in shards] == [0] * 5
    for process, _, _ in shards:
        process.terminate()
    assert [process.wait(60) for process, _, _ in shards] == [0] * 5
    assert start(shard, probe, **shards[0][2])[0].wait(60) == 1
