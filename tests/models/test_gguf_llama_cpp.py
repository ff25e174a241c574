"""The live llama.cpp: llama-quantize writes the same files, and qtool's files run."""

import json
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_models import (
    MODELS,
    RECORD,
    build,
    digest,
    keys_of,
    llama,
    llama_digests,
    noise,
    qtool_digests,
    tensors_of,
    types_of,
    whole_model,
    write,
)

pytestmark = pytest.mark.consumers


@pytest.fixture
def tool(llama_cpp, folder):
    return partial(llama, llama_cpp)


@pytest.mark.filterwarnings("ignore:.*takes no importance")
@pytest.mark.parametrize("model", MODELS)
def test_every_mix(llama_cpp, folder, model):
    theirs = llama_digests(llama_cpp, model)
    assert qtool_digests(model) == theirs
    assert json.loads(RECORD.read_text())[model] == theirs


@pytest.mark.parametrize(
    "kind, layers", [("deci", 80), ("olmo", 80), ("jais2", 68), ("llama-embed", 80), ("gpt2", 80)]
)
def test_which_models_count_as_70b(tool, run, kind, layers):
    build("in.gguf", layers, ["attn_v"], kind, shared_heads=4)
    tool("quantize", "in.gguf", "theirs.gguf", "Q3_K_S", 1)
    run("quantize in.gguf --scheme Q3_K_S -o ours.gguf")
    assert digest("ours.gguf") == digest("theirs.gguf")


@pytest.mark.parametrize(
    "theirs, mix, ours",
    [
        ("--pure", "Q4_K", "quantize --dtype q4_k"),
        ("--pure", "Q3_K", "quantize --dtype q3_k"),
        ("--pure", "IQ4_XS", "quantize --dtype iq4_xs"),
        ("--leave-output-tensor", "Q5_K_M", "quantize --scheme Q5_K_M --skip output.weight"),
        (
            "--output-tensor-type q8_0 --token-embedding-type bf16",
            "Q4_0",
            "quantize --scheme Q4_0 --recipe r.toml",
        ),
        (
            "--override-kv general.name=str:x --override-kv llama.context_length=int:9",
            "Q8_0",
            "quantize --scheme Q8_0 --metadata general.name=x --metadata llama.context_length=9",
        ),
        ("", "BF16", "cast --dtype bf16"),
        ("", "F32", "cast --dtype f32"),
    ],
)
def test_the_guides_flags(tool, run, theirs, mix, ours):
    build("in.gguf", 2, ["attn_v", "ffn_down"])
    rules = {"output.weight": "q8_0", "token_embd.weight": "bf16"}
    Path("r.toml").write_text(
        "".join(f"[[rule]]\ntensor='{k}'\ndtype='{v}'\n" for k, v in rules.items())
    )
    tool("quantize", *theirs.split(), "in.gguf", "theirs.gguf", mix, 1)
    run(ours, "in.gguf -o ours.gguf")
    assert digest("ours.gguf") == digest("theirs.gguf")


SAMPLE = ("-f", "text.txt", "-c", 64, "--chunks", 4, "-t", 1)


def predictions(tool, model):
    """The log probability of each token at each place of the text, as llama.cpp computes it."""
    # It saves them, after the text's tokens, as scale * code + lowest. Its log may be cut short.
    tool("perplexity", "-m", model, *SAMPLE, "--kl-divergence-base", "logits")
    place = np.dtype([("scale", "f4", 1), ("lowest", "f4", 1), ("codes", "u2", 260)])
    saved = np.fromfile("logits", place, offset=20 + 4 * 64 * 4)
    assert len(saved) == 4 * 31
    return saved["scale"] * saved["codes"][:, :259].astype("f8") + saved["lowest"]


def divergence(p, q):
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def test_llama_cpp_runs_what_qtool_writes(tool, run):
    whole_model("in.gguf", {"general.alignment": 256})  # llama-quantize's own result would not load
    original = predictions(tool, "in.gguf")

    def loss(command):
        assert "warning" not in run(command).stderr
        return divergence(original, predictions(tool, command.split()[-1]))

    q2, q4, q8 = (
        loss(f"quantize in.gguf --scheme {mix} -o {mix}.gguf") for mix in ("Q2_K", "Q4_K_M", "Q8_0")
    )
    assert q2 > 3 * q4 > 30 * q8 and q4 < 0.1
    assert loss("dequantize Q4_K_M.gguf --dtype f16 -o back.gguf") == pytest.approx(q4, 0.2)
    assert loss("cast in.gguf --dtype bf16 -o bf16.gguf") < q4 / 10


