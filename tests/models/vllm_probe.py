"""Builds vLLM's own model for each folder, on a pretended GPU, and has it load the tensors.

vLLM chooses each layer's scheme and kernel, makes its parameters, and copies the tensors into them
with its own loaders. No kernel runs. Usage: vllm_probe.py CAPABILITY RESULT.json FOLDER...
"""

import importlib.abc
import importlib.machinery
import json
import re
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

# What vLLM imports for serving and for running kernels, and does not use here.
ABSENT = ["llguidance", "xgrammar", "uvloop", "mistral_common", "oss_harmony", "openai_harmony"]
# Parameters that no checkpoint fills: for a quantized cache or fp4 activations, and placeholders.
UNSTORED = re.compile(r".*\.([qkv]_(scale|zero_point)|prob_scale|w_zp|w\d+_input_global_scale)")


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT or name in (
            "vllm._C_stable_libtorch",
            "vllm.vllm_flash_attn",
        ):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def pretend(capability):
    sys.meta_path.insert(0, Absent())
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Gpu(NonNvmlCudaPlatform):
        get_device_capability = classmethod(
            lambda cls, device_id=0: DeviceCapability(*divmod(capability, 10))
        )
        get_device_name = classmethod(lambda cls, device_id=0: "pretended")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        num_compute_units = classmethod(lambda cls, device_id=0: 108)
        import_kernels = classmethod(lambda cls: None)

    vllm.platforms._current_platform = Gpu()
    # The compiled library would answer these, by the GPU's compute capability.
    for question, least in {
        "cutlass_scaled_mm_supports_fp8": 89,
        "cutlass_scaled_mm_supports_block_fp8": 90,
        "cutlass_group_gemm_supported": 90,
        "cutlass_scaled_mm_supports_fp4": 100,
    }.items():
        setattr(torch.ops._C, question, lambda found, least=least: found >= least)
    for kernel in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, kernel, None)
    torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})
    torch.cuda.get_device_capability = lambda device=None: divmod(capability, 10)
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def load(folder):
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_inspection import collect_layer_backends
    from vllm.utils.torch_utils import set_default_torch_dtype

    model_config = ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=model_config)
    alone = mock.MagicMock(
        world_size=1, rank_in_group=0, rank=0, is_first_rank=True, is_last_rank=True
    )
    for group in ("_WORLD", "_TP", "_PP", "_DP", "_EP", "_PCP", "_DCP"):
        setattr(parallel_state, group, alone)
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        model = initialize_model(config)
        tensors = load_file(Path(folder, "model.safetensors"))
        loaded = model.load_weights(tensors.items())
    filled = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if name in loaded}
    missing = [name for name, p in model.named_parameters() if id(p) not in filled]
    layers = [layer for layer in collect_layer_backends(model) if layer.kind != "attention"]
    return {
        "missing": [name for name in missing if not UNSTORED.fullmatch(name)],
        "kernels": {name: layer.backend for layer in layers for name in layer.modules},
    }


def attempt(folder):
    try:
        return load(folder)
    except Exception as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"error": f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}"}


if __name__ == "__main__":
    capability, result, *folders = sys.argv[1:]
    pretend(int(capability))
    Path(result).write_text(json.dumps([attempt(folder) for folder in folders]))
