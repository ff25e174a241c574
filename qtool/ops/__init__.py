"""The operations: frozen parameters, each with its NumPy definition."""
