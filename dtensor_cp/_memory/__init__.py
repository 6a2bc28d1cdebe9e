"""Ways to hold less of a rank's tokens at once. They take plain tensors, and no process group."""
