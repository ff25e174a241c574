"""A job is one tensor's work. A planner makes the jobs of one operation, and a plan holds them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from qtool.arrays import NO_PARAMETERS, Entry, Header, Reader
from qtool.ops.base import Op
from qtool.types.dtype import DType
from qtool.types.grid import PER_TENSOR, Granularity


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """Its subclasses add what their operation needs, and run/jobs.py carries each kind out."""

    source: Entry[Reader]
    result: Entry[Header]
    # The parameters that the job works with. The result stores those that it names.
    given: Mapping[str, Reader] = field(default_factory=lambda: NO_PARAMETERS)  # known by now
    chosen: Mapping[str, Header] = field(default_factory=lambda: NO_PARAMETERS)  # from the data
    granularity: Granularity = PER_TENSOR
    ops: tuple[Op, ...] = ()  # all that the device must support, the main one first
    match: str | None = None
    warnings: tuple[str, ...] = ()
    measures_error: bool = False
    min_sqnr: float | None = None
    fallback: tuple[DType, DType] | None = None  # a type that did not fit, and the one in its place
    weighted: bool | None = None  # whether --activations has its importance, if that is of use
    on_host: tuple[str, ...] = ()  # the steps that NumPy runs, whatever the device

    @property
    def is_copy(self) -> bool:
        return self.result is self.source

    def for_tensor(self, source: Entry[Reader], **changes: object) -> Self:
        """Return the same work on another tensor, ten times as quickly as `replace` would."""
        job, result = object.__new__(type(self)), self.result
        result = Entry(source.name, result.values, result.granularity, result.parameters)
        vars(job).update(vars(self), source=source, result=result, **changes)
        return job

    def rule(self) -> object:
        """Return a value that is equal for two jobs on a tensor if their arithmetic is."""
        return self.ops[:1]


def copy_job(entry: Entry[Reader]) -> Job:
    return Job(source=entry, result=entry, given=entry.parameters)


class Plan(NamedTuple):
    """The jobs of one run, in the input's order."""

    jobs: tuple[Job, ...]
    label: str | None = None  # what messages call the input; None for an array
    named: bool = False  # whether messages also name the tensor

    def subject(self, name: str) -> str | None:
        return f"{self.label}: tensor {name!r}" if self.named else self.label


class Planner:
    """An operation with its options, which are checked against each other as it is made."""

    options: Any
    scales = False  # whether it turns values into codes
    rest: Planner | None = None  # for the tensors that are not selected, and cannot be copied

    def by_default(self, entry: Entry[Reader]) -> bool:
        """Tell whether this tensor of a container is converted when the user names none."""
        return self.accepts(entry)

    def accepts(self, entry: Entry[Reader]) -> bool:
        """Tell whether a glob that matches this tensor among others selects it."""
        raise NotImplementedError

    def plan(self, entry: Entry[Reader]) -> Job:
        raise NotImplementedError

    def matching(self, runtime: str) -> Planner:
        """Return the same operation under another runtime's rule, or raise InputError."""
        make: Callable[..., Planner] = type(self)
        return make(replace(self.options, match=runtime))
