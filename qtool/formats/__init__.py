"""Files, folders and pipes: headers first, then chunked reads and writes."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from qtool import system
from qtool.arrays import Writer
from qtool.errors import InputError
from qtool.formats import limits, record, table
from qtool.formats.base import Input, Output, ReadOptions, Writers, listed
from qtool.formats.foreign import MODEL_SUFFIXES, suffix_of
from qtool.storage.disk import identity
from qtool.storage.input_file import InputFile
from qtool.storage.sink import check_writable, is_stream, label_of, status_of
from qtool.types.dtype import NDArray


def open_input(
    spec: str, options: ReadOptions, view: Callable[[Input, str | None], Input] | None = None
) -> Input:
    """Open a path, `FILE:NAME` or `-`, and check its headers.

    `view` is told the input and NAME, and returns the input from which that tensor is picked.
    """
    path, name = _split(spec)
    if path != "-" and os.path.isdir(path):
        from qtool.formats.folder import FolderInput

        opened: Input = FolderInput(path)
    else:
        file = InputFile(path, options.spool_folder)
        try:
            row = table.identify(file, options)
            if row.container:
                file.spool()
            opened = row.module.read(file, options)
        except BaseException:
            file.close()
            raise
    try:
        if view:
            opened = view(opened, name)
        if name is not None:
            opened.pick(name)
        if opened.refusals:
            raise InputError(next(iter(opened.refusals.values())))
        if opened.others and not opened.entries and options.needs_tensors:
            name, what = next(iter(opened.others.items()))
            raise InputError(f"{opened.label} holds no array of real numbers: {name!r} is {what}")
    except BaseException:
        opened.close()
        raise
    return opened


def default_output(source: Input, word: str) -> str:
    """Name an output beside the input, with `word` in its name. A pipe's output is a pipe."""
    path = source.path
    if path is None or is_stream(str(path)):
        return "-"
    if not source.suffix:
        path = path.resolve() if path.name in ("", "..") else path
        return f"{path}.{word}" + ("/" if source.container else ".safetensors")
    stem, suffix = str(path), source.suffix
    if table.BY_SUFFIX.get(suffix_of(stem)) is table.BY_SUFFIX[suffix]:
        stem, suffix = os.path.splitext(stem)[0], suffix_of(stem)
    if suffix == ".h5" and stem.endswith(".weights"):  # Keras insists on this ending
        stem, suffix = stem.removesuffix(".weights"), ".weights.h5"
    if suffix == ".gguf":  # the files of a split model become one
        stem = re.sub(r"-\d{5}-of-\d{5}$", "", stem)
    if not table.BY_SUFFIX[source.suffix].writable:
        suffix = ".npz" if source.container else ".npy"
    return f"{stem}.{word}{suffix}"


def is_container(target: str, source: Input | None) -> bool:
    """Say whether this output holds several named tensors."""
    return _format(target, source).container


def is_folder(target: str, source: Input | None) -> bool:
    return _format(target, source) is table.FOLDER


def is_gguf(target: str, source: Input | None) -> bool:
    return _format(target, source) is table.GGUF


def keeps_parameters(target: str, source: Input | None, bare: bool) -> bool:
    return not bare and _format(target, source).keeps_parameters


def left_out(output: Output) -> str | None:
    """Return a warning if this output lacks a part of its source.

    What follows the last array in a pipe is found only by `finish`.
    """
    missing = [] if output.source and output.source.unpicked else _missing(output)
    if not missing or output.target == os.devnull:
        return None
    parts = listed(missing, most=32, show=str)
    return f"these parts of the input are left out of {label_of(output.target)}: {parts}"


def check_output(output: Output) -> Output:
    """Make every refusal that can be made before writing. The result's entries must not change."""
    target, row = output.target, _format(output.target, output.source)
    if row is not table.FOLDER and suffix_of(target) in MODEL_SUFFIXES | table.OTHER_TEXT:
        written = ", ".join(suffix for suffix, known in table.BY_SUFFIX.items() if known.writable)
        raise InputError(f"{target}: qtool writes only {written} and folders")
    if not row.container and len(output.entries) != 1:
        raise InputError(
            f"{label_of(target)} can hold one tensor, and there are {len(output.entries)}: "
            f"{listed(entry.name for entry in output.entries)}. Pick one with FILE:NAME or "
            f"--tensor, or write a .npz file, or a folder with -o FOLDER/{table.NAME}.SUFFIX"
        )
    if output.bare and row.container:
        raise InputError(f"--bare is for .npy output, and {target} is not that")
    if output.metadata and row not in (table.GGUF, table.SAFETENSORS, table.FOLDER):
        raise InputError(f"--metadata is for GGUF and safetensors, and {target} is neither")
    if output.split_bytes is not None and row is not table.GGUF:
        raise InputError(f"--split-size is for a GGUF, and {target} is none")
    for entry in output.entries:
        if len(entry.values.shape) > limits.RANK:
            limits.at_most(len(entry.values.shape), limits.RANK, "dimensions", repr(entry.name))
    if table.NAME not in row.suffixes:  # its own check knows the folder
        check_writable(target, folder=row is table.FOLDER)
    _check_spares_inputs(output)
    return output._replace(placement=output.placement or row.module.check(output))


