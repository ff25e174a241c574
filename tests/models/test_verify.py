"""`qtool verify` on tiny models of each kind, sound and broken."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest

consumers = pytest.mark.consumers

# A class of each kind, the kind that is reported, and the end of the weights' names to break.
MODELS = {
    "LlamaForCausalLM": ("causal", "down_proj.weight"),
    "BertForMaskedLM": ("masked", "output.dense.weight"),
    "T5ForConditionalGeneration": ("sequence-to-sequence", "wo.weight"),
    "BertModel": ("text", "output.dense.weight"),
    "WhisperForConditionalGeneration": ("speech", "encoder.layers.1.fc2.weight"),
    "Wav2Vec2ForCTC": ("speech", "output_dense.weight"),
    "ViTForImageClassification": ("vision", "classifier.weight"),
    "CLIPModel": ("image-text", "visual_projection.weight"),
    "LlavaForConditionalGeneration": ("causal", "linear_1.weight"),  # text does not reach it
    "Qwen2_5_VLForConditionalGeneration": ("causal", "merger.mlp.2.weight"),
}
TEXT = "the ferry leaves the island at seven in the morning\n" * 3


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import tiny_models

    root = tmp_path_factory.mktemp("models")

    def save(name):
        if not (root / name).exists():
            tiny_models.build(name).save_pretrained(root / name)
        return shutil.copytree(root / name, "model")

    return save


def changed(ending, change, folder="changed"):
    """A copy of `model` with `change` applied to some weights. None takes them out."""
    from safetensors.torch import load_file, save_file

    shutil.copytree("model", folder, dirs_exist_ok=True)
    tensors = load_file("model/model.safetensors")
    names = [name for name in tensors if name.endswith(ending)]
    assert names
    tensors |= {name: change(tensors[name]) for name in names}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def edit_config(folder, **settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def add_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["?", "[MASK]", *dict.fromkeys(TEXT.split())]
    inner = Tokenizer(models.WordLevel({word: i + 5 for i, word in enumerate(words)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    tokenizer.save_pretrained("model")
    Path("text.txt").write_text(TEXT, encoding="utf-8-sig")
    return tokenizer


@consumers
@pytest.mark.parametrize("name", MODELS)
def test_each_fault_is_caught_in_each_kind_of_model(name, saved, report):
    import torch

    kind, ending = MODELS[name]
    saved(name)
    Path("short.txt").write_text("A short text is quick to run.")
    command = "verify --text short.txt model"
    found = report(command, changed(ending, lambda weight: weight * 1.05))
    assert found["passed"] and found["kind"] == kind and found["perplexity"] is None
    assert 10 < min(db for db in found["sqnr_db"].values() if db is not None) < 60
    for change, message in [
        (lambda weight: weight[:, :5].clone(), "does not load"),
        (lambda weight: None, "weights are missing"),
        (lambda weight: weight * math.nan, "NaN"),
        (lambda weight: torch.randn_like(weight) * 100, "noise"),
    ]:
        found = report(command, changed(ending, change), status=1)
        assert message in found["failures"][0] and not found["passed"]


@consumers
def test_the_figures_are_those_of_their_definitions(saved, run, report):
    import torch
    from transformers import AutoModelForCausalLM

    saved("LlamaForCausalLM")
    run("cast model -o wide --dtype float32")
    shutil.rmtree("model"), Path("wide").rename("model")
    tokens = torch.tensor([add_tokenizer()(TEXT)["input_ids"]])
    run("quantize model -o int4 --dtype int4 --layout compressed-tensors")
    found = report("verify model int4 --text text.txt")
    with torch.no_grad():
        a, b = (
            AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")(
                tokens, labels=tokens
            )
            for path in ("model", "int4")
        )
    p, q = (torch.distributions.Categorical(logits=out.logits[0, :-1].double()) for out in (a, b))
    assert found["positions"] == 29 and not found["warnings"]
    assert found["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item())
    assert found["top1_agreement"] == (p.mode == q.mode).sum().item() / 29
    wanted = {"original": a.loss.exp().item(), "converted": b.loss.exp().item()}
    assert found["perplexity"] == pytest.approx(wanted, rel=1e-5)  # their losses are float32

    run(f"verify model int4 --text text.txt --max-kl {found['kl'] * 1.01}")
    failed = run(f"verify model int4 --text text.txt --max-kl {found['kl'] * 0.99}", status=1)
    assert "above --max-kl" in failed.stderr and "top-1 agreement" in failed.stdout
    same = report("verify model model")
    assert (same["kl"], same["top1_agreement"], same["sqnr_db"]) == (0, 1, {"logits": None})


@consumers
def test_nan_in_weights_that_no_sample_reaches(saved, report):
    def spoil(weight):
        return weight.index_fill(0, weight.new_tensor([300]).long(), math.nan)

    saved("LlamaForCausalLM")
    found = report("verify model", changed("embed_tokens.weight", spoil), status=1)
    assert found["failures"] == ["weights hold NaN or infinity: 'model.embed_tokens.weight'"]


@consumers
def test_a_models_own_code_is_never_run(saved, run):
    saved("LlamaForCausalLM")
    shutil.copytree("model", "own")
    Path("own/own.py").write_text("open('ran', 'w')")
    edit_config("own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    run("verify own model")
    edit_config("own", model_type="own")
    assert "runs no model's own code" in run("verify own model", status=2).stderr
    assert "runs no model's own code" in run("verify model own", status=1).stderr
    assert not Path("ran").exists()


@consumers
def test_what_cannot_be_checked_is_refused(saved, run):
    saved("BertModel")
    assert "leave out --max-kl" in run("verify model model --max-kl 1", status=2).stderr
    spoilt = changed("output.dense.weight", lambda weight: weight * math.nan)
    assert "not finite" in run("verify", spoilt, "model", status=2).stderr
    for content, message in [(b"caf\xe9", "save it as UTF-8"), (b" \n", "holds no text")]:
        Path("text.txt").write_bytes(content)
        assert message in run("verify model model --text text.txt", status=2).stderr


def test_without_the_extra_it_says_how_to_get_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "extra 'transformers'" in run("verify . .", status=2).stderr


@pytest.mark.parametrize(
    "arguments, message", [("org/model .", "is no folder"), (". . --max-kl nan", "0 or more")]
)
def test_bad_usage(arguments, message, run):
    assert message in run("verify", arguments, status=2).stderr
