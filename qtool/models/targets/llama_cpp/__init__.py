"""llama.cpp's conventions for a GGUF model: which tensors get which type, and how it is stored."""
