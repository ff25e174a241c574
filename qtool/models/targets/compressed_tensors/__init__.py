"""The checkpoints that transformers and vLLM load through the compressed-tensors library."""
