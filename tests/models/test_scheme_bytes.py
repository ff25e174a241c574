"""Each scheme keeps its bytes. With `--calibrate minmax` they are those of release 0.2.0.

test_gguf_mixes.py holds the mixes to llama-quantize's digests.
"""

import hashlib
import json
from pathlib import Path

import pytest
from conftest import DATA
from gguf_models import noise

import qtool

RECORDED = json.loads((DATA / "schemes.json").read_text())
ATTENTION = [f"self_attn.{x}_proj" for x in "qkvo"]
MODULES = {
    "llama": [*ATTENTION, *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))],
    "mixtral": [*ATTENTION, "mlp.gate", *(f"mlp.experts.{e}.w{n}" for e in "01" for n in "123")],
    "llama4_text": ATTENTION,
}
STACKS = {"gate_up_proj": (2, 128, 256), "down_proj": (2, 128, 128)}


def write_model(family):
    modules = [f"model.layers.{n}.{module}" for n in "01" for module in MODULES[family]]
    shapes = {f"{name}.weight": (128, 128) for name in (*modules, "model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = (128,)
    if family == "llama4_text":
        shapes |= {f"model.layers.0.mlp.experts.{name}": shape for name, shape in STACKS.items()}
    tensors = {name: qtool.cast(noise(name, *shape), "bf16") for name, shape in shapes.items()}
    qtool.save(f"{family}/", tensors)
    config = {"model_type": family, "dtype": "bfloat16", "tie_word_embeddings": False}
    Path(family, "config.json").write_text(json.dumps(config))


def digest(folder):
    files = (Path(folder, name).read_bytes() for name in ("model.safetensors", "config.json"))
    return hashlib.sha256(b"".join(files)).hexdigest()[:16]


@pytest.mark.parametrize("family", MODULES)
def test_same_bytes(family, run):
    write_model(family)
    found = {}
    for flags in RECORDED[family]:
        run("quantize", family, "-o out --force", flags)
        found[flags] = digest("out")
    assert found == RECORDED[family]
