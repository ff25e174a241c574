"""Says which of qtool's extras a missing package belongs to."""

from __future__ import annotations

from importlib.util import find_spec

from qtool.errors import InputError


def require_extra(work: str, extra: str, module: str) -> None:
    """Refuse `work` unless the module can be imported. Its package has the same name."""
    if not find_spec(module):
        raise InputError(
            f"{work} needs qtool's extra '{extra}': install qtool again with [{extra}] after its "
            f"path, or run pip install {module.replace('_', '-')}"
        )
