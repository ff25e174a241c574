"""Digests of every operator under every runtime's rule, which no change to the code may move.

`python tests/graph/test_trace_digests.py` adds those of new cases, and changes none.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))
pytest.importorskip("ai_edge_litert")

from layer_cases import KINDS, case

import qtool

RECORD = Path(__file__).parents[1] / "data/trace-digests.json"
RUNTIMES = ["tflite", "tflite-single", "litert-ref", "litert-opt", "xnnpack"]
SEEDS = {"int8": 3, "int16": 1}


def digests(kind, path):
    """One digest for each runtime, of all the layers of this kind that it takes."""
    hashes = {runtime: hashlib.sha256() for runtime in RUNTIMES}
    for dtype, seeds in SEEDS.items():
        for seed in range(seeds):
            content, inputs = case(kind, dtype, seed)
            path.write_bytes(content)
            for runtime, digest in hashes.items():
                try:
                    traced = qtool.trace(path, *inputs, match=runtime, threads=1)
                except qtool.InputError:
                    continue
                for tensor in traced.values():
                    digest.update(tensor.data.tobytes())
    return " ".join(digest.hexdigest()[:8] for digest in hashes.values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_digests_hold(kind, tmp_path):
    assert digests(kind, tmp_path / "m.tflite") == json.loads(RECORD.read_text())[kind]


if __name__ == "__main__":
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        for new in sorted(KINDS.keys() - record.keys()):
            record[new] = digests(new, Path(scratch, "m.tflite"))
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
