"""Runs a rank's plan: exchanges K/V, calls kernels and merges their states."""
