"""One module per command: options in, one library call, a report out."""
