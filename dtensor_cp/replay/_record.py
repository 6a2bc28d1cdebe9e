"""`record`: captures the collectives of a live run, and merges the ranks' logs into a workload."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dtensor_cp.replay._row import COLLECTIVES, Row, Splits
from dtensor_cp.replay._workload import Workload

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
Event = dict[str, Any]


class Recording:
    """What `record` yields. Its ``workload`` is ready when the block has ended.

    Example::

        with record(mesh) as recording:
            for _ in range(2):
                dist.all_reduce(torch.ones(1000), group=mesh.get_group())
                recording.end_iteration()
        print(recording.workload)
    """

    def __init__(self, end_iteration: Callable[[], None]) -> None:
        self._end_iteration = end_iteration
        self._workload: Workload | None = None

    def end_iteration(self) -> None:
        """Closes an iteration. Without it, the whole block is one. Call it on every rank."""
        self._end_iteration()

    @property
    def workload(self) -> Workload:
        """The rows of all ranks, merged. Every rank has them once the block has ended."""
        if self._workload is None:
            raise RuntimeError("the workload is there only once the `record` block has ended.")
        return self._workload


@contextmanager
def record(mesh: "DeviceMesh") -> Iterator[Recording]:
    """Records the collectives on a 1-D ``mesh`` and its sub-groups, and the time between them.

    Every rank of the mesh enters the block. The mesh becomes the workload's cp group. Traffic that
    a workload cannot hold there is left out, with a warning, and its time counts as computation.

    Example::

        with record(mesh) as recording:
            model(input_ids=ids, labels=ids).loss.backward()
        if mesh.get_local_rank() == 0:
            recording.workload.save("step.csv")
    """
    import torch.distributed as dist

    from dtensor_cp._compat.watching import watching
    from dtensor_cp._core.failures import log_of
    from dtensor_cp._core.nodes import ranks_per_node
    from dtensor_cp._tensor.context import ranks_of
    from dtensor_cp.replay import _world
    from dtensor_cp.replay._recorder import CollectiveRecorder

    if mesh.ndim != 1:
        raise ValueError(f"record takes a 1-D mesh, not {mesh.ndim}-D. Pass a slice: mesh['cp'].")
    group = mesh.get_group()
    if type(group) is not dist.ProcessGroup:
        raise ValueError(
            f"record cannot see the collectives of a {type(group).__name__}, which is written in "
            "Python. Record on gloo or NCCL."
        )
    device = _world.device_of(group)
    # The collectives of these two run once, and belong to no step.
    log_of(group)
    ranks_per_node(ranks_of(mesh), device)
    recorder = CollectiveRecorder(dist.get_process_group_ranks(group), device)
    recording = Recording(recorder.end_iteration)
    with watching(recorder):
        yield recording
    logs = _world.gather(recorder.finish(), device, group)
    recording._workload = Workload(_merged(logs))
    if recorder.left_out:
        kinds = ", ".join(f"{count:,} of {kind}" for kind, count in recorder.left_out.items())
        warnings.warn(f"the recording leaves out these calls: {kinds}.", stacklevel=3)


def _merged(logs: Sequence[list[Event]]) -> list[Row]:
    """The rows for all ranks' logs. Each rank may wait at its own time, and rank 0's counts."""
    starts = [[event for event in log if event["operation"] != "wait"] for log in logs]
    _check_same(starts)
    rows = [Row("epoch_end")]  # there is no initialisation
    fields: dict[int, dict[str, Any]] = {}  # of each collective, by its index in rank 0's log
    places: dict[int, int] = {}
    matrices: dict[Splits, Splits] = {}
    everyone = zip(*starts, strict=True)
    for index, (event, seconds) in enumerate(zip(logs[0], _gaps(logs), strict=True)):
        operation = event["operation"]
        if operation == "wait":
            started = event["index"]
            if not logs[0][started]["overlap"]:
                continue
        if operation != "end" or rows[-1].operation != "epoch_end" or len(rows) == 1:
            rows.append(Row("computation", "cp", stage=event["stage"], seconds=seconds))
        if operation == "wait":
            later = len(rows) - 1 - places[started]
            rows[places[started]] = Row(**fields[started], wait_after=later)
            continue
        events = next(everyone)
        if operation in COLLECTIVES:
            fields[index], places[index] = _fields(events, matrices), len(rows)
            rows.append(Row(**fields[index]))
        elif rows[-1].operation != "epoch_end":
            rows.append(Row("epoch_end"))
    return rows


def _gaps(logs: Sequence[list[Event]]) -> list[list[float]]:
    """For each of rank 0's events, each rank's time before it."""
    columns = []
    pattern = _between_starts(logs[0])
    for log in logs:
        column: list[float] = []
        for theirs, wanted in zip(_between_starts(log), pattern, strict=True):
            # A rank that waits more or less often than rank 0 keeps its total.
            kept = theirs[: len(wanted) - 1]
            column += [*kept, *[0.0] * (len(wanted) - 1 - len(kept)), sum(theirs[len(kept) :])]
        columns.append(column)
    return [list(gaps) for gaps in zip(*columns, strict=True)]


def _between_starts(log: list[Event]) -> list[list[float]]:
    stretches: list[list[float]] = [[]]
    for event in log:
        stretches[-1].append(event["before"])
        if event["operation"] != "wait":
            stretches.append([])
    return stretches[:-1]


def _check_same(starts: Sequence[list[Event]]) -> None:
    def what(event: Event) -> str:
        if event["operation"] not in COLLECTIVES:
            return "the end of the block" if event["operation"] == "end" else "end_iteration"
        size = f" of {event['size']:,} bytes" if event["size"] else ""
        root = f" with root {event['root']}" if event["root"] else ""
        return f"{event['operation']}{size}{root} on {event['subgroup'] or 'the mesh'}"

    # Logs of unlike lengths differ where the shortest ends.
    for i, events in enumerate(zip(*starts, strict=False)):
        for member, event in enumerate(events):
            if what(event) != what(events[0]):
                raise ValueError(
                    f"cannot merge the recording: call {i} is {what(events[0])} on member 0 and "
                    f"{what(event)} on member {member}. The members must make the same calls, "
                    "and only an all-to-all may differ in size."
                )


def _fields(events: Sequence[Event], matrices: dict[Splits, Splits]) -> dict[str, Any]:
    first, n = events[0], len(events)
    fields = {name: first[name] for name in ("operation", "size", "stage", "root", "subgroup")}
    if first["operation"] == "all_to_all":
        sent = [dict(event["sent"]) for event in events]
        splits = Splits([[sizes.get(member, 0) for member in range(n)] for sizes in sent])
        fields["splits"] = matrices.setdefault(splits, splits)
    return {**fields, "group": "cp", "group_size": n}
