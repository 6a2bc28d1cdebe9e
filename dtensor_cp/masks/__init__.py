"""Attention masks that know their own shape, so that hidden work is never done.

Each is a hashable, picklable value and a flex ``mask_mod``. ``a & b`` shows the pairs that both
show, and ``a | b`` those that either shows.

Example:
    >>> documents([3, 5]) & sliding_window(2)
    documents([3, 5]) & sliding_window(2)
"""

from dtensor_cp.masks._causal import causal
from dtensor_cp.masks._documents import documents
from dtensor_cp.masks._prefix import prefix_lm
from dtensor_cp.masks._window import sliding_window

__all__ = ["causal", "documents", "prefix_lm", "sliding_window"]
