"""What `verify` returns."""

from dataclasses import asdict, dataclass

import torch

from dtensor_cp._core.collectives import Ranks, gather_json

_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify`, the same on every rank. It is true if ``ok``, and prints as text.

    Attributes:
        errors: For each output, loss, gradient and buffer, by name: the largest difference from
            one process, relative to the largest value.
        tolerance: The largest error that counts as rounding.
        first_module: Where the runs part, as ``named_modules()`` names it: ``""`` is the model's
            own code. None if ``ok``.
        gathers: Each op that gathered the whole sequence, as ``"op at file:line"``.
        notes: What was changed or left out to make the comparison.

    Example:
        >>> Verification({"output": 2e-7}, 1e-4, None, ["sort at model.py:12"], [])
        Matches one process: the largest error is 2.0e-07, and the tolerance 1.0e-04.
        Ops that gathered the whole sequence:
          sort at model.py:12
    """

    errors: dict[str, float]
    tolerance: float
    first_module: str | None
    gathers: list[str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether all errors are within the tolerance. A gather is exact, so it does not count."""
        return all(error <= self.tolerance for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        largest = max(self.errors.values(), default=0)
        figures = f"the largest error is {largest:.1e}, and the tolerance {self.tolerance:.1e}."
        where = f"module {self.first_module!r}" if self.first_module else "the model's own code"
        verdict = "Matches one process" if self else f"Differs from one process, first in {where}"
        wrong = [f"  {name}: {e:.1e}" for name, e in self.errors.items() if e > self.tolerance]
        lines = [f"{verdict}: {figures}", *wrong[:_SHOWN]]
        if len(wrong) > _SHOWN:
            lines.append(f"  and {len(wrong) - _SHOWN} more")
        if self.gathers:
            lines += ["Ops that gathered the whole sequence:", *(f"  {g}" for g in self.gathers)]
        return "\n".join([*lines, *self.notes])


def agreed(own: Verification, ranks: Ranks, device: torch.device) -> Verification:
    """The worst of the ranks' findings."""
    reports = [Verification(**one) for one in gather_json(asdict(own), ranks, device)]
    errors: dict[str, float] = {}
    for report in reports:
        errors |= {name: max(e, errors.get(name, 0)) for name, e in report.errors.items()}
    # A rank whose own part is right sees the fault only later, in a module around the faulty one.
    blamed = [report.first_module for report in reports if report.first_module is not None]
    module = max(blamed, key=lambda name: len(name and name.split(".")), default=None)
    gathers = list(dict.fromkeys(site for report in reports for site in report.gathers))
    return Verification(errors, reports[0].tolerance, module, gathers, reports[0].notes)
