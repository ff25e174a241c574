"""The sizes that decide how fast data moves to a device and back. None of them changes a result."""

from typing import NamedTuple


class Tuning(NamedTuple):
    threads: int  # each has a queue. On a GPU they mostly copy, and it takes many to fill the bus
    chunk_values: int  # in a chunk of a file, for which each thread has buffers
    largest_chunk: int  # between arrays in memory
    piece_bytes: int  # in one transfer
    pieces: int  # that a queue may have under way
    product_rows: int  # in a chunk of a product
    panel_values: int  # how much of a product's B a thread uploads at a time
    flushes: bool = True  # whether each transfer is flushed, lest the driver hold it back


FOR_GPU = Tuning(
    threads=16,
    chunk_values=1 << 22,
    largest_chunk=1 << 23,
    piece_bytes=1 << 23,
    pieces=2,
    product_rows=1024,
    panel_values=1 << 22,
)
FOR_NVIDIA = FOR_GPU._replace(flushes=False)  # its driver starts each command by itself
FOR_CPU = Tuning(
    threads=2,
    chunk_values=1 << 20,
    largest_chunk=1 << 20,
    piece_bytes=1 << 20,
    pieces=4,
    product_rows=256,
    panel_values=1 << 20,
)
