"""`--calibrate best`, and statistics with gradients, on tiny models."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same
from safetensors.numpy import load_file
from test_observe import WORDS, save
from test_ranks import torchrun

import qtool
from qtool.errors import InputError

pytestmark = pytest.mark.consumers

TEXT = "--text long.txt --context 64"
INT4 = "quantize model --dtype int4 --block-size 32 --fake"
BEST = f"{INT4} --calibrate best {TEXT}"


def saved(name, dtype="float32", **more):
    """Write `model`, and a text to calibrate on that is not `text.txt`."""
    Path("long.txt").write_text(" ".join(np.random.default_rng(1).choice(WORDS, 63 * 48)))
    return save(name, dtype, **more)[0]


def divergence(report, folder):
    return report("verify model", folder, TEXT)["kl"]


def weights_of(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "MixtralForCausalLM", "Llama4ForCausalLM", "GptOssForCausalLM"]
)
def test_it_beats_one_pass_which_beats_no_statistics(name, run, report):
    saved(name)
    run(INT4, "-o plain")
    run("observe model -o seen.safetensors", TEXT)
    once = report(INT4, "-o once --activations seen.safetensors")
    best = report(BEST, "-o best")
    assert not once["without_importance"] and not best["without_importance"]
    assert best["model_run"]["tokens"] == 64 * 48 and not Path("best.partial").exists()
    found = [divergence(report, folder) for folder in ("best", "once", "plain")]
    assert found[0] < found[1] < found[2] / 2
    if name == "LlamaForCausalLM":  # in the others, routers change their choices too
        assert 0.5 < once["predicted_kl"] / found[1] < 2


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "AlbertForMaskedLM", "BertModel"])
def test_it_serves_models_with_two_stacks_shared_blocks_or_no_logits(name, run, report):
    saved(name)
    run(INT4, "-o plain")
    run(BEST, "-o best")
    best, plain = (report("verify model", out, TEXT)["sqnr_db"] for out in ("best", "plain"))
    assert all(best[output] > plain[output] + 1 for output in plain)


def test_the_sensitivity_predicts_what_gptq_then_loses(run, report):
    from contextlib import closing

    from qtool.devices import open_device
    from qtool.models.calibration.lookup import ModelStatistics
    from qtool.models.calibration.sensitivity import sensitivity_of
    from qtool.run.files import Files, read_options
    from qtool.run.stream import Stream

    saved("LlamaForCausalLM")
    run("observe model -o seen.safetensors", TEXT)
    run(INT4, "-o plain")
    result = report(INT4, "-o once --activations seen.safetensors")
    original, nearest = load_file("model/model.safetensors"), load_file("plain/model.safetensors")
    with closing(Files(read_options())) as files:
        source = files.open("model")
        shapes = {name: array.shape for name, array in original.items()}
        statistics = ModelStatistics(files.statistics("seen.safetensors"), source, shapes)
        stream = Stream(open_device()[0])
        for tensor in result["tensors"]:
            name = tensor["name"]
            rows, columns = sensitivity_of(source.entries[name], statistics, stream)
            predicted = rows[0] @ np.square(nearest[name] - original[name]) @ columns[0]
            assert 0.7 < predicted / tensor["predicted_kl"] < 5


def test_the_name_of_the_partial_work_is_the_same_in_every_process():
    from qtool.arrays import Entry, Memory
    from qtool.plan.operations import planner_for
    from qtool.types.table import FLOAT32

    entry = Entry("w", Memory(FLOAT32, (4, 256)))
    for dtype in ("int4", "nvfp4", "q4_k", "iq2_xs"):
        job = planner_for("quantize", dtype=dtype, calibrate="best").plan(entry)
        assert " at 0x" not in repr(job.ops) and dtype in repr(job.ops)


def test_a_stopped_run_goes_on_and_no_other_run_takes_its_work(run, report, monkeypatch):
    from qtool.run.calibrated import Matrix

    saved("MixtralForCausalLM")
    own_text = f"{INT4} --calibrate best --context 16 --max-tokens 256"
    run(own_text, "-o whole")
    converted, convert = [], Matrix.convert

    def counting(matrix, *given):
        if len(converted) == 20:
            converted.append(None)
            raise InputError("stopped")
        converted.append(matrix.job.source.name)
        convert(matrix, *given)

    monkeypatch.setattr(Matrix, "convert", counting)
    run(own_text, "-o out", status=2)
    assert not Path("out").exists()

    def resumed(command):
        return report(command, "-o out --dry-run")["model_run"]["resumed"]

    assert resumed(own_text) == 20
    assert resumed(own_text.replace("256", "128")) == resumed(f"{own_text} --asymmetric") == 0
    status = os.stat("model/model.safetensors")
    os.utime("model/model.safetensors", ns=(0, 1))
    assert resumed(own_text) == 0
    os.utime("model/model.safetensors", ns=(0, status.st_mtime_ns))
    for slow in ("runner.write_windows", "gradients.Gradients.collect"):
        monkeypatch.setattr(f"qtool.models.frameworks.{slow}", None)
    assert "going on from 20 finished tensors" in run(own_text, "-o out").stderr
    assert len(set(converted)) == len(converted)
    assert weights_of("out") == weights_of("whole") and not Path("out.partial").exists()


def test_a_model_that_does_not_fit_is_brought_a_block_at_a_time(run, monkeypatch):
    import torch

    from qtool.models.frameworks.placement import Placement

    def deepen(model):
        model.config.num_hidden_layers = 4
        model.model.layers = type(model)(model.config).half().model.layers

    saved("LlamaForCausalLM", "float16", change=deepen)
    own_text = f"{INT4} --calibrate best --context 16 --max-tokens 128"
    run(own_text, "-o whole")
    counts, bring = [], Placement.bring

    def counting(placement, block):
        bring(placement, block)
        counts.append(sum(b.mlp.up_proj.weight.dtype == torch.float32 for b in placement.blocks))

    monkeypatch.setattr(Placement, "whole_model_fits", False)
    monkeypatch.setattr(Placement, "bring", counting)
    run(own_text, "-o out")
    assert max(counts) == 2 and weights_of("out") == weights_of("whole")
    monkeypatch.setattr("qtool.models.frameworks.placement._memory_of", lambda device: 10**7)
    hint = run(f"{INT4} --calibrate best -o x", status=2).stderr.partition(": give ")[2]
    run(f"{INT4} --calibrate best -o x --dry-run", hint.strip())


@pytest.mark.parametrize("flaw", ["few tokens", "dead inputs", "idle experts", "overflow"])
def test_poor_statistics_still_give_a_sound_model(flaw, run, report):
    def change(model):
        for layer in model.model.layers:
            if flaw == "dead inputs":
                layer.input_layernorm.weight[::3] = 0
            elif flaw == "idle experts":
                layer.mlp.gate.weight.zero_()
            elif flaw == "overflow":  # the experts' inner activations pass float16's range
                layer.mlp.experts.gate_up_proj *= 2000

    saved("Qwen3MoeForCausalLM", "float16", change=change)
    run(INT4, "-o plain")
    run(BEST, "-o best", "--max-tokens 8" if flaw == "few tokens" else "")
    for folder in ("model", "plain", "best"):  # to be judged in float32
        config = Path(folder, "config.json")
        config.write_text(config.read_text().replace("float16", "float32"))
    assert divergence(report, "best") < 1.1 * divergence(report, "plain")


def test_a_first_token_whose_embedding_is_zero_does_not_drown_the_others(run, report):
    def change(model):
        model.config.rms_norm_eps = 1e-30  # two layers then magnify as much as thirty usually do
        model.model.embed_tokens.weight[2] = 0

    saved("LlamaForCausalLM", change=change)
    run(INT4, "-o plain")
    run("observe model -o seen.safetensors", TEXT)
    assert all(np.isfinite(array).all() for array in load_file("seen.safetensors").values())
    run(INT4, "-o once --activations seen.safetensors")
    run(BEST, "-o best")
    best, once, plain = (divergence(report, folder) for folder in ("best", "once", "plain"))
    assert best < once < plain / 2


def test_two_processes_share_the_windows_and_sum_their_statistics(run, report):
    saved("MixtralForCausalLM")
    Path("both.py").write_text(
        "import qtool\n"
        "text = {'text': 'long.txt', 'context': 64}\n"
        "qtool.observe('model', output='two.safetensors', **text)\n"
        "qtool.convert('quantize', 'model', 'two', dtype='int4', block_size=32, fake=True,\n"
        "              calibrate='best', report='two.json', **text)\n"
    )
    torchrun("both.py")
    run("observe model -o one.safetensors", TEXT)
    run(BEST, "-o one")
    one, two = load_file("one.safetensors"), load_file("two.safetensors")
    for name, sums in one.items():
        np.testing.assert_allclose(two[name], sums, 0, 1e-5 * np.abs(sums).max(), err_msg=name)
    assert divergence(report, "two") == pytest.approx(divergence(report, "one"), rel=0.1)
    assert not Path("two.partial").exists()
    assert json.loads(Path("two.json").read_bytes())["model_run"]["ranks"] == 2


def test_split_experts_and_fixed_activation_scales_go_with_it(run, report):
    import family_trials

    saved("Llama4ForCausalLM", "bfloat16")
    for scheme in ("W4A16", "FP8"):
        result = report(f"quantize model -o {scheme} --scheme {scheme} --calibrate best", TEXT)
        assert not result["without_importance"]
    run("dequantize W4A16 -o back")
    family_trials.compare("Llama4ForCausalLM", "W4A16", "back")


def test_a_gguf_is_run_as_it_is_and_its_matrix_serves_llama_quantize(run, report, llama_cpp):
    import gguf_models

    gguf_models.whole_model("m.gguf")
    own = "--max-tokens 256 --context 32"
    run("observe m.gguf -o im.gguf", own)
    gguf_models.llama(llama_cpp, "quantize", "--imatrix", "im.gguf", "m.gguf", "a.gguf", "Q4_K_M")
    run("quantize m.gguf -o b.gguf --scheme Q4_K_M --imatrix im.gguf")
    theirs, ours = gguf_models.tensors_of("a.gguf"), gguf_models.tensors_of("b.gguf")
    assert all(np.array_equal(theirs[name].data, ours[name].data) for name in theirs)
    result = report("quantize m.gguf -o c.gguf --scheme Q4_K_M --calibrate best --text text.txt")
    assert len(result["with_importance"]) == 16
    plain, best = report("verify m.gguf b.gguf c.gguf --text text.txt")["conversions"]
    assert best["kl"] < plain["kl"] / 2


def interleaved(rows):
    """The converter interleaves the two halves of each head."""
    return rows.reshape(-1, 2, 32, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf(path):
    """Write the Mixtral in `model` as llama.cpp's converter would, without its keys."""
    stored, tensors = load_file("model/model.safetensors"), {}
    for layer in range(2):
        own = f"model.layers.{layer}."
        for part, name in {"q": "q", "k": "k", "v": "v", "o": "output"}.items():
            rows = stored[f"{own}self_attn.{part}_proj.weight"]
            tensors[f"blk.{layer}.attn_{name}.weight"] = interleaved(rows) if part in "qk" else rows
        for part, name in {"w1": "gate", "w3": "unheard_of", "w2": "down"}.items():
            experts = [stored[f"{own}block_sparse_moe.experts.{n}.{part}.weight"] for n in range(4)]
            tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = np.stack(experts)
    tensors["blk.0.attn_v.weight"] = tensors["blk.0.attn_v.weight"] * 4  # a multiplier, folded in
    tensors["token_embd.weight"] = stored["model.embed_tokens.weight"]
    tensors["output.weight"] = stored["lm_head.weight"]
    qtool.save(path, tensors)
    return tensors


