"""`qtool verify`: runs a model and its conversion on the same inputs, and compares the outputs."""

from __future__ import annotations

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


def verify(original: str, converted: str, text: Text, max_kl: float | None) -> dict[str, Any]:
    """The report. A fault of the original is an error, and one of the conversion is a failure."""
    check = _Comparison(original, converted)
    try:
        check.load()
        check.run(text)
        check.judge(max_kl)
    except CheckError as error:
        check.failures.append(str(error))
    sqnr = {name: energy.sqnr_db for name, energy in check.energies.items()}
    return {
        "op": "verify",
        "passed": not check.failures,
        "transformers": transformers.__version__,
        "model": type(check.original.model).__name__,
        "kind": kind_of(check.original.model),
        "text": text.label,
        "loads": check.loads,
        "missing": check.missing,
        "unused": check.unused,
        "max_kl": max_kl,
        **check.predictions.as_dict(),
        "sqnr_db": {name: None if db == math.inf else db for name, db in sqnr.items()},
        "warnings": check.warnings,
        "failures": check.failures,
    }


class _Comparison:
    """Its steps raise CheckError for a fault after which nothing more can be measured."""

    def __init__(self, original: str, converted: str) -> None:
        self.folders = original, converted
        self.original = load_model(original)
        self.converted: Loaded
        self.loads = False
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.warnings: list[str] = []
        self.failures: list[str] = []
        self.predictions = Predictions()
        self.energies: defaultdict[str, Energy] = defaultdict(Energy)

    def load(self) -> None:
        try:
            self.converted, self.loads = load_model(self.folders[1]), True
        except InputError as error:
            raise CheckError(str(error)) from error
        self.missing = sorted(self.converted.missing - self.original.missing)
        self.unused = sorted(self.converted.unused - self.original.unused)
        if self.original.missing:
            names = listed(sorted(self.original.missing), 3)
            self.warnings.append(f"the original lacks weights too, which are now random: {names}")
        if self.missing:
            self.failures.append(f"weights are missing: {listed(self.missing, 3)}")
        if self.unused:
            self.warnings.append(f"transformers does not use {listed(self.unused, 3)}")

    def run(self, text: Text) -> None:
        model, tokenizer = self.original.model, None
        kind = kind_of(model)
        if kind in LENGTHS or kind == "image-text" or model.can_generate():
            tokenizer = self._tokenizer()
        if text.files and kind not in LENGTHS:
            self.warnings.append(f"a {kind} model is given little or nothing of the text")
        if not text.files:
            text = text._replace(files=(TextFile("the sample", SAMPLE),))
        if text.context == CONTEXT:
            text = text._replace(context=LENGTHS.get(kind, 64))
        with self._blaming_the_original():
            windows: list[Any] = []
            if kind in (*LENGTHS, "image-text") or hasattr(
                model.config.get_text_config(), "vocab_size"
            ):
                windows, _ = read_windows(text, tokenizer, model.config)
            for sample in samples(model, self.folders[0], windows, tokenizer):
                self._compare(sample, _outputs(model, sample))
        for tower, forms in tower_samples(model).items():
            if found := _first_that_runs(model, forms):
                self._compare(*found, prefix=f"{tower} ")
            else:
                self.warnings.append(f"the {tower} tower was loaded, but qtool has no input for it")
        self._check_weights()

    def judge(self, max_kl: float | None) -> None:
        """`max_kl` takes the place of both tests for noise in the logits."""
        kl = self.predictions.as_dict()["kl"]
        if max_kl is not None and kl is None:
            raise InputError(f"{self.folders[0]} predicts no classes or tokens: leave out --max-kl")
        if max_kl is not None and kl > max_kl:
            self.failures.append(f"the KL divergence of {kl:.4g} is above --max-kl {max_kl:g}")
        if max_kl is None and kl is not None and kl > NOISE_KL:
            self.failures.append(f"the predictions are noise: their KL divergence is {kl:.4g}")
        for name, energy in self.energies.items():
            if energy.sqnr_db < NOISE_SQNR_DB and (max_kl is None or name != "logits"):
                self.failures.append(f"the output {name!r} is noise: SQNR {energy.sqnr_db:.1f} dB")

    def _tokenizer(self) -> Any:
        try:
            if (tokenizer := load_tokenizer(self.folders)) is not None:
                return tokenizer
            lack = "neither folder has a tokenizer"
        except InputError as error:
            lack = str(error)
        self.warnings.append(f"{lack}; the text's bytes serve as tokens")
        return None

    @contextmanager
    def _blaming_the_original(self) -> Iterator[None]:
        try:
            yield
        except (CheckError, InputError):
            raise
        except Exception as error:
            name = type(self.original.model).__name__
            raise InputError(
                f"{self.folders[0]}: this {name} does not run on qtool's inputs: {reason(error)}"
            ) from error

    def _compare(self, sample: Sample, wanted: dict[str, Any], prefix: str = "") -> None:
        try:
            found = _outputs(self.converted.model, sample)
        except Exception as error:
            raise CheckError(
                f"{self.folders[1]} loads, but does not run: {reason(error)}"
            ) from error
        for name, a in wanted.items():
            b = found.get(name)
            if a.isnan().any() or a.isposinf().any():
                raise InputError(f"{self.folders[0]}: the original's own {name} are not finite")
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
        """The samples need not reach every expert. By now the weights are decompressed."""
        weights = self.converted.model.state_dict()
        broken = [
            name
            for name, before in self.original.model.named_parameters()
            if name in weights and not _finite(weights[name]) and _finite(before)
        ]
        if broken:
            self.failures.append(f"weights hold NaN or infinity: {listed(broken, 3)}")


def _finite(tensor: Any) -> bool:
    wide = tensor.is_floating_point() and tensor.itemsize > 1
    return not wide or bool(tensor.isfinite().all())


def _first_that_runs(model: Any, forms: list[Sample]) -> tuple[Sample, dict[str, Any]] | None:
    for sample in forms:
        with suppress(Exception):  # a tower refuses the forms of other families in any way
            return sample, _outputs(model, sample)
    return None


def _outputs(model: Any, sample: Sample) -> dict[str, Any]:
    """The logits; or, of a model that has none, all of its results that can be judged."""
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
