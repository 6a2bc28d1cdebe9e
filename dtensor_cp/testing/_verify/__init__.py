"""Runs a model with and without context parallelism, and says where the two differ."""
