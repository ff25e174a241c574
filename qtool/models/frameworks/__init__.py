"""The only code that imports transformers or PyTorch. Import its modules inside `session`."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.util import find_spec

from qtool.errors import InputError

PACKAGES = ("torch", "transformers", "accelerate", "compressed_tensors")  # of the extra


@contextmanager
def session(command: str, *more: str) -> Iterator[None]:
    """Keep transformers from downloading anything, and hide its logs and progress bars."""
    if missing := [name for name in (*PACKAGES, *more) if not find_spec(name)]:
        names = " ".join(name.replace("_", "-") for name in missing)
        raise InputError(
            f"qtool {command} needs qtool's extra 'transformers': install qtool again with "
            f"[transformers] after its path, or run pip install {names}"
        )
    with ExitStack() as stack:
        hub = import_module("huggingface_hub.constants")
        stack.callback(vars(hub).update, HF_HUB_OFFLINE=hub.HF_HUB_OFFLINE)
        vars(hub).update(HF_HUB_OFFLINE=True)
        os.environ["USE_HUB_KERNELS"] = "NO"  # they are code from the hub, even if it is cached
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield
