"""Least squares for a few costs, none of which can be negative."""

from collections.abc import Sequence
from itertools import combinations

import torch


def fit_costs(
    amounts: Sequence[Sequence[float]], seconds: Sequence[float], power: float = 1
) -> tuple[list[float], float]:
    """The cost of a unit of each column of ``amounts``, and the error that is left.

    Each error is divided by its time to the ``power``: 1 makes it relative.

    >>> [round(cost, 6) for cost in fit_costs([[1, 10], [1, 30]], [3, 7])[0]]
    [1.0, 0.2]
    >>> [round(cost, 6) for cost in fit_costs([[1, 10], [1, 30]], [1, 7], power=0)[0]]
    [0.0, 0.22]
    """
    times = torch.tensor(seconds, dtype=torch.float64, device="cpu")[:, None]
    matrix, target = times.new_tensor(amounts) / times**power, times / times**power
    norms = matrix.norm(dim=0).clamp(min=1e-300)
    matrix, columns = matrix / norms, range(len(norms))
    best, least = torch.zeros_like(norms), float(target.norm())
    for used in (list(some) for n in columns for some in combinations(columns, n + 1)):
        costs = torch.linalg.lstsq(matrix[:, used], target, driver="gelsd").solution
        error = float((matrix[:, used] @ costs - target).norm())
        if costs.min() >= 0 and error < least:
            best, least = torch.zeros_like(norms), error
            best[used] = costs[:, 0]
    return (best / norms).tolist(), least
