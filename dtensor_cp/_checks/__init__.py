"""Finds out whether the ranks agree on their inputs and their random numbers."""
