"""Small GGUF models and importance matrices, written by llama.cpp's own Python package.

`LLAMA_CPP=PREFIX python tests/gguf_models.py` records what llama-quantize makes of them.
"""

import hashlib
import json
import os
import re
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np

RECORD = Path(__file__).with_name("data") / "llama-quantize.json"
TYPE = gguf.GGMLQuantizationType
# fmt: off
MIXES = [
    "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L",
    "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4_MOE",
]
# qtool has its own search for their grid types, so only the choice of types is llama-quantize's.
GRID_MIXES = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M"]
# fmt: on


def noise(name, *shape):
    """Bell-shaped values that depend on the name alone, and on no version of NumPy."""
    raw = np.random.PCG64(zlib.crc32(name.encode())).random_raw(int(np.prod(shape)))
    sums = raw.view(np.int16).reshape(-1, 4).sum(axis=1)
    return (sums / 2**20).astype(np.float32).reshape(shape)


def write(path, tensors, keys=None, architecture="llama", **options):
    """A tensor is an array, or a pair of bytes and their ggml type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, value in (keys or {}).items():
        if name == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, tuple):
            writer.add_key_value(name, *value)
        else:
            kinds = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
            kinds.get(type(value), writer.add_string)(name, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {name: field.contents() for name, field in fields.items() if name[:5] != "GGUF."}


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]


def model_keys(architecture, layers, heads=8, shared_heads=8, experts=0):
    keys = {
        "block_count": layers,
        "context_length": 64,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": heads,
        "attention.head_count_kv": shared_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
    }
    keys |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    return {"general.file_type": 1} | {f"{architecture}.{k}": v for k, v in keys.items()}


def hard_rows():
    row = noise("hard", 512)
    sparse = np.where(np.arange(512) % 37 == 0, row, 0)
    half = np.where(np.arange(512) % 64 < 32, row, 0)
    rows = [row * 0, abs(row), -abs(row), row * 0 + 0.37, row * 0 - 3, row * 1e-38, row * 1e-6]
    return np.float32([*rows, sparse, half, row * 1e5, row**5 * 1e5])


ATTENTION = ["attn_q", "attn_k", "attn_v", "attn_output"]
DENSE = [*ATTENTION, "ffn_up", "ffn_down"]
EXPERTS = [*ATTENTION, "ffn_gate_inp", "ffn_up_exps", "ffn_down_exps"]
# fmt: off
ODD_ONES = [
    "attn_qkv", "attn_kv_b", "attn_q_norm", "ssm_conv1d", "shortconv.conv", "altup_router",
    "laurel_l", "time_mix_w1", "time_mix_decay_w2", "time_mix_key", "attn_rel_b", "x.rel_pos",
    "ffn_gate_inp_shexp", "ffn_gate",
]
# fmt: on
# llama-quantize goes by names and keys, and checks no shape, so two rows stand for a matrix.
MODELS = {
    "dense": {"layers": 17, "parts": DENSE},
    "tied": {"layers": 8, "parts": ["attn_qkv", "ffn_down"], "head": False, "kind": "gpt2"},
    "grouped": {"layers": 3, "parts": DENSE, "shared_heads": 2, "stored": TYPE.BF16},
    "8-experts": {"layers": 8, "parts": EXPERTS, "experts": 8},
    "4-experts": {"layers": 9, "parts": [*EXPERTS[2:], "ffn_down_shexp"], "experts": 4},
    "falcon": {"layers": 16, "parts": ["attn_qkv", "attn_output", "ffn_down"], "kind": "falcon"},
    "70b": {"layers": 80, "parts": ["attn_v"], "shared_heads": 4},
    "72b": {"layers": 80, "parts": ["attn_v"], "shared_heads": 1, "kind": "qwen2"},
    "65b": {"layers": 80, "parts": ["attn_v"]},
    "narrow": {"layers": 8, "parts": DENSE[2:], "width": 288, "shared_heads": 2},
    "hard": {"layers": 1, "parts": DENSE, "stored": TYPE.F32, "values": hard_rows()},
    "gated": {"layers": 8, "parts": ["ffn_gate_exps", "ffn_gate_shexp", "ffn_up"], "experts": 2},
    "odd-ones": {"layers": 2, "parts": ODD_ONES, "head": False},
}


def build(
    path, layers, parts, kind="llama", width=256, head=True, stored=TYPE.F16, values=None, **counts
):
    """Write a model, and give the shapes of its layers' matrices."""
    shapes = {}
    for layer in reversed(range(layers)):  # llama-quantize sorts them
        for part in parts:
            rows = (counts["experts"], 1) if "_exps" in part else (1 if "inp_sh" in part else 2,)
            shape = (*rows, width) if values is None else values.shape
            shapes[f"blk.{layer}.{part}.weight"] = shape
    outer = ["token_embd.weight", "position_embd.weight", "blk.0.attn_q.bias"]
    outer += ["output.weight"] if head else ["per_layer_token_embd.weight"]
    tensors = {"output_norm.weight": noise("norm", width)}
    for name, shape in (shapes | dict.fromkeys(outer, (3, width))).items():
        array = values if name in shapes and values is not None else noise(name, *shape)
        tensors[name] = (gguf.quants.quantize(array, stored), stored)
    write(path, tensors, model_keys(kind, layers, **counts), kind)
    return shapes


