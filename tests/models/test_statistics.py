"""Files of statistics, written as the docs say, and the models that they serve."""

import json
from contextlib import closing
from pathlib import Path

import gguf_models
import numpy as np
import pytest
from conftest import DATA, ROOT, assert_same
from gguf_models import noise
from safetensors.numpy import save_file

import qtool
from qtool.errors import InputError
from qtool.models.calibration.lookup import ModelStatistics
from qtool.run.files import Files, read_options

K, EXPERTS = 160, 3
LAYER = "model.layers.0."
Q, KEY, DOWN = (
    f"{LAYER}{part}.weight" for part in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj")
)
EMBEDDING = "model.embed_tokens.weight"
UP = [f"{LAYER}mlp.experts.{expert}.up_proj.weight" for expert in range(EXPERTS)]
WEIGHTS = {name: noise(name, 4, K) for name in (Q, KEY, DOWN, EMBEDDING, *UP)}
INPUTS = {Q: "qk", KEY: "qk", DOWN: "down", EMBEDDING: "head"} | dict.fromkeys(UP, "up")
TOKENS = {"qk": [50], "down": [50], "head": [50], "up": [30, 0, 70]}
IN_GGUF = {
    "blk.0.attn_q.weight": WEIGHTS[Q],
    "blk.0.attn_k.weight": WEIGHTS[KEY],
    "blk.0.ffn_down.weight": WEIGHTS[DOWN],
    "blk.0.ffn_up_exps.weight": np.stack([WEIGHTS[name] for name in UP]),
    "token_embd.weight": WEIGHTS[EMBEDDING],
}


def products(name):
    rows = [noise(f"{name} {count}", count, K) for count in TOKENS[name]]
    means = np.stack([x.T @ x / max(1, len(x)) for x in rows])
    return np.tril(means) + np.tril(means, -1).swapaxes(1, 2)


def packed(name):
    return products(name)[:, *np.tril_indices(K)].copy()


