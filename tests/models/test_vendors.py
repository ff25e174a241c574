"""Other programs' checkpoints. test_vendor_consumers.py holds qtool to their own decoders."""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from conftest import assert_same
from vendor_checkpoints import E4M3, awq, compressed, fp8, gptq, mxfp4, write_folder

import qtool
from qtool.arrays import Memory
from qtool.models import views
from qtool.types.table import INT32

MODULES = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]
UP, NORM = MODULES[1], "model.norm.weight"
single = partial(fp8, tile=None, scale_shape=(), suffix="_scale")
KINDS = {
    "fp8 tiles": partial(fp8, tile=(16, 64)),
    "fp8 exponents": partial(fp8, exponents=True),
    "fp8 single": single,
    "fp8 single of [1]": partial(fp8, tile=None, scale_shape=(1,)),
    "fp8 rows": partial(single, scale_shape=(40, 1)),
    "fp8 experts": lambda rng, module, shape: fp8(rng, module, (3, *shape)),
    "fp8 by expert": lambda rng, name, shape: single(rng, name, (3, *shape), scale_shape=(3,)),
    "fp8 expert rows": lambda rng, name, shape: single(
        rng, name, (3, *shape), scale_shape=(3, 40, 1)
    ),
    "mxfp4": mxfp4,
    "gptq": gptq,
    "gptq v2": partial(gptq, version="gptq_v2"),
    "gptq 8": partial(gptq, bits=8),
    "gptq ordered": partial(gptq, shuffled=True),
    "gptq 8 v2 ordered, partial group": partial(
        gptq, bits=8, size=64, version="gptq_v2", shuffled=True
    ),
    "gptq rows, no g_idx": partial(gptq, size=-1, with_g_idx=False),
    "awq": awq,
    "awq 8": partial(awq, bits=8, size=-1),
    "compressed ordered": compressed,
}
ONE_OF_EACH = ["fp8 tiles", "mxfp4", "gptq ordered", "awq", "compressed ordered"]


