"""Converts a model, and holds what transformers makes of it against `qtool dequantize`'s folder."""

import itertools
import re
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import tiny_models
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import qtool
from qtool.errors import InputError
from qtool.models.names import FUSED
from qtool.models.schemes import SCHEMES

INT4 = {"dtype": "int4", "layout": "compressed-tensors"}


class Trial(NamedTuple):
    refusal: str | None = None
    warnings: tuple[str, ...] = ()
    fault: str | None = None  # what went wrong in transformers
    converted: tuple[str, ...] = ()

    @property
    def right(self):
        return not (self.refusal or self.fault)

    @property
    def untruth(self):
        """A fault without a warning, or a warning without a fault."""
        foretold = [text for text in self.warnings if text.startswith("transformers cannot load")]
        if foretold and self.right:
            return f"it loads, in spite of: {foretold[0]}"
        unknown = any("qtool verify" in text for text in self.warnings)
        return None if foretold or unknown else self.fault


def be_quiet():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def load(kind, path, **options):
    model, info = getattr(transformers, kind).from_pretrained(
        path, output_loading_info=True, **options
    )
    assert not info["missing_keys"], f"missing: {sorted(info['missing_keys'])[:2]}"
    return model


def compare(kind, converted, plain):
    """Weights and outputs must be equal. Quantized activations may move the outputs a little."""
    model, reference = load(kind, converted), load(kind, plain)
    reference.config._is_quantized = True  # Mamba's kin then multiply in the same order
    got, want = tiny_models.outputs(model), tiny_models.outputs(reference)
    weights = model.state_dict()  # they are decompressed by now
    for name, weight in reference.state_dict().items():
        if not ("Llama4" in kind and ".experts." in name):  # these become modules of their own
            assert weights[name].dtype == weight.dtype, f"{name} has another type"
            assert weights[name].equal(weight), f"{name} differs"
    schemes = {m: getattr(m, "quantization_scheme", None) for m in model.modules()}
    if dynamic := [m for m, scheme in schemes.items() if scheme and scheme.input_activations]:
        # A random Gemma 4 magnifies float8's rounding to 0.3. Unrelated outputs would give 1.4,
        # and float4's rounding nearly does, so there each layer is judged alone.
        in_four_bits = schemes[dynamic[0]].input_activations.num_bits == 4
        errors = [(got - want).norm() / want.norm()]
        if in_four_bits and "Gemma4" in kind:
            errors = errors_of_layers(model, dynamic)
        assert 0 < max(errors) < 0.5, "activations are quantized wrongly"
        for module in dynamic:
            module.quantization_enabled = False
        got = tiny_models.outputs(model)
    assert got.equal(want), f"outputs differ by {(got - want).norm() / want.norm():.2g}"


def errors_of_layers(model, modules):
    """How far quantizing its input moves each module's output, as a share of that output."""
    errors = []

    def note(module, inputs, output):
        module.quantization_enabled = False
        exact = module.forward(*inputs)
        module.quantization_enabled = True
        errors.append((output - exact).norm() / exact.norm())

    hooks = [module.register_forward_hook(note) for module in modules]
    tiny_models.outputs(model)
    for hook in hooks:
        hook.remove()
    return errors


def trial(kind, model, rules=(), **options):
    """`rules` are a recipe's: each is a glob and one line of options."""
    with tempfile.TemporaryDirectory() as name:
        out, back, recipe = (Path(name, part) for part in ("out", "back", "recipe.toml"))
        if rules:
            recipe.write_text("".join(f'[[rule]]\ntensor = "{g}"\n{line}\n' for g, line in rules))
            options["recipe"] = recipe
        try:
            report = qtool.convert("quantize", model, out, threads=1, **options)
        except InputError as error:
            return Trial(refusal=str(error))
        qtool.convert("dequantize", out, back, threads=1)
        names = tuple(sorted(tensor["name"] for tensor in report["tensors"]))
        result = Trial(warnings=tuple(report["warnings"]), converted=names)
        try:
            compare(kind, out, back)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return result._replace(fault=f"{error!r:.200} in {Path(place.filename).name}")
        return result


def mixed_rules(converted):
    """Outside the second layer, modules are skipped or made int8 in turn, fused ones together."""
    turns, lines, rules = itertools.cycle(["skip = true", 'dtype = "int8"']), {}, []
    for name in converted:
        parent, _, last = name.removesuffix(".weight").rpartition(".")
        if not re.search(r"\bexperts\.\d|^\D*\.[1-9]", name):
            key = parent, "fused" if any(last in members for members in FUSED) else last
            rules.append((name, lines.get(key) or lines.setdefault(key, next(turns))))
    return rules


def sweep_trials(kind, model):
    """int4; then what its warnings advise, or else a mixed recipe that skips some modules."""
    trials = {"int4": (first := trial(kind, model, **INT4))}
    if first.right:
        trials["mixed"] = trial(kind, model, mixed_rules(first.converted), **INT4)
    elif first.warnings and "FP8_DYNAMIC" in first.warnings[0]:
        skips = [rule for rule in mixed_rules(first.converted) if "skip" in rule[1]]
        trials["mixed"] = trial(kind, model, skips, scheme="FP8_DYNAMIC")
    return trials | advised_trials(kind, model, [first])


def observed(model):
    """Give the model a tokenizer, and return a file with the ranges of its activations."""
    words = {str(number): number for number in range(100)}
    inner = Tokenizer(models.WordLevel(words, "0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(model)
    text, seen = Path(model, "text.txt"), Path(model, "statistics", "seen.safetensors")
    text.write_text(" ".join(list(words)[5:]))
    seen.parent.mkdir()
    qtool.observe(model, text, seen, diagonal=True, context=32)
    return seen


def served_trials(kind, model):
    seen = {"activations": observed(model)}
    trials = {
        name: trial(kind, model, scheme=name, **seen if scheme.fixed else {})
        for name, scheme in SCHEMES.items()
    }
    if "Llama4" not in kind:  # transformers gives its tower's attention scales, and uses none
        trials["cache"] = trial(kind, model, scheme="FP8_DYNAMIC", kv_cache="fp8", **seen)
    rules = mixed_rules(trials["W4A16"].converted)
    skips = [name for name, line in rules if "skip" in line]
    trials["skip"] = trial(kind, model, scheme="FP8_DYNAMIC", skip=skips)
    trials["mixed"] = trial(kind, model, rules, scheme="W4A16")
    return trials


def advised_trials(kind, model, trials):
    texts = [text for t in trials for text in t.warnings if text.startswith("transformers cannot")]
    advised = set(re.findall(r"--scheme (\w+)", " ".join(texts)))
    return {f"advised {name}": trial(kind, model, scheme=name) for name in sorted(advised)}