def write_seen(diagonal=False, change=lambda tensors, described: None):
    tensors, weights = {}, {}
    for name, tokens in TOKENS.items():
        tensors[f"{name}.tokens"] = np.int64(tokens)
        tensors[f"{name}.squares"] = products(name).diagonal(axis1=1, axis2=2).copy()
        if not diagonal:
            tensors[f"{name}.products"] = packed(name)
    for name, weight in WEIGHTS.items():
        weights[name] = {"input": INPUTS[name], "sample": weight[0, :: K // 16].tolist()}
        weights[name] |= {"expert": UP.index(name)} if name in UP else {}
    described = {"version": 1, "weights": weights}
    change(tensors, described)
    save_file(tensors, "seen.safetensors", {"qtool.activations": json.dumps(described)})


@pytest.fixture
def look_up(folder):
    """Write a model, check it against the statistics, and give what they have for each tensor."""

    def find(tensors, model="model.safetensors", statistics="seen.safetensors"):
        if model.endswith(".gguf"):
            gguf_models.write(model, tensors)
        else:
            save_file(tensors, model)
        seen, source = files.statistics(statistics), files.open(model)
        found = ModelStatistics(seen, source, {name: a.shape for name, a in tensors.items()})
        return {name: found.of(entry) for name, entry in source.entries.items()}

    with closing(Files(read_options())) as files:
        yield find


def test_a_checkpoint_gets_the_statistics_of_each_input_and_expert(look_up):
    write_seen()
    found = look_up(WEIGHTS | {"model.norm.weight": noise("norm", K)})
    assert found.pop("model.norm.weight") is None
    for name, seen in found.items():
        expert = UP.index(name) if name in UP else 0
        want, tokens = products(INPUTS[name])[expert], TOKENS[INPUTS[name]][expert]
        assert seen.tokens == (tokens,)
        assert_same(seen.products.values(), packed(INPUTS[name])[expert][None])
        assert_same(seen.importance.values(), want.diagonal() if tokens else np.ones(K, "f"))


def test_the_same_file_serves_the_gguf(look_up):
    write_seen()
    found = look_up({name: np.float16(array) for name, array in IN_GGUF.items()}, "model.gguf")
    for seen, name in zip(map(found.get, IN_GGUF), ["qk", "qk", "down", "up", "head"], strict=True):
        assert_same(seen.products.values(), packed(name))
        assert seen.tokens == tuple(TOKENS[name])
    stacked = found["blk.0.ffn_up_exps.weight"]
    assert stacked.importance.shape == (EXPERTS, K)


def test_a_tensor_of_an_unknown_name_is_known_by_its_first_row(look_up):
    write_seen()
    found = look_up(
        {"blk.0.new.weight": WEIGHTS[DOWN], "blk.0.x.weight": noise("x", 4, K)}, "m.gguf"
    )
    assert_same(found["blk.0.new.weight"].products.values(), packed("down"))
    assert found["blk.0.x.weight"] is None


def test_a_tensor_whose_columns_the_converter_moved_has_no_statistics(look_up):
    write_seen()
    found = look_up(IN_GGUF | {"blk.0.ffn_down.weight": WEIGHTS[DOWN][:, ::-1].copy()}, "m.gguf")
    assert [name for name, seen in found.items() if not seen] == ["blk.0.ffn_down.weight"]


def test_a_diagonal_file_has_no_products(look_up):
    write_seen(diagonal=True)
    seen = look_up(WEIGHTS)[DOWN]
    assert seen.products is None
    assert_same(seen.importance.values(), products("down")[0].diagonal())


@pytest.mark.parametrize("write", [gguf_models.write_imatrix, gguf_models.write_old_imatrix])
def test_an_importance_matrix_serves_a_checkpoint(write, look_up):
    sums = gguf_models.statistics({name: array.shape for name, array in IN_GGUF.items()})
    write("imatrix", sums)
    theirs, ours = look_up(IN_GGUF, "m.gguf", "imatrix"), look_up(WEIGHTS, statistics="imatrix")
    assert_same(ours[KEY].importance.values(), theirs["blk.0.attn_k.weight"].importance.values())
    stacked = theirs["blk.0.ffn_up_exps.weight"].importance.values()
    assert_same(np.stack([ours[name].importance.values() for name in UP]), stacked)
    assert ours[KEY].products is None and ours[EMBEDDING] is None


@pytest.mark.parametrize(
    ("model", "tensors", "message"),
    [
        ("m.safetensors", {"encoder.w": WEIGHTS[Q]}, "the model has none of them"),
        ("m.safetensors", WEIGHTS | {Q: noise("q", 4, 96)}, "160 values for .* needs 96"),
        ("m.safetensors", WEIGHTS | {DOWN: WEIGHTS[DOWN] * 1.1}, "down_proj.* had other values"),
        ("m.safetensors", {EMBEDDING: WEIGHTS[EMBEDDING]}, "the model's last layer is -1"),
        ("m.gguf", {name: -array for name, array in IN_GGUF.items()}, "had other values"),
        ("m.gguf", IN_GGUF | {"blk.0.ffn_up_exps.weight": noise("up", 2, 4, K)}, "needs 320"),
    ],
)
def test_statistics_of_another_model_are_refused(model, tensors, message, look_up):
    write_seen()
    with pytest.raises(InputError, match=f"belongs to another model.*{message}"):
        look_up(tensors, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, d: d.update(version=3), "version 3.*upgrade qtool"),
        (lambda t, d: d.pop("weights"), "lists no weights"),
        (lambda t, d: d["weights"][Q].update(input="gone"), "has no 'gone.squares'"),
        (lambda t, d: d["weights"][Q].update(expert=1), "it describes"),
        (lambda t, d: d["weights"][Q].update(sample=[1]), "it describes"),
        (lambda t, d: t.pop("qk.tokens"), "'qk.tokens' must be int64"),
        (
            lambda t, d: (d.update(version=2), t.update({"qk.gradients": np.ones((1, 2), "f")})),
            "'qk.gradients' must be float32",
        ),
        (lambda t, d: t["qk.tokens"].fill(-1), "is negative"),
        (lambda t, d: t.update({"qk.products": products("qk")}), r"of shape \[1, 12880\]"),
        (lambda t, d: t["qk.squares"].fill(np.nan), "'qk'"),
    ],
)
def test_a_damaged_file_is_refused(change, message, look_up):
    write_seen(change=change)
    with pytest.raises(InputError, match=message):
        look_up(WEIGHTS)


