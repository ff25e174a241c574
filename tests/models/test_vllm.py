"""vLLM's own code builds each model and loads it, on a pretended GPU: see vllm_probe.py."""

import ast
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from qtool.models.names import FUSED
from qtool.models.schemes import SCHEMES

pytestmark = pytest.mark.consumers

FAMILIES = ["Mixtral", "Qwen2Moe", "DeepseekV3", "Llama4", "GptOss", "GraniteMoe", "Gemma3", "Phi3"]
# Options without a scheme, and whether vLLM loads them in a dense model and in one with experts.
# None is refused, as transformers does not load it either.
OTHERS = {
    "--dtype int8": (True, True),
    "--dtype uint4": (True, True),
    "--dtype mxfp8": (True, True),
    "--dtype fp8": (True, False),
    "--dtype fp8 --block-size 32": (False, None),
    "--dtype int4 --block-size 16": (False, False),
}
# The kernels whose source was read, as checkpoints.md says. Read any new one that vLLM picks.
TAKE_NEGATIVE_SCALES = {"MarlinLinearKernel", "MacheteLinearKernel", "MarlinExperts", "unquantized"}
RECIPE = """
[[rule]]
tensor = "*.0.self_attn.o_proj.*"
skip = true
[[rule]]
tensor = "*.1.self_attn.*"
dtype = "mxfp8"
[[rule]]
tensor = "lm_head.weight"
dtype = "int8"
"""


@pytest.fixture
def vllm():
    """The folder that `make .vllm/installed` fills."""
    folder = Path(os.environ.get("QTOOL_TEST_VLLM", ROOT / ".vllm"))
    if not (folder / "vllm").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"vLLM is not in {folder}")
    return folder


def probe(vllm, capability, folders):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(vllm), str(vllm / "needs")]),
        "VLLM_CACHE_ROOT": os.path.abspath("cache"),
        "HF_HUB_OFFLINE": "1",
    }
    script = Path(__file__).with_name("vllm_probe.py")
    command = [sys.executable, script, str(capability), "result.json", *folders]
    subprocess.run(command, env=environment, check=True)
    return dict(zip(folders, json.loads(Path("result.json").read_text()), strict=True))


@pytest.mark.parametrize("capability", [80, 90])
def test_vllm_finds_a_kernel_and_every_tensor(capability, vllm, report, monkeypatch):
    import family_trials
    import tiny_models

    cases = {}

    def convert(family, flags, loads=True):
        if not os.path.exists(family):
            tiny_models.save(f"{family}ForCausalLM", family)
        folder = f"{family}-{len(cases)}"
        done = report("quantize", family, "-o", folder, "--layout compressed-tensors", flags)
        assert any("vLLM" in warning for warning in done["warnings"]) != loads, (family, flags)
        cases[folder] = family, flags, loads

    Path("recipe.toml").write_text(RECIPE)
    for index, family in enumerate(["Llama", "Qwen3Moe"]):
        seen = family_trials.observed(tiny_models.save(f"{family}ForCausalLM", family))
        for name, scheme in SCHEMES.items():
            if name != "W4AFP8":
                convert(
                    family, f"--scheme {name}" + (f" --activations {seen}" if scheme.fixed else "")
                )
        if capability == 90:  # the pretended sm80 has no attention that takes float8
            convert(family, f"--scheme FP8 --kv-cache fp8 --activations {seen}")
        for flags, loads in OTHERS.items():
            if loads[index] is not None:
                convert(family, flags, loads[index])
    if capability == 90:  # no other GPU has kernels for W4AFP8
        convert("Llama", "--scheme W4AFP8")
        convert("Qwen3Moe", "--scheme W4AFP8", loads=False)
        with monkeypatch.context() as patch:
            wider = {key: 2 * n if n in (128, 256) else n for key, n in tiny_models.SIZES.items()}
            patch.setattr(tiny_models, "SIZES", wider)
            tiny_models.save("Qwen3MoeForCausalLM", "wide")
        convert("wide", "--scheme W4AFP8")
    for family in FAMILIES:
        convert(family, "--scheme W4A16")
        convert(family, "--scheme FP8_BLOCK")
    convert("Qwen3Moe", "--scheme W4A16 --recipe recipe.toml")
    for family, name in itertools.product(["Llama", "Qwen3Moe"], ["W4A16", "W8A16"]):
        convert(family, f"--scheme {name} --signed-scales")

    for folder, result in probe(vllm, capability, list(cases)).items():
        family, flags, loads = case = cases[folder]
        assert ("error" not in result) == loads, (case, result)
        if loads:
            assert not result["missing"], case
            kernels = {name: kernel for name, kernel in result["kernels"].items() if "attn" in name}
            plain = [name for name, kernel in kernels.items() if kernel == "unquantized"]
            assert kernels and plain == ["model.layers.0.self_attn.o_proj"] * ("recipe" in flags)
        if "--signed-scales" in flags:
            assert {*result["kernels"].values()} <= TAKE_NEGATIVE_SCALES, case


def test_the_sets_that_vllm_fuses_are_known(vllm):
    sets = set()
    for path in (vllm / "vllm").glob("model*/**/*.py"):
        text = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(text if "packed_modules_mapping" in text else "")):
            if isinstance(node, ast.Assign) and "packed_modules" in ast.unparse(node.targets[0]):
                for members in getattr(node.value, "values", [node.value]):
                    names = [getattr(name, "value", None) for name in getattr(members, "elts", ())]
                    if len(names) > 1 and all(isinstance(name, str) for name in names):
                        sets.add(frozenset(name.rpartition(".")[2] for name in names))
    # Convolutions are never converted, and padding is in no file.
    sets = {names - {"_input_mix_padding"} for names in sets if "q_conv1d" not in names}
    assert len(sets) > 10
    for names in sets:
        assert any(names <= {*known} for known in FUSED), names
