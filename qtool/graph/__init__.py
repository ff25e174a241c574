"""A model's operators in order, on whole tensors."""