def test_files_that_llama_cpps_tools_wrote(tool, run):
    whole_model("in.gguf")
    tool("gguf-split", "--split-max-tensors", 8, "in.gguf", "m")
    tool("imatrix", "-m", "in.gguf", *SAMPLE, "-o", "im.gguf")
    tool("imatrix", "-m", "in.gguf", *SAMPLE, "--output-format", "dat", "-o", "im.dat")
    for matrix in ("im.gguf", "im.dat"):
        tool("quantize", "--imatrix", matrix, "m-00001-of-00003.gguf", "theirs.gguf", "Q4_K_M", 1)
        done = run("quantize m-00001-of-00003.gguf --scheme Q4_K_M -o ours.gguf --imatrix", matrix)
        assert digest("ours.gguf") == digest("theirs.gguf") and "warning" not in done.stderr

    tool("quantize", "--allow-requantize", "theirs.gguf", "again.gguf", "Q3_K_M", 1)
    run("quantize theirs.gguf --scheme Q3_K_M -o ours.gguf")
    assert digest("ours.gguf") == digest("again.gguf")

    tool("quantize", "in.gguf", "ternary.gguf", "TQ2_0", 1)  # a type that qtool only reads
    run("dequantize ternary.gguf -o ours.gguf")
    assert divergence(predictions(tool, "ternary.gguf"), predictions(tool, "ours.gguf")) < 0.01


def test_llama_cpp_runs_the_grid_types_and_loads_shards(tool, run):
    whole_model("in.gguf", {"general.alignment": 64})
    tool("imatrix", "-m", "in.gguf", *SAMPLE, "-o", "im.gguf")
    original, losses = predictions(tool, "in.gguf"), []
    for mix in ("IQ2_XXS", "IQ2_M", "IQ3_XXS", "IQ3_S"):  # they hold all five types
        run("quantize in.gguf --imatrix im.gguf -o m.gguf --scheme", mix)
        losses.append(divergence(original, predictions(tool, "m.gguf")))
        assert keys_of("m.gguf")["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{mix}"]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.2
    run("quantize in.gguf --imatrix im.gguf -o s.gguf --scheme IQ3_S --split-size 200kB")
    assert divergence(original, predictions(tool, "s-00001-of-00003.gguf")) == losses[-1]


def test_mxfp4_experts_become_q2_k_as_in_llama_quantize(tool, run):
    build("in.gguf", **MODELS["8-experts"])
    run("quantize in.gguf --scheme MXFP4_MOE -o experts.gguf")
    tool("quantize", "--allow-requantize", "experts.gguf", "theirs.gguf", "Q2_K", 1)
    run("quantize experts.gguf --scheme Q2_K -o ours.gguf")
    assert digest("ours.gguf") == digest("theirs.gguf")


def test_llama_cpp_runs_a_converted_gemma_3_projector(tool, run):
    whole_model("in.gguf")
    shapes = {
        "v.patch_embd.weight": (64, 3, 4, 4),
        "v.position_embd.weight": (64, 64),
        "mm.input_projection.weight": (64, 256),
        "mm.soft_emb_norm.weight": (64,),
    }
    for part in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down", "ln1", "ln2"):
        shapes[f"v.blk.0.{part}.weight"] = (64,) if part.startswith("ln") else (64, 64)
    sizes = {"embedding_length": 64, "feed_forward_length": 64, "projection_dim": 256}
    sizes |= {"image_size": 32, "patch_size": 4, "block_count": 1, "attention.head_count": 2}
    sizes |= {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    keys = {f"clip.vision.{name}": value for name, value in sizes.items()}
    keys |= {"clip.projector_type": "gemma3", "clip.has_vision_encoder": (True, 7)}
    write("p.gguf", {name: noise(name, *shape) for name, shape in shapes.items()}, keys, "clip")
    Path("picture.ppm").write_bytes(b"P6 4 4 255\n" + bytes(range(48)))
    run("quantize p.gguf --scheme Q8_0")
    assert types_of("p-Q8_0.gguf")["v.blk.0.ffn_up.weight"] == "Q8_0"
    inputs = "--mmproj", "p-Q8_0.gguf", "--image", "picture.ppm", "-p", "a"
    tool("mtmd-cli", "-m", "in.gguf", *inputs, "--chat-template", "gemma", "-n", 1, "-t", 1)


def test_llama_quantize_takes_the_matrix_that_observe_writes(tool, run):
    whole_model("in.gguf", {"tokenizer.ggml.add_bos_token": (False, 7)})
    run("observe in.gguf --text text.txt --context 62 --max-tokens 248 -o ours.gguf")
    tool("imatrix", "-m", "in.gguf", "-f", "text.txt", "-c", 62, "--chunks", 4, "-o", "im.gguf")
    ours, theirs = tensors_of("ours.gguf"), tensors_of("im.gguf")
    for name, tensor in theirs.items():
        assert ours[name].data.ravel() == pytest.approx(tensor.data.ravel(), rel=0.01)
    tool("quantize", "--imatrix", "ours.gguf", "in.gguf", "theirs.gguf", "Q2_K_S", 1)
    run("quantize in.gguf --imatrix ours.gguf --scheme Q2_K_S")
    assert digest("in-Q2_K_S.gguf") == digest("theirs.gguf")
