"""`qtool verify` on GGUFs, and on several conversions at once."""

import re
from pathlib import Path

import pytest
from gguf_models import llama, whole_model

import qtool
from qtool.report.verify_card import card_table

consumers = pytest.mark.consumers
TEXT = "--text text.txt --context 62 --max-tokens 248"


@pytest.fixture
def ladder(run):
    whole_model("m-f16.gguf", {"tokenizer.ggml.add_bos_token": (False, 7)})
    run("quantize m-f16.gguf --scheme Q8_0 --scheme IQ3_S")
    return ["m-IQ3_S.gguf", "m-Q8_0.gguf"]


def whole_comparison(llama_cpp, *arguments):
    """llama-perplexity may exit before its logging thread has written all. Then it runs again."""
    for _ in range(50):
        log = llama(llama_cpp, "perplexity", *arguments, "--kl-divergence")
        if "Same top p:" in log:  # the last line
            return log
    pytest.fail(f"llama-perplexity never finished its log:\n{log[-2000:]}")


@consumers
def test_the_figures_are_llama_perplexitys(ladder, run, report, llama_cpp):
    # In float32, llama.cpp does not round the layers' inputs, which transformers never does.
    run("dequantize m-IQ3_S.gguf -o wide.gguf")
    run("cast m-f16.gguf --dtype f32 -o m-f32.gguf")
    sample = "-c", 62, "--chunks", 4, "-t", 1, "--kl-divergence-base", "logits"
    llama(llama_cpp, "perplexity", "-m", "m-f32.gguf", "-f", "text.txt", *sample)
    log = whole_comparison(llama_cpp, "-m", "wide.gguf", *sample)
    kl, error = map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log).groups())
    found = report("verify m-f16.gguf m-IQ3_S.gguf", TEXT)
    assert found["positions"] == 4 * 30
    assert (found["kl"], found["kl_error"]) == pytest.approx((kl, error), rel=0.01)
    perplexity = float(re.search(r"Mean PPL\(Q\) +: +(\S+)", log)[1])
    assert found["perplexity"]["converted"] == pytest.approx(perplexity, rel=0.001)


@consumers
def test_several_conversions_get_the_figures_that_each_gets_alone(ladder, run, report, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaModel

    alone = [report("verify m-f16.gguf", path, TEXT)["conversions"][0] for path in ladder]
    calls, forward = [], LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    found = report("verify m-f16.gguf", *ladder, TEXT, "--table card.md --plot kl.png")
    assert found["conversions"] == alone and len(calls) == 3 * 4  # each model, on each window
    assert [each["bytes"] for each in alone] == [Path(path).stat().st_size for path in ladder]
    assert alone[1]["bits_per_value"] == pytest.approx(8.5, abs=0.05)

    rows = [line.split(" | ") for line in Path("card.md").read_text("utf-8").splitlines()]
    assert [row[0] for row in rows[2:5]] == ["| m-f16.gguf", "| m-Q8_0.gguf", "| m-IQ3_S.gguf"]
    assert float(rows[4][3].split(" ± ")[0]) == pytest.approx(alone[0]["kl"], rel=0.01)
    assert Path("kl.png").read_bytes().startswith(b"\x89PNG")

    limit = 10 * alone[1]["kl"]
    failed = run("verify m-f16.gguf", *ladder, TEXT, "--max-kl", limit, status=1)
    assert "m-IQ3_S.gguf: the KL" in failed.stderr and "m-Q8_0.gguf" not in failed.stderr
    assert re.search(r"m-IQ3_S.gguf .* failed", failed.stdout)


@consumers
def test_shards_are_one_model(ladder, run, folder):
    run("quantize m-f16.gguf --scheme Q8_0 -o s.gguf --split-size 600kB")
    before = set(folder.iterdir())
    paths = "s-00001-of-00002.gguf", "m-Q8_0.gguf"
    split, whole = qtool.verify("m-f16.gguf", paths, max_tokens=64)["conversions"]
    assert split["kl"] == whole["kl"] > 0 and set(folder.iterdir()) == before
    assert split["bytes"] == sum(path.stat().st_size for path in folder.glob("s-*"))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("text.txt", "text.txt"),
        ("m.gguf --table m.gguf", "ends in .md"),
        ("m.gguf --text notes.md --table notes.md", "would replace an input"),
        ("m.gguf --plot kl.jpg", ".png, .svg or .pdf"),
    ],
)
def test_refusals_come_before_any_model_runs(run, arguments, message):
    whole_model("m.gguf")
    Path("notes.md").write_text("Some text.")
    assert message in run("verify m.gguf", arguments, status=2).stderr


def test_the_card_has_no_folders_and_names_stay_text():
    model = {"path": "/home/me/a|<b>_.gguf", "bytes": 4.5e9, "bits_per_value": 4.5}
    figures = {"kl": 0.5, "kl_error": 0.01, "top1_agreement": 0.9, "perplexity": None}
    conversion = model | figures | {"passed": True, "positions": 3}
    card = card_table({"original": model, "conversions": [conversion], "text_files": ["/home/t"]})
    assert r"| a\|\<b>\_.gguf | 4.50 GB | 4.50 | 0.500 ± 0.010 | 90.0% |" in card.splitlines()
    assert "home" not in card


@consumers
def test_the_grid_types_gain_from_gptq_and_from_best(ladder, run, report):
    run("observe m-f16.gguf -o seen.safetensors", TEXT)
    command = "quantize m-f16.gguf --scheme IQ2_M -o"
    run(command, "nearest.gguf --activations seen.safetensors --calibrate mse")
    run(command, "gptq.gguf --activations seen.safetensors")
    run(command, "best.gguf --calibrate best", TEXT)
    found = report("verify m-f16.gguf nearest.gguf gptq.gguf best.gguf", TEXT)["conversions"]
    nearest, gptq, best = (each["kl"] for each in found)
    assert best < gptq < nearest / 2
