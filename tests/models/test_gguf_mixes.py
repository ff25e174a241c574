"""llama-quantize's mixes and importance matrices, against its recorded results (b9222)."""

import json
from pathlib import Path

import numpy as np
import pytest
from damage import damaged, survives
from file_helpers import checkpoint, refusal, same
from gguf_models import (
    MODELS,
    RECORD,
    TYPE,
    build,
    digest,
    keys_of,
    model_keys,
    noise,
    qtool_digests,
    statistics,
    tensors_of,
    types_of,
    write,
    write_imatrix,
    write_old_imatrix,
)

import qtool
from qtool.run.files import Files, read_options

MIX = "quantize in.gguf --scheme Q4_K_M -o out.gguf"


@pytest.fixture
def found(folder):
    """Write in.gguf and im.gguf, and give the statistics in the latter."""
    seen = statistics(build("in.gguf", 8, ["attn_v", "ffn_down"]))
    write_imatrix("im.gguf", seen)
    return seen


@pytest.mark.filterwarnings(
    "error::qtool.errors.Notice", "ignore:.*(takes no importance|saw no input)"
)
@pytest.mark.parametrize("model", MODELS)
def test_every_mix_gives_llama_quantizes_file(folder, model):
    assert qtool_digests(model) == json.loads(RECORD.read_text())[model]


def test_every_device_thread_count_and_chunk_size(run, device, monkeypatch):
    write_imatrix("im.gguf", statistics(build("in.gguf", **MODELS["8-experts"])))
    monkeypatch.setenv("QTOOL_CHUNK", "300")
    run(MIX, "--imatrix im.gguf --threads 3 --device", device)
    assert digest("out.gguf") == json.loads(RECORD.read_text())["8-experts"]["Q4_K_M im.gguf"]


@pytest.mark.parametrize("alias", ["q3_k", "Q4_K", "q5_K"])
def test_aliases(run, alias):
    build("in.gguf", **MODELS["grouped"])
    run("quantize in.gguf -o out.gguf --scheme", alias)
    assert digest("out.gguf") == json.loads(RECORD.read_text())["grouped"][f"{alias.upper()}_M"]


def test_the_report_has_fallbacks_and_real_bits(run, report):
    shapes = {"a": 256, "b": 288, "c": 288, "d": 40}
    tensors = {f"{name}.weight": noise(name, 2, width) for name, width in shapes.items()}
    write("in.gguf", tensors | {"e.weight": noise("e", 2, 40).astype("f2"), "norm": noise("n", 8)})
    result = report("quantize in.gguf --dtype q4_k -o out.gguf")
    assert list(types_of("out.gguf").values()) == ["Q4_K", "Q5_0", "Q5_0", "F16", "F16", "F32"]
    assert [(item["name"][0], item["wanted"], item["used"]) for item in result["fallbacks"]] == [
        *[("b", "q4_k", "q5_0"), ("c", "q4_k", "q5_0")],
        *[("d", "q4_k", "float16"), ("e", "q4_k", "float16")],
    ]
    stored = tensors_of("out.gguf").values()
    bits = 8 * sum(t.n_bytes for t in stored) / sum(t.n_elements for t in stored)
    assert result["bits_per_value"] == bits and keys_of("out.gguf")["general.file_type"] == 15
    text = run("quantize in.gguf --dtype q4_k --dry-run").stderr
    assert "2 tensors fell back from q4_k to q5_0: b.weight and 1 more" in text
    assert f"{bits:.2f} bits a value" in text


@pytest.mark.parametrize(
    "override, changes",
    [
        ("--skip 'blk.0.*'", {"blk.0.attn_v.weight": "F16", "blk.0.ffn_down.weight": "F16"}),
        ("--skip output.weight", {"output.weight": "F16"}),
        (
            "--recipe r.toml",
            {"blk.1.attn_v.weight": "Q8_0", "blk.1.ffn_down.weight": "Q8_0"}
            | {"token_embd.weight": "BF16", "output.weight": "F16"},
        ),
    ],
)
def test_an_override_changes_only_what_it_names(run, report, found, override, changes):
    rules = ["'blk.1.*'\ndtype='q8_0'", "'token_embd*'\ndtype='bf16'", "'output*'\nskip=true"]
    rules.append("'blk.7.*'\nmin-sqnr=10")  # without a type, it follows the mix
    Path("r.toml").write_text("".join(f"[[rule]]\ntensor={rule}\n" for rule in rules))
    run("quantize in.gguf --scheme Q4_K_M --imatrix im.gguf -o plain.gguf")
    assert report(MIX, "--imatrix im.gguf", override)["warnings"] == []
    assert types_of("out.gguf") == types_of("plain.gguf") | changes
    plain = tensors_of("plain.gguf")
    for name, tensor in tensors_of("out.gguf").items():
        assert name in changes or tensor.data.tobytes() == plain[name].data.tobytes()
    assert keys_of("out.gguf")["general.file_type"] == 15


