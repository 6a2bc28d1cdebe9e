"""A call of one of torch's kernels, or of plain torch ops, for each tile. It takes any input."""