def whole_model(path, keys=None):
    """A llama of two layers with a tokenizer of bytes, and a text for it."""
    kinds = gguf.TokenType
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.token_type": [2, 3, 3, *[int(kinds.BYTE)] * 256],
    }
    shapes = {"token_embd": (259, 256), "output": (259, 256), "output_norm": (256,)}
    for layer in range(2):
        matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        shapes |= {f"blk.{layer}.{name}": (256, 256) for name in matrices}
        shapes |= {f"blk.{layer}.{name}": (256,) for name in ("attn_norm", "ffn_norm")}
    tensors = {
        f"{name}.weight": noise(name, *shape).astype("f2") if shape[1:] else 2 + noise(name, 256)
        for name, shape in shapes.items()
    }
    write(path, tensors, model_keys("llama", 2) | tokenizer | (keys or {}))
    Path("text.txt").write_text(" ".join(map(str, np.arange(100) ** 3)))


def statistics(shapes):
    """Sums of squares and counts for each matrix. The second expert was never used."""
    found = {}
    for name, shape in shapes.items():
        counts = np.arange(int(np.prod(shape[:-2])), dtype=np.float32)[:, None] + 96
        counts[1:2] = 0
        found[name] = (np.square(noise(f"in {name}", len(counts), shape[-1]) * 30) * counts, counts)
    return found


def write_imatrix(path, found):
    tensors = {}
    for name, (sums, counts) in found.items():
        tensors |= {f"{name}.in_sum2": sums, f"{name}.counts": counts}
    keys = {"imatrix.datasets": ["text.txt"], "imatrix.chunk_count": 3, "imatrix.chunk_size": 32}
    write(path, tensors, keys, "imatrix")


def write_old_imatrix(path, found, trailer=True):
    data = struct.pack("<i", len(found))
    for name, (sums, counts) in found.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, sums.size)
        data += np.where(counts > 0, sums, np.float32(3)).tobytes()  # 1 for an unused expert
    Path(path).write_bytes(data + struct.pack("<ii8s", 3, 8, b"text.txt") * trailer)


def cases(model):
    """Write the model here as in.gguf, and give each mix with each importance matrix or none."""
    found = statistics(build("in.gguf", **MODELS[model]))
    write_imatrix("im.gguf", found)
    write_old_imatrix("im.dat", found)
    pairs = [(mix, matrix) for mix in MIXES for matrix in ("", "im.gguf")]
    return [pair for pair in [*pairs, ("Q4_K_M", "im.dat")] if pair != ("Q2_K_S", "")]


def llama(prefix, tool, *args):
    """Run one of llama.cpp's programs."""
    command = [str(Path(prefix, "bin", f"llama-{tool}")), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def types_digest(types):
    return hashlib.sha256(repr(sorted(types)).encode()).hexdigest()[:16]


def llama_digests(prefix, model):
    digests = {}
    for mix, matrix in cases(model):
        flags = ("--imatrix", matrix) if matrix else ()
        llama(prefix, "quantize", *flags, "in.gguf", "theirs.gguf", mix, 1)
        digests[f"{mix} {matrix}".strip()] = digest("theirs.gguf")
    for mix in GRID_MIXES:
        log = llama(prefix, "quantize", "--dry-run", "--imatrix", "im.gguf", "in.gguf", mix, 1)
        types = re.findall(r"\] (\S+) +- \[.*MiB \((\w+)\)", log)
        digests[f"{mix} types"] = types_digest((name, kind.lower()) for name, kind in types)
    return digests


def qtool_digests(model):
    import qtool

    digests = {}
    for mix, matrix in cases(model):
        qtool.convert("quantize", "in.gguf", "ours.gguf", scheme=mix, activations=matrix or None)
        digests[f"{mix} {matrix}".strip()] = digest("ours.gguf")
    for mix in GRID_MIXES:
        options = {"scheme": mix, "activations": "im.gguf", "dry_run": True}
        tensors = qtool.convert("quantize", "in.gguf", "ours.gguf", **options)["tensors"]
        digests[f"{mix} types"] = types_digest((t["name"], t["to"]) for t in tensors)
    return digests


if __name__ == "__main__":
    record, programs = RECORD.resolve(), Path(os.environ["LLAMA_CPP"]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results = {model: llama_digests(programs, model) for model in MODELS}
    record.write_text(json.dumps(results, indent=1) + "\n")
