"""Reports and charts: small files that are written beside a run's real output."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qtool.errors import InputError
from qtool.storage.disk import blaming
from qtool.storage.sink import is_stream, open_sink, whole_file


def check_side_file(path: str, option: str, taken: Iterable[str]) -> None:
    """Refuse a report or a chart that could not be written, or that would replace a tensor file."""
    place = Path(path).resolve()
    if place.is_dir() or not place.parent.is_dir():
        raise InputError(f"{option} {path}: that is a folder, or its folder does not exist")
    for other in map(Path, taken):
        if place == other.resolve() or (
            place.is_file() and other.exists() and place.samefile(other)
        ):
            raise InputError(f"{option} {path} would replace an input or the output of this run")


def write_side_file(path: str, contents: bytes) -> None:
    with open_sink(path, len(contents), len(contents)) as file:
        file.write(0, contents)


@contextmanager
def drafted(path: str) -> Iterator[Callable[[bytes], None]]:
    """Give a function that writes the file, so that a failure shows while it can still stop the
    run.

    A later call replaces the draft, which appears on a clean exit. A pipe gets the first one.
    """
    if is_stream(path):
        unsent = [path]
        yield lambda contents: write_side_file(unsent.pop(), contents) if unsent else None
        return
    with whole_file(path) as draft:

        def write(contents: bytes) -> None:
            with blaming(path):
                Path(draft).write_bytes(contents)

        write(b"")
        yield write
