"""Our own CPU kernels, in C++. Where they cannot be built, torch's kernels do the same work."""
