"""Runs a plan on this rank, and collects every rank's marks."""

import socket
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dtensor_cp.replay import _world
from dtensor_cp.replay._calls import Binder, BoundRow
from dtensor_cp.replay._check import Checker
from dtensor_cp.replay._plan import ReplayPlan, in_units
from dtensor_cp.replay._result import Result
from dtensor_cp.replay._timeline import Run, Timeline
from dtensor_cp.replay._world import clock_for

# Of free memory. gloo makes copies of a message as it works.
_USABLE = {"cpu": 0.5, "cuda": 0.9}
_UPDATES = 100  # of a progress bar


class Refusal(ValueError):
    """The ranks have found together that they cannot run the plan."""


class DeliveryError(RuntimeError):
    """A message arrived with other values than were sent."""


def run(
    plan: ReplayPlan | ValueError,
    device: torch.device,
    progress: Callable[[int], Any] | None = None,
) -> Result:
    """Replays the plan on every rank. A rank without one passes its error, so that all raise.

    ``progress`` is told now and then how many steps are done.
    """
    plan, hosts = _agree(plan, device)
    rank = dist.get_rank()
    binder = Binder(plan, rank, device)
    checker = Checker(rank, device) if plan.options.check else None
    with _world.process_groups(plan, device) as groups:
        calls = binder.calls(groups)
        _world.gather(None, device)  # starts the ranks together
        marks = _walk(calls, plan.schedule_of(rank).waits, checker, device, progress)
        everyone = _world.gather_bytes(marks.tobytes(), device)
    if checker is not None:
        _raise_if_wrong(plan, _world.gather([len(checker.wrong), checker.wrong[:1]], device))
    timelines = [
        Timeline(plan.schedule_of(one), array("d", data)) for one, data in enumerate(everyone)
    ]
    # Plain copies: a process that unpickled torch's subclasses of str would import torch.
    backend, version = "".join(dist.get_backend()), "".join(torch.__version__)
    return Result(plan, Run(timelines, hosts, device.type, backend, version))


def _walk(
    calls: list[BoundRow],
    waits: dict[int, list[int]],
    checker: Checker | None,
    device: torch.device,
    progress: Callable[[int], Any] | None,
) -> "array[float]":
    """Makes the calls. Returns the times around each start and wait, as `Timeline` reads them."""
    clock = clock_for(device)
    mark, every = clock.mark, max(1, -(-len(calls) // _UPDATES))
    waited = {i for steps in waits.values() for i in steps}
    in_flight: dict[int, Any] = {}
    for i, call in enumerate(calls):
        if progress is not None and i % every == 0:
            progress(i)
        if checker is not None:
            checker.fill(i, call)
        mark()
        work = call.start()
        mark()
        if i in waited:
            in_flight[i] = work
        elif checker is not None:
            checker.verify(i, call)
        for earlier in waits.get(i, ()):
            mark()
            in_flight.pop(earlier).wait()
            mark()
            if checker is not None:
                checker.verify(earlier, calls[earlier])
    return clock.read()


def _agree(plan: ReplayPlan | ValueError, device: torch.device) -> tuple[ReplayPlan, list[str]]:
    """Checks that all ranks have the same plan, and room for it. Returns it, and their hosts."""
    mine: dict[str, Any] = {"host": socket.gethostname(), "free": _world.free_memory(device)}
    mine |= {"digest": plan.digest()} if isinstance(plan, ReplayPlan) else {"error": str(plan)}
    ranks = _world.gather(mine, device)
    if isinstance(plan, ValueError):
        raise plan
    for rank, theirs in enumerate(ranks):
        if "error" in theirs:
            raise Refusal(f"on rank {rank}: {theirs['error']}")
        if theirs["digest"] != ranks[0]["digest"]:
            raise Refusal(
                f"ranks 0 and {rank} have different workloads or options. Give every rank the "
                "same ones; a pipeline's workload holds all of its stages."
            )
    pools = [
        theirs["host"] if device.type == "cpu" else f"the GPU of rank {rank}"
        for rank, theirs in enumerate(ranks)
    ]
    needed: Counter[str] = Counter()
    for rank, pool in enumerate(pools):
        needed[pool] += plan.schedule_of(rank).buffer_bytes
    share = _USABLE[device.type]
    for pool, theirs in zip(pools, ranks, strict=True):
        if theirs["free"] is not None and needed[pool] > (allowed := int(share * theirs["free"])):
            limit = f"the limit is {share:.0%} of its free memory, or {in_units(allowed)}"
            raise Refusal(plan.too_large(needed[pool], allowed, f"the buffers on {pool}", limit))
    return plan, [theirs["host"] for theirs in ranks]


def _raise_if_wrong(plan: ReplayPlan, reports: list[Any]) -> None:
    firsts = [(first[0], rank) for rank, (count, first) in enumerate(reports) if count]
    if firsts:
        i, rank = min(firsts)
        row = plan.schedule_of(rank).steps[i].row
        raise DeliveryError(
            f"{plan.where(plan.topology.stage_of(rank), i, 'operation')}: this {row.operation} on "
            f"the {row.group} group delivered wrong values to rank {rank}. Wrong deliveries in "
            f"all: {sum(count for count, _ in reports):,}. Test that rank's device and links."
        )
