"""Statistics of a model's layers, from a file or from running it, and the order of its blocks."""
