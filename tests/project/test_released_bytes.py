"""Commands write the bytes that release 0.1.0 wrote. Its digests are in data/bytes-0.1.0.json."""

import hashlib
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import DATA

import qtool

RECORDED = json.loads((DATA / "bytes-0.1.0.json").read_text())


def write_inputs():
    """From integer arithmetic alone, so that no library's random numbers can change them."""
    noise = (np.arange(1, 4161, dtype=np.uint64) ** 3 * 2654435761 >> 7) % 65521
    x = ((noise.astype(np.int64) - 32000) ** 3 / 2**43).astype(np.float32).reshape(65, 64)
    np.save("x.npy", x)
    np.save("a.npy", noise.astype(np.uint8).reshape(65, 64))
    np.save("b.npy", noise[:1088].astype(np.int8).reshape(64, 17))
    np.save("acc.npy", noise.astype(np.int32).reshape(65, 64) - 30000)
    qtool.save("q.npy", qtool.quantize(x, dtype="uint4", block_size=16))
    names = [f"model.layers.0.{name}_proj.weight" for name in ("q", "k", "v", "down")]
    qtool.save("m/", {name: qtool.cast(x * (i + 1), "bf16") for i, name in enumerate(names)})
    Path("m/config.json").write_text('{"model_type": "llama", "dtype": "bfloat16"}')


def digest(output):
    """Of a file, of a folder's weights, or of what an HDF5 file holds."""
    path = Path(output, "model.safetensors") if output.endswith("/") else Path(output)
    contents = path.read_bytes()
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            parts = [(k, v.dtype.str, v[()].tobytes(), str(dict(v.attrs))) for k, v in file.items()]
        contents = repr(parts).encode()
    return hashlib.sha256(contents).hexdigest()[:16]


@pytest.mark.parametrize("group", RECORDED)
def test_same_bytes(group, run):
    write_inputs()
    found = {}
    for command in RECORDED[group]:
        run(command, "--force", "--calibrate minmax" if "--layout" in command else "")
        found[command] = digest(command.split()[-1])
    assert found == RECORDED[group]