def test_a_model_in_place_of_the_statistics_is_refused(look_up):
    save_file(WEIGHTS, "seen.safetensors")
    with pytest.raises(InputError, match="lacks the metadata"):
        look_up(WEIGHTS)


def test_the_example_in_the_guide_writes_a_file_that_serves(look_up):
    guide, example = (ROOT / "docs/reference/calibration.md").read_text(), {}
    exec(guide.partition("```python")[2].partition("```")[0], example)
    [seen] = look_up({f"{LAYER}mlp.up_proj.weight": noise("up", 4, 64)}).values()
    assert_same(seen.products.values()[0], example["products"][np.tril_indices(64)])


def test_a_stored_file_keeps_its_meaning():
    """`qtool observe` wrote it for a Mixtral of width 8 with 2 experts. It is never rewritten."""
    with closing(Files(read_options())) as files:
        seen = files.statistics(DATA / "seen-1.safetensors")
        first, second = (f"{LAYER}block_sparse_moe.experts.1.{w}.weight" for w in ("w1", "w3"))
        shared, expert = seen.weights[first].input, seen.weights[first].expert
        assert (seen.weights[second].input, expert, seen.chunks) == (shared, 1, 1)
        assert sum(seen.tokens[shared]) == seen.tokens["lm_head"][0] == 151
        diagonal = seen.products[shared].values()[:, [0, 2, 5, 9, 14, 20, 27, 35]]
        np.testing.assert_allclose(diagonal.ravel(), seen.importance[shared].values(), 1e-6)


def test_a_stored_file_of_version_2_keeps_its_meaning(report):
    """`qtool observe` wrote it for the model beside it, of width 32. Neither is ever rewritten."""
    model, path = DATA / "statistics-2/model.safetensors", DATA / "statistics-2/seen.safetensors"
    result = report("quantize -o out.npz --dtype int4 --axis 0", model, "--activations", path)
    assert not result["without_importance"] and all(by_name(result, "predicted_kl").values())
    assert result["predicted_kl"] == pytest.approx(0.02816, rel=0.05)
    with closing(Files(read_options())) as files:
        source = files.open(str(model))
        shapes = {name: entry.values.shape for name, entry in source.entries.items()}
        statistics = ModelStatistics(files.statistics(path), source, shapes)
        assert statistics.cache_ranges() == {f"{LAYER}self_attn": (3.75, 4.1875)}
        assert statistics.largest_input(source.entries[DOWN]) == 9.375


def test_a_part_of_a_matrix_is_known_by_its_rows_also_if_it_is_cut_into_heads(look_up):
    """llama.cpp's converter makes DeepSeek's attn_v_b of some of the rows of kv_b_proj."""
    stored = qtool.load_all(DATA / "statistics-2/model.safetensors")
    down = np.asarray(qtool.cast(stored[DOWN], "float32"))
    tensors = {"blk.0.ffn_down.weight": down, "blk.0.attn_v_b.weight": down[16:].reshape(2, 8, 32)}
    whole, part = look_up(tensors, "m.gguf", DATA / "statistics-2/seen.safetensors").values()
    assert part.experts == 1
    assert_same(part.matrix(0, down[16:]).row_squares, whole.matrix(0, down).row_squares[16:])


WITH_STATISTICS = "--activations seen.safetensors"
INT4 = f"quantize model.safetensors -o out.npz --dtype int4 --block-size 32 {WITH_STATISTICS}"


def by_name(report, key):
    return {tensor["name"]: tensor.get(key) for tensor in report["tensors"]}


@pytest.fixture
def model(folder):
    write_seen()
    save_file(WEIGHTS, "model.safetensors")


