"""The statistics that `qtool observe` writes. docs/reference/calibration.md specifies the layout.

It is a safetensors file. Each input, which several weights may share, has the tensors
NAME.tokens [experts], NAME.squares [experts, K] and perhaps NAME.products [experts, K(K+1)/2].
The metadata lists the checkpoint's weights, each with the name of its input.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.activations import Activations, Means, Weight
from qtool.formats.safetensors import SafetensorsInput
from qtool.ops.products import triangle
from qtool.storage.input_file import InputFile
from qtool.types.dtype import NDArray
from qtool.types.table import FLOAT32, INT64

KEY, VERSION = "qtool.activations", 1
TOKENS, SQUARES, PRODUCTS = ".tokens", ".squares", ".products"
SAMPLE = 16  # values of each weight


def sampled_columns(width: int) -> NDArray:
    return np.arange(SAMPLE) * width // SAMPLE


def sample_of(values: Reader, transposed: bool = False) -> NDArray:
    """Of the weights of a tensor's first output."""
    rows, columns = values.shape[-2:]
    if transposed:
        stored = np.concatenate([values.chunk(int(k) * columns, 1) for k in sampled_columns(rows)])
    else:
        stored = values.chunk(0, columns)[sampled_columns(columns)]
    return values.dtype.decode(stored, stored.size)


def tensors_of(name: str, experts: int, width: int, diagonal: bool) -> list[Entry[Header]]:
    """What a file holds for one input."""
    headers = {TOKENS: Header(INT64, (experts,)), SQUARES: Header(FLOAT32, (experts, width))}
    if not diagonal:
        headers[PRODUCTS] = Header(FLOAT32, (experts, triangle(width)))
    return [Entry(name + suffix, header) for suffix, header in headers.items()]


def metadata_of(weights: Iterable[Weight], text: str, windows: int) -> dict[str, str]:
    listed = {
        weight.name: {
            field: value
            for field, value in weight._asdict().items()
            if field != "name" and value is not Weight._field_defaults.get(field)
        }
        for weight in weights
    }
    described = {"version": VERSION, "text": text, "windows": windows, "weights": listed}
    return {KEY: json.dumps(described, separators=(",", ":"))}


class Observed(Activations):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file, ".safetensors")
        contents = SafetensorsInput(file)
        if KEY not in contents.metadata:
            raise InputError(
                f"{self.label} is no importance matrix, and lacks the metadata {KEY!r} of "
                "qtool observe's statistics"
            )
        described = limits.json_object(contents.metadata[KEY].encode(), f"{self.label}: {KEY}")
        if (version := described.get("version")) != VERSION:
            raise InputError(
                f"{self.label} has statistics of version {version!r:.20}, and this qtool reads "
                f"version {VERSION}: upgrade qtool, or collect them again"
            )
        listed, windows = described.get("weights"), described.get("windows")
        if not (isinstance(listed, dict) and listed):
            raise InputError(f"{self.label} is damaged: it lists no weights")
        self.dataset = str(described.get("text", ""))
        self.chunks = windows if type(windows) is int and windows < 1 << 32 else 0
        self._arrays = {name: entry.values for name, entry in contents.entries.items()}
        self.importance = {}
        self.products: dict[str, Reader] = {}
        self.tokens: dict[str, tuple[int, ...]] = {}
        self.weights = {name: self._weight(name, fields) for name, fields in listed.items()}

    def _weight(self, name: str, fields: object) -> Weight:
        defaults: dict[str, object] = {"expert": None, "transposed": False, "sample": []}
        match defaults | fields if isinstance(fields, dict) else None:
            case {
                "input": str(input_name),
                "expert": int() | None as expert,
                "transposed": bool(transposed),
                "sample": list(sample),
            } if len(sample) in (0, SAMPLE) and all(map(_is_float32, sample)):
                if input_name not in self.tokens:
                    self._add_input(input_name)
                if 0 <= (expert or 0) < len(self.tokens[input_name]):
                    return Weight(name, input_name, expert, transposed, tuple(sample))
        raise InputError(f"{self.label} is damaged: it describes {name!r:.80} as {fields!r:.120}")

    def _add_input(self, name: str) -> None:
        squares = self._arrays.get(name + SQUARES)
        if not (squares and len(squares.shape) == 2 and squares.size):
            raise InputError(
                f"{self.label} is damaged: it has no {name + SQUARES!r:.80} of shape [experts, K]"
            )
        experts, width = squares.shape
        products = self._arrays.get(name + PRODUCTS)
        for wanted in tensors_of(name, experts, width, diagonal=products is None):
            found, header = self._arrays.get(wanted.name), wanted.values
            if not found or (found.dtype, found.shape) != (header.dtype, header.shape):
                raise InputError(
                    f"{self.label} is damaged: {wanted.name!r:.80} must be {header.dtype} of "
                    f"shape {list(header.shape)}"
                )
        tokens = self._arrays[name + TOKENS].values()
        if tokens.min() < 0:
            raise InputError(f"{self.label} is damaged: {name + TOKENS!r:.80} is negative")
        self.tokens[name] = tuple(tokens.tolist())
        self.importance[name] = Means(squares, (tokens > 0).astype(np.float32))
        if products:
            self.products[name] = products


def _is_float32(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**128