def test_some_tensors_get_the_types_that_they_have_in_the_whole(run, found):
    run("quantize in.gguf --scheme Q4_K_M --imatrix im.gguf -o plain.gguf")
    run(MIX, "--tensor 'blk.[23].*'")
    assert [kind for kind in types_of("out.gguf").values() if kind[0] == "Q"] == [
        *["Q4_K", "Q4_K", "Q6_K", "Q6_K"]
    ]
    assert keys_of("out.gguf")["general.file_type"] == 1  # still mostly float16
    run("quantize in.gguf:blk.3.attn_v.weight --scheme Q4_K_M --imatrix im.gguf -o one.npy")
    same(np.load("one.npy"), tensors_of("plain.gguf")["blk.3.attn_v.weight"].data)


def test_fake_keeps_types_and_keys(run, found):
    run("quantize in.gguf --scheme Q4_K_M -o q.gguf")
    run("dequantize q.gguf --dtype f16 -o back.gguf")
    run(MIX, "--fake")
    run("compare out.gguf back.gguf")
    assert keys_of("out.gguf") == keys_of("in.gguf")


def test_quantizing_again_warns(run, report, found):
    run("quantize in.gguf --scheme Q8_0 -o q8.gguf")
    [warning] = report("quantize q8.gguf --scheme Q4_K_M -o out.gguf")["warnings"]
    assert "quantized already" in warning
    run("dequantize q8.gguf -o wide.gguf")
    run("quantize wide.gguf --scheme Q4_K_M -o stepwise.gguf")
    assert digest("out.gguf") == digest("stepwise.gguf")
    assert "already q8_0" in run("quantize q8.gguf --scheme Q8_0 -o same.gguf").stderr
    assert digest("same.gguf") == digest("q8.gguf")


def test_another_programs_model_keeps_its_order_and_shapes(report, folder):
    tensors = {"z.weight": noise("z", 1, 2, 256), "a.weight": noise("a", 4, 4, 3, 3)}
    write("in.gguf", tensors, architecture="flux")
    assert report(MIX)["warnings"] == []
    found = [(t.name, t.tensor_type, t.shape.tolist()) for t in tensors_of("out.gguf").values()]
    assert found == [("z.weight", TYPE.Q4_K, [256, 2, 1]), ("a.weight", TYPE.F16, [3, 3, 4, 4])]


def test_rules_of_single_architectures(run, folder):
    parts = ["attn_q_a", "hc_attn", "attn_q"]
    for kind, types in (("glm5-next", ["Q8_0", "F16", "Q4_K"]), ("llama", ["Q4_K"] * 3)):
        build("in.gguf", 1, parts, kind)
        run(MIX)
        assert [types_of("out.gguf")[f"blk.0.{part}.weight"] for part in parts] == types


@pytest.mark.parametrize(
    "value, width, words",
    [(np.nan, 256, "NaN"), (np.inf, 256, "inf"), (1e12, 256, "too narrow"), (1e12, 40, "float16")],
)
def test_values_that_cannot_be_stored_leave_no_file(run, value, width, words):
    tensors = {f"blk.{i}.attn_q.weight": noise(str(i), 3, width) for i in range(3)}
    tensors["blk.1.attn_q.weight"][2, 7] = value
    write("in.gguf", tensors, model_keys("llama", 3))
    message = refusal(run, MIX)
    assert "'blk.1.attn_q.weight'" in message and words in message


