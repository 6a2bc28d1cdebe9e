"""Generated cases. A quick seeded part runs by default, and the long run under ``-m slow``."""

import random

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

PIECE = 500  # cases in each test of the long run
# For the details of a case, which Hypothesis would keep too close to their simplest values.
randoms = st.integers(0, 2**32).map(lambda number: _Random(number))


class _Random(random.Random):
    def __init__(self, number):
        super().__init__(number)
        self.number = number

    def __repr__(self):
        return f"Random({self.number})"


def generated(quick, long, **strategies):
    """Makes a test of ``check(**drawn)``. Each piece of the long run has a seed of its own."""
    pieces = [
        pytest.param(number, PIECE, id=f"piece{number}", marks=pytest.mark.slow)
        for number in range(1, long // PIECE + 1)
    ]

    def decorate(check):
        @pytest.mark.parametrize(("number", "cases"), [pytest.param(0, quick, id="quick"), *pieces])
        def test(number, cases):
            checked = []

            @seed(number)
            @settings(
                max_examples=cases,
                deadline=None,
                database=None,
                phases=[Phase.generate],  # the cases are tiny already, and ranks are slow to rerun
                suppress_health_check=list(HealthCheck),
            )
            @given(st.fixed_dictionaries(strategies))
            def run(case):
                fresh = {k: _Random(v.number) for k, v in case.items() if isinstance(v, _Random)}
                checked.append(check(**case | fresh))

            run()
            assert len(checked) >= cases

        return test

    return decorate
