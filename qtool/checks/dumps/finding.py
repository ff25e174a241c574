"""Finds the dumps in a folder, a container or a log, and the tensor that each belongs to."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qtool.arrays import Header, Reader
from qtool.checks.dumps.names import INPUT, Names, Target
from qtool.checks.dumps.readings import Stored
from qtool.errors import InputError
from qtool.formats import is_container, table
from qtool.formats.base import FileInput, Input, listed
from qtool.formats.foreign import MODEL_SUFFIXES, suffix_of
from qtool.formats.text.lines import Excerpt
from qtool.formats.text.sections import read_section, sections
from qtool.graph.trace import traced_shape
from qtool.run.files import Files
from qtool.storage.input_file import InputFile
from qtool.storage.sink import is_stream
from qtool.types.table import FLOAT32, UINT8

# Files with these suffixes may lie among dumps, and are none.
NO_DUMPS = MODEL_SUFFIXES | {".tflite", ".md", ".json", ".yaml", ".py", ".sh", ".png", ".jpg"}


class Candidate(NamedTuple):
    """A dump that has a name, and can be opened once its tensor is known."""

    label: str
    names: Sequence[str]  # what it may be called, the best first
    open: Callable[[Header], Stored]
    target: Target | None = None  # if its name has no say


class Matches(NamedTuple):
    dumps: dict[Target, Stored]
    unmatched: list[str]


class Finder:
    """The dumps that `--expect` names. `chosen` are the tensors that `--tensor` names."""

    def __init__(
        self, files: Files, spec: str, names: Names, examples: int, chosen: Sequence[Target] = ()
    ) -> None:
        if not spec:
            raise InputError("--expect is empty: name a file or a folder")
        self.files, self.spec, self.names, self.examples = files, spec, names, examples
        self.ignored: list[str] = []
        if os.path.isdir(spec):
            self.candidates = list(self._in_folder(Path(spec)))
        else:
            self.candidates = self._in_lone_file(spec, chosen)
        ends = [names.end_of_model(found.names[0]) for found in self.candidates]
        numbers = [end[1] for end in ends if end and end[0] is names.graph.outputs]
        # Files named output_N are the model's outputs, unless there are too many for that.
        self._first_output = 1 if numbers and max(numbers) == len(names.graph.outputs) else 0
        self._are_outputs = all(
            0 <= number - self._first_output < len(names.graph.outputs) for number in numbers
        )
        self._first = next(self._each_numbering())  # what cannot be read is refused now

    def numberings(self) -> Iterator[tuple[int, Matches]]:
        """Yield the dumps by their tensors, for each index that the first layer may have."""
        yield self._first
        with suppress(InputError):
            yield from self._each_numbering(self._first[0] + 1)

    def _each_numbering(self, start: int = 0) -> Iterator[tuple[int, Matches]]:
        """Layers may count from 1 if some dump has only an index to go by, and none has 0."""
        moved = [c for c in self.candidates if self._target(c, 0) != self._target(c, 1)]
        from_one = bool(moved) and all(self._target(found, 1) for found in moved)
        error = None
        for first in range(start, 2 if from_one else 1):
            try:
                yield first, self._matches(first)
                return
            except InputError as failure:  # under the wrong numbering, a dump may not even open
                error = error or failure
        if error:
            raise error

    def _matches(self, first: int) -> Matches:
        targets = [(found, self._target(found, first)) for found in self.candidates]
        dumped = {target.value for _, target in targets if target and not target.part}
        matches = Matches({}, [found.label for found, target in targets if target is None])
        for found, target in targets:
            if target and target.part == INPUT and target.value not in dumped:
                target = self.names.of.get(target.value, target)  # it is that tensor's only dump
                dumped.add(target.value)
            if target in matches.dumps:
                other = matches.dumps[target].label
                raise InputError(
                    f"{other} and {found.label} are both dumps of {target.name}: keep one"
                )
            if target:
                shape = traced_shape(target.value, 1 if target.is_constant else self.examples)
                matches.dumps[target] = found.open(Header(target.value.dtype, shape))
        if not matches.dumps:
            raise InputError(
                f"{self.spec} has no dump of a layer, only {listed(matches.unmatched)}: start each "
                f"name with its layer's index, as in {self.names.graph.layers[-1].name}"
            )
        return matches

    def _target(self, found: Candidate, first: int) -> Target | None:
        if found.target:
            return found.target
        # A name such as 001_conv_2d, numbered from 1, may happen to be another layer's.
        wholes = [self.names.whole(name) for name in found.names]
        if any(wholes) and not (first and self._has_odd_names()):
            return next(filter(None, wholes))
        for name in found.names:
            end = self.names.end_of_model(name)
            is_end = end and (self._are_outputs or end[0] is self.names.graph.inputs)
            if not is_end and self.names.has_index(name):
                return self.names.by_index(name, first)
        if end := self.names.end_of_model(found.names[0]):
            values, number = end
            number -= self._first_output if values is self.names.graph.outputs else 0
            return self.names.of.get(values[number]) if 0 <= number < len(values) else None
        return next(filter(None, wholes), None)

    def _has_odd_names(self) -> bool:
        named = (found.names[0] for found in self.candidates)
        return any(self.names.has_index(name) and not self.names.whole(name) for name in named)

    def _in_folder(self, folder: Path) -> Iterator[Candidate]:
        """A file goes by its name, alone or with the names of the subfolders that it lies in."""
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
        """Without a name that says otherwise, one tensor is the model's output."""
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
        if whole := self.names.whole(name):
            return [lone._replace(target=self.names.whole(lone.names[0]) or whole)]
        says_which = self.names.has_index(lone.names[0]) or self.names.whole(lone.names[0])
        is_input = (self.names.end_of_model(lone.names[0]) or [()])[0] is self.names.graph.inputs
        if says_which and (found or is_picked) and not is_input:
            return [lone]
        outputs = self.names.graph.outputs
        if len(outputs) == 1 and outputs[0] in self.names.of:
            return [lone._replace(target=self.names.of[outputs[0]])]
        if self.names.end_of_model(name) and name[-1].isdecimal():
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
            sources = [_as_codes_or_floats(partial(read, text), each) for text in texts]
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
            source = _as_codes_or_floats(partial(files.open_like, spec), like)
        elif suffix_of(spec) in table.RAW.suffixes:
            source = files.open_as(spec, UINT8, (os.path.getsize(spec),))
        else:
            try:
                source = files.open_like(spec, like)
            except InputError:
                source = files.open_as(spec, UINT8, (os.path.getsize(spec),))
        source.spool()
        return _stored(spec, [source])


def _as_codes_or_floats(read: Callable[[Header], Input], like: Header) -> Input:
    """Hex words that are too wide for the tensor's codes may be real values."""
    try:
        return read(like)
    except InputError:
        with suppress(InputError):
            if (source := read(Header(FLOAT32, like.shape))).word_bits == FLOAT32.bits:
                return source
        raise


def _stored(label: str, sources: Sequence[Input]) -> Stored:
    parts = [next(iter(source.entries.values())).values for source in sources]
    is_bytes = sources[0].suffix in table.RAW.suffixes or bool(sources[0].word_bits)
    return Stored(label, parts, is_bytes, sources[0].untyped)
