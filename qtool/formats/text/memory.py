"""`.hex` and `.mem`: words of hex digits, as `$readmemh` reads and `$writememh` writes them.

A word holds the bits of one value, or of several with the first one lowest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.limits import WORD_BITS
from qtool.formats.text import lines, spooled
from qtool.formats.text.lines import Block
from qtool.formats.text.numbers import UNKNOWN_BITS
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import ceil_div

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_VALUES = np.zeros(256, np.uint8)
_VALUES[_DIGITS] = np.arange(16)
_VERILOG = re.compile(r"\b\d*'s?h|_")
_UNPREFIXED = re.compile(r"(?<![\w@])(?!0x)\w+(?![\w:])")
_ADDRESS = re.compile(r"@([\da-f]+)|(?m:^) *([\da-f]+):")
_VALUE = re.compile(r"[\s,;\[{\"]*(-?[\d@:]|[a-fxz?_'\d]+:?([\s,;]+[a-fxz?_'\d]+)*[\s,;]*$)", re.I)


class _Survey(NamedTuple):
    words: int
    fewest: int  # digits in a word
    most: int
    top_bit: bool  # whether any word starts with 8 or more


def read(file: InputFile, options: ReadOptions) -> Input:
    records = next(lines.blocks(file)).records
    if records:
        options = _as_recorded(next(iter(records.values())), options, file.label)
    passed_over: list[str] = []
    survey = _survey(_blocks(file, passed_over))
    dtype = _type(options, file.label)
    shape = options.likely_shape if options.shape is None else options.shape
    count = None if shape is None else math.prod(shape)
    if not survey.words and count != 0:
        raise InputError(f"{file.label} holds no words of hex digits")
    bits, joins = _layout(survey, dtype, count, options.word_bits, file.label)
    decode = _joined if joins else _single
    codes = spooled.collected(file, dtype, (decode(b, dtype, bits) for b in _blocks(file, [])))
    padded = count is not None and joins and survey.words == ceil_div(count * dtype.bits, bits)
    found = count if padded and count else codes.size
    shape = spooled.shape_for(found, options, file.label)
    values = spooled.shaped(codes, dtype, (found,) if shape is None else shape)
    suffix = ".mem" if suffix_of(file.label) == ".mem" else ".hex"
    opened = spooled.TextInput(file, suffix, values, passed_over)
    opened.word_bits = dtype.bits if options.word_bits == dtype.bits and not joins else bits
    return opened


def check(output: Output) -> None:
    spooled.check_one_tensor(output)
    dtype, bits = output.entries[0].values.dtype, output.word_bits
    if bits is not None and bits != dtype.bits and bits % max(dtype.bits, 8):
        raise InputError(
            f"--word-bits {bits} must be a multiple of {max(dtype.bits, 8)} for {dtype}; "
            "qtool cast changes the width of a value"
        )


def write(output: Output) -> AbstractContextManager[Writers]:
    def text(entries: list[Entry[Reader]]) -> Iterator[bytes]:
        (entry,) = entries
        bits = output.word_bits or entry.values.dtype.bits
        yield spooled.comment(entry, word_bits=bits)
        yield from (f"// {line}\n".encode() for line in output.notes_on(entry.name))
        step = 8 * bits * max(1, (1 << 13) // bits)  # whole words and whole bytes
        for start in range(0, entry.values.size, step):
            count = min(step, entry.values.size - start)
            yield _spelled(entry.values, entry.values.chunk(start, count), count, bits)

    return spooled.written(output, [Entry(e.name, e.values) for e in output.entries], text)


def _spelled(values: Header, data: NDArray, count: int, bits: int) -> bytes:
    if bits < 8:
        digits = values.dtype.packing.unpack(data, count, bits)[:, None]
    else:
        octets = np.pad(data.view(np.uint8), (0, -data.nbytes % (bits // 8)))
        digits = np.stack([octets & 15, octets >> 4], axis=1).reshape(-1, bits // 4)[:, ::-1]
    return np.pad(_DIGITS[digits], [(0, 0), (0, 1)], constant_values=ord("\n")).tobytes()


def _as_recorded(text: str, options: ReadOptions, label: str) -> ReadOptions:
    dtype, shape, fields = spooled.described(text, label)
    if options.dtype not in (None, dtype) or options.shape not in (None, shape):
        raise InputError(
            f"{label} says that it holds {dtype} {shape}, which --input-dtype or --shape "
            "contradicts: they are for files that do not say"
        )
    bits = fields.get("word_bits")
    if type(bits) is not int or not 0 < bits <= WORD_BITS:
        raise InputError(f"{label}: the record in its comment is damaged: it has no word_bits")
    return options._replace(dtype=dtype, shape=shape, word_bits=bits)


def _type(options: ReadOptions, label: str) -> DType:
    """Bits fit any type of their width, so the run must leave no choice."""
    likely = [options.dtype] if options.dtype else options.likely_types
    if not likely or any(other.bits == likely[0].bits for other in likely[1:]):
        raise InputError(
            f"{label} does not say what its bits stand for: "
            f"give --input-dtype{options.dtype_caveat}"
        )
    return likely[0]


def _layout(
    survey: _Survey, dtype: DType, count: int | None, given: int | None, label: str
) -> tuple[int, bool]:
    """The bits of a word, and whether the words join into one stream or are a value each."""
    written, own = 4 * survey.most, 4 * ceil_div(dtype.bits, 4)
    if given and written > 4 * ceil_div(given, 4) and written > own:
        raise InputError(f"{label} has words of {written} bits, and --word-bits is {given}")
    # The option may be meant for the output, so words that just fit a value stay as they are.
    bits = given if given and written != own else written
    can_join = (
        bits % 8 == 0 and bits != dtype.bits and not (bits % dtype.bits and dtype.bits % bits)
    )
    if count and survey.words != count and can_join:
        if survey.words == ceil_div(count * dtype.bits, bits) or bits > own:
            return bits, True
    elif bits > own and count is None:
        if given and can_join:
            return bits, True
        raise InputError(
            f"{label} has words of {bits} bits, and {dtype} has {dtype.bits}: give --word-bits "
            f"{bits} if each holds several values, or --shape"
        )
    all_narrow = bits < own and not given and survey.fewest == survey.most
    if all_narrow and (dtype.is_float or (dtype.lowest < 0 and survey.top_bit)):
        raise InputError(
            f"{label} has words of {bits} bits, and {dtype} has {dtype.bits}: check the type"
            + f", or give --word-bits {bits} to extend their sign" * dtype.is_integer
        )
    return (bits if given or bits > own else dtype.bits), False


def _blocks(file: InputFile, passed_over: list[str]) -> Iterator[Block]:
    """The words alone, in lower case. Addresses must follow on from the first."""
    done, base = 0, None
    for raw in lines.body(lines.blocks(file), lambda line: not _VALUE.match(line), passed_over):
        if re.match(r"\s*:[\dA-Fa-f]{10}|S[0-3][\dA-F]{8}", raw.text):
            raise InputError(
                f"{file.label} is Intel HEX: convert it with objcopy -I ihex -O verilog"
            )
        text = raw.text.lower()
        # Among words that have no prefix, 0x12 has an unknown digit.
        if "0x" in text and not _UNPREFIXED.search(text):
            text = re.sub(r"\b0x(?=\w)", "", text)
        if "'" in text or "_" in text:
            text = _VERILOG.sub("", text)
        if "@" in text or ":" in text:
            base = _check_addresses(Block(raw.label, raw.line, text), done, base)
            text = _ADDRESS.sub(" ", text)
        block = Block(raw.label, raw.line, text)
        done += block.bounds[0].size
        yield block


def _check_addresses(block: Block, done: int, base: int | None) -> int | None:
    """Gives the address of the first word. Those before a colon may count bytes."""
    position, size = 0, 1
    for found in _ADDRESS.finditer(block.text):
        before = Block("", 0, block.text[position : found.start()]).words
        done, position = done + len(before), found.end()
        size = len(before[-1]) // 2 if before else size
        address = int(found[1] or found[2], 16)
        if base is None:
            base = 0 if done else address
        if address != base + done and not (found[2] and address == base + done * size):
            raise InputError(
                f"{block.label}, line {block.line_at(found.start())}: the address {address:x} "
                f"leaves a gap or goes back, as the next word is at {base + done:x}. Dump one "
                "tensor to a file, with all of its words in order"
            )
    return base


def _survey(blocks: Iterator[Block]) -> _Survey:
    survey = _Survey(0, WORD_BITS, 0, False)
    for block in blocks:
        starts, stops = block.bounds
        if block.spaced.translate(None, _DIGITS.tobytes() + b" \n"):
            raise _bad_word(block)
        if starts.size:
            lengths = stops - starts
            if lengths.max() > WORD_BITS // 4:
                raise block.error(int(lengths.argmax()), f"is wider than {WORD_BITS} bits")
            survey = _Survey(
                survey.words + starts.size,
                min(survey.fewest, int(lengths.min())),
                max(survey.most, int(lengths.max())),
                survey.top_bit or bool((block.characters[starts] >= ord("8")).any()),
            )
    return survey


def _bad_word(block: Block) -> InputError:
    index = next(i for i, word in enumerate(block.words) if re.search(rb"[^\da-f]", word))
    if re.fullmatch(rb"[\da-fxz?]+", block.words[index]):
        return block.error(index, UNKNOWN_BITS)
    if re.fullmatch(rb"[-+]?[\d.]+(e.*)?", block.words[index]):
        return block.error(index, "has a sign or a point: if it is decimal, name the file .txt")
    return block.error(index, "is no word of hex digits: correct it, or put // before that line")


def _digits(block: Block, bits: int) -> NDArray:
    """The value of each word's digits, lowest first, as [word, place]."""
    starts, stops = block.bounds
    places = stops[:, None] - np.arange(1, ceil_div(bits, 4) + 1)
    digits = _VALUES[block.characters.take(places, mode="clip")]
    return np.asarray(digits * (places >= starts[:, None]))


