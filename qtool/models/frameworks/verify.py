"""`qtool verify`: runs a model and its conversions on the same inputs, and compares the outputs."""

from __future__ import annotations

import gc
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
import transformers

from qtool.errors import CheckError, InputError
from qtool.formats.base import listed
from qtool.models.calibration.text import CONTEXT, Text, TextFile
from qtool.models.frameworks.corpus import read_windows
from qtool.models.frameworks.measures import Energy, Predictions
from qtool.models.frameworks.models import Loaded, load_model, reason
from qtool.models.frameworks.samples import LENGTHS, Sample, kind_of, samples, tower_samples
from qtool.models.frameworks.text import SAMPLE, load_tokenizer

# Outputs count as noise beyond either of these. Unrelated ones have an SQNR of 0 dB or less.
NOISE_KL, NOISE_SQNR_DB = 2.0, 3.0
FEW = 16  # beside other outputs, one of fewer values than this is too small to judge

Outputs = dict[str, Any]


class Original:
    """The model that conversions are compared with, and the inputs on which all of them run.

    Its faults are errors. `as_llama_cpp` scores only the second half of each window, as
    llama-perplexity does. With `repeats`, a language model's layers run only once for each window.
    """

    def __init__(
        self, path: str, folders: list[str], text: Text, as_llama_cpp: bool, repeats: bool
    ) -> None:
        self.path, self.text, self.warnings = path, text, list[str]()
        self.model, self.missing, self.unused = load_model(path)
        self.kind, self.values = kind_of(self.model), self.model.num_parameters()
        if self.missing:
            names = listed(sorted(self.missing), 3)
            self.warnings.append(f"the original lacks weights too, which are now random: {names}")
        with self._blamed():
            self._samples = self._text_samples(folders)
        if as_llama_cpp and self.kind == "causal":
            self._samples = [_second_half(sample) for sample in self._samples]
        self._towers: dict[str, tuple[Sample, Outputs]] = {}
        for tower, forms in tower_samples(self.model).items():
            if found := _first_that_runs(self.model, forms):
                self._towers[f"{tower} "] = found
            else:
                self.warnings.append(f"the {tower} tower was loaded, but qtool has no input for it")
        self._window = 0
        if repeats and self.kind == "causal" and self.model.base_model is not self.model:
            self._remember_hidden_states()

    def described(self) -> dict[str, Any]:
        return {
            "transformers": transformers.__version__,
            "model": type(self.model).__name__,
            "kind": self.kind,
            "text": self.text.label,
            "text_files": [file.label for file in self.text.files],
        }

    def results(self) -> Iterator[tuple[str, Sample, Outputs]]:
        """Yield a prefix for the outputs' names, a sample, and the original's outputs for it."""
        for number, sample in enumerate(self._samples):
            self._window = number
            with self._blamed():
                outputs = _outputs(self.model, sample)
            yield "", sample, outputs
        for prefix, (sample, outputs) in self._towers.items():
            yield prefix, sample, outputs

    def _remember_hidden_states(self) -> None:
        """Logits would fill the memory, so what goes into the head is kept, and that runs again."""
        layers, known = self.model.base_model.forward, {}

        def forward(*arguments: Any, **keywords: Any) -> Any:
            if self._window not in known:
                known[self._window] = layers(*arguments, **keywords)
            return known[self._window]

        self.model.base_model.forward = forward

    def _text_samples(self, folders: list[str]) -> list[Sample]:
        model, text, tokenizer = self.model, self.text, None
        takes_text = self.kind in (*LENGTHS, "image-text")
        if takes_text or model.can_generate():
            tokenizer = self._tokenizer([self.path, *folders])
        if text.files and self.kind not in LENGTHS:
            self.warnings.append(f"a {self.kind} model is given little or nothing of the text")
        if not text.files:
            text = text._replace(files=(TextFile("the sample", SAMPLE),))
        if text.context == CONTEXT:
            text = text._replace(context=LENGTHS.get(self.kind, 64))
        windows: list[Any] = []
        if takes_text or hasattr(model.config.get_text_config(), "vocab_size"):
            windows, _ = read_windows(text, tokenizer, model.config)
        return list(samples(model, self.path, windows, tokenizer))

    def _tokenizer(self, paths: list[str]) -> Any:
        try:
            if (tokenizer := load_tokenizer(paths)) is not None:
                return tokenizer
            lack = "no folder has a tokenizer"
        except InputError as error:
            lack = str(error)
        self.warnings.append(f"{lack}; the text's bytes serve as tokens")
        return None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            name = type(self.model).__name__
            raise InputError(
                f"{self.path}: this {name} does not run on qtool's inputs: {reason(error)}"
            ) from error


def compare(original: Original, path: str, max_kl: float | None) -> dict[str, Any]:
    """Return the report on one conversion, whose faults are failures and no errors."""
    check = _Comparison(original, path)
    try:
        check.load()
        check.run()
        check.judge(max_kl)
    except CheckError as error:
        check.failures.append(str(error))
    sqnr = {name: energy.sqnr_db for name, energy in check.energies.items()}
    return {
        "passed": not check.failures,
        "loads": check.loads,
        "missing": check.missing,
        "unused": check.unused,
        **check.predictions.as_dict(),
        "sqnr_db": {name: None if db == math.inf else db for name, db in sqnr.items()},
        "warnings": check.warnings,
        "failures": check.failures,
    }


