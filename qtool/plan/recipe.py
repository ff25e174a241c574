"""Reads `--recipe`: ordered entries that give tensors their own quantize options."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qtool.errors import InputError, about
from qtool.plan.options import Kind, QuantizeOptions, flags_of
from qtool.plan.parsing import Numbers

TOML_TYPES: dict[Kind, tuple[type, ...]] = {
    "word": (str,),
    "integer": (int,),
    "real": (int, float),
    "numbers": (int, float, list, str),
    "block": (int, str, list),
    "switch": (bool,),
}
KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "text", list: "a list"}
# Each key's keyword and kind. `asymmetric` is the opposite of its keyword.
KEYS: dict[str, tuple[str, Kind]] = {
    "tensor": ("tensor", "word"),
    "skip": ("skip", "switch"),
    "scheme": ("scheme", "word"),
}
KEYS |= {
    key: (name, flag.kind)
    for name, flag in flags_of(QuantizeOptions).items()
    for key in filter(None, (name.replace("_", "-"), flag.alias))
}
KEYS["asymmetric"] = KEYS["symmetric"]


class RecipeEntry(NamedTuple):
    """One [[rule]] table."""

    label: str  # for messages
    globs: Sequence[str]
    values: Mapping[str, Any] | None  # its own options, `scheme` among them; None skips the tensors


def read_recipe(
    path: str, content: bytes, numbers: Callable[[str, str, Path], Numbers | None]
) -> list[RecipeEntry]:
    """Read a recipe. `numbers` reads a value that is text, which may name a file beside it."""
    document = _parsed(path, content)
    tables = document.pop("rule", None)
    if document:
        raise InputError(
            f"{path}: unknown key {next(iter(document))!r}; options go in [[rule]] tables"
        )
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise InputError(f"{path} has no [[rule]] tables (with two brackets)")

    entries = []
    for number, table in enumerate(tables, 1):
        with about(label := f"{path}, rule {number}"):
            values = _checked(table)
            globs, skip = values.pop("tensor"), values.pop("skip", False)
            if skip and values:
                raise InputError(f"skip = true leaves no use for {next(iter(values))!r}")
            for name, value in values.items():
                if isinstance(value, str) and KEYS[name.replace("_", "-")][1] == "numbers":
                    values[name] = numbers(value, name, Path(path).parent)
            entries.append(RecipeEntry(label, globs, None if skip else values))
    return entries


def recipe_text(entries: Sequence[RecipeEntry]) -> str:
    """Return TOML for entries whose values are numbers and text, which JSON writes alike."""
    lines = []
    for entry in entries:
        values = {"skip": True} if entry.values is None else entry.values
        lines += ["", "[[rule]]"]
        lines += [f"{key.replace('_', '-')} = {json.dumps(values[key])}" for key in values]
        lines.append(f"tensor = {json.dumps(list(entry.globs), indent=2, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def _parsed(path: str, content: bytes) -> dict[str, Any]:
    try:
        text = content.decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # The quoted line shows what an editor hides, such as a no-break space.
        number = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(number[1]) - 1][:80]) if number else ""
        raise InputError(f"{path} is not valid TOML: {error}{line}") from None


def _checked(table: dict[str, Any]) -> dict[str, Any]:
    """Return the table with the field names of QuantizeOptions."""
    values: dict[str, Any] = {}
    for typed, value in table.items():
        key = typed.replace("_", "-")
        if key not in KEYS:
            raise InputError(f"unknown key {typed!r}; the keys are {', '.join(KEYS)}")
        name, kind = KEYS[key]
        if name == "tensor":
            value = _globs(value)
        elif type(value) not in TOML_TYPES[kind]:
            wanted = " or ".join(map(KINDS.__getitem__, TOML_TYPES[kind]))
            raise InputError(f"{typed} must be {wanted}, not {value!r}")
        if name in values:
            raise InputError(f"{typed} repeats an option of this rule")
        values[name] = not value if key == "asymmetric" else value
    if "tensor" not in values:
        raise InputError('it has no tensor = "GLOB"')
    return values


def _globs(given: object) -> list[str]:
    globs: list[Any] = given if isinstance(given, list) else [given]
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise InputError(f"tensor must be text or a list of texts, not {given!r}")
    return globs
