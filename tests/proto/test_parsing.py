"""Flags, variables, paths and files as people type and save them."""

import codecs
import os
import stat
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import trainer_client
from pserver import cli, flags
from pserver_optimizers import SGD
from pserver_proto.etcd.client import Access, Etcd
from pserver_proto.files.locations import parse_location
from pserver_proto.net.credentials import read_secret
from tests.support.certificates import Authority
from tests.support.harness import join
from trainer_client import TLS, Client, FileError, InvalidArgumentError, PServerError

PATH_FLAGS = ["checkpoint-dir", "token-file", "etcd-password-file", "tls-cert", "etcd-ca"]


def parsed(*arguments):
    return flags.given_flags(cli._parser().parse_args(["serve", *arguments]))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_durations_take_units(capsys):
    spellings = {"90": 90, "1e2": 100, "10s": 10, "5M": 300, " 1.5 min ": 90, "1h30m": 5400}
    for text, seconds in spellings.items():
        names = ["lease", "checkpoint_every", "etcd_lease"]
        given = parsed(*(f"{flags.flag_name(name)}={text}" for name in names))
        assert given == dict.fromkeys(names, seconds)
        assert type(given["etcd_lease"]) is int
    assert parsed("--lease=750ms") == {"lease": 0.75}
    for flag, message in [
        ("--lease=100ms", "in seconds, '0.1' is not a number of at least 0.5"),
        ("--etcd-lease=2500ms", "'2.5' is not a whole number"),
        ("--lease=nan", "is not a number"),
        *((f"--lease={text}", "not a duration") for text in ("", "1m30", "-5s", "1,5s", "2 weeks")),
    ]:
        with pytest.raises(SystemExit):
            parsed(flag)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ('"/data/run 1"', "quotes"),
        ("'run'/a", "quotes"),
        ("“run”", "quotes"),
        ("dbfs:/job", "URL"),
        ("${HOME}/run", "variable"),
        ("~nobody-has-this-name/run", "home folder"),
    ],
)
def test_what_is_no_path_is_refused_with_the_cause(path, cause, home, monkeypatch, capsys):
    for flag in PATH_FLAGS:
        with pytest.raises(SystemExit):
            parsed(f"--{flag}={path}")
        assert cause in capsys.readouterr().err
    for pair in (path, "model"), (".", path):
        assert cli.main(["export", *pair]) == 2
        assert cause in capsys.readouterr().err
    monkeypatch.setenv("PSERVER_CHECKPOINT_DIR", path)
    with pytest.raises(SystemExit):
        cli.main(["run", "train.py"])
    assert cause in capsys.readouterr().err
    monkeypatch.setenv("PSERVER_TOKEN_FILE", path)
    with pytest.raises(InvalidArgumentError, match=cause):
        read_secret("PSERVER_TOKEN")
    assert not os.listdir(home)


def test_a_cluster_does_not_start_on_a_quoted_folder(home, start_cluster):
    with pytest.raises(PServerError, match="still has its quotes"):
        start_cluster(1, checkpoint_dir='"run 1"')
    assert not os.listdir(home)


def test_unusual_local_paths_stay_as_they_are():
    for path in "Ann's runs", "runs/12:30/a", "run:1/a", "a$b", '/data/"x"':
        assert str(parsed(f"--checkpoint-dir={path}")["checkpoint_dir"]) == path
    assert parsed("--restore=checkpoint-000002/") == {"restore": "checkpoint-000002"}


def test_choices_in_any_case(start_cluster, connect):
    cluster = start_cluster(1, device="CPU", lease="1m")
    first = connect(cluster, timeout=timedelta(minutes=1))
    join(first, {"w": np.zeros(1, np.float32)}, {"w": SGD(lr=1)}, mode="Async")
    assert first.status()["mode"] == "async"
    for compression, rounded in ("BF16", 1), ("fp16", 1 + 2**-10), ("Float16", 1 + 2**-10):
        client = connect(cluster, transport="TCP", compression=compression, timeout="1m")
        client.set_params({"w": [0]})
        client.send_grads({"w": [-1 - 2**-10 - 2**-20]})
        assert client.get_params()["w"] == rounded
    with pytest.raises(InvalidArgumentError, match=r'compression must be "float16", .* not \[\]'):
        Client(cluster.address, compression=[])
    assert parsed("--etcd=ETCDS://127.0.0.1/Job")["etcd"][1:] == ("Job", True)


