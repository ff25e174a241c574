"""What the tests of files share: inputs, the expected codes, and a look at a whole folder."""

import io
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from qtool import formats
from qtool.arrays import Memory
from qtool.formats.base import Output, ReadOptions

SCALE = ("--scale", "0.5", "--offset", "100")


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 10, shape), np.float32)


def codes(values):
    """What `quantize` with SCALE gives."""
    return np.asarray(np.clip(np.rint(values.astype(np.float32) * 2) + 100, 0, 255), np.uint8)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def npy_bytes(*arrays):
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def npy_with_header(text, data=b""):
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode() + data


def safetensors_bytes(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def snapshot(folder):
    """Everything below a folder, to show that a run changed nothing and left nothing."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def refused(qtool_command, *args, status=2, **options):
    """The message of a run that must fail, and leave the current folder as it was."""
    before = snapshot(".")
    done = qtool_command(*args, status=status, **options)
    assert snapshot(".") == before
    assert done.stdout == b""
    return " ".join(done.stderr.decode().split())


def checkpoint(name):
    """Write a folder of two shards, and return its tensors."""
    folder = Path(name)
    folder.mkdir()
    shards = {
        "model-00001-of-00002.safetensors": {"a.weight": floats(4, 8), "steps": np.arange(3)},
        "model-00002-of-00002.safetensors": {"b.weight": floats(6, 8, seed=1)},
    }
    for shard, tensors in shards.items():
        save_file(tensors, folder / shard, {"format": "pt"})
    places = {tensor: shard for shard, tensors in shards.items() for tensor in tensors}
    index = {"metadata": {"total_size": 344, "total_parameters": 83}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text('{"model_type": "toy"}')
    return {name: array for tensors in shards.values() for name, array in tensors.items()}


def read_in_steps(reader, step):
    starts = range(0, reader.size, step)
    chunks = [reader.chunk(start, min(step, reader.size - start)) for start in starts]
    return Memory(
        reader.dtype, reader.shape, np.concatenate([reader.chunk(0, 0), *chunks])
    ).values()


def read_all(spec, step=1 << 18):
    """Each tensor of a file as (type, granularity, values, parameters), read in this process."""
    source = formats.open_input(str(spec), ReadOptions())
    try:
        return {
            name: (
                entry.values.dtype.name,
                entry.granularity,
                read_in_steps(entry.values, step),
                {role: part.values() for role, part in entry.parameters.items()},
            )
            for name, entry in source.entries.items()
        }
    finally:
        source.close()


def write_all(target, entries, step=1 << 18, **options):
    """Write entries of Readers, `step` values at a time, in this process."""
    with formats.create_output(Output(str(target), entries, **options)) as writers:
        for entry in entries:
            out = writers[entry.name]
            pairs = [(entry.parameters[role], part) for role, part in out.parameters.items()]
            for reader, writer in [*pairs, (entry.values, out.values)]:
                for start in range(0, reader.size, step):
                    writer.write(start, reader.chunk(start, min(step, reader.size - start)))


def refusal(run, *args):
    before = snapshot(".")
    message = " ".join(run(*args, status=2).stderr.split())
    assert snapshot(".") == before
    return message