def _joined(block: Block, dtype: DType, bits: int) -> NDArray:
    digits = _digits(block, bits)
    data = (digits[:, ::2] | digits[:, 1::2] << 4).reshape(-1)
    return dtype.packing.unpack(data, dtype.count(data.size), dtype.bits) if dtype.packed else data


def _single(block: Block, dtype: DType, bits: int) -> NDArray:
    """A narrow word's sign is extended. A wide word must be its value, extended."""
    width = 8 * dtype.storage.itemsize
    digits = _digits(block, max(bits, width))
    octets = digits[:, : width // 4 : 2] | digits[:, 1 : width // 4 : 2] << 4
    codes = np.ascontiguousarray(octets).view(f"u{width // 8}").reshape(-1)
    if bits > dtype.bits:
        above = np.unpackbits(digits[..., None], 2, 4, "little").reshape(len(digits), -1)[:, :bits]
        negative = above[:, dtype.bits - 1 :].all(axis=1) & (dtype.is_integer and dtype.lowest < 0)
        if not (fits := negative | ~above[:, dtype.bits :].any(axis=1)).all():
            raise block.error(int(np.argmin(fits)), f"does not fit {dtype}")
    elif bits < dtype.bits and dtype.is_integer and dtype.lowest < 0:
        return np.asarray((codes << width - bits).view(f"i{width // 8}") >> width - bits)
    return codes
