"""What a command needs in order to run a model: its files, its text, and ways to report."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
)
from dataclasses import dataclass, field
from typing import Any, TextIO

from qtool.errors import InputError
from qtool.formats.base import Input
from qtool.models import frameworks
from qtool.models.calibration.text import Text
from qtool.run.files import Files
from qtool.types.table import BFLOAT16

Advance = Callable[[int], None]


@dataclass(eq=False)
class ModelRun:
    """Nothing is loaded until its `session` is entered."""

    files: Files
    source: Input
    model: str | None  # the checkpoint that a GGUF was made from
    text: Text
    announce: Callable[[dict[str, Any]], None]  # it gets the forecast before the work begins
    progress: Callable[[str, int], AbstractContextManager[Advance]]
    was_used: bool = False
    # The framework's session silences both of these.
    _stdout: TextIO = field(default_factory=lambda: sys.stdout)
    _stderr: TextIO = field(default_factory=lambda: sys.stderr)

    @property
    def path(self) -> str:
        """The folder or the GGUF file that transformers loads."""
        return self.model or self.source.label

    @property
    def dtype(self) -> str:
        """The type in which to load it. A GGUF states none, so its tensors tell."""
        if self.model or self.source.suffix != ".gguf":
            return "auto"
        types = {entry.values.dtype for entry in self.source.entries.values()}
        return "bfloat16" if BFLOAT16 in types else "float32"

    @property
    def follows(self) -> bool:
        """Whether this process only helps another under torchrun, and writes no output."""
        under_torchrun = self.was_used and "TORCHELASTIC_RUN_ID" in os.environ
        return under_torchrun and os.environ.get("RANK") != "0"

    @contextmanager
    def session(self, command: str) -> Iterator[None]:
        """Check that the model can be run, and enter the framework's session."""
        source, self.was_used = self.source, True
        is_gguf = source.suffix == ".gguf" and os.path.isfile(source.label)
        if not (is_gguf or os.path.isdir(source.label)):
            raise InputError(
                f"{source.label} is no model that can be run: give a checkpoint folder or a GGUF"
            )
        if self.model and not (is_gguf and os.path.isdir(self.model)):
            raise InputError("--model goes with a GGUF, and names the folder that it was made from")
        if source.vendor or any(entry.quantized for entry in source.entries.values()):
            raise InputError(
                f"{source.label} is quantized: run its original, or the result of qtool dequantize"
            )
        more = ["gguf"] if is_gguf and not self.model else []
        with frameworks.session(command, "greenlet", *more):
            yield

    def tell(self, forecast: dict[str, Any]) -> None:
        if not self.follows:
            with redirect_stdout(self._stdout), redirect_stderr(self._stderr):
                self.announce(forecast)

    @contextmanager
    def counting(self, target: str, total: int) -> Iterator[Advance]:
        """Show the progress of `total` units of work."""
        if self.follows:
            yield lambda done: None
            return

        def count(done: int) -> None:
            with redirect_stderr(self._stderr):
                advance(done)

        with ExitStack() as stack:
            with redirect_stderr(self._stderr):
                advance = stack.enter_context(self.progress(target, total))
            yield count
