"""`qtool observe` on tiny models, against hooks on the model as transformers runs it."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import qtool
from qtool.run.files import Files, read_options

consumers = pytest.mark.consumers

WORDS = [f"w{number}" for number in range(200)]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 150))
CHAT = "<s>{% for turn in messages %} {{ turn.role }} {{ turn.content }}{% endfor %}"
OBSERVE = "observe model --text text.txt -o seen.safetensors --context 65"
# Sliding windows, fused and K x N layers, shared blocks, two stacks, renamed tensors.
DENSE = [
    "LlamaForCausalLM",
    "Gemma3ForCausalLM",
    "Phi3ForCausalLM",
    "GPT2LMHeadModel",
    "FalconForCausalLM",
    "AlbertForMaskedLM",
    "BertModel",
    "T5ForConditionalGeneration",
    "LlavaForConditionalGeneration",
]
WITH_EXPERTS = [
    "MixtralForCausalLM",
    "Qwen3MoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "SwitchTransformersForConditionalGeneration",
]


def save(name, dtype="float32", change=lambda model: None):
    """Write `model` with a tokenizer, and `text.txt`. Gives both."""
    import tiny_models
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    model = tiny_models.build(name).to(getattr(torch, dtype))
    with torch.no_grad():
        change(model)
    model.save_pretrained("model")
    words = ["?", "??", "<s>", "user", "assistant", *WORDS]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=CHAT)
    tokenizer.save_pretrained("model")
    Path("text.txt").write_text(TEXT)
    return type(model).from_pretrained("model"), tokenizer


def run_hooked(model, tokenizer, hooks):
    """TEXT in the windows of OBSERVE, one after another."""
    import torch

    for module, hook in hooks:
        module.register_forward_pre_hook(hook)
    tokens = tokenizer(TEXT, add_special_tokens=False).input_ids
    for first in range(0, len(tokens), 64):
        inputs = {"input_ids": torch.tensor([[2, *tokens[first : first + 64]]])}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = (
                inputs["input_ids"].roll(1).index_fill(1, torch.tensor(0), 0)
            )
        with torch.no_grad():
            model(**inputs)


def found_for_each_tensor():
    """By the name of each weight, its tokens and its triangles."""
    with closing(Files(read_options())) as files:
        statistics, found = files.statistics("seen.safetensors"), {}
        for name, weight in statistics.weights.items():
            tokens, products = statistics.tokens[weight.input], statistics.products[weight.input]
            part = slice(None) if weight.expert is None else slice(weight.expert, weight.expert + 1)
            found[name] = tokens[part], products.values()[part]
        return found


def assert_mean_products(found, rows):
    """Sums of 150 float32 products, of inputs that were computed in other batches."""
    (tokens,), (triangle,) = found
    x = np.concatenate([np.float64(part).reshape(-1, part.shape[-1]) for part in rows])
    want = x.T @ x / max(1, len(x))
    assert tokens == len(x)
    np.testing.assert_allclose(triangle, want[np.tril_indices(len(want))], 0, 1e-4 * want.max())


@pytest.fixture
def unweighted(monkeypatch):
    """All tokens count alike."""
    monkeypatch.setattr("qtool.models.frameworks.runner.Batch.weights_of", lambda *given: None)


@consumers
@pytest.mark.parametrize("name", DENSE)
def test_each_layer_has_the_mean_products_of_its_inputs(name, run, unweighted):
    import torch
    from transformers.pytorch_utils import Conv1D

    model, tokenizer = save(name)
    run(OBSERVE)
    found, stored = found_for_each_tensor(), load_file("model/model.safetensors")
    inputs = {m: [] for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)}
    run_hooked(model, tokenizer, [(m, lambda m, x: inputs[m].append(x[0].numpy())) for m in inputs])
    for module, rows in inputs.items():
        weight = module.weight.detach().numpy()
        [name] = [name for name, array in stored.items() if np.array_equal(array, weight)]
        if rows and module.weight is not model.get_input_embeddings().weight:
            assert_mean_products(found.pop(name), rows)
    assert len(found) <= 1  # the embedding


@consumers
def test_each_expert_has_the_tokens_that_were_routed_to_it(run, unweighted):
    import torch

    model, tokenizer = save("MixtralForCausalLM")
    run(OBSERVE)
    experts, calls = model.model.layers[1].mlp.experts, []
    run_hooked(model, tokenizer, [(experts, lambda m, given: calls.append(given))])
    found = found_for_each_tensor()
    for expert in range(4):
        x = torch.cat([x[(chosen == expert).any(dim=1)] for x, chosen, _ in calls])
        gate, up = (x @ experts.gate_up_proj.data[expert].T).chunk(2, dim=1)
        for part, rows in {"w1": x, "w3": x, "w2": torch.nn.functional.silu(gate) * up}.items():
            name = f"model.layers.1.block_sparse_moe.experts.{expert}.{part}.weight"
            assert_mean_products(found[name], [rows.numpy()])


@consumers
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_every_expert_is_found_in_the_checkpoint(name, report):
    model, _ = save(name, "bfloat16")
    tokens = report(OBSERVE)["tokens"]
    found = found_for_each_tensor()
    with closing(Files(read_options())) as files:
        shapes = {name: entry.values.shape for name, entry in files.open("model").entries.items()}
    experts = [
        n for n, shape in shapes.items() if ".experts." in n and "bias" not in n and shape[1:]
    ]
    assert experts and set(experts) <= found.keys()
    layer = experts[0].partition(".experts.")[0]
    down = [
        n for n in experts if n.startswith(layer) and {"down_proj", "w2", "wo"} & {*n.split(".")}
    ]
    each = getattr(model.config, "num_experts_per_tok", 1)
    assert sum(sum(found[name][0]) for name in down) == tokens * each


@consumers
def test_experts_that_are_copies_keep_their_own_statistics_and_idle_ones_are_reported(report):
    def upcycle(model):
        for layer in model.model.layers:
            layer.mlp.gate.weight.zero_()
            for stack in layer.mlp.experts.parameters():
                stack[1:] = stack[0]

    save("Qwen3MoeForCausalLM", change=upcycle)
    assert "8 inputs of experts saw no token" in report(OBSERVE)["warnings"][0]
    with closing(Files(read_options())) as files:
        weights = files.statistics("seen.safetensors").weights
    for expert in range(4):
        assert weights[f"model.layers.1.mlp.experts.{expert}.up_proj.weight"].expert == expert


@consumers
@pytest.mark.parametrize("tied", [False, True])
def test_gradients_and_ranges_are_those_of_autograd_and_of_the_cache(tied, run, monkeypatch):
    import torch

    def tie(model):
        model.config.tie_word_embeddings = tied
        model.tie_weights()

    def likeliest(logits, generator):
        return logits.softmax(-1), logits.argmax(-1, keepdim=True)

    model, tokenizer = save("LlamaForCausalLM", change=tie)
    monkeypatch.setattr("qtool.models.frameworks.gradients.draw", likeliest)
    monkeypatch.setattr("qtool.models.frameworks.gradients.WIDEST_BAND", 50)
    run("observe model --text text.txt -o seen.safetensors")
    stored, seen = load_file("seen.safetensors"), {}

    def keep(name, inputs, output):
        output.retain_grad()
        seen[name] = inputs[0][0], output

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(lambda m, x, y, name=name: keep(name, x, y))
    output = model(torch.tensor([tokenizer(TEXT).input_ids]), use_cache=True)
    logits = output.logits[0]
    torch.nn.functional.cross_entropy(logits, logits.argmax(-1), reduction="sum").backward()

    def assert_triangle(got, want):
        want = want.detach().numpy()
        np.testing.assert_allclose(got, want[np.tril_indices(len(want))], 0, 1e-4 * want.max())

    looked_up = seen.pop("model.embed_tokens")[1].grad[0]
    for name, (x, y) in seen.items():
        g = y.grad[0]
        weights = g.square().sum(dim=1)
        products = x.T @ (x * weights[:, None])
        if name == "lm_head" and tied:
            name, products = "model.embed_tokens", products + looked_up.T @ looked_up
        assert_triangle(stored[f"{name}.products"][0], products / weights.sum())
        assert stored[f"{name}.largest"][0] == pytest.approx(x.abs().max().item(), 1e-5)
        bands = stored[f"{name}.gradients"][0]
        first = g[:, : int(np.sqrt(2 * bands.shape[1]))]
        assert_triangle(bands[0], first.T @ first / len(g))
    if not tied:
        assert_triangle(stored["model.embed_tokens.products"][0], looked_up.T @ looked_up / len(g))
    cached = output.past_key_values.layers[1]
    want = [tensor.abs().max().item() for tensor in (cached.keys, cached.values)]
    np.testing.assert_allclose(stored["model.layers.1.self_attn.v_proj.cache"], want, 1e-5)


@consumers
def test_the_size_is_said_first_and_a_diagonal_file_has_the_same_squares(run, report):
    save("LlamaForCausalLM")
    plan = report(OBSERVE, "--dry-run")
    assert not Path("seen.safetensors").exists()
    assert (plan["inputs"], plan["weights"], plan["tokens"], plan["windows"]) == (16, 16, 153, 3)
    assert run(OBSERVE).stdout.startswith("seen.safetensors will take ")
    assert Path("seen.safetensors").stat().st_size == plan["bytes"]
    whole = load_file("seen.safetensors")
    beside = qtool.observe("model/", "text.txt", context=65, diagonal=True)["output"]
    assert beside == "model.seen.safetensors"
    diagonal = load_file(beside)
    assert {name.rpartition(".")[2] for name in whole.keys() - diagonal.keys()} >= {"products"}
    assert not any(name.endswith((".products", ".gradients")) for name in diagonal)
    assert all(np.array_equal(diagonal[name], whole[name]) for name in diagonal)


@consumers
def test_a_model_writes_the_same_text_each_time_and_one_that_cannot_asks_for_it(run, report):
    save("LlamaForCausalLM")
    own = "observe model --max-tokens 100 --context 24 -o"
    assert report(own, "a.safetensors")["tokens"] == 96
    run(own, "b.safetensors")
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()
    save("AlbertForMaskedLM")
    assert "give it --text FILE" in run(own, "c.safetensors", status=2).stderr


@consumers
@pytest.mark.parametrize("name", ["Gemma3ForCausalLM", "MambaForCausalLM"])
def test_own_text_is_drawn_from_the_predictions_for_all_that_came_before(name, folder, monkeypatch):
    import torch

    from qtool.models.calibration.text import Text
    from qtool.models.frameworks import own_text
    from qtool.models.frameworks.runner import Runner

    generator, chances = torch.Generator().manual_seed(0), torch.tensor([0.1, 0, 0.6, 0.3])
    drawn = own_text.draw(chances.log().expand(4000, -1), generator)[1]
    assert (drawn.flatten().bincount() / 4000 - chances).abs().max() < 0.025
    model, _ = save(name)
    monkeypatch.setattr(own_text, "draw", lambda x, _: (None, x.argmax(-1, keepdim=True)))
    runner = Runner("model", Text(context=12, max_tokens=48))
    with runner.running():
        windows = runner.write_text(lambda done: None)
    predicted = model(windows).logits.argmax(-1)
    assert (windows[:, 0] == 2).all() and (windows[:, 2:] == predicted[:, 1:-1]).all()
    assert (windows[:, 1] == predicted[:, 0]).tolist() == [True, False, True, False]


@consumers
def test_only_one_block_has_its_sums_and_the_logits_are_not_computed(run, monkeypatch):
    import weakref

    import torch

    from qtool.models.frameworks.sums import InputSums

    save("LlamaForCausalLM")
    alive, counts, heads, add = weakref.WeakSet(), [], [], InputSums.add
    monkeypatch.setattr(
        InputSums, "add", lambda s, *x: (alive.add(s), counts.append(len(alive)), add(s, *x))
    )
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, x, y: heads.append(1) if getattr(module, "out_features", 0) == 320 else None
    ):
        run(OBSERVE, "--diagonal")
    assert max(counts) <= 7 + 1  # a block's inputs, and the last that was written
    assert heads == [1]  # the trial run


@consumers
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM", "Llama4ForCausalLM"])
def test_gptq_gives_a_model_that_loads_and_is_nearer_its_original(name, run, report):
    import family_trials

    save(name, "bfloat16")
    run(OBSERVE)
    run("quantize model --scheme W4A16 -o plain")
    flags = "--scheme W4A16 --activations seen.safetensors --calibrate gptq"
    assert not report("quantize model -o gptq", flags)["without_importance"]
    plain, gptq = (report("verify model --text text.txt", out)["kl"] for out in ("plain", "gptq"))
    assert gptq < plain / 2
    run("dequantize gptq -o back")
    family_trials.compare(name, "gptq", "back")


@consumers
def test_bad_input_gets_one_error_and_writes_nothing(run, report):
    def refusal(flags="", command=OBSERVE):
        message = run(command, flags, status=2).stderr
        assert message.count("\n") == 1 and not Path("seen.safetensors").exists()
        return message

    save("LlamaForCausalLM", change=lambda m: m.model.layers[0].mlp.up_proj.weight[5].fill_(np.nan))
    assert "'model.layers.0.mlp.up_proj.weight' holds NaN" in refusal()
    assert "'model.layers.0.mlp.down_proj' hold NaN" in refusal("--diagonal")
    save("LlamaForCausalLM")
    assert "first 70 tokens" in report(OBSERVE, "--max-tokens 70 --dry-run")["warnings"][0]
    for content, words in {
        b'{"text": "w1 w2"}\n{"body": "w1"}': "line 2: the record has 'body'",
        b'{"text": "w1 w2"}\n{"text": ': "not JSON lines: Expecting value: line 2",
        b'{"text": 5}': "neither text nor",
        b'{"text": "w1"}': "no text of two tokens",
        b" \n": "holds no text",
        TEXT.encode("utf-16"): "not UTF-8",
    }.items():
        Path("bad.jsonl").write_bytes(content)
        assert words in refusal("--text bad.jsonl", "observe model")
    assert "is an input of this run" in refusal(
        "-o model/model.safetensors", "observe model --text text.txt"
    )
    run("quantize model --scheme W4A16 -o small")
    assert "is quantized" in run("observe small --text text.txt", status=2).stderr
    Path("model/tokenizer.json").unlink()
    assert "has no tokenizer" in refusal()
    save("ViTForImageClassification")
    assert "is a model for vision" in refusal()
    Path("model/config.json").write_text('{"model_type": "own", "auto_map": {}}')
    assert "runs no model's own code" in refusal()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("observe model/model.safetensors", "give a checkpoint folder or a GGUF"),
        ("observe model --model model", "--model goes with a GGUF"),
        ("quantize model --text text.txt", "--text is for a run of the model"),
        ("observe model -o seen.npz", "in .safetensors"),
        ("observe model --context 1", "--context must be 2 or more"),
        (f"{OBSERVE} --text gone.txt", "gone.txt: No such file"),
        (OBSERVE, "needs qtool's extra 'transformers'"),
    ],
)
def test_refusals_that_need_no_framework(command, words, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    qtool.save("model/", {"w": np.ones((2, 2), np.float32)})
    Path("text.txt").write_text(TEXT)
    assert words in run(command, status=2).stderr
