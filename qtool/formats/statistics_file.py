"""The statistics that `qtool observe` writes. docs/reference/calibration.md specifies the layout.

It is a safetensors file. Each input, which several weights may share, has a few tensors whose
names are its own and a suffix. The metadata lists the checkpoint's weights, each with its input.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qtool.arrays import Header, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.foreign import refuse_lfs_pointer
from qtool.formats.gguf import imatrix
from qtool.formats.safetensors import SafetensorsInput
from qtool.formats.statistics import Means, StatisticsFile, Weight
from qtool.ops.products import side, triangle
from qtool.storage.input_file import InputFile
from qtool.types.dtype import NDArray
from qtool.types.table import FLOAT32, INT64

KEY, VERSION = "qtool.activations", 2
TOKENS, SQUARES, PRODUCTS = ".tokens", ".squares", ".products"
ROW_KEYS, GRADIENTS, LARGEST, CACHE = ".rows", ".gradients", ".largest", ".cache"
SAMPLE = 16  # values of each weight


def sampled_columns(width: int) -> NDArray:
    return np.arange(SAMPLE) * width // SAMPLE


def sample_of(values: Reader, transposed: bool = False) -> NDArray:
    """Return 16 weights from the first row, to recognise this tensor under another name."""
    rows, columns = values.shape[-2:]
    if transposed:
        stored = np.concatenate([values.chunk(int(k) * columns, 1) for k in sampled_columns(rows)])
    else:
        stored = values.chunk(0, columns)[sampled_columns(columns)]
    return values.dtype.decode(stored, stored.size)


class Sizes(NamedTuple):
    """The sizes of the tensors that a file may hold for one input."""

    experts: int
    width: int
    rows: int = 0  # of the weight
    band: int = 1  # how many of them have their gradients' products kept together

    def headers(self) -> dict[str, Header]:
        bands = -(-self.rows // self.band), triangle(self.band)
        return {
            TOKENS: Header(INT64, (self.experts,)),
            SQUARES: Header(FLOAT32, (self.experts, self.width)),
            PRODUCTS: Header(FLOAT32, (self.experts, triangle(self.width))),
            ROW_KEYS: Header(INT64, (self.experts, self.rows)),
            GRADIENTS: Header(FLOAT32, (self.experts, *bands)),
            LARGEST: Header(FLOAT32, (self.experts,)),
            CACHE: Header(FLOAT32, (2,)),
        }


def open_statistics(file: InputFile) -> StatisticsFile:
    """Open qtool's own file, or either of llama-imatrix's."""
    file.spool()
    refuse_lfs_pointer(file)
    opened = OwnStatistics(file) if file.peek(8, 2) == b'{"' else imatrix.read(file)
    opened.check_importance()
    return opened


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


class OwnStatistics(StatisticsFile):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file, ".safetensors")
        contents = SafetensorsInput(file)
        if KEY not in contents.metadata:
            raise InputError(
                f"{self.label} is no importance matrix, and lacks the metadata {KEY!r} of "
                "qtool observe's statistics"
            )
        described = limits.json_object(contents.metadata[KEY].encode(), f"{self.label}: {KEY}")
        self._version = version = described.get("version")
        if version not in range(1, VERSION + 1):
            raise InputError(
                f"{self.label} has statistics of version {version!r:.20}, and this qtool reads "
                f"up to version {VERSION}: upgrade qtool, or collect them again"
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
        self.row_keys: dict[str, Reader] = {}
        self.gradients: dict[str, Reader] = {}
        self.largest: dict[str, Reader] = {}
        self.cache: dict[str, Reader] = {}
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
        sizes, optional = Sizes(*squares.shape), {PRODUCTS: self.products}
        if self._version != 1:
            optional |= {ROW_KEYS: self.row_keys, GRADIENTS: self.gradients}
            optional |= {LARGEST: self.largest, CACHE: self.cache}
        if keys := self._arrays.get(name + ROW_KEYS):
            sizes = sizes._replace(rows=keys.size // sizes.experts)
        if (gradients := self._arrays.get(name + GRADIENTS)) and gradients.shape:
            sizes = sizes._replace(band=max(1, side(gradients.shape[-1])))
        headers = sizes.headers()
        for suffix in (TOKENS, SQUARES, *optional):
            found, wanted = self._arrays.get(name + suffix), headers[suffix]
            if not found and suffix in optional:
                continue
            if not found or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                raise InputError(
                    f"{self.label} is damaged: {name + suffix!r:.80} must be {wanted.dtype} of "
                    f"shape {list(wanted.shape)}"
                )
            if suffix in optional:
                optional[suffix][name] = found
        tokens = self._arrays[name + TOKENS].values()
        if tokens.min() < 0:
            raise InputError(f"{self.label} is damaged: {name + TOKENS!r:.80} is negative")
        self.tokens[name] = tuple(tokens.tolist())
        self.importance[name] = Means(squares, (tokens > 0).astype(np.float32))


def _is_float32(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**128
