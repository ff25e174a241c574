"""Timing and reporting that every suite shares. A suite is a module whose `rows()` yields Rows."""

import random
import statistics
import time
from dataclasses import dataclass, field


@dataclass
class Timing:
    seconds: list[float]

    @property
    def median(self):
        return statistics.median(self.seconds)

    @property
    def spread(self):
        """The interquartile range, as a share of the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / self.median


@dataclass
class Goal:
    """A measured figure beside the least (or with `at_most`, the most) that it should be."""

    name: str
    value: float
    limit: float
    at_most: bool = False

    @property
    def met(self):
        return self.value <= self.limit if self.at_most else self.value >= self.limit


@dataclass
class Row:
    name: str
    timings: dict[str, Timing] = field(default_factory=dict)
    goals: list[Goal] = field(default_factory=list)
    note: str = ""


def race(contenders, repeats=9, before=None, after=None):
    """Time each of a dict of functions, warm and in turns, so that drift hits all alike.

    The order is shuffled in each round, since a call pays for what the one before it left in the
    cache. `before` and `after` are called around each turn with its name, and are not timed.
    """
    timings, rng = {name: Timing([]) for name in contenders}, random.Random(0)
    for is_warm in [False] + [True] * repeats:
        for name, function in rng.sample(list(contenders.items()), len(contenders)):
            if before:
                before(name)
            started = time.perf_counter()
            function()
            if is_warm:
                timings[name].seconds.append(time.perf_counter() - started)
            if after:
                after(name)
    return timings


def show(row):
    print(row.name + (f"  ({row.note})" if row.note else ""))
    for name, timing in row.timings.items():
        print(f"    {name:<34}{timing.median * 1e3:>11.3f} ms  ±{timing.spread / 2:.0%}")
    for goal in row.goals:
        wanted = f"{'at most' if goal.at_most else 'at least'} {goal.limit:g}"
        print(
            f"    {goal.name:<34}{goal.value:>11.2f}     {wanted}: {'met' if goal.met else 'SHORT'}"
        )