def path_of(output: Output) -> str:
    """Return the path that opens a checked output. That of a GGUF in shards is the first one's."""
    return output.target if output.split_bytes is None else str(output.placement[0].path)


def size_of(output: Output, written: bool) -> int | None:
    """Return a checked output's size on disk. For some formats, it is known once it is written."""
    size: Callable[[Output], int] | None = getattr(
        _format(output.target, output.source).module, "size", None
    )
    if size:
        return size(output)
    return os.path.getsize(output.target) if written and not is_stream(output.target) else None


def check_word_bits(bits: int | None, inputs: Iterable[Input], *targets: str | None) -> None:
    """Refuse a `--word-bits` that none of a run's inputs and outputs follows."""
    of_words = (*table.HEX.suffixes, *table.FPGA.suffixes)
    if bits is None or any(suffix_of(target or "") in of_words for target in targets):
        return
    widths = {source.word_bits: source.label for source in inputs if source.word_bits}
    if not widths:
        raise InputError("--word-bits is for .hex and .mem files, and this run has none")
    if bits not in widths:
        found, label = widths.popitem()
        raise InputError(f"{label} has words of {found} bits, and --word-bits is {bits}")


@contextmanager
def create_output(output: Output) -> Iterator[Writers]:
    """Give a writer for each entry. A clean exit commits; any other changes nothing."""
    output = check_output(output)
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
        """Drop the values. A container would be built in a spool file, only to be deleted."""


def _split(spec: str) -> tuple[str, str | None]:
    """Split `FILE:NAME` into the path and the name. A path that exists as typed wins."""
    if not os.path.lexists(spec):
        for colon in reversed(range(len(os.path.splitdrive(spec)[0]), len(spec))):
            if spec[colon] == ":" and (spec[:colon] == "-" or os.path.exists(spec[:colon])):
                return spec[:colon], spec[colon + 1 :]
    return spec, None


def _format(target: str, source: Input | None) -> table.Row:
    """Choose the output's format by its suffix.

    Without one, a container keeps its format, and anything else becomes .npy.
    """
    if target == "-":
        return table.NPY
    if system.names_a_folder(target):
        return table.FOLDER
    row = table.BY_SUFFIX.get(suffix_of(target))
    if table.NAME in os.path.basename(target):
        if row is None:
            raise InputError(f"{target} needs a suffix that names a format, such as .hex or .h")
        return table.FILE_PER_TENSOR._replace(keeps_parameters=row.keeps_parameters)
    if row:
        return row
    if os.path.isdir(target):
        return table.FOLDER
    if source is None or not source.container:
        return table.NPY
    if source.suffix:
        return table.BY_SUFFIX[source.suffix]
    foreign = suffix_of(target) in MODEL_SUFFIXES
    return table.SAFETENSORS if foreign or is_stream(target) else table.FOLDER


def _missing(output: Output) -> list[str]:
    suffix = _format(output.target, output.source).suffixes[0]
    return output.source.missing_from(suffix) if output.source else []


def _check_spares_inputs(output: Output) -> None:
    """Refuse to replace an input without `force`, or by an output that lacks a part of it."""
    target, status = output.target, status_of(output.target)
    if status is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return
    source = output.source
    if source and identity(status) in source.identities:
        lost = list(map(repr, source.unpicked))
        if not is_container(target, source):
            lost += [repr(name) for name in source.entries if name != output.entries[0].name]
        # A folder's other files stay where they are if only one of its files is replaced.
        if source.suffix or stat.S_ISDIR(status.st_mode):
            lost += _missing(output)
        if lost:
            raise InputError(
                f"{label_of(target)} is the input, and replacing it would destroy what the output "
                f"leaves out ({listed(lost, show=str)}): choose another output with -o"
            )
    if stat.S_ISDIR(status.st_mode):  # folder_output has its own rules
        return
    # A descriptor is written in place, so even --force would destroy what is yet to be read.
    replaceable = not is_stream(target)
    for opened in filter(None, (source, *output.inputs)):
        if identity(status) in opened.identities and not (output.force and replaceable):
            way_out = ", or replace it with --force" if replaceable else ""
            raise InputError(
                f"{label_of(target)} is an input of this run ({opened.label}): choose another "
                f"output with -o{way_out}"
            )
