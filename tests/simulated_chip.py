"""A chip that runs int8 `.tflite` models, with bugs to plant, and the ways in which it dumps.

It shares no code with qtool. A bug is a dictionary that replaces some steps of a layer's work.
"""

import math
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

OPERATORS = {n: name.lower() for name, n in vars(schema.BuiltinOperator).items() if name.isupper()}
WEIGHTED = ("conv_2d", "depthwise_conv_2d", "fully_connected")


def as_it_is(value, *others):
    return value


def quantized(real):
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    return np.floor(fraction * 2**31 + 0.5).astype(np.int64), -exponent.astype(np.int64)


def rounded_shift(values, count):
    return np.sign(values) * (np.abs(values) + (1 << count >> 1) >> count)


def scaled(values, multiplier, bug):
    m, n = bug.get("multiplier", lambda m, n: (m, n))(*multiplier)
    high = (values << np.maximum(-n, 0)) * m + 2**30 >> 31
    return bug.get("shift", rounded_shift)(high, np.maximum(n, 0))


class Chip:
    def __init__(self, content):
        self.model = schema.ModelT.InitFromPackedBuf(content)
        self.graph = self.model.subgraphs[0]
        codes = [max(c.builtinCode, c.deprecatedBuiltinCode) for c in self.model.operatorCodes]
        self.layers = [(OPERATORS[codes[op.opcodeIndex]], op) for op in self.graph.operators]
        self.layers = [layer for layer in self.layers if layer[0] != "softmax"]
        self.names = [f"{index:03}_{kind}" for index, (kind, _) in enumerate(self.layers)]

    def run(self, x, bugs=None):
        """Return each layer's output for one input. `bugs` has a bug for some layers' indices."""
        self.known, self.outputs, self.sums = {self.graph.inputs[0]: x.astype(np.int64)}, [], {}
        for index, (kind, op) in enumerate(self.layers):
            bug, result = (bugs or {}).get(index, {}), op.outputs[0]
            y = getattr(self, "weighted" if kind in WEIGHTED else kind)(kind, op, bug)
            y = bug.get("output", as_it_is)(y.astype(np.int8).reshape(-1), self)
            self.outputs.append(y.astype(np.int8).reshape(self.graph.tensors[result].shape))
            self.known[result] = self.outputs[-1].astype(np.int64)
        return self.outputs

    def scale(self, tensor):
        return np.float64(self.graph.tensors[tensor].quantization.scale)

    def offset(self, tensor):
        return int(self.graph.tensors[tensor].quantization.zeroPoint[0])

    def constant(self, tensor, dtype):
        stored = self.graph.tensors[tensor]
        data = np.frombuffer(bytes(self.model.buffers[stored.buffer].data), dtype)
        return data.reshape(stored.shape).astype(np.int64)

    def clamped(self, steps, op, bug):
        offset, activation = self.offset(op.outputs[0]), op.builtinOptions.fusedActivationFunction
        low, high = offset if activation else -128, 127
        if activation == schema.ActivationFunctionType.RELU6:
            high = min(127, offset + round(6 / self.scale(op.outputs[0])[0]))
        limits = bug.get("limits", lambda low, high: (low, high))(low, high)
        return np.clip(steps + bug.get("offset", as_it_is)(offset), *limits)

    def weighted(self, kind, op, bug):
        source, weights = op.inputs[0], self.constant(op.inputs[1], np.int8)
        x = bug.get("input", as_it_is)(self.known[source] - self.offset(source))
        if kind == "fully_connected":
            sums = x.reshape(-1, weights.shape[1]) @ weights.T
        else:
            sums = self.convolved(kind, op, x, weights, bug)
        self.sums[len(self.outputs)] = sums
        bias = self.constant(op.inputs[2], np.int32) if op.inputs[2] >= 0 else 0
        real = self.scale(source) * self.scale(op.inputs[1]) / self.scale(op.outputs[0])
        steps = scaled(sums + bug.get("bias", as_it_is)(bias), quantized(real), bug)
        return self.clamped(steps, op, bug)

    def convolved(self, kind, op, x, weights, bug):
        """A kernel that works in tiles sees only the inputs that lie under its own tile."""
        _, height, width, filters = self.graph.tensors[op.outputs[0]].shape
        options, sums = op.builtinOptions, np.zeros((height, width, filters))
        fill = bug.get("padding", as_it_is)(self.offset(op.inputs[0])) - self.offset(op.inputs[0])

        def read(axis, outputs, stride, tap, tile):
            total = max(0, (outputs - 1) * stride + weights.shape[axis] - x.shape[axis])
            places = np.arange(outputs) * stride + tap - total // 2
            seen = (places >= 0) & (places < x.shape[axis])
            own = np.minimum(places // stride, outputs - 1) // tile == np.arange(outputs) // tile
            return places.clip(0, x.shape[axis] - 1), seen & own

        tile = bug.get("tile", (height, width))
        for i, j in np.ndindex(weights.shape[1:3]):
            rows, in_rows = read(1, height, options.strideH, i, tile[0])
            columns, in_columns = read(2, width, options.strideW, j, tile[1])
            seen = np.outer(in_rows, in_columns)[..., None]
            pixels = np.where(seen, x[0][rows][:, columns], fill).astype(np.float64)
            if kind == "conv_2d":
                sums += pixels @ weights[:, i, j].T
            else:
                sums += pixels.repeat(filters // x.shape[3], axis=2) * weights[0, i, j]
        return sums.astype(np.int64)

    def add(self, kind, op, bug):
        common = 2 * max(self.scale(tensor)[0] for tensor in op.inputs)
        total = sum(
            scaled(self.known[t] - self.offset(t) << 20, quantized(self.scale(t) / common), bug)
            for t in op.inputs
        )
        last = quantized(common / (2**20 * self.scale(op.outputs[0])))
        return self.clamped(scaled(total, last, bug), op, bug)

    def average_pool_2d(self, kind, op, bug):
        x, options = self.known[op.inputs[0]], op.builtinOptions
        _, height, width, channels = self.graph.tensors[op.outputs[0]].shape
        window = options.filterHeight, options.filterWidth
        x = x[0, : height * window[0], : width * window[1]]
        sums = x.reshape(height, window[0], width, window[1], channels).sum(axis=(1, 3))
        return np.sign(sums) * ((np.abs(sums) + math.prod(window) // 2) // math.prod(window))

    def reshape(self, kind, op, bug):
        return self.known[op.inputs[0]]


def _without_last_channels(x):
    return x * (np.arange(x.shape[-1]) < x.shape[-1] * 2 // 3)


def _stale(values):
    def output(y, chip):
        stretch = slice(y.size // 64, y.size // 64 + max(24, y.size // 16))
        y[stretch] = values(chip, stretch)
        return y

    return {"output": output}


# Each bug by its kind of cause, and a few words that its text must have.
BUGS = {
    ("multiplier", "cut to its top 8"): {"multiplier": lambda m, n: (m >> 24 << 24, n)},
    ("multiplier", "too large by 1"): {"multiplier": lambda m, n: (m, n + 1)},
    ("clamp", "at 20"): {"limits": lambda low, high: (low, 20)},
    ("clamp", "at 0"): {"limits": lambda low, high: (0, high)},
    ("stuck-bit", "bit 3 of the result is stuck at 1"): {"output": lambda y, chip: y | 8},
    ("stuck-bit", "at 0, in value 1 of every 4"): {
        "output": lambda y, chip: np.where(np.arange(y.size) % 4 == 1, y & ~2, y)
    },
    ("displaced", "too late"): {"output": lambda y, chip: np.pad(y[:-3], (3, 0))},
    ("displaced", "too early"): {"output": lambda y, chip: np.roll(y, -1)},
    ("stale", "a fill with 0x00"): _stale(lambda chip, stretch: 0),
    ("stale", "left from 001_conv_2d"): _stale(
        lambda chip, stretch: chip.outputs[-1].reshape(-1)[stretch]
    ),
    ("input-channels", "left out"): {"input": _without_last_channels},
    ("seam", "row"): {"tile": (4, 1000)},
    ("seam", "column"): {"tile": (3, 2)},
    ("bias", "left out"): {"bias": lambda bias: 0 * bias},
    ("padding", "holds 0"): {"padding": lambda offset: 0},
    ("truncation", "round"): {"shift": lambda high, count: high >> count},
    ("output-offset", "offset is"): {"offset": lambda offset: offset + 7},
}


def in_arena(outputs):
    """Return the outputs as they lie after a run in which layers take turns with three buffers."""
    arena = np.zeros((3, max(y.size for y in outputs)), np.int8)
    for index, y in enumerate(outputs):
        arena[index % 3, : y.size] = y.reshape(-1)
    return [arena[index % 3, : y.size].reshape(y.shape) for index, y in enumerate(outputs)]


def _padded(y, multiple):
    return np.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, -y.shape[-1] % multiple)], constant_values=85)


def _bricks(y):
    if y.ndim < 4:
        return y
    _, height, width, _ = y.shape
    return _padded(y, 16).reshape(height, width, -1, 16).transpose(0, 2, 1, 3)


def _nchw(y):
    return y.transpose(0, 3, 1, 2) if y.ndim == 4 else y


def _raw(y):
    return np.ascontiguousarray(y).tobytes()


def _rows(y, spell, width=16, label=lambda start: ""):
    words = [spell(value) for value in np.ravel(y).tolist()]
    lines = (label(i) + " ".join(words[i : i + width]) for i in range(0, len(words), width))
    return "\n".join([*lines, ""]).encode()


def _gdb(y):
    label = lambda start: f"{0x20000000 + start:#x} <arena+{start}>:\t"  # noqa: E731
    return _rows(y, lambda value: f"0x{value & 255:02x}", 8, label)


def _openocd(y):
    words = np.frombuffer(_raw(y) + bytes(-y.size % 4), "<u4")
    return _rows(words, "{:08x}".format, 8, lambda start: f"{0x20000000 + 4 * start:#010x}: ")


def _xxd(y):
    data, lines = _raw(y), []
    for start in range(0, len(data), 16):
        row = data[start : start + 16]
        text = "".join(chr(c) if 32 <= c < 127 else "." for c in row)
        lines.append(f"{start:08x}: {row.hex(' ', -2):39}  {text}\n")
    return "".join(lines).encode()


# Each form with its `--dumps`, its suffix, and its bytes from the codes and their real values.
FORMS = {
    "raw": (None, ".bin", lambda y, real: _raw(y)),
    "nchw": ("nchw", ".bin", lambda y, real: _raw(_nchw(y))),
    "bricks": ("nhcwb16", ".bin", lambda y, real: _raw(_bricks(y))),
    "channels": ("channels=16", ".bin", lambda y, real: _raw(_padded(y, 16))),
    "bytes": ("bytes=64", ".bin", lambda y, real: _raw(_padded(y.reshape(-1), 64))),
    "unsigned": ("unsigned", ".txt", lambda y, real: _rows(y.view(np.uint8), str)),
    "moved up": ("nchw,unsigned", ".bin", lambda y, real: _raw(_nchw(y).view(np.uint8) ^ 128)),
    "first": ("first", ".txt", lambda y, real: _rows(y.reshape(-1)[:600], str)),
    "real": (None, ".raw", lambda y, real: _raw(real)),
    "real text": ("nchw", ".txt", lambda y, real: _rows(_nchw(real), "{:f}".format, 1)),
    "real hex": (None, ".hex", lambda y, real: _rows(real.view("u4"), "{:08x}".format, 1)),
    "int32": (None, ".dat", lambda y, real: _raw(y.astype(np.int32))),
    "log": (None, "log", lambda y, real: _rows(y, str)),
    "gdb": (None, "log", lambda y, real: _gdb(y)),
    "openocd": (None, ".txt", lambda y, real: _openocd(y)),
    "xxd": (None, ".txt", lambda y, real: _xxd(y)),
}


def dump(chip, outputs, form, folder):
    """Write every layer in this form, and return what `--expect` takes."""
    _, suffix, written = FORMS[form]
    Path(folder).mkdir()
    log = [b"Booting at 160 MHz\n"]
    for index, (y, (kind, op)) in enumerate(zip(outputs, chip.layers, strict=True)):
        steps = y.astype(np.float32) - chip.offset(op.outputs[0])
        data = written(y, steps * np.float32(chip.scale(op.outputs[0])[0]))
        if suffix == "log":
            log += [f"=== Layer {index}: {kind.upper()} ===\n".encode(), data, b"took 12 us\n"]
        else:
            Path(folder, chip.names[index] + suffix).write_bytes(data)
    if suffix == "log":
        Path(folder, "uart.log").write_bytes(b"".join(log))
    return f"{folder}/uart.log" if suffix == "log" else folder
