"""The rarer operators and types against the live runtimes, wherever a runtime has them."""

import platform
import sys

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.formats.tflite_model import parse

if (sys.platform, platform.machine()) != ("linux", "x86_64"):
    pytest.skip("the rules are those of the runtimes' builds for x86-64", allow_module_level=True)

from operator_cases import KINDS, case
from tflite_models import LIVE, Live


def live_outputs(content, inputs, runtime):
    """What the runtime gives, or None if it lacks the layer."""
    node = parse(content, "").nodes[-1]
    if node.operator == "depthwise_conv_2d" and len(node.inputs) < 3 and runtime in LIVE[2:]:
        return None  # the optimised kernel crashes without a bias
    if node.operator == "space_to_batch_nd" and runtime == "tflite":
        return None  # it pads with whatever its arena held
    try:
        return Live(content, runtime)(*inputs)
    except (RuntimeError, ValueError):
        return None


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer(kind, tmp_path):
    path, compared = tmp_path / "model.tflite", 0
    for seed in range(2):
        content, inputs = case(kind, seed)
        path.write_bytes(content)
        for runtime in LIVE:
            if (wanted := live_outputs(content, inputs, runtime)) is None:
                continue
            try:
                traced = qtool.trace(path, *inputs, match=runtime, threads=1)
            except qtool.InputError as error:
                assert runtime in LIVE[2:] and "does not copy" in str(error)
                continue
            for got, want in zip(traced.values(), wanted, strict=True):
                assert_same(got.data, want.reshape(got.shape))
            compared += 1
    assert compared


@pytest.mark.parametrize("operator", ["conv_2d", "depthwise_conv_2d", "fully_connected"])
def test_uint8_weights_on_each_device(operator, device, tmp_path):
    content, inputs = case(f"{operator}-weighted-uint8", 0)
    (tmp_path / "model.tflite").write_bytes(content)
    [got] = qtool.trace(
        tmp_path / "model.tflite", *inputs, match="litert-ref", device=device
    ).values()
    assert_same(got, *Live(content, "litert-ref")(*inputs))


@pytest.mark.parametrize("runtime", LIVE[:2])
@pytest.mark.parametrize("kind", ["svdf-svdf-int8", "unidirectional_sequence_lstm-lstm-int8"])
def test_state_goes_from_one_input_to_the_next(kind, runtime, rng, tmp_path):
    content, [first] = case(kind, 3)
    (tmp_path / "model.tflite").write_bytes(content)
    inputs, live = rng.integers(-128, 128, (6, *first.shape), np.int8), Live(content, runtime)
    traced = qtool.trace(tmp_path / "model.tflite", inputs, match=runtime, keep="state")
    output, *states = traced.values()
    assert_same(output, np.reshape([live(x) for x in inputs], output.shape))
    variables = [value for value in parse(content, "").values if value.is_variable]
    assert len(states) == len(variables)
    for state in states:
        [index] = [value.index for value in variables if value.type_name == state.dtype]
        assert_same(state.data.reshape(6, -1)[-1], live.tensor(index).ravel())
