"""Files, pipes, spools and outputs that appear whole or not at all. It knows no format."""
