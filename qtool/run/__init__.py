"""Carries plans out: the stream, the passes over the data, and the threads."""
