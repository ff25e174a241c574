"""Looking at tensors and holding them against each other."""
