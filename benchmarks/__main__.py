"""Measure qtool beside its peers: python -m benchmarks [SUITE ...] [--json FILE] [--chart FILE]."""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

from benchmarks.harness import show

SUITES = [
    "cpu",
    "gemm",
    "threads",
    "compilers",
    "files",
    "small",
    "memory",
    "shapes",
    "hdf5_shapes",
    "checkpoint",
    "vendors",
    "gguf",
    "ladder",
    "gpu",
    "gpu_jobs",
    "ggml",
    "grids",
    "trace",
    "verify",
    "dumps",
    "text",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    parser.add_argument("--chart", type=Path, help="draw the cpu suite in this image file")
    options = parser.parse_args()
    results = {}
    for suite in options.suites or SUITES:
        print(f"== {suite}", flush=True)
        results[suite] = []
        for row in importlib.import_module(f"benchmarks.{suite}").rows():
            show(row)
            results[suite].append(row)
    goals = [goal for rows in results.values() for row in rows for goal in row.goals]
    print(f"{sum(goal.met for goal in goals)} of {len(goals)} goals met")
    if options.json:
        options.json.write_text(json.dumps(results, default=dataclasses.asdict))
    if options.chart:
        importlib.import_module("benchmarks.chart").draw(results["cpu"], options.chart)


if __name__ == "__main__":
    main()