def test_model_files_follow_links_and_keep_their_mode(home, start_cluster, connect, capsys):
    (home / "disk").mkdir()
    (home / "runs").symlink_to("disk")
    client = connect(start_cluster(1, checkpoint_dir="~/runs/"))
    join(client, {"w": np.arange(2.0)}, {"w": None}).save_checkpoint()
    (home / "latest").symlink_to("model")

    def export(target):
        assert cli.main(["export", "~/runs/", target]) == 0

    for write in client.save_model, export:
        for mode in 0o600, 0o664:
            (home / "model").write_bytes(b"old")
            (home / "model").chmod(mode)
            write("~/latest")
            assert (home / "latest").is_symlink()
            assert stat.S_IMODE((home / "model").stat().st_mode) == mode
            assert load_file(home / "model")["w"].tolist() == [0, 1]
    client.set_params({"w": [7, 7]})
    client.load_model("~/latest")
    assert client.get_params()["w"].tolist() == [0, 1]

    os.mkfifo("pipe")
    (home / "loop").symlink_to("loop")
    for target, cause in [
        (".", "names a directory"),
        ("new/", "names a directory"),
        ("new/model", "there is no directory new"),
        ("pipe", "not a regular file"),
        ("loop", "not a regular file"),
    ]:
        with pytest.raises(FileError, match=cause):
            client.save_model(target)
        assert cli.main(["export", "runs", target]) == 1
        assert cause in capsys.readouterr().err
    assert sorted(os.listdir(home)) == ["disk", "latest", "loop", "model", "pipe", "runs"]


def test_secrets_and_certificates_as_windows_saves_them(home, start_cluster, connect):
    issued = Authority(home, "authority").issue("shard")
    for name, content in [
        ("token", b"secret\n"),
        *((n, p.read_bytes()) for n, p in vars(issued).items()),
    ]:
        (home / name).write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    tls = TLS(ca="~/ca", cert="~/cert", key="~/key")
    files = {"tls_cert": tls.cert, "tls_key": tls.key, "tls_client_ca": tls.ca}
    cluster = start_cluster(1, token_file="~/token", **files)
    assert connect(cluster, token="secret", tls=tls).status()["shards"][0]["error"] is None
    assert len(Etcd([], Access(tls))._context.get_ca_certs()) == 1
    (home / "token").write_text("secret", "utf-16")
    with pytest.raises(InvalidArgumentError, match="token is not UTF-8"):
        read_secret("PSERVER_TOKEN", "token")


def test_every_error_that_a_client_raises_is_exported():
    kinds = [PServerError]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind.__module__.startswith(("trainer_client.", "pserver_proto.")):
            assert kind.__name__ in trainer_client.__all__
            assert getattr(trainer_client, kind.__name__) is kind


def test_only_the_checkpoint_folder_may_be_a_url(capsys):
    for flag in set(PATH_FLAGS) - {"checkpoint-dir"}:
        with pytest.raises(SystemExit):
            parsed(f"--{flag}=s3://bucket/job")
        assert "URL" in capsys.readouterr().err
    for text in ("s3://bucket/job", " S3://bucket/job/ "):
        assert str(parse_location(text)) == "s3://bucket/job"
    with pytest.raises(InvalidArgumentError, match="has a password") as refusal:
        parse_location("sftp://user:secret@127.0.0.1/job")
    assert "secret" not in str(refusal.value)
    assert parse_location("file:///data/job") == Path("/data/job")
