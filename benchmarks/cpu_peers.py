"""ONNX Runtime, PyTorch and NumPy at their best: threaded, warm, into preallocated outputs.

Arrays are two-dimensional and have ml_dtypes' types, except that int4 is packed into uint8.
"""

import ml_dtypes
import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

from benchmarks.threads import in_threads
from qtool.run.workers import usable_cpus

THREADS = usable_cpus()
torch.set_num_threads(THREADS)


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def onnx_type(name):
    return helper.np_dtype_to_tensor_dtype(numpy_type(name))


def onnx_runtime(op, x, source, constants, out, target, shapes, **attributes):
    """A function that runs one operator from `x` into `out`. `shapes` are those of the two."""
    names = [f"c{i}" for i in range(len(constants))]
    ends = [("x", onnx_type(source), shapes[0]), ("y", onnx_type(target), shapes[1])]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], **attributes)],
        op,
        *([helper.make_tensor_value_info(*end)] for end in ends),
        [numpy_helper.from_array(np.asarray(c), n) for c, n in zip(constants, names, strict=True)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # once a run is over
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, *ends[0][1:], x.ctypes.data)
    binding.bind_output("y", "cpu", 0, *ends[1][1:], out.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


class NumPy:
    """Runs a formula of several passes over blocks of rows that stay in cache."""

    xp = np
    block_rows = 8

    def wrap(self, array):
        return array

    def copy(self, out, source):
        np.copyto(out, source, casting="unsafe")

    def in_blocks(self, formula, scratch_type, *arrays):
        """A function that calls `formula(scratch, *blocks)`. Arrays may have a single row."""
        rows = len(arrays[0])
        shape = (self.block_rows, *max((a.shape[1:] for a in arrays), key=np.prod))
        arrays = [self.wrap(array) for array in arrays]

        def run(part):
            scratch = self.wrap(np.empty(shape, scratch_type))
            for top in range(part.start, part.stop, self.block_rows):
                block = slice(top, min(top + self.block_rows, part.stop))
                blocks = (a[block] if len(a) > 1 else a for a in arrays)
                formula(scratch[: block.stop - top], *blocks)

        return lambda: self.share(run, rows)

    def share(self, run, rows):
        in_threads(run, rows, THREADS)

    def cast(self, x, out):
        x, out = self.wrap(x), self.wrap(out)
        return lambda: self.share(lambda part: self.copy(out[part], x[part]), len(x))

    def quantize(self, x, scale, offset, out, target):
        """Arrays are [row, block, value]."""
        xp, is_float = self.xp, "float" in target
        limits = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(numpy_type(target))

        def formula(t, x, scale, out):
            if x.dtype != t.dtype:
                self.copy(t, x)
            xp.divide(x if x.dtype == t.dtype else t, scale, out=t)
            if not is_float:
                xp.round(t, out=t)
            if offset:
                t += offset
            xp.clip(t, float(limits.min), float(limits.max), out=t)
            if target == "int4":
                codes = xp.asarray(t, dtype=xp.int8).view(xp.int16)
                t = codes & 15 | codes >> 4 & 0xF0
            self.copy(out, t)

        return self.in_blocks(formula, np.float32, x, scale, out)

    def dequantize(self, q, source, scale, offset, out):
        xp = self.xp

        def formula(t, q, scale, out):
            if source == "int4":
                pairs = xp.asarray(q, dtype=xp.int16)
                q = (pairs << 4 & 0xF0 | pairs << 8).view(xp.int8) >> 4
            t = out if out.dtype == t.dtype else t
            self.copy(t, q)
            if offset:
                t -= offset
            t *= scale
            if t is not out:
                self.copy(out, t)

        return self.in_blocks(formula, np.float32, q, scale, out)

    def stage(self, family, accumulators, bias, multiplier, shift, offset, out):
        """ONNX Runtime's float stage, TFLite's single rounding, or the integer stage."""
        xp = self.xp

        def formula(t, a, bias, multiplier, out):
            xp.add(a, bias, out=t)
            if family == "integer":
                t += offset
            t *= multiplier
            if family == "float":
                xp.round(t, out=t)
                t += offset
            elif family == "fixed-point":
                t += (2 * offset + 1) << (30 + shift)
                t >>= 31 + shift
            else:
                t >>= shift
            xp.clip(t, 0, 255, out=t)
            self.copy(out, t)

        scratch = {"float": np.float32, "fixed-point": np.int64, "integer": np.int32}[family]
        multiplier = multiplier.astype(scratch)[None]
        return self.in_blocks(formula, scratch, accumulators, bias[None], multiplier, out)


class PyTorch(NumPy):
    """The same formulas, each pass on PyTorch's own threads."""

    xp = torch
    block_rows = 16 * THREADS

    def wrap(self, array):
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(
            getattr(torch, array.dtype.name)
        )

    def copy(self, out, source):
        out.copy_(source)

    def share(self, run, rows):
        run(slice(0, rows))
