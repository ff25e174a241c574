"""The library: one module for each job. The package exports their public names."""
