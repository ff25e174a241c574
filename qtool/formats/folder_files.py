"""Which of a checkpoint folder's other files go into an output.

People upload output folders, so only what a model is known to need is copied.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from qtool.errors import InputError
from qtool.formats import limits

MARKER = ".qtool"  # lists the files of a folder that qtool wrote

_CONFIGS = (
    "generation tokenizer preprocessor video_preprocessor processor audio_tokenizer adapter "
    r"quantize quant hf_quant quantization scheduler sentence_\w+ router asym"
)
_SETTINGS = (
    rf"(({'|'.join(_CONFIGS.split())})_)?config\.json",
    r"(config_sentence_transformers|modules|model_index|params|configuration)\.json",
)
_TOKENIZERS = (
    r"(tokenizer|tekken|added_tokens|special_tokens_map|normalizer|emoji|byte_maps)\.json",
    r"(word_shape|word_pronunciation|(\w+_)?vocab(-src|-tgt)?)\.json",
    r"(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer",
    r".+\.(model(\.v\w+)?|spm|tiktoken)",
    r"chat_template\.json|.+\.jinja",
)
_LEGAL_AND_CARD = (r"(?i:(readme|licen[cs]e|notice|copying|use_policy)([-_]\w+)?(\.md|\.txt)?)",)
_NEEDED = re.compile("|".join([*_SETTINGS, *_TOKENIZERS, *_LEGAL_AND_CARD]))

# The usual names of a model's weights in other forms. Beside safetensors, these are copies.
_OTHER_WEIGHTS = re.compile(
    r"((\w+_)?pytorch|tf|flax|rust|openvino|adapter)_model([-.].*)?(?<!safetensors)"
    r"|model\.(?!safetensors)\w+|consolidated([-.].*)?"
)
_SAFETENSORS = re.compile(r".*\.safetensors(\.index\.json)?")
_COPY_FOLDERS = ("onnx", "openvino", "coreml", "original")
# Parts of a model that may have no weights: the modules of sentence-transformers, for instance.
_PART_FOLDERS = re.compile(r"\d+_[A-Z]\w+|additional_chat_templates|(\w+_)?tokenizer(_\d+)?")
# A Hugging Face cache names files by their digests, in a store of one model or of all.
_HUB_BLOB = re.compile(r"/blobs/([0-9a-f]{2}/)?[0-9a-f]+$")
# A model's own code, as a config's auto_map names it, and as that code imports more of it.
_CLASS_IN_CONFIG = re.compile(rb'"(\w+)\.[A-Z]\w*"')
_RELATIVE_IMPORT = re.compile(rb"from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+)")


class OtherFiles:
    """A folder's files other than its shards, by relative path, sorted into two lists."""

    def __init__(self, root: Path, label: str, shards: Collection[str]) -> None:
        self.needed: list[str] = []
        self.left: list[str] = []  # without the copies of the weights, which nobody misses
        self._root, self._label, self._shards = root, label, shards
        self._sort("")

    def _sort(self, inside: str) -> None:
        limits.at_most(inside.count("/"), limits.NESTING, "levels of folders", self._label)
        folder = self._root / inside
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        code = _model_code(folder, names)
        for name in names:
            path, relative = folder / name, inside + name
            if path.is_dir():
                if relative in _COPY_FOLDERS:
                    continue
                if _is_part(path):
                    self._sort(relative + "/")
                else:
                    self.left.append(relative + "/")
            elif relative in self._shards or _is_copy(name, names, at_top=not inside):
                continue
            elif not (name in code or _NEEDED.fullmatch(name) or (inside and _is_weights(name))):
                self.left.append(relative)
            elif not path.exists():
                raise InputError(
                    f"{self._label}: {relative!r} is a link to nothing: copy or download it again"
                )
            elif path.is_file() and self._may_follow(path):
                self.needed.append(relative)
            else:
                self.left.append(relative)

    def _may_follow(self, path: Path) -> bool:
        """Say whether this is no link, or a link to a file of the same role in some model."""
        if not path.is_symlink():
            return True
        target = path.resolve()
        if _HUB_BLOB.search(target.as_posix()):
            return True
        in_a_model = target.is_relative_to(self._root.resolve()) or _has_weights(target.parent)
        return target.name == path.name and in_a_model


def _is_weights(name: str) -> bool:
    return bool(_SAFETENSORS.fullmatch(name) or _OTHER_WEIGHTS.fullmatch(name))


def _has_weights(folder: Path) -> bool:
    return any(map(_is_weights, os.listdir(folder)))


def _is_copy(name: str, neighbours: Collection[str], at_top: bool) -> bool:
    """Say whether this file repeats the safetensors beside it, or is an index that is rewritten."""
    if at_top and name.endswith(".index.json"):
        return True
    return bool(_OTHER_WEIGHTS.fullmatch(name)) and any(map(_SAFETENSORS.fullmatch, neighbours))


def _is_part(folder: Path) -> bool:
    """Say whether a subfolder is a further part of the model, and not another version of it."""
    if folder.is_symlink() or folder.name.startswith("checkpoint-"):
        return False
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / MARKER).exists():
        return False
    return bool(_PART_FOLDERS.fullmatch(folder.name)) or _has_weights(folder)


def _model_code(folder: Path, names: Collection[str]) -> set[str]:
    """Return the Python files that transformers runs for this model with `trust_remote_code`."""
    scripts = {name for name in names if name.endswith(".py")}
    unread = [name for name in names if re.fullmatch("|".join(_SETTINGS), name)]
    found: set[str] = set()
    while scripts - found and unread:
        more = scripts.intersection(_scripts_named_in(folder / unread.pop())) - found
        found |= more
        unread += more
    return found


def _scripts_named_in(path: Path) -> Iterator[str]:
    if not path.is_file() or path.stat().st_size > limits.JSON_BYTES:
        return
    pattern = _RELATIVE_IMPORT if path.suffix == ".py" else _CLASS_IN_CONFIG
    for match in pattern.finditer(path.read_bytes()):
        yield f"{match[match.lastindex or 0].decode()}.py"
