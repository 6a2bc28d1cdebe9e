"""The `ContextParallel` style: what happens where tensors enter and leave a module."""
