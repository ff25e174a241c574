"""A test bench's files: decimal tables, words for `$readmemh`, and C arrays.

Text has no random access, so it is parsed once into a spool file, and written from one.
"""
