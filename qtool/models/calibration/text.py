"""The text that a model is run on, as the user describes it. No framework is needed yet."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from typing import NamedTuple

from qtool.errors import InputError
from qtool.formats.base import FileInput
from qtool.plan.parsing import as_list, integer
from qtool.run.files import FilePath, Files
from qtool.storage.input_file import InputFile

CONTEXT, MAX_TOKENS = 512, 262_144
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class TextFile(NamedTuple):
    label: str
    content: str
    has_records: bool = False  # whether it holds JSON records, and not plain text


class Text(NamedTuple):
    """The options --text, --field, --context and --max-tokens, with the files already read."""

    files: tuple[TextFile, ...] = ()
    fields: tuple[str, ...] = ()
    context: int = CONTEXT
    max_tokens: int = MAX_TOKENS

    @property
    def label(self) -> str | None:
        return ", ".join(file.label for file in self.files) or None


def read_text(
    files: Files,
    text: FilePath | Iterable[FilePath] | None = None,
    field: str | Iterable[str] = (),
    context: int | None = None,
    max_tokens: int | None = None,
) -> Text:
    """Check the options and read the files, which become inputs of the run."""
    context = CONTEXT if context is None else context
    max_tokens = MAX_TOKENS if max_tokens is None else max_tokens
    for flag, value in (("--context", context), ("--max-tokens", max_tokens)):
        if integer(value, flag) < 2:
            raise InputError(f"{flag} must be 2 or more, not {value}")
    paths = [text] if isinstance(text, str | os.PathLike) else list(text or ())
    fields = tuple(as_list(field))
    if fields and not paths:
        raise InputError("--field names a part of the records in --text: give that file too")
    read = tuple(_read_file(files, os.fspath(path), bool(fields)) for path in paths)
    return Text(read, fields, context, max_tokens)


def _read_file(files: Files, path: str, has_fields: bool) -> TextFile:
    file = InputFile(path, files.options.spool_folder)
    files.inputs.append(FileInput(file, ".txt", container=False))
    file.spool()
    try:
        content = io.TextIOWrapper(io.BytesIO(file.read(0, file.size)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{file.label} is not UTF-8 text: save it as UTF-8") from None
    if not content or content.isspace():
        raise InputError(f"{file.label} holds no text")
    return TextFile(path, content, has_fields or path.lower().endswith(JSON_SUFFIXES))
