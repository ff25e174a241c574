"""Lists the dumps in a folder, a container or a log, and opens each once its tensor is known."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qtool.arrays import Header, Reader
from qtool.checks.dumps.names import Names, Target
from qtool.checks.dumps.readings import Stored
from qtool.errors import InputError
from qtool.formats import is_container, table
from qtool.formats.base import FileInput, Input
from qtool.formats.foreign import MODEL_SUFFIXES, suffix_of
from qtool.formats.text.lines import Excerpt
from qtool.formats.text.sections import read_section, sections
from qtool.run.files import Files
from qtool.storage.input_file import InputFile
from qtool.storage.sink import is_stream
from qtool.types.table import UINT8

# Files with these suffixes may lie among dumps, and are none.
NO_DUMPS = MODEL_SUFFIXES | {".tflite", ".md", ".json", ".yaml", ".py", ".sh", ".png", ".jpg"}


class Candidate(NamedTuple):
    """A dump that has a name, and can be opened once its tensor is known."""

    label: str
    names: Sequence[str]  # what it may be called, the best first
    open: Callable[[Header], Stored]
    target: Target | None = None  # if its name has no say


class Sources:
    """The dumps that `--expect` names. `chosen` are the tensors that `--tensor` names."""

    def __init__(self, files: Files, spec: str, names: Names, chosen: Sequence[Target]) -> None:
        if not spec:
            raise InputError("--expect is empty: name a file or a folder")
        self.files, self.spec, self.names = files, spec, names
        self.ignored: list[str] = []
        if os.path.isdir(spec):
            self.candidates = list(self._in_folder(Path(spec)))
        else:
            self.candidates = self._in_lone_file(spec, chosen)

    def _in_folder(self, folder: Path) -> Iterator[Candidate]:
        """Find a folder's dumps. Each goes by its name, alone or with those of its subfolders."""
        for path in sorted(folder.rglob("*")):
            parts = path.relative_to(folder).parts
            if path.is_dir() or any(part.startswith(".") for part in parts):
                continue
            parts = (*parts[:-1], path.stem)
            names = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
            found = Candidate(str(path), names, partial(self._open, str(path)))
            is_named = any(self.names.whole(n) or self.names.has_index(n) for n in names)
            if path.suffix.lower() in NO_DUMPS and not is_named:
                self.ignored.append(str(path))
            elif is_container(str(path), None):
                yield from self._in_container(str(path), names)
            else:
                is_named = is_named or bool(self.names.end_of_model(path.stem))
                yield from [found] if is_named else self._in_log(str(path)) or [found]

    def _in_lone_file(self, spec: str, chosen: Sequence[Target]) -> list[Candidate]:
        """Find one file's dumps. A lone tensor is the output, unless its name says otherwise."""
        is_picked = not os.path.exists(spec) and spec != "-" and ":" in spec  # FILE:NAME
        name = spec.rpartition(":")[2] if is_picked else Path(spec).stem
        if not is_picked and spec != "-" and is_container(spec, None):
            found = self._in_container(spec, [])
        else:
            found = self._in_log(spec)
        if len(found) > 1:
            return found
        lone = found[0] if found else Candidate(spec, [name], partial(self._open, spec))
        if found and not is_container(spec, None):  # its one heading is read as a title
            lone = lone._replace(label=spec, open=partial(self._open, spec))
        if len(chosen) == 1:
            return [lone._replace(target=chosen[0])]
        names, own_name = self.names, lone.names[0]
        if whole := names.whole(name):
            return [lone._replace(target=names.whole(own_name) or whole)]
        end = names.end_of_model(own_name)
        mentions_input = end is not None and end[0] is names.graph.inputs  # "Result for input 0"
        names_a_layer = names.has_index(own_name) or names.whole(own_name)
        if (found or is_picked) and names_a_layer and not mentions_input:
            return [lone]
        outputs = names.graph.outputs
        if len(outputs) == 1 and outputs[0] in names.of:
            return [lone._replace(target=names.of[outputs[0]])]
        if names.end_of_model(name) and name[-1].isdecimal():
            return [lone._replace(names=[name])]
        raise InputError(
            f"the model has {len(outputs)} outputs, and {spec} could be any of them: name its "
            "layer with --tensor, or give a folder of dumps"
        )

    def _in_container(self, spec: str, file_names: Sequence[str]) -> list[Candidate]:
        source = self.files.open(spec)
        source.spool()
        self.ignored += [f"{spec}:{name}" for name in source.others]

        def opened(label: str, values: Reader, like: Header) -> Stored:
            if source.untyped and len(source.entries) == 1:  # such as the bytes of xxd -i
                return self._open(spec, like)._replace(label=label)
            return Stored(label, [values])

        others = file_names if len(source.entries) == 1 else []
        return [
            Candidate(label, [name, *others], partial(opened, label, entry.values))
            for name, entry in source.entries.items()
            for label in [f"{spec}:{name}"]
        ]

    def _in_log(self, spec: str) -> list[Candidate]:
        """Return a dump for each name among the headings. A name comes once for each input."""
        if not (table.is_text(spec) and os.path.isfile(spec)):
            return []
        file = InputFile(spec, self.files.options.spool_folder)
        holder = FileInput(file, suffix_of(spec), container=False)  # it closes the file in the end
        holder.entries = {}
        self.files.inputs.append(holder)
        parts: dict[str, list[Excerpt]] = defaultdict(list)
        for name, text in sections(file, self.names.in_heading):
            parts[name].append(text)

        def opened(label: str, texts: list[Excerpt], like: Header) -> Stored:
            def read(text: Excerpt, like: Header) -> Input:
                hints = self.files.options._replace(
                    likely_types=(like.dtype,), likely_shape=like.shape
                )
                return read_section(text, hints)

            each = Header(like.dtype, (like.size // len(texts),))
            sources = [_as_codes_or_bytes(partial(read, text), each) for text in texts]
            holder.word_bits = sources[0].word_bits
            return _stored(label, sources)

        return [
            Candidate(label, [name], partial(opened, label, texts))
            for name, texts in parts.items()
            for label in [f"{spec}, line {texts[0].start().line}"]
        ]

    def _open(self, spec: str, like: Header) -> Stored:
        """Open a file of one tensor. What states no type of its own is read as bytes."""
        files = self.files
        if is_stream(spec):
            caveat = ", which only inputs take: save this dump as a .bin file"
            source = Files(files.options._replace(dtype_caveat=caveat), files.inputs).open_like(
                spec, like
            )
        elif table.is_text(spec) or not os.path.isfile(spec):
            source = _as_codes_or_bytes(partial(files.open_like, spec), like)
        elif suffix_of(spec) in table.RAW.suffixes:
            source = files.open_as(spec, UINT8, (os.path.getsize(spec),))
        else:
            try:
                source = files.open_like(spec, like)
            except InputError:
                source = files.open_as(spec, UINT8, (os.path.getsize(spec),))
        source.spool()
        return _stored(spec, [source])


def _as_codes_or_bytes(read: Callable[[Header], Input], like: Header) -> Input:
    """Hex words that are too wide for one code each may hold real values, or padding."""
    try:
        return read(like)
    except InputError:
        with suppress(InputError):
            # Where more bytes are expected than there are words, the words are joined.
            source = read(Header(UINT8, (8 * like.size + 1,)))
            if source.word_bits and source.word_bits > like.dtype.bits:
                return source
        raise


def _stored(label: str, sources: Sequence[Input]) -> Stored:
    parts = [next(iter(source.entries.values())).values for source in sources]
    is_bytes = sources[0].suffix in table.RAW.suffixes or bool(sources[0].word_bits)
    return Stored(label, parts, is_bytes, sources[0].untyped)
