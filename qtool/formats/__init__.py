"""Files, folders and pipes: headers first, then chunked reads and writes."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from qtool.arrays import Writer
from qtool.errors import InputError
from qtool.formats import limits, record, table
from qtool.formats.base import Input, Output, ReadOptions, Writers, listed
from qtool.storage.disk import identity
from qtool.storage.input_file import InputFile
from qtool.storage.sink import is_stream, spool_folder, status_of
from qtool.types.dtype import NDArray

__all__ = [
    "check_output",
    "create_output",
    "default_output",
    "is_container",
    "is_folder",
    "keeps_parameters",
    "left_out",
    "open_input",
    "spool_folder",
]

_FOLDER = table.Row("folder_output", (), None, container=True)


def open_input(spec: str, options: ReadOptions) -> Input:
    """Open a path, `FILE:NAME` or `-`, and check its headers."""
    path, name = _split(spec)
    if path != "-" and os.path.isdir(path):
        from qtool.formats.folder import FolderInput

        opened: Input = FolderInput(path)
    else:
        source = InputFile(path, options.spool_folder)
        try:
            row = table.identify(source, options)
            if row.container:
                source.spool()
            opened = row.module.read(source, options)
        except BaseException:
            source.close()
            raise
    try:
        if name is not None:
            opened.pick(name)
        if opened.refusals:
            raise InputError(next(iter(opened.refusals.values())))
        if opened.others and not opened.entries:
            name, what = next(iter(opened.others.items()))
            raise InputError(f"{opened.label} holds no array of real numbers: {name!r} is {what}")
    except BaseException:
        opened.close()
        raise
    return opened


def default_output(source: Input, word: str) -> str:
    """Beside the input, with `word` in its name; standard output if the input is a pipe."""
    path = source.path
    if path is None or is_stream(str(path)):
        return "-"
    if not source.suffix:
        path = path.resolve() if path.name in ("", "..") else path
        return f"{path}.{word}" + ("/" if source.container else ".safetensors")
    stem, suffix = str(path), source.suffix
    if table.BY_SUFFIX.get(table.suffix_of(stem)) is table.BY_SUFFIX[suffix]:
        stem, suffix = os.path.splitext(stem)[0], table.suffix_of(stem)
    if suffix == ".h5" and stem.endswith(".weights"):  # Keras insists on this ending
        stem, suffix = stem.removesuffix(".weights"), ".weights.h5"
    return f"{stem}.{word}{suffix}"


def is_container(target: str, source: Input | None) -> bool:
    """Whether this output holds several named tensors."""
    return _format(target, source).container


def is_folder(target: str, source: Input | None) -> bool:
    return _format(target, source) is _FOLDER


def keeps_parameters(target: str, source: Input | None, bare: bool) -> bool:
    return not bare and _format(target, source).keeps_parameters


def left_out(output: Output) -> str | None:
    """A warning, if the source holds things beside its tensors that this output cannot."""
    source, row = output.carried, _format(output.target, output.source)
    if source is None or not row.container:
        return None
    kin = (table.SAFETENSORS, _FOLDER)
    origin = table.BY_SUFFIX.get(source.suffix, _FOLDER)
    if row is origin or (row in kin and origin in kin) or not (source.others or source.aliases):
        return None
    names = listed([*source.others, *source.aliases])
    return f"{output.target} cannot hold these links or other data, so they are left out: {names}"


def check_output(output: Output) -> None:
    """Make every refusal that can be made before writing."""
    target, row = output.target, _format(output.target, output.source)
    if row is not _FOLDER and table.suffix_of(target) in table.FOREIGN_SUFFIXES:
        raise InputError(f"{target}: qtool writes only {', '.join(table.BY_SUFFIX)} and folders")
    if not row.container and len(output.entries) != 1:
        raise InputError(
            f"{_label(target)} can hold one tensor, and there are {len(output.entries)}: "
            f"{listed(entry.name for entry in output.entries)}. Pick one with FILE:NAME or "
            "--tensor, or write a .npz, .h5 or .safetensors file"
        )
    if output.bare and row.container:
        raise InputError(f"--bare is for .npy output, and {target} is not that")
    for entry in output.entries:
        limits.at_most(len(entry.values.shape), limits.RANK, "dimensions", repr(entry.name))
    _check_place(output)
    row.module.check(output)


@contextmanager
def create_output(output: Output) -> Iterator[Writers]:
    """Writers by entry name. A clean exit commits; any other leaves everything as it was."""
    check_output(output)
    if output.target == os.devnull:
        yield {
            entry.name: record.rebuilt(entry, lambda _, part: _Nowhere(part.dtype, part.shape))
            for entry in output.entries
        }
        return
    with _format(output.target, output.source).module.write(output) as writers:
        yield writers


class _Nowhere(Writer):
    def write(self, start: int, data: NDArray) -> None:
        """Containers would otherwise be built in a spool file, only to be thrown away."""


def _label(target: str) -> str:
    return "standard output" if target == "-" else target


def _split(spec: str) -> tuple[str, str | None]:
    """The path and the tensor's name. A path that exists as typed wins."""
    if not os.path.lexists(spec):
        for colon in reversed(range(len(spec))):
            if spec[colon] == ":" and (spec[:colon] == "-" or os.path.exists(spec[:colon])):
                return spec[:colon], spec[colon + 1 :]
    return spec, None


def _format(target: str, source: Input | None) -> table.Row:
    """By the target's suffix; without one, a container keeps its format and the rest is .npy."""
    if target == "-":
        return table.NPY
    if target.endswith("/"):
        return _FOLDER
    if row := table.BY_SUFFIX.get(table.suffix_of(target)):
        return row
    if os.path.isdir(target):
        return _FOLDER
    if source is None or not source.container:
        return table.NPY
    if source.suffix:
        return table.BY_SUFFIX[source.suffix]
    foreign = table.suffix_of(target) in table.FOREIGN_SUFFIXES
    return table.SAFETENSORS if foreign or is_stream(target) else _FOLDER


def _check_place(output: Output) -> None:
    target = output.target
    if not target:
        raise InputError("the name of the output is empty")
    status = status_of(target)
    if status and stat.S_ISDIR(status.st_mode) and not is_folder(target, output.source):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    if status and stat.S_ISCHR(status.st_mode) and _is_terminal(target):
        raise InputError(
            f"{_label(target)} is a terminal, and the result is binary: name a file with -o, or "
            "redirect it"
        )
    folder = spool_folder(target)
    if folder and not folder.is_dir():
        raise InputError(f"{target}: its folder does not exist: create it first")
    if folder and not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), target)
    if status is None or not stat.S_ISREG(status.st_mode):
        return
    for source in filter(None, (output.source, *output.inputs)):
        # A descriptor is written in place, so even --force would destroy what is yet to be read.
        if identity(status) in source.identities and not (output.force and folder):
            way_out = ", or replace it with --force" if folder else ""
            raise InputError(
                f"{_label(target)} is an input of this run ({source.label}): choose another "
                f"output with -o{way_out}"
            )


def _is_terminal(target: str) -> bool:
    if target == "-":
        return os.isatty(1)
    descriptor = os.open(target, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        return os.isatty(descriptor)
    finally:
        os.close(descriptor)
