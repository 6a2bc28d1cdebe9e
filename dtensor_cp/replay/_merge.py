"""Merges the logs of a mesh's ranks into rows."""

from collections.abc import Sequence
from typing import Any

from dtensor_cp.replay._row import COLLECTIVES, Row
from dtensor_cp.replay._splits import Splits

Event = dict[str, Any]


def merged(logs: Sequence[list[Event]]) -> list[Row]:
    """Ranks start collectives in one order, but each may wait at its own time: rank 0's counts."""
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

    for i, events in enumerate(
        zip(*starts, strict=False)
    ):  # logs of unlike lengths differ at an end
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
