"""`.hex` and `.mem`: words of hex digits, as `$readmemh` reads and `$writememh` writes them.

A word holds the bits of one value, or of several with the first one lowest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.limits import WORD_BITS
from qtool.formats.text import debuggers, spooled
from qtool.formats.text.labels import OUT_OF_ORDER, Count, without_symbols
from qtool.formats.text.lines import SPACE, Block, Text, uncommented
from qtool.formats.text.numbers import UNKNOWN_BITS, hex_bytes, hex_values, not_a_number
from qtool.formats.text.titles import rows_of
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import ceil_div
from qtool.types.table import UINT8

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
# A row starts with a digit or an address, or has only hex words.
_ROW = (
    r"""[ \t,;\[{"]*+(?:-?[\d@:]|(?i:[a-fxz?_'\d]++ ?:?(?:[ \t,;]++[a-fxz?_'\d]++)*+[ \t,;]*$))"""
)


class _Words:
    """A file's words, kept as bytes in the spool file, and how they were written."""

    def __init__(self, file: InputFile, blocks: Callable[[], Iterable[Block]]) -> None:
        self._blocks = blocks
        self.count, self.top_bit = 0, False  # whether any word starts with 8 or more
        self.fewest, self.most = WORD_BITS, 0  # digits in a word
        self.parts: list[Region] = []
        self._addresses = Count()
        for block in blocks():
            try:
                self._add(file, block)
            except ValueError:
                raise _bad_word(block) from None

    def _add(self, file: InputFile, block: Block) -> None:
        (starts, stops), characters = block.bounds, block.characters
        if not starts.size:
            return
        at, colon = characters[starts] == ord("@"), characters[stops - 1] == ord(":")
        is_address = at | colon
        starts, stops = starts + at, stops - colon
        if "x" in block.text:
            zero, letter = (characters.take(starts + place, mode="clip") for place in (0, 1))
            prefixed = (zero == ord("0")) & (letter == ord("x")) & (stops - starts > 2)
            # Among words that have no prefix, 0x12 has an unknown digit.
            starts = starts + 2 * (prefixed & (is_address | prefixed[~is_address].all()))
        if (stops - starts).max() > WORD_BITS // 4:
            raise block.error(int((stops - starts).argmax()), f"is wider than {WORD_BITS} bits")
        places, words = np.flatnonzero(is_address), np.flatnonzero(~is_address)
        before = self.count + places - np.arange(places.size)
        if words.size:
            first, last = starts[words], stops[words]
            found = np.ascontiguousarray(hex_bytes(block, first, last))
            self.parts.append(Region(UINT8, found.shape, *file.scratch.reserve(found.size)))
            self.parts[-1].write(0, found.reshape(-1))
            self.count += words.size
            self.fewest = min(self.fewest, int((last - first).min()))
            self.most = max(self.most, int((last - first).max()))
            self.top_bit |= bool(characters[first].max() >= ord("8"))
        if places.size:
            addresses = hex_values(block, starts[places], stops[places])
            in_bytes = before * (self.most // 2 if colon.any() else 1)
            fault = self._addresses.first_fault(addresses, [before, in_bytes])
            if fault is not None:
                raise block.error(places[fault], OUT_OF_ORDER)

    def error(self, part: int, index: int, problem: str) -> InputError:
        """Make an error that quotes a word of one of `parts`. The text is read again for it."""
        found = (
            (block, [i for i, word in enumerate(block.words) if word[0] != "@" and word[-1] != ":"])
            for block in self._blocks()
        )
        block, words = next(islice((pair for pair in found if pair[1]), part, None))
        return block.error(words[index], problem)

    def widened(self, bits: int) -> Iterator[NDArray]:
        """Yield the words as [word, byte], with as many bytes as `bits` take."""
        for part in self.parts:
            found = part.values()[:, : ceil_div(bits, 8)]
            yield np.pad(found, [(0, 0), (0, ceil_div(bits, 8) - found.shape[1])])


def read(file: InputFile, options: ReadOptions) -> Input:
    return read_text(Text(file), options)


def read_text(text: Text, options: ReadOptions) -> Input:
    start, label = text.start(), text.label
    if record := re.search(r'// (\{"qtool".*)', start.text):
        options = _as_recorded(record[1], options, label)
    if re.search(r"(?m)^(:[\dA-Fa-f]{10}|S[0-3][\dA-F]{8})", start.text[:200]):
        raise InputError(f"{label} is Intel HEX: convert it with objcopy -I ihex -O verilog")
    order = debuggers.byte_order(start, _type(options, label).bits)
    passed_over: list[str] = []

    def blocks() -> Iterator[Block]:
        plain = uncommented(text if order is None else debuggers.as_bytes(text, order))
        return map(_plain, rows_of(plain, _ROW, passed_over))

    words = _Words(text.file, blocks)
    dtype = _type(options, label)
    shape = options.likely_shape if options.shape is None else options.shape
    count = None if shape is None else math.prod(shape)
    if not words.count and count != 0:
        raise InputError(f"{label} holds no words of hex digits")
    is_memory = order is not None or (debuggers.is_dump(start) and count is None)
    if is_memory and 4 * words.most != dtype.bits:
        bits, joins = 4 * words.most, True
    else:
        bits, joins = _layout(words, dtype, count, options.word_bits, label)
    pieces = _joined(words, dtype, bits) if joins else _single(words, dtype, bits)
    codes = spooled.collected(text.file, dtype, pieces)
    padded = count is not None and joins and words.count == ceil_div(count * dtype.bits, bits)
    found = count if padded and count else codes.size
    shape = spooled.shape_for(found, options, label)
    values = spooled.shaped(codes, dtype, (found,) if shape is None else shape)
    suffix = ".mem" if suffix_of(label) == ".mem" else ".hex"
    opened = spooled.TextInput(text.file, suffix, values, passed_over)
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
        yield from comments(output, entry)
        yield from word_lines(entry.values, output.word_bits or entry.values.dtype.bits)

    return spooled.written(output, [Entry(e.name, e.values) for e in output.entries], text)


def comments(output: Output, entry: Entry[Reader]) -> Iterator[bytes]:
    yield spooled.comment(entry, word_bits=output.word_bits or entry.values.dtype.bits)
    yield from (f"// {line}\n".encode() for line in output.notes_on(entry.name))


def word_lines(values: Reader, bits: int) -> Iterator[bytes]:
    """Yield the values as lines of one word each, many lines at a time."""
    step = 8 * bits * max(1, (1 << 13) // bits)  # whole words and whole bytes
    for start in range(0, values.size, step):
        count = min(step, values.size - start)
        yield _spelled(values, values.chunk(start, count), count, bits)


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
    words: _Words, dtype: DType, count: int | None, given: int | None, label: str
) -> tuple[int, bool]:
    """Return the bits of a word, and whether words join into one stream or are a value each."""
    written, own = 4 * words.most, 4 * ceil_div(dtype.bits, 4)
    if given and written > 4 * ceil_div(given, 4) and written > own:
        raise InputError(f"{label} has words of {written} bits, and --word-bits is {given}")
    # The option may be meant for the output, so words that just fit a value stay as they are.
    bits = given if given and written != own else written
    can_join = (
        bits % 8 == 0 and bits != dtype.bits and not (bits % dtype.bits and dtype.bits % bits)
    )
    problem = f"{label} has words of {bits} bits, and {dtype} has {dtype.bits}"
    if count and words.count != count and can_join:
        if words.count == ceil_div(count * dtype.bits, bits) or bits > own:
            return bits, True
    elif bits > own and count is None:
        if given and can_join:
            return bits, True
        raise InputError(
            f"{problem}: give --word-bits {bits} if each holds several values, or --shape"
        )
    all_narrow = bits < own and not given and words.fewest == words.most
    if all_narrow and dtype.is_float:
        raise InputError(f"{problem}: check the type")
    if all_narrow and dtype.lowest < 0 and words.top_bit:
        raise InputError(
            f"{problem}: check the type, or give --word-bits {bits} to extend their sign"
        )
    return (bits if given or bits > own else dtype.bits), False


def _plain(block: Block) -> Block:
    """Return the block in lower case, without Verilog's `8'h` and underscores, or gdb's symbols."""
    text = without_symbols(block.text).lower().replace("_", "")
    if "'" in text:
        text = re.sub(r"\b\d*'s?h(?= *[\w?]++(?!'))", "", text)
    if ":" in text and not _colons_end_words(text):
        text = text.replace(" :", ":").replace(":", ": ")
    return block.with_text(text)


def _colons_end_words(text: str) -> bool:
    """Tell whether each colon has a space after it and none before, more quickly than a search."""
    characters = np.frombuffer(f" {text} ".encode(), np.uint8)
    is_colon, is_space = characters[1:-1] == ord(":"), characters == SPACE
    return not (is_colon & (is_space[:-2] | ~is_space[2:])).any()


def _bad_word(block: Block) -> InputError:
    prefix = "(0x)?" if all(word[:2] == "0x" or word[-1] == ":" for word in block.words) else ""
    good = re.compile(rf"{prefix}[\da-f]+|@(0x)?[\da-f]+|(0x)?[\da-f]+:")
    index = next((i for i, word in enumerate(block.words) if not good.fullmatch(word)), 0)
    if re.fullmatch(r"[\da-fxz?]+", block.words[index]):
        return block.error(index, UNKNOWN_BITS)
    if re.fullmatch(r"[-+]?[\d.]+(e.*)?", block.words[index]):
        return block.error(index, "has a sign or a point: if it is decimal, name the file .txt")
    return not_a_number(block, index)


def _joined(words: _Words, dtype: DType, bits: int) -> Iterator[NDArray]:
    for found in words.widened(bits):
        data = found.reshape(-1)
        yield (
            dtype.packing.unpack(data, dtype.count(data.size), dtype.bits) if dtype.packed else data
        )


def _single(words: _Words, dtype: DType, bits: int) -> Iterator[NDArray]:
    """Yield a code for each word. A narrow word's sign is extended; a wide word's must be so."""
    size, is_signed = dtype.storage.itemsize, dtype.is_integer and dtype.lowest < 0
    for part, found in enumerate(words.widened(max(bits, 8 * size))):
        codes = np.ascontiguousarray(found[:, :size]).view(f"u{size}").reshape(-1)
        if bits > dtype.bits:
            each_bit = np.unpackbits(found, 1, bits, "little")
            negative = each_bit[:, dtype.bits - 1 :].all(axis=1) & is_signed
            if not (fits := negative | ~each_bit[:, dtype.bits :].any(axis=1)).all():
                raise words.error(part, int(np.argmin(fits)), f"does not fit {dtype}")
        elif bits < dtype.bits and is_signed:
            codes = (codes << 8 * size - bits).view(f"i{size}") >> 8 * size - bits
        yield codes
