"""Attention masks that know their own shape, so that hidden work is never done.

Each is a hashable, picklable value and a flex ``mask_mod``. ``a & b`` shows the pairs that both
show, and ``a | b`` those that either shows.

Example:
    >>> documents([3, 5]) & sliding_window(2)
    documents([3, 5]) & sliding_window(2)
"""

from dtensor_cp.masks._block_causal import block_causal as block_causal
from dtensor_cp.masks._causal import causal as causal
from dtensor_cp.masks._documents import documents as documents
from dtensor_cp.masks._neighborhood import neighborhood as neighborhood
from dtensor_cp.masks._neighborhood import sliding_tile as sliding_tile
from dtensor_cp.masks._prefix import prefix_lm as prefix_lm
from dtensor_cp.masks._window import sliding_window as sliding_window

# A new mask needs only its import above.
__all__ = [name for name in dir() if not name.startswith("_")]