class _Comparison:
    """Its steps raise CheckError for a fault after which nothing more can be measured."""

    def __init__(self, original: Original, path: str) -> None:
        self.original, self.path = original, path
        self.converted: Loaded
        self.loads = False
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.warnings: list[str] = []
        self.failures: list[str] = []
        self.predictions = Predictions()
        self.energies: defaultdict[str, Energy] = defaultdict(Energy)

    def load(self) -> None:
        gc.collect()  # the conversion before this one may still hold its memory
        try:
            self.converted, self.loads = load_model(self.path), True
        except InputError as error:
            raise CheckError(str(error)) from error
        self.missing = sorted(self.converted.missing - self.original.missing)
        self.unused = sorted(self.converted.unused - self.original.unused)
        if self.missing:
            self.failures.append(f"weights are missing: {listed(self.missing, 3)}")
        if self.unused:
            self.warnings.append(f"transformers does not use {listed(self.unused, 3)}")

    def run(self) -> None:
        for prefix, sample, wanted in self.original.results():
            self._compare(sample, wanted, prefix)
        self._check_weights()

    def judge(self, max_kl: float | None) -> None:
        """Judge a conversion's figures. `max_kl` replaces both tests for noise in the logits."""
        kl = self.predictions.as_dict()["kl"]
        if max_kl is not None and kl is None:
            raise InputError("the model predicts no classes or tokens: leave out --max-kl")
        if max_kl is not None and kl > max_kl:
            self.failures.append(f"the KL divergence of {kl:.4g} is above --max-kl {max_kl:g}")
        if max_kl is None and kl is not None and kl > NOISE_KL:
            self.failures.append(f"the predictions are noise: their KL divergence is {kl:.4g}")
        for name, energy in self.energies.items():
            if energy.sqnr_db < NOISE_SQNR_DB and (max_kl is None or name != "logits"):
                self.failures.append(f"the output {name!r} is noise: SQNR {energy.sqnr_db:.1f} dB")

    def _compare(self, sample: Sample, wanted: Outputs, prefix: str) -> None:
        try:
            found = _outputs(self.converted.model, sample)
        except Exception as error:
            raise CheckError(f"{self.path} loads, but does not run: {reason(error)}") from error
        for name, a in wanted.items():
            b = found.get(name)
            if a.isnan().any() or a.isposinf().any():
                raise InputError(f"{self.original.path}: the original's own {name} are not finite")
            if b is None or b.shape != a.shape:
                raise CheckError(
                    f"it is another model: it gives no {name} of shape {list(a.shape)}"
                )
            if not (b.isfinite() | (a == b)).all():
                raise CheckError(f"the output {prefix + name!r} holds NaN or infinity")
            if name == "logits" and a.shape[-1] > 1:
                a, b = (t.reshape(-1, t.shape[-1])[sample.positions] for t in (a, b))
                self.predictions.add(a, b, sample.targets, self.energies[name])
            else:
                self.energies[prefix + name].add(a[a.isfinite()], b[a.isfinite()])

    def _check_weights(self) -> None:
        """Look for NaN in the weights, now decompressed, since samples may miss an expert."""
        weights = self.converted.model.state_dict()
        broken = [
            name
            for name, before in self.original.model.named_parameters()
            if name in weights and not _finite(weights[name]) and _finite(before)
        ]
        if broken:
            self.failures.append(f"weights hold NaN or infinity: {listed(broken, 3)}")


def _second_half(sample: Sample) -> Sample:
    """Keep the predictions of the second half. A window of two tokens keeps its only one."""
    length = sample.inputs["input_ids"].numel()
    first = min(length // 2, length - 2)
    targets = None if sample.targets is None else sample.targets[first:]
    return sample._replace(positions=slice(first, -1), targets=targets)


def _finite(tensor: Any) -> bool:
    wide = tensor.is_floating_point() and tensor.itemsize > 1
    return not wide or bool(tensor.isfinite().all())


def _first_that_runs(model: Any, forms: list[Sample]) -> tuple[Sample, Outputs] | None:
    for sample in forms:
        with suppress(Exception):  # a tower refuses the forms of other families in any way
            return sample, _outputs(model, sample)
    return None


def _outputs(model: Any, sample: Sample) -> Outputs:
    """Return the logits; or, of a model that has none, all of its results that can be judged."""
    inputs = {
        name: value.to(model.dtype) if value.is_floating_point() else value
        for name, value in sample.inputs.items()
    }
    if sample.method == "__call__" and "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    torch.manual_seed(0)
    with torch.no_grad():
        result = attrgetter(sample.method)(model)(**inputs)
    named = result if isinstance(result, Mapping) else {"features": result}
    if named.get("logits") is not None:
        return {"logits": named["logits"]}
    outputs = {}
    for name, value in named.items():
        if name != "hidden_states" and isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]  # one for each picture
        if torch.is_tensor(value) and value.is_floating_point() and value.numel() >= FEW:
            outputs[name] = value
    if not outputs:
        raise ValueError("it returns no tensor to compare")
    return outputs
