"""Keeps PyTorch's tensors in a file between two tries of a run. Loading one runs no code."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import torch


def save(tensors: Any, file: IO[bytes]) -> None:
    torch.save(tensors, file)


def load(path: Path, device: Any = "cpu") -> Any:
    """Return the saved value. What was on an accelerator goes to `device`."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return torch.load(path, map_location=place, weights_only=True)