@pytest.mark.parametrize(
    "command, words",
    [
        (f"{MIX} --dtype q4_k", "give one of them"),
        (f"{MIX} --axis 0", "--axis does not apply"),
        (f"{MIX} --layout compressed-tensors", "leave out --layout"),
        ("quantize in.gguf --scheme Q2_K_S", "needs --imatrix"),
        ("quantize in.gguf --scheme IQ1_S", "Q4_K_M"),
        ("quantize model --scheme Q4_K_M", "convert_hf_to_gguf.py"),
        (f"{MIX} --imatrix im.gguf --calibrate gptq", "has only their squares"),
        (f"{MIX} --calibrate gptq", "needs --activations"),
        (f"{MIX} --calibrate mse", "mse does not apply to q4_k"),
        (f"{MIX} --imatrix in.gguf", "no importance matrix"),
        (f"{MIX} --imatrix model/config.json", "no importance matrix"),
        (f"{MIX} --imatrix model/model-00001-of-00002.safetensors", "no importance matrix"),
        (f"{MIX} --imatrix missing.gguf", "missing.gguf: No such file"),
        (
            "quantize in.gguf --scheme Q4_K_M --imatrix im.gguf -o im.gguf",
            "is an input of this run",
        ),
    ],
)
def test_refusals(run, found, command, words):
    checkpoint("model")
    assert words in refusal(run, command)


def spoiled(found, value):
    found["blk.7.ffn_down.weight"][0][0, 9] = value
    return found


@pytest.mark.parametrize("save", [write_imatrix, write_old_imatrix])
@pytest.mark.parametrize(
    "change, words",
    [
        (lambda found: spoiled(found, np.nan), "'blk.7.ffn_down.weight' includes nan"),
        (lambda found: spoiled(found, np.inf), "includes inf"),
        (lambda found: spoiled(found, -96), "not negative"),
        (lambda found: statistics(dict.fromkeys(found, (2, 512))), "512 values for"),
        (lambda found: statistics(dict.fromkeys(found, (4, 2, 256))), "another model"),
        (lambda found: statistics({"enc.x.weight": (2, 256)}), "has none of them"),
        (lambda found: found | statistics({"blk.8.attn_v.weight": (2, 256)}), "last layer is 7"),
    ],
)
def test_a_wrong_importance_matrix(run, found, save, change, words):
    save("wrong", change(found))
    assert words in refusal(run, MIX, "--imatrix wrong")


def test_tensors_without_an_entry_are_reported(run, report, found):
    del found["blk.2.attn_v.weight"]
    write_old_imatrix("part.dat", found | statistics({"token_embd.weight": (2, 3)}), trailer=False)
    path = Path("part.dat").resolve()
    result = report(MIX, "--activations", path)
    assert result["warnings"] == [
        f"'blk.2.attn_v.weight': no entry in {path}, so all columns count alike"
    ]
    missing = {"blk.2.attn_v.weight", "token_embd.weight", "output.weight"}
    assert set(result["without_importance"]) == missing
    assert set(result["with_importance"]) == set(found)
    assert {k: v for k, v in keys_of("out.gguf").items() if k.startswith("quantize.")} == {
        "quantize.imatrix.file": "part.dat",
        "quantize.imatrix.entries_count": 16,
    }
    assert "2 tensors had no importance" in run(MIX, "--imatrix im.gguf").stderr
    [warning] = report("quantize in.gguf --scheme Q8_0 --imatrix im.gguf")["warnings"]
    assert "q8_0 takes no importance" in warning


def test_importance_in_another_container(run, found):
    name = "blk.0.attn_v.weight"
    weights, (sums, counts) = noise("w", 4, 256), found[name]
    qtool.save("in.npz", dict.fromkeys(found, weights))
    run("quantize in.npz --dtype q4_k --imatrix im.gguf -o out.npz")
    run(f"quantize in.npz:{name} --dtype q4_k --imatrix im.gguf -o one.npy")
    expected = qtool.quantize(weights, dtype="q4_k", importance=(sums / counts)[0]).data
    same(np.load("out.npz")[name], expected)
    same(np.load("one.npy"), expected)
    assert (expected != qtool.quantize(weights, dtype="q4_k").data).any()


@pytest.mark.parametrize("save", [write_imatrix, write_old_imatrix])
def test_damaged_importance_matrices(folder, save):
    save("im", statistics({"a": (2, 2, 3), "b": (2, 2)}))
    data = Path("im").read_bytes()

    def read(spec):
        files = Files(read_options())
        try:
            files.statistics(spec)
        finally:
            files.close()

    survives("im", lambda rng: Path("im").write_bytes(damaged(data, rng)), read)
