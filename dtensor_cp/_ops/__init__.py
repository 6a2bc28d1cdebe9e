"""The op rules, by family. `routes` says what a rule is."""

from dtensor_cp._ops import (  # noqa: F401
    counting,
    indexing,
    joining,
    layers,
    losses,
    pointwise,
    products,
    reductions,
    scattering,
    sdpa,
    views,
)
