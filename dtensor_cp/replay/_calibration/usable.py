"""Which replays show the speed of a link. This is known before they run."""

from dtensor_cp.replay._plan import Plan
from dtensor_cp.replay._row import GATHERS, SCATTERS
from dtensor_cp.replay._steps import Step

# How often the other ranks' parts of a message pass over a rank's link.
PASSES = {"all_reduce": 2, "all_to_all": 1, **dict.fromkeys((*GATHERS, *SCATTERS), 1)}
LARGE_ENOUGH = 2**18


def is_usable(step: Step) -> bool:
    return step.row.operation in PASSES and step.members > 1 and not step.row.overlap


def check_usable(plan: Plan) -> None:
    if plan.options.check:
        raise ValueError("the check distorts times, so no profile fits them. Leave it out.")
    steps = (step for schedule in plan.schedules for step in set(schedule.steps))
    if not any(is_usable(step) and _travelling(step) >= LARGE_ENOUGH for step in steps):
        raise ValueError(
            "a profile needs a blocking all-to-all, all-reduce, all-gather or reduce-scatter of "
            f"{LARGE_ENOUGH // 2**10} KiB or more between ranks, and this replay has none. Raise "
            "--scale, or run `dtensor-cp calibrate`, which has a workload of its own."
        )


def _travelling(step: Step) -> int:
    """The step's size, less the share that uneven splits keep at home."""
    splits = step.row.splits
    if splits is None or not step.size:
        return step.size
    return step.size * max(sum(line) - line[i] for i, line in enumerate(splits)) // step.row.size
