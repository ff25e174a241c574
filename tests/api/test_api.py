import ml_dtypes
import numpy as np
import pytest
from conftest import assert_same

import qtool

X = np.linspace(-3, 5, 24, dtype=np.float32).reshape(4, 6)


def test_a_tensor_carries_its_parameters():
    q = qtool.quantize(X, scale=0.5, offset=6)
    assert (q.dtype, q.shape, q.scale, q.offset, q.axis) == ("uint8", (4, 6), 0.5, 6, None)
    assert_same(q.data, (np.rint(X * 2) + 6).astype(np.uint8))
    assert_same(qtool.dequantize(q), np.rint(X * 2) / 2 + 0)
    assert repr(q) == "<qtool.Tensor uint8 [4, 6], scales per tensor>"


@pytest.mark.parametrize(
    "x", [np.asfortranarray(X), X.astype(">f4"), X.repeat(2, 1)[:, ::2], X.tolist()]
)
def test_any_layout_gives_the_same(x):
    assert_same(qtool.quantize(x, axis=0), qtool.quantize(X, axis=0))


def test_types_that_numpy_lacks():
    narrow = X.astype(ml_dtypes.bfloat16)
    q = qtool.cast(X, "bf16")
    assert_same(q.data, narrow.view(np.uint16))
    assert_same(q, narrow.astype(np.float32))
    assert_same(qtool.quantize(q.data, input_dtype="bfloat16"), qtool.quantize(narrow))


def test_out_is_filled_or_refused():
    out = np.zeros(X.shape, np.uint8)
    assert np.shares_memory(qtool.quantize(X, out=out).data, out)
    assert_same(out, qtool.quantize(X))
    for bad in (out.T, out.view(np.int8), out[:2], np.broadcast_to(out, out.shape)):
        with pytest.raises(qtool.InputError, match="out must be"):
            qtool.quantize(X, out=bad)
    with pytest.raises(qtool.InputError, match="overlaps"):
        qtool.cast(out, "uint8", out=out)


@pytest.mark.parametrize("path", ["t.npz", "t.h5", "t.safetensors"])
def test_save_and_load(path, folder):
    tensors = {"q": qtool.quantize(X, dtype="uint4", block_size=4), "plain": X}
    qtool.save(folder / path, tensors)
    loaded = qtool.load_all(path)
    assert_same(loaded["plain"], X)
    assert_same(qtool.dequantize(qtool.load(f"{path}:q")), qtool.dequantize(tensors["q"]))
    assert (loaded["q"].block_size, loaded["q"].block_axis) == (4, 1)
    with pytest.raises(qtool.InputError, match="load_all"):
        qtool.load(path)


def test_a_bad_scale_among_very_many_is_found():
    scale = np.ones((300, 300), np.float32)
    scale[200, 7] = 0
    with pytest.raises(qtool.InputError, match=r"\[200, 7\] is 0"):
        qtool.quantize(np.ones((300, 600)), scale=scale, block_size=2)


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda: qtool.load("missing.npy"), qtool.InputError),
        (lambda: qtool.quantize(np.ones(2, complex)), qtool.InputError),
        (lambda: qtool.quantize(X, scale="big"), qtool.InputError),
        (lambda: qtool.quantize(X, dtype="int4", min_sqnr=90), qtool.CheckError),
        (lambda: qtool.quantize(X, device="cl:99"), qtool.DeviceError),
    ],
)
def test_errors_derive_from_one(call, error, folder):
    with pytest.raises(error) as caught:
        call()
    assert isinstance(caught.value, qtool.Error)
