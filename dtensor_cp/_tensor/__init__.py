"""The DTensor that carries its token order, and the rules for torch's ops on it."""

from dtensor_cp._tensor import sharded  # noqa: F401  (first: it loads the rules, which need it)