@pytest.mark.filterwarnings("ignore")
def test_a_gguf_gets_the_statistics_of_its_checkpoint_however_its_rows_were_moved(run, report):
    saved("MixtralForCausalLM")
    tensors = write_gguf("m.gguf")
    run("observe model -o seen.safetensors", TEXT)
    command = "quantize m.gguf --dtype q4_0 -o"
    assert "Give --model DIR" in run(command, "x.gguf --calibrate best", status=2).stderr
    once = report(command, "once.gguf --activations seen.safetensors")
    best = report(command, "best.gguf --calibrate best --model model", TEXT)
    for result in (once, best):
        assert {t["name"] for t in result["tensors"] if t["predicted_kl"]} == tensors.keys()
        assert min(t["sqnr_db"] for t in result["tensors"]) > 12
    run("quantize model --dtype q4_0 --fake -o folder --activations seen.safetensors")
    rows = load_file("folder/model.safetensors")["model.layers.1.self_attn.q_proj.weight"]
    moved = np.asarray(qtool.dequantize(qtool.load("once.gguf:blk.1.attn_q.weight")))
    assert_same(moved, interleaved(rows))

    run("observe m.gguf --model model -o im.gguf", TEXT)
    run(command, "a.gguf --imatrix im.gguf --skip token_embd*")
    run(command, "b.gguf --imatrix seen.safetensors --calibrate mse --skip token_embd*")
    a, b = (qtool.load_all(name) for name in ("a.gguf", "b.gguf"))
    assert all(np.mean(a[name].data == b[name].data) > 0.999 for name in tensors)