def test_statistics_make_the_best_method_the_default_and_only_a_layout_signs_the_scales(
    model, report
):
    default = report(INT4)
    assert by_name(default, "sqnr_db") == by_name(report(INT4, "--calibrate gptq"), "sqnr_db")
    assert by_name(default, "sqnr_db") != by_name(report(INT4, "--calibrate minmax"), "sqnr_db")
    assert by_name(default, "scale")[Q]["min"] > 0
    qtool.save("model/", WEIGHTS)
    Path("model/config.json").write_text('{"model_type": "llama"}')
    scheme = f"quantize model --scheme W4A16 --force {WITH_STATISTICS}"
    assert by_name(report(scheme), "scale")[Q]["min"] < 0
    assert by_name(report(scheme, "--no-signed-scales"), "scale")[Q]["min"] > 0
    write_seen(diagonal=True)
    assert by_name(report(INT4), "sqnr_db") == by_name(report(INT4, "--calibrate mse"), "sqnr_db")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (INT4, DOWN),
        (f"quantize m.gguf -o out.gguf --scheme Q4_0 {WITH_STATISTICS}", "blk.0.ffn_down.weight"),
    ],
)
def test_the_command_reports_the_error_of_the_output_that_it_wrote(command, name, model, report):
    gguf_models.write("m.gguf", IN_GGUF)
    write_seen(change=lambda tensors, described: tensors["down.tokens"].fill(8 * K))
    nearest, result = report(command, "--calibrate mse"), report(command)
    reported = by_name(result, "output_sqnr_db")[name]
    assert reported > by_name(nearest, "output_sqnr_db")[name] + 3
    assert by_name(result, "on_host")[name] == ["gptq", "output error"]
    restored = np.asarray(qtool.dequantize(qtool.load(f"{result['output']}:{name}")))
    signal, error = (
        np.trace(np.float64(w) @ products("down")[0] @ w.T)
        for w in (WEIGHTS[DOWN], restored - WEIGHTS[DOWN])
    )
    assert reported == pytest.approx(10 * np.log10(signal / error), abs=1e-3)


def test_a_figure_that_is_fitted_to_few_tokens_passes_no_gate(folder, run, report):
    weight, mixing = noise("w", 32, K), noise("mixing", K, K) * 0.8 ** np.arange(K)[:, None] ** 0.6
    save_file({DOWN: weight}, "model.safetensors")
    figures = {}
    for count in (4096, 64, 8):
        x = np.float32(noise("x", 4096, K)[:count] @ mixing)
        tensors = {"x.tokens": np.int64([count]), "x.squares": (x * x).mean(axis=0)[None]}
        tensors["x.products"] = (x.T @ x / count)[np.tril_indices(K)][None]
        described = {"version": 1, "weights": {DOWN: {"input": "x"}}}
        save_file(tensors, "seen.safetensors", {"qtool.activations": json.dumps(described)})
        figures[count] = by_name(report(INT4), "output_sqnr_db")[DOWN]
        restored = np.asarray(qtool.dequantize(qtool.load("out.npz")))
        signal, error = (np.square(w @ mixing.T).sum() for w in (weight, restored - weight))
        assert figures[count] < 10 * np.log10(signal / error) + 1.5
        run(INT4, f"--min-sqnr {figures[4096] - 2}", status=0 if count == 4096 else 1)


def test_a_rule_has_the_statistics_and_its_own_calibration(model, report):
    rule = '[[rule]]\ntensor = "{}"\ndtype = "int8"\naxis = 0\n'
    Path("r.toml").write_text(
        rule.format(Q) + 'calibrate = "mse"\n' + rule.format(KEY) + 'calibrate = "gptq"'
    )
    result = report(INT4, "--calibrate gptq --recipe r.toml")
    steps = by_name(result, "on_host")
    assert ["gptq" in steps[name] for name in (Q, KEY, DOWN)] == [False, True, True]
    assert Q in result["with_importance"]


def test_statistics_that_go_unused_are_warned_of_with_the_reason(model, report):
    [warning] = report(INT4, "--calibrate minmax --no-stats")["warnings"]
    assert warning.endswith("so seen.safetensors is not used")
    assert not report(INT4, "--calibrate minmax")["warnings"]

    def turn(tensors, described):
        described["weights"][Q] = {"input": "qk", "transposed": True}

    write_seen(change=turn)
    save_file(WEIGHTS | {Q: WEIGHTS[Q].T.copy()}, "model.safetensors")
    result = report(INT4.replace("32", "4"))
    assert result["without_importance"] == [Q]
    assert any(text.startswith(f"{Q!r}: stored as K x N") for text in result["warnings"])
