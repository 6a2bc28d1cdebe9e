"""Attention masks that know their own shape, so that hidden work is never done."""

from dtensor_cp.masks._causal import causal

__all__ = ["causal"]
