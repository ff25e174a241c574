"""Reads `--recipe`: ordered rules that give tensors their own quantize options."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.plan.job import Planner, about
from qtool.plan.options import Numbers
from qtool.plan.quantize import QuantizeOptions
from qtool.plan.select import RecipeRule

NUMBERS = (int, float, list, str)
KEYS: dict[str, tuple[type, ...]] = {
    "tensor": (str,),
    "block-size": (int, str, list),
    **dict.fromkeys(("skip", "symmetric", "asymmetric", "fake", "stats"), (bool,)),
    **dict.fromkeys(("dtype", "calibrate", "scale-dtype", "rounding", "nan", "match"), (str,)),
    **dict.fromkeys(("axis", "block-axis"), (int,)),
    **dict.fromkeys(("percentile", "min-sqnr"), (int, float)),
    **dict.fromkeys(("scale", "offset", "zero-point", "input-scale", "input-offset"), NUMBERS),
}
KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "text", list: "a list"}


def read_recipe(
    path: str,
    flags: QuantizeOptions,
    make_planner: Callable[[QuantizeOptions], Planner],
    numbers: Callable[[str, str, Path], Numbers | None],
) -> list[RecipeRule]:
    """A rule takes from the command's `flags` only what concerns the run as a whole."""
    document = _parsed(path)
    tables = document.pop("rule", None)
    if document:
        raise InputError(
            f"{path}: unknown key {next(iter(document))!r}; options go in [[rule]] tables"
        )
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise InputError(f"{path} has no [[rule]] tables (with two brackets)")

    shared = QuantizeOptions(
        nan=flags.nan, fake=flags.fake, stats=flags.stats, min_sqnr=flags.min_sqnr
    )
    rules = []
    for number, table in enumerate(tables, 1):
        with about(f"{path}, rule {number}"):
            values = _checked(table)
            glob, skip = values.pop("tensor"), values.pop("skip", False)
            if skip and values:
                raise InputError(f"skip = true leaves no use for {next(iter(values))!r}")
            for name, value in values.items():
                if isinstance(value, str) and KEYS[name.replace("_", "-")] is NUMBERS:
                    values[name] = numbers(value, name, Path(path).parent)
            rules.append(
                RecipeRule(glob, None if skip else make_planner(shared._replace(**values)))
            )
    return rules


def _parsed(path: str) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # The quoted line shows what an editor hides, such as a no-break space.
        number = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(number[1]) - 1][:80]) if number else ""
        raise InputError(f"{path} is not valid TOML: {error}{line}") from None


def _checked(table: dict[str, Any]) -> dict[str, Any]:
    """The table with the field names of QuantizeOptions."""
    values: dict[str, Any] = {}
    for typed, value in table.items():
        key = typed.replace("_", "-")
        if key not in KEYS:
            raise InputError(f"unknown key {typed!r}; the keys are {', '.join(KEYS)}")
        if type(value) not in KEYS[key]:
            wanted = " or ".join(KINDS[kind] for kind in KEYS[key])
            raise InputError(f"{typed} must be {wanted}, not {value!r}")
        name = {"zero-point": "offset", "asymmetric": "symmetric"}.get(key, key).replace("-", "_")
        if name in values:
            raise InputError(f"{typed} repeats an option of this rule")
        values[name] = not value if key == "asymmetric" else value
    if "tensor" not in values:
        raise InputError('it has no tensor = "GLOB"')
    return values
