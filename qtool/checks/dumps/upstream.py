"""Looks for a fault in the layers that lead to a dump, and were not dumped themselves.

A kernel's bug is in every layer that it computes, so each mistake is made in all layers of a kind.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from qtool.checks.dumps.readings import Reading
from qtool.checks.dumps.subjects import OF_OP, Kernel
from qtool.checks.mistakes import COMPUTED, PIXELS, USUAL_FITS, Change, Mistake
from qtool.graph.model import Layer, Value
from qtool.graph.step import Known, WeightedStep
from qtool.types.dtype import NDArray

# A mistake can give a few values by luck. So many must differ, at codes that are not saturated,
# before one counts; and with the larger number, no other mistake is looked for.
EVIDENCE, AMPLE = 4, 24
FEW_LAYERS = 8  # up to so many, each is also tried alone
GUESSES: dict[str, Callable[[int], int]] = {"0": lambda right: 0, "negated": lambda right: -right}


class _Attempt(NamedTuple):
    kind: str
    text: str
    changes: Mapping[Layer, Change]


def search(
    kernels: Sequence[Kernel], given: Callable[[int], Known], output: Value, dump: Reading
) -> tuple[list[dict[str, str]], bool]:
    """Return the mistakes in these layers that give the dump, and whether that is no mere luck.

    `given` returns an example's tensors that the layers start from.
    """
    evidence = [
        _evidence(_run(kernels, given(index), {}, {})[output], dump, index)
        for index in range(dump.examples)
    ]
    telling, *others = np.argsort(evidence, kind="stable")[::-1].tolist()
    right, attempts = _run(kernels, given(telling), {}, {}), list(_attempts(kernels))
    fitting: list[int] = []

    def attempt(index: int) -> None:
        if sum(evidence) >= AMPLE and any(other < index for other in fitting):
            return
        changes = attempts[index].changes
        with np.errstate(all="ignore"):
            if _gives(_run(kernels, {}, changes, right)[output], dump, telling) and all(
                _gives(_run(kernels, given(i), changes, {})[output], dump, i) for i in others
            ):
                fitting.append(index)

    kernels[-1].stream.each(range(len(attempts)), attempt)
    found: dict[str, str] = {}
    for index in sorted(fitting)[: 1 if sum(evidence) >= AMPLE else None]:
        found.setdefault(attempts[index].kind, attempts[index].text)
    causes = [{"kind": kind, "text": text} for kind, text in found.items()]
    return causes, len(causes) == 1 and sum(evidence) >= EVIDENCE


def _run(
    kernels: Sequence[Kernel], given: Known, changes: Mapping[Layer, Change], right: Known
) -> dict[Value, NDArray]:
    """Run the layers under these changes. What is still as `right` has it is not run again."""
    known = dict(right or given)
    for kernel in kernels:
        step = kernel.step
        is_as_before = bool(right) and all(known.get(v) is right.get(v) for v in step.reads)
        if step.layer in changes:
            result, output = kernel.whole(known, changes[step.layer]), step.layer.output
            if result is None and not is_as_before:
                result = step.run(kernel.stream, known)[output]
            if result is not None and not (right and np.array_equal(result, right[output])):
                known[output] = result
        elif not is_as_before:
            known |= step.run(kernel.stream, known)
    return known


def _attempts(kernels: Sequence[Kernel]) -> Iterator[_Attempt]:
    """Yield each mistake in each set of layers. Those that the device computes come first."""
    groups, tried = _groups(kernels), set()
    mistakes = sorted((*PIXELS, *COMPUTED, *USUAL_FITS), key=lambda m: not m.change.keys() <= OF_OP)
    for mistake in mistakes:
        for guess, (where, group) in product(GUESSES if mistake.sought else [""], groups.items()):
            changes = {kernel.step.layer: _change(mistake, guess, kernel) for kernel in group}
            changes = {layer: change for layer, change in changes.items() if change}
            if changes and (key := (id(mistake), guess, *changes)) not in tried:
                tried.add(key)
                place = where if len(changes) > 1 else next(iter(changes)).name
                words = next(kernel for kernel in group if kernel.step.layer in changes).words
                # The right number differs from layer to layer, so the text leaves it out.
                text = re.sub(r", not( the input offset)? \{right\}", "", mistake.text)
                text = text.format(found=guess, right="the right one", **words)
                yield _Attempt(mistake.kind, f"in {place}, {text}", changes)


def _groups(kernels: Sequence[Kernel]) -> dict[str, list[Kernel]]:
    """Return the sets of layers that may share a bug, each with its name."""
    groups = defaultdict(list)
    for kernel in kernels:
        groups[f"every {kernel.step.layer.operator}"].append(kernel)
    weighted = [kernel for kernel in kernels if isinstance(kernel.step, WeightedStep)]
    groups["every convolution"] = [k for k in weighted if "window" in k.step.layer.options]
    groups |= {"every layer with weights": weighted, "every layer": list(kernels)}
    if len(kernels) <= FEW_LAYERS:
        groups |= {kernel.step.layer.name: [kernel] for kernel in kernels}
    return groups


def _change(mistake: Mistake, guess: str, kernel: Kernel) -> Change:
    """Return what the mistake changes in this layer; nothing if it has no meaning there."""
    if not mistake.change.keys() <= kernel.changes:
        return {}
    step = kernel.step
    if (
        isinstance(step, WeightedStep)
        and mistake.change.get("sum_bits") == step.op.accumulator.bits
    ):
        return {}
    if mistake.sought is None:
        return mistake.change
    number = kernel.numbers.get(mistake.sought)
    if number is None or (wrong := GUESSES[guess](number.right)) == number.right:
        return {}
    return {**mistake.change, mistake.sought: wrong}


def _gives(result: NDArray, dump: Reading, example: int) -> bool:
    same = result.reshape(-1) == dump.example(example)
    return bool((same if dump.known is None else same[dump.known]).all())


def _evidence(right: NDArray, dump: Reading, example: int) -> int:
    """Count the values that differ, and that many a mistake would not give as well."""
    found, dtype = dump.example(example), dump.value.dtype
    telling = (found != right.reshape(-1)) & (found > dtype.lowest) & (found < dtype.highest)
    return int((telling if dump.known is None else telling[dump.known]).sum())
