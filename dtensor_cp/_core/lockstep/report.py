"""Writes the error that shows which collective each rank was in."""

import linecache
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# A collective's number, what must be the same on each rank, further details, and the user's line.
Entry = tuple[int, str, Mapping[str, object], str, int]
Step = dict[str, Any]  # an entry, as it travels

DIFFERENT_COLLECTIVES = (
    "Ranks are in different collectives, and would wait for each other forever. All ranks of a "
    "context group must make the same calls, with the same shapes and weights. An op that reads "
    "across a sharded sequence is such a call, as mean() and full_tensor() are: run it on every "
    "rank, and keep only the printing or saving under `if rank == 0`."
)
_SHOWN_RANKS = 8


def portable(entries: Iterable[Entry]) -> list[Step]:
    """Log entries in a form that can be sent as JSON."""
    return [
        {
            "number": number,
            "kind": kind,
            "details": {subject: str(detail) for subject, detail in details.items()},
            "line": f"{file}:{line}: {linecache.getline(file, line).strip()}".rstrip(": "),
        }
        for number, kind, details, file, line in entries
    ]


def verdict(fault: str, histories: Mapping[int, list[Step]], absent: list[int]) -> str:
    """The text of the error.

    A rank's history ends with its last collective on any group, after those on this one.
    """
    rows: dict[int, dict[int, Step]] = {}
    for rank, history in histories.items():
        for step in history[:-1]:
            rows.setdefault(step["number"], {})[rank] = step

    def differing(field: str) -> list[int]:
        return [n for n in sorted(rows) if _differ(rows[n].values(), lambda step: step[field])]

    lines, places = [fault], differing("kind")[:1] or differing("details")[-1:]
    last = {rank: history[-1] for rank, history in histories.items() if history}
    lines += _listed(last | rows[places[0]] if places else last)
    # An extra collective may have met one of the same size, so that the error comes later.
    apart = [n for n in differing("line") if places and n <= places[0]]
    while len(apart) > 1 and apart[-2] == apart[-1] - 1:
        apart.pop()
    if apart and apart[-1] != places[0]:
        lines += ["Before that, they met from different lines:", *_listed(rows[apart[-1]])]
    if absent:
        lines.append(f"No word came from {_named(absent)}.")
    return "\n".join([*lines, "The group cannot be used again."])


def _differ(steps: Iterable[Step], key: Callable[[Step], object]) -> bool:
    first, *others = map(key, steps)
    return any(other != first for other in others)


def _listed(steps: Mapping[int, Step]) -> list[str]:
    """One entry for each set of ranks that do the same, with only the details that set it apart."""
    ranks_by_text: dict[str, list[int]] = {}
    with_details = [step["details"] for step in steps.values() if step["details"]]
    for rank, step in sorted(steps.items()):
        details = "".join(
            f"; {subject} is {detail}"
            for subject, detail in step["details"].items()
            if any(others.get(subject) != detail for others in with_details)
        )
        ranks_by_text.setdefault(f"{step['kind']}{details}\n    at {step['line']}", []).append(rank)
    return [f"  {_named(ranks)}: {text}" for text, ranks in ranks_by_text.items()]


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _SHOWN_RANKS} more" if len(ranks) > _SHOWN_RANKS else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_SHOWN_RANKS]))}{more}"
