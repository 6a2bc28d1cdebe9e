"""What each of torch's ops does on sharded tensors. A file registers its rules when it is imported.

`_tensor/rule_table.py` says what a rule is.
"""

from dtensor_cp._compile import graphs  # noqa: F401
from dtensor_cp._ops import (  # noqa: F401
    autograd,
    convolutions,
    ctc,
    custom_functions,
    encoder,
    factories,
    first_layers,
    indexing,
    joining,
    layers,
    losses,
    pointwise,
    pooling,
    products,
    reductions,
    registered,
    scans,
    scattering,
    sdpa,
    shifts,
    unpatching,
    views,
)
