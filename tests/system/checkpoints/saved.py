"""Looking at checkpoints from outside, on a disk or in a store."""

import json

from safetensors.numpy import load_file

from pserver.checkpoints.restore import export


def exported(source, tmp_path):
    export(source, tmp_path / "exported.safetensors")
    return load_file(tmp_path / "exported.safetensors")


def chain(folder, shard, kind):
    """The paths of a shard's "dense" or "rows" files, as the format's documentation gives them."""
    entry = json.loads((folder / "manifest.json").read_bytes())["checkpoint"]["shards"][shard]
    return [folder.parent / file.get("folder", folder.name) / file["name"] for file in entry[kind]]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(bytes(data))
