"""Whether a training step fits a GPU, found by running it on fake tensors."""