def write(rng, make, change=None, settings=None, nested=False, **config):
    """Write the folder `theirs`, and give its weights. `change` replaces or removes tensors."""
    tensors, values = {NORM: np.ones(96, np.float16)}, {}
    for module in MODULES:
        stored, quantization, values[f"{module}.weight"] = make(rng, module, (40, 96))
        tensors |= stored
    tensors = {k: v for k, v in (tensors | (change or {})).items() if v is not None}
    part = {"quantization_config": quantization | (settings or {})}
    config |= {"text_config": part} if nested else part
    write_folder("theirs", tensors, {"dtype": "float16", "model_type": "llama", **config})
    return values


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_gives_the_plain_model(kind, run, rng):
    values = write(rng, KINDS[kind], {f"{UP}.input_scale": np.float32(1)})
    assert "warning" not in run("dequantize theirs -o plain").stderr
    plain = qtool.load_all("plain")
    assert plain.keys() == {NORM, *values}
    for name, want in values.items():
        assert_same(plain[name], want.astype(np.float16))
    config = json.loads(Path("plain/config.json").read_text())
    assert config == {"dtype": "float16", "model_type": "llama"}
    places = json.loads(Path("plain/model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == plain.keys()


@pytest.mark.parametrize("kind", [*ONE_OF_EACH, "gptq 8", "awq 8"])
def test_chunks_bands_and_threads_change_nothing(kind, run, rng, monkeypatch):
    values = write(rng, KINDS[kind])
    monkeypatch.setenv("QTOOL_CHUNK", "292")
    monkeypatch.setattr(views, "BAND_BYTES", 800)
    run("dequantize theirs -o plain --dtype float32 --threads 3")
    for name, want in values.items():
        assert_same(qtool.load(f"plain:{name}"), want)


@pytest.mark.parametrize("gap", [0, 1000])
def test_a_transposed_array_keeps_no_band_once_it_is_read(gap, rng, monkeypatch):
    for name, value in {"BAND_BYTES": 150, "PIECE_BYTES": 100, "GAP_BYTES": gap}.items():
        monkeypatch.setattr(views, name, value)
    array = rng.integers(0, 1000, (2, 11, 7), np.int32)
    turned, want = views.Transposed(Memory.of(array, INT32)), array.transpose(0, 2, 1).ravel()
    assert_same(turned.chunk(40, 50), want[40:90])
    assert len(turned._bands) == 1
    assert_same(turned.chunk(0, want.size), want)
    assert not turned._bands


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_every_reader_takes_them(kind, run, report, rng):
    values = write(rng, KINDS[kind], nested=True)
    name, want = f"{UP}.weight", values[f"{UP}.weight"]
    assert_same(qtool.dequantize(qtool.load(f"theirs:{name}")), want)
    found = report("inspect theirs")
    assert {t["name"]: tuple(t["shape"]) for t in found["tensors"]}[name] == want.shape
    assert found["quant_method"].startswith(kind.split()[0]) and found["unread"] is None
    assert found["bytes"] < sum(map(len, files_of("theirs").values()))
    qtool.save("want.safetensors", values | {NORM: np.ones(96, np.float16)})
    run("compare want.safetensors theirs")
    run("dequantize theirs -o plain")
    assert "quantization_config" not in Path("plain/config.json").read_text()
    run(f"dequantize theirs -o one.safetensors --tensor {name}")
    run("compare one.safetensors want.safetensors --atol 0.01")


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_quantize_starts_from_the_exact_values(kind, run, rng):
    values = write(rng, KINDS[kind])
    flags = "--dtype int4 --block-size 16 --calibrate minmax --scale-dtype f32 --tensor '*proj*'"
    assert "quantized already" in run("quantize theirs -o ours", flags).stderr
    ours = qtool.load_all("ours")
    assert ours.keys() == {NORM, *values}
    for name, exact in values.items():
        want = qtool.quantize(exact, dtype="int4", block_size=16)
        assert_same(ours[name], want)
        assert_same(ours[name].scale, want.scale)
    assert "quantization_config" not in Path("ours/config.json").read_text()


@pytest.mark.parametrize("kind", ["fp8 tiles", "gptq ordered", "awq", "compressed ordered"])
def test_a_scheme_converts_or_dequantizes_every_weight(kind, run, rng):
    values = write(rng, KINDS[kind], {f"{UP}.input_scale": np.float32(1)}, nested=True)
    run("quantize theirs -o ours --scheme W4A16 --skip down_proj --calibrate minmax")
    ours, down = qtool.load_all("ours"), f"{MODULES[2]}.weight"
    assert ours.keys() == {NORM, *values}
    assert_same(ours[down], values.pop(down).astype(np.float16))
    for name, exact in values.items():
        want = qtool.quantize(exact, dtype="int4", block_size=32, scale_dtype="float16")
        assert_same(ours[name], want)
        assert_same(ours[name].scale, want.scale)
    assert Path("ours/config.json").read_text().count("quantization_config") == 1


def test_gptq_with_settings_in_a_file_of_their_own(run, rng):
    tensors, settings, want = gptq(rng, UP, (40, 96))
    write_folder("theirs", tensors, {"dtype": "float32"})
    del settings["quant_method"]
    Path("theirs/quantize_config.json").write_text(json.dumps(settings))
    run("dequantize theirs -o plain")
    assert_same(qtool.load("plain"), want)
    assert "quantize_config.json" not in files_of("plain")


def test_gptq_with_settings_for_each_module(rng, folder):
    own, _, want = gptq(rng, UP, (40, 96), bits=8, size=64)
    write(rng, gptq, own, {"dynamic": {".*up_proj": {"bits": 8, "group_size": 64}}})
    assert_same(qtool.dequantize(qtool.load(f"theirs:{UP}.weight")), want)


@pytest.mark.parametrize("kind", ["gptq", "gptq 8", "gptq ordered"])
def test_gpt2_gets_its_weights_as_k_by_n(kind, run, rng):
    values = write(rng, KINDS[kind], model_type="gpt2")
    run("dequantize theirs -o plain --dtype float32")
    assert_same(qtool.load(f"plain:{UP}.weight"), values[f"{UP}.weight"].T)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_weights_are_converted_all_or_none(kind, run, rng):
    write(rng, KINDS[kind])
    partly = run(f"dequantize theirs -o part --tensor {UP}.weight", status=2)
    assert "dequantize all of it" in partly.stderr
    run("cast theirs -o same --dtype float16 --tensor", NORM)
    before, after = files_of("theirs"), files_of("same")
    assert all(after[name] == before[name] for name in before if "index" not in name)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_cast_applies_the_scales(kind, run, rng):
    values = write(rng, KINDS[kind])
    assert "warning" not in run("cast theirs -o out --dtype float32").stderr
    for name, want in (values | {NORM: np.ones(96, np.float32)}).items():
        assert_same(qtool.load(f"out:{name}"), want)
    config = json.loads(Path("out/config.json").read_text())
    assert config == {"dtype": "float32", "model_type": "llama"}
    assert "use qtool quantize" in run("cast theirs -o again --dtype fp8", status=2).stderr


@pytest.mark.parametrize("command", ["quantize", "dequantize", "cast --dtype float32"])
@pytest.mark.parametrize("kind", ["fp8 tiles", "gptq", "awq", "compressed ordered"])
def test_one_shard_is_refused(kind, command, run, rng):
    write(rng, KINDS[kind])
    for shard in Path("theirs").glob("*.safetensors"):
        assert "give the whole folder, theirs/" in run(command, shard, status=2).stderr


@pytest.mark.parametrize(
    "family, activation, last", [("mlp", "act", "c_proj"), ("ffn", "gelu_impl", "dense_4h_to_h")]
)
def test_awq_s_activation_scales_go_into_the_next_layer(
    family, activation, last, run, rng, monkeypatch
):
    tensors, settings, stored = awq(rng, f"h.0.{family}.{last}", (40, 96))
    first, _, unscaled = awq(rng, f"h.0.{family}.c_fc", (96, 64))
    scales = rng.uniform(0.5, 4, 96).astype(np.float16)
    tensors |= first | {f"h.0.{family}.{activation}.scales": scales}
    write_folder("theirs", tensors, {"dtype": "float32", "quantization_config": settings})
    monkeypatch.setenv("QTOOL_CHUNK", "292")
    run("dequantize theirs -o plain")
    plain = qtool.load_all("plain")
    assert_same(plain.pop(f"h.0.{family}.c_fc.weight"), unscaled)
    # The scale is divided first, so the product is rounded in another order.
    np.testing.assert_array_max_ulp(np.asarray(plain.popitem()[1]), stored / scales, 2)
    assert not plain


def test_awq_moves_to_a_scheme_of_its_own_form_without_loss(run, rng):
    values = write(rng, awq)
    run("quantize theirs -o ours --scheme W4A16_ASYM")
    for name, want in values.items():
        assert_same(qtool.dequantize(qtool.load(f"ours:{name}")), want)


def test_old_awq_configs(run, rng):
    tensors, _, want = awq(rng, UP, (40, 96))
    write_folder("theirs", tensors, {"dtype": "float32"})
    Path("theirs/quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32}')
    run("dequantize theirs -o plain")
    assert_same(qtool.load("plain"), want)
    assert "quant_config.json" not in files_of("plain")


def test_float8_with_zero_points(run, rng, device):
    tensors, _, _ = single(rng, UP, (40, 96), scale_shape=(40, 1))
    zeros = (rng.standard_normal((40, 1)) * 9).astype(E4M3)
    want = (np.float32(tensors[f"{UP}.weight"]) - np.float32(zeros)) * tensors[f"{UP}.weight_scale"]
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": False}
    config = {"config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}
    tensors[f"{UP}.weight_zero_point"] = zeros
    write_folder("theirs", tensors, {"dtype": "float32", "compression_config": config})
    run("dequantize theirs -o plain --device", device)
    np.testing.assert_array_equal(qtool.load("plain"), want)
    assert json.loads(Path("plain/config.json").read_text()) == {"dtype": "float32"}


@pytest.mark.parametrize("command", ["dequantize theirs", "quantize theirs --scheme W4A16"])
def test_model_optimizer_s_settings_go_with_its_float8(command, run, rng):
    tensors = single(rng, UP, (40, 96))[0] | {
        "model.layers.0.self_attn.k_proj.k_scale": np.float32(1)
    }
    write_folder("theirs", tensors, {"dtype": "float32"})
    settings = Path("theirs/hf_quant_config.json")
    settings.write_text('{"quantization": {"quant_algo": "FP8"}}')
    run(command, "-o out")
    assert settings.name not in files_of("out") and list(qtool.load_all("out")) == [f"{UP}.weight"]
    settings.write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "not 'NVFP4'" in run(command, status=2).stderr


@pytest.mark.parametrize(
    "make, settings, named",
    [
        (gptq, {"quant_method": "bitsandbytes"}, "'bitsandbytes': it reads compressed-tensors"),
        (gptq, {"bits": 3}, "'gptq': it reads 4 and 8 bits, not 3"),
        (gptq, {"checkpoint_format": "marlin"}, "not 'marlin'"),
        (awq, {"version": "gemv"}, "not 'gemv'"),
        (fp8, {"expert_dtype": "fp4"}, "not 'fp4'"),
        (compressed, {"transform_config": {"a": 1}}, "no transforms"),
    ],
)
def test_what_is_not_read_is_named(make, settings, named, run, rng):
    write(rng, make, settings=settings)
    assert named in run("dequantize theirs", status=2).stderr
    assert named in run("quantize theirs --scheme W4A16", status=2).stderr
    assert named in run("cast theirs --dtype float32", status=2).stderr
    assert named in run("cast theirs --dtype float32 --tensor", NORM).stderr
    assert named in run("inspect theirs").stdout


@pytest.mark.parametrize(
    "make, change, settings, message",
    [
        (fp8, {"weight_scale_inv": None}, {}, "the scale of a float8 tensor, is missing"),
        (fp8, {"weight": None}, {}, "has no float8 tensor"),
        (fp8, {"weight": np.ones((40, 96), np.float16)}, {}, "has no float8 tensor"),
        (fp8, {}, {"weight_block_size": [32, 32]}, "cannot be the scale of [40, 96] in 32x32"),
        (fp8, {}, {"weight_block_size": "big"}, "weight_block_size is 'big'"),
        (fp8, {"weight_scale_inv": np.full((3, 3), np.nan, "f4")}, {}, "must be finite"),
        (mxfp4, {"weight_scales": None}, {}, "weight_scales' is missing"),
        (mxfp4, {"weight_blocks": None}, {}, "weight_blocks' is missing"),
        (mxfp4, {"weight_scales": np.ones((3, 40, 2), np.uint8)}, {}, "[3, 40, 2], not uint8"),
        (mxfp4, {"weight_scales": np.full((3, 40, 3), 255, np.uint8)}, {}, "must be finite"),
        (gptq, {"qweight": None}, {}, "qweight' is missing"),
        (gptq, {"qweight": np.ones((0, 40), np.int32)}, {}, "is int32 [0, 40], not"),
        (gptq, {"weight": np.ones(1, np.float16)}, {}, "it has both"),
        (gptq, {"g_idx": None}, {"desc_act": True}, "g_idx' is missing"),
        (gptq, {"g_idx": np.arange(96, dtype=np.int32)}, {}, "groups 0 to 95, and there are 3"),
        (gptq, {}, {"bits": 8}, "scales' is float16 [3, 40], not"),
        (gptq, {}, {"group_size": 0}, "group_size is 0"),
        (awq, {"qzeros": None}, {}, "qzeros' is missing"),
        (awq, {}, {"group_size": 96}, "qzeros' is int32 [3, 5], not int32 [1, 5]"),
        (compressed, {"weight_g_idx": np.zeros(5, np.int32)}, {}, "[5], not int32 or int64 [96]"),
    ],
)
def test_damage_gets_one_error(make, change, settings, message, run, rng, folder):
    write(rng, make, {f"{UP}.{name}": array for name, array in change.items()}, settings)
    lines = run("dequantize theirs", status=2).stderr.splitlines()
    assert len(lines) == 1 and message in lines[0] and lines[0].startswith("error: theirs")
    assert [path.name for path in folder.iterdir()] == ["theirs"]


@pytest.fixture
def scaled_file(rng, folder):
    tensors, _, want = single(rng, "a", (8, 32))
    more = {"a.input_scale": np.float32(2), "a.bias": np.ones(8, np.float32)}
    qtool.save("m.safetensors", tensors | more | {"b.weight": np.ones((8, 8), E4M3)})
    return want


def test_a_single_file_with_scales(scaled_file, run):
    run("dequantize m.safetensors -o plain.safetensors --dtype bfloat16")
    plain = qtool.load_all("plain.safetensors")
    assert list(plain) == ["a.weight", "a.bias", "b.weight"]
    assert_same(plain["a.weight"], np.float32(scaled_file.astype(ml_dtypes.bfloat16)))
    run("cast m.safetensors --dtype float32 -o wide.safetensors")
    assert_same(qtool.load("wide.safetensors:a.weight"), scaled_file)


def test_the_parts_of_a_single_file_stay_within_reach(scaled_file, run):
    run("dequantize m.safetensors:a.weight --scale m.safetensors:a.weight_scale -o w.npy")
    assert_same(np.load("w.npy"), scaled_file)
    run("cast m.safetensors --dtype float32 --tensor a.bias -o same.safetensors")
    assert Path("same.safetensors").read_bytes() == Path("m.safetensors").read_bytes()


def test_comfyui_s_marks_go_with_the_float8_weights(run, rng):
    marked = single(rng, "a", (8, 32))[0] | {"a.comfy_quant": np.ones(3, np.uint8)}
    qtool.save("m.safetensors", marked)
    run(
        "cast m.safetensors -o marked.safetensors --dtype uint8 --tensor a.comfy_quant",
        "--metadata _quantization_metadata={}",
    )
    assert "warning" not in run("dequantize marked.safetensors -o plain.safetensors").stderr
    assert list(qtool.load_all("plain.safetensors")) == ["a.weight"]
    assert b"_quantization_metadata" not in Path("plain.safetensors").read_bytes()


@pytest.mark.parametrize(
    "suffix, weight, scale",
    [
        ("safetensors", np.ones((8, 32), np.int8), np.float32(2)),
        ("safetensors", np.ones((8, 32), np.float16), np.float32(2)),
        ("safetensors", np.ones((8, 32), E4M3), np.ones((8, 2), np.float32)),
        ("safetensors", np.ones((8, 32), E4M3), np.uint8(2)),
        ("npz", np.ones((8, 32), E4M3), np.float32(2)),
    ],
)
def test_similar_names_are_not_joined(suffix, weight, scale, folder):
    qtool.save(f"m.{suffix}", {"a.weight": weight, "a.weight_scale": scale})
    loaded = qtool.load_all(f"m.{suffix}")
    assert list(loaded) == ["a.weight", "a.weight_scale"] and loaded["a.weight"].scale is None
