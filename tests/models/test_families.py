"""Every family of transformers, shrunk, converted and loaded. It checks models/families.py."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

import pytest
from conftest import downloaded

import qtool
from qtool.models.schemes import SCHEMES

pytestmark = pytest.mark.consumers

SERVED = [
    *(
        f"{name}ForCausalLM"
        for name in [
            "Llama",
            "Mistral",
            "Qwen2",
            "Qwen3",
            "Gemma2",
            "Gemma3",
            "Phi3",
            "Granite",
            "Olmo2",
            "Cohere2",
            "Mixtral",
            "Qwen3Moe",
            "Qwen3Next",
            "DeepseekV3",
            "Glm4Moe",
            "GptOss",
            "NemotronH",
        ]
    ),
    *(
        f"{name}ForConditionalGeneration"
        for name in [
            "Gemma3",
            "Gemma4",
            "Llama4",
            "Llava",
            "Mistral3",
            "Qwen2_5_VL",
            "Qwen3VL",
            "Qwen3_5",
            "Qwen3_5Moe",
        ]
    ),
]


def start_worker():
    os.environ["HF_HUB_OFFLINE"] = "1"  # some classes look for kernels on the hub
    import family_trials

    family_trials.be_quiet()


def try_class(name, function):
    """The results of a function of family_trials.py; or None if the class cannot be shrunk."""
    import family_trials
    import tiny_models

    with tempfile.TemporaryDirectory() as folder:
        try:
            tiny_models.save(name, folder)
        except Exception:
            return None
        return getattr(family_trials, function)(name, folder)


@pytest.fixture(scope="module")
def try_classes():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count(), 8), context, start_worker) as pool:
        yield lambda names, function: dict(
            zip(names, pool.map(try_class, names, repeat(function)), strict=True)
        )


def untruths(results):
    return {
        f"{name}, {label}": trial.untruth
        for name, trials in results.items()
        for label, trial in trials.items()
        if trial.untruth
    }


def test_every_class_loads_or_is_warned_of(try_classes):
    import tiny_models

    results = try_classes(tiny_models.CLASSES, "sweep_trials")
    shrunk = {name: trials for name, trials in results.items() if trials}
    right = [name for name, trials in shrunk.items() if trials["int4"].right]
    refused = [name for name, trials in shrunk.items() if trials["int4"].refusal]
    print(f"{len(results)} classes, {len(shrunk)} shrunk, {len(right)} right, {refused} refused")
    assert not untruths(shrunk)
    assert len(shrunk) >= 300 and len(right) >= 0.85 * len(shrunk)
    for name, trials in shrunk.items():
        # A recipe breaks nothing that loads, and the scheme that a warning names does load.
        later = [t for label, t in trials.items() if name in right or label.startswith("advised")]
        assert all(trial.right for trial in later), (name, trials)


def test_the_families_that_people_serve_in_every_scheme(try_classes):
    results = try_classes(SERVED, "served_trials")
    assert all(results.values()) and not untruths(results)
    for name, trials in results.items():
        failed = {label for label, trial in trials.items() if not trial.right}
        merged_experts = "Llama4" not in name and ".experts.0." in str(trials["W4A16"].converted)
        unread = {"FP8_BLOCK", "W8A8", "NVFP4A16", "NVFP4", "W4A16_ASYM"}
        failed ^= {"cache"} if "Gemma4" in name else set()
        assert failed == (unread if merged_experts else set()), name


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_means_what_it_does_to_llm_compressor(name, run):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from test_schemes import DENSE, write_model, written
    from test_size import write_statistics

    write_statistics(write_model(DENSE))
    run("quantize model -o out --activations seen.safetensors --scheme", name)
    ours = QuantizationScheme(**written()["config_groups"]["group_0"])
    theirs = preset_name_to_scheme(name, ["Linear"])
    for part in ("weights", "input_activations"):
        pair = [getattr(scheme, part) for scheme in (ours, theirs)]
        # The presets leave the type of zero points to its default.
        dumps = [a and a.model_dump(exclude={"zp_dtype"}) for a in pair]
        assert dumps[0] == dumps[1]


@pytest.mark.parametrize(
    "repository, kind, scheme, least_sqnr",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", "FP8_DYNAMIC", 15),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", "W4A16", 6),
        ("google-bert/bert-base-uncased", "BertForMaskedLM", "W8A16", 25),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration", "W8A16", 25),
        ("google/vit-base-patch16-224", "ViTForImageClassification", "W8A16", 25),
    ],
)
def test_real_models_stay_close(repository, kind, scheme, least_sqnr, report):
    import family_trials
    import tiny_models
    from transformers import AutoTokenizer

    tokenizer = [] if "ViT" in kind else ["tokenizer.json", "tokenizer_config.json"]
    original = downloaded(repository, *tokenizer)
    done = report("quantize", original, "-o out --scheme", scheme, "--skip '*.1.*dense.weight'")
    model = family_trials.load(kind, "out")
    text = "The river rose in the night, and by morning the road to the village was under water."
    tokens = AutoTokenizer.from_pretrained(original)(text)["input_ids"] if tokenizer else []
    got, want = (
        tiny_models.outputs(m, tokens) for m in (model, family_trials.load(kind, original))
    )
    got, want = (logits - logits.mean(-1, keepdim=True) for logits in (got, want))
    sqnr = 20 * (want.norm() / (got - want).norm()).log10()
    print(repository, scheme, f"{sqnr:.1f} dB")
    assert got.isfinite().all() and sqnr > least_sqnr
    assert any("transformers" in text for text in done["warnings"]) == ("Whisper" in kind)


def test_an_encoder_decoder_generates_only_as_its_warning_says(folder):
    import family_trials
    import tiny_models
    import torch
    from transformers import CompressedTensorsConfig

    kind, tokens = "BartForConditionalGeneration", torch.tensor([[5, 6, 7]])
    with pytest.warns(match="dequantize=True"):
        qtool.convert("quantize", tiny_models.save(kind, "model"), "out", scheme="W4A16")
    model = family_trials.load(kind, "out")
    with pytest.raises(AttributeError, match="weight"):
        model.generate(tokens, max_new_tokens=2)
    model = family_trials.load(
        kind, "out", quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 3)
