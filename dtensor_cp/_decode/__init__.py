"""Decoding over keys that stay where they are: each rank attends to its own, and states travel."""
