"""Each option and warning does its work in every setting, not only in the usual one."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import qtool

F = np.float32


@pytest.mark.parametrize("dtype, top", [("int8", 127), ("int4", 7), ("fp8", 448)])
def test_the_default_percentile_serves_every_type(dtype, top):
    x = np.arange(1, 20001, dtype=F)
    assert qtool.quantize(x, dtype=dtype, calibrate="percentile").scale == F(19998) / F(top)


def test_arms_symmetric_types_take_no_offset():
    with pytest.raises(qtool.InputError, match="--offset must be 0"):
        qtool.quantize(F([1]), dtype="qsymm8", scale=1, offset=3)


def test_min_sqnr_judges_a_fake_result_too():
    with pytest.raises(qtool.CheckError):
        qtool.quantize(F([1, 0.3]), dtype="int4", fake=True, min_sqnr=80)


@pytest.mark.parametrize("options", [{"dtype": "int2", "calibrate": "mse"}, {"dtype": "mxfp4"}])
def test_clamping_on_purpose_is_no_warning(options, rng):
    with warnings.catch_warnings(action="error"):
        q = qtool.quantize(rng.uniform(-7.9, 7.9, 1024).astype(F) ** 3, **options)
    assert q.saturated > 11


def test_overflow_to_infinity_is_a_warning():
    with pytest.warns(RuntimeWarning, match="1 values are too large for float16"):
        qtool.dequantize(np.int8([1, 100]), scale=1000, dtype="float16")
    with pytest.warns(RuntimeWarning, match="1 values are too large for float16"):
        qtool.quantize(np.float16([1, 65000]), scale=40000, fake=True)


def test_cast_tells_of_nan():
    with pytest.warns(RuntimeWarning, match="1 NaN became 0"):
        qtool.cast(F([1, np.nan]), "int8")
    with pytest.raises(qtool.InputError, match=r"nan at \[1\] does not fit int8"):
        qtool.cast(F([1, np.nan, 300]), "int8", overflow="error")
    with pytest.raises(qtool.InputError, match="does not fit"):
        qtool.cast(F([np.nan]), "int8", overflow="error")


@pytest.mark.parametrize(
    "rounding, codes", [(None, [0, 1, -2]), ("half-even", [0, 2, -2]), ("half-away", [1, 2, -3])]
)
def test_cast_rounds_as_told(rounding, codes):
    assert qtool.cast(F([0.5, 1.5, -2.5]), "int16", rounding=rounding).data.tolist() == codes


def test_a_rule_inherits_the_flags_of_the_run(run, report):
    np.savez("m.npz", w=F([np.nan, 0.3, 1]))
    Path("r.toml").write_text('[[rule]]\ntensor = "w"\ndtype = "int4"\n')
    [tensor] = report("quantize m.npz --recipe r.toml --nan zero --fake --no-stats")["tensors"]
    assert (tensor["nans"], tensor["to"], "sqnr_db" in tensor) == (1, "float32", False)
    run("quantize m.npz --recipe r.toml --nan zero --min-sqnr 80", status=1)


@pytest.mark.parametrize("output", ["-o q.bin", "--bare"])
def test_chosen_scales_are_never_dropped(output, run):
    np.save("x.npy", np.ones((2, 16), F))
    run("quantize x.npy", output)
    assert "without the 2 scales" in run("quantize x.npy --axis 0", output, status=2).stderr
