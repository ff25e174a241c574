"""The programs that load a converted model, and how each wants it stored."""
