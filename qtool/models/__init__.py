"""What qtool knows of language models."""
