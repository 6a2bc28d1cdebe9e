"""The op rules, by family. `routes` says what a rule is."""

from dtensor_cp._tensor.rules import (  # noqa: F401
    attention,
    counting,
    indexing,
    joining,
    layers,
    losses,
    pointwise,
    products,
    reductions,
    scattering,
    views,
)
