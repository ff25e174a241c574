"""OUTPUT.partial/, where a long run keeps what it has finished, so that it can go on from there."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from qtool.errors import InputError
from qtool.models.calibration.text import Text
from qtool.plan.codes import CalibratedJob
from qtool.storage.sink import is_stream, whole_file
from qtool.system import sync

VERSION = 1  # of the files here, and of the methods that made them
DIGITS = 24
# The files of a folder on which a run of its model depends.
MODEL_FILES = (".safetensors", ".json", ".model", ".txt", ".jinja", ".gguf")


class Partial:
    """Its work lies in a folder that is named by a digest of all that the work depends on.

    So another model, text or option never finds it, and does not destroy it either.
    """

    def __init__(
        self, output: str, models: Iterable[str], text: Text, jobs: Sequence[CalibratedJob]
    ) -> None:
        if is_stream(output):
            raise InputError("a run of the model keeps its work beside the output: give -o FILE")
        self.root = Path(os.path.normpath(output) + ".partial")
        self._numbers = {job: number for number, job in enumerate(jobs)}
        contents = [hashlib.sha256(file.content.encode()).digest() for file in text.files]
        described = [
            VERSION,
            [_identity(model) for model in models],
            (contents, [file.has_records for file in text.files], text._replace(files=())),
            [
                (j.source.name, j.method.name, j.ops, j.measures_error, j.whole.zero_nan)
                for j in jobs
            ],
        ]
        self.folder = self.root / hashlib.sha256(repr(described).encode()).hexdigest()[:DIGITS]

    def path_of(self, job: CalibratedJob) -> Path:
        return self.folder / f"{self._numbers[job]}.npz"

    def write(self, path: Path, fill: Callable[[IO[bytes]], None]) -> None:
        """Write a file of the folder. It appears whole, or not at all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with whole_file(str(path)) as draft:
            with open(draft, "wb") as file:
                fill(file)
            sync(draft)  # after a power cut, a file that is there must be whole

    def remove(self) -> None:
        """Remove the work of all runs for this output, and leave any other file alone."""
        for folder in self.root.glob("*"):
            if re.fullmatch(f"[0-9a-f]{{{DIGITS}}}", folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self.root.rmdir()


def _identity(model: str) -> list[tuple[str, int, int]]:
    """Return the path, the size and the time of change of each of a model's files."""
    path = Path(model).resolve()
    files = [f for f in path.iterdir() if f.suffix in MODEL_FILES] if path.is_dir() else [path]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
