"""`.gguf`, the file of ggml and llama.cpp: typed keys, a record for each tensor, then the data."""

from qtool.formats.gguf.reading import GgufInput, read
from qtool.formats.gguf.writing import check, size, write

__all__ = ["GgufInput", "check", "read", "size", "write"]
