"""One rank's log of its collectives, its waits for them, and the time in between."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dtensor_cp import _compat
from dtensor_cp.replay._topology import divided
from dtensor_cp.replay._world import clock_for

Event = dict[str, Any]

# For each of torch's operators: our operation, and the argument whose bytes are the row's size.
_OPERATIONS = {
    "barrier": ("barrier", None),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "_allgather_base_": ("all_gather_into_tensor", "output_tensor"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", "inputs"),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
}


class CollectiveRecorder:
    def __init__(self, ranks: list[int], device: torch.device) -> None:
        self._index = {rank: i for i, rank in enumerate(ranks)}
        self._events: list[Event] = []
        # Holds each `Work`, so that torch hands the caller the same object and its id stays ours.
        self._in_flight: dict[int, tuple[dist.Work, int]] = {}
        self._lock = threading.RLock()  # backward may run on other threads
        self.left_out: Counter[str] = Counter()
        self._clock = clock_for(device)
        self._clock.mark()

    def collective(self, name: str, arguments: dict[str, Any], start: Callable[[], Any]) -> None:
        event = self._describe(name, arguments)
        if event is None:
            start()
            return
        with self._lock:
            index, work = len(self._events), self._timed(event, start)
            self._forget_finished()
            if work is not None:
                self._in_flight[id(work)] = work, index
                event["overlap"] = bool(arguments.get("async_op", True))

    def wait(self, work: dist.Work, wait: Callable[[], Any]) -> Any:
        with self._lock:
            if (known := self._in_flight.pop(id(work), None)) is not None:
                return self._timed({"operation": "wait", "index": known[1]}, wait)
        return wait()

    def end_iteration(self) -> None:
        with self._lock:
            self._timed({"operation": "epoch_end"}, lambda: None)

    def finish(self) -> list[Event]:
        """The events, each with the seconds that passed outside any event ``before`` it."""
        self._timed({"operation": "end"}, lambda: None)
        self._in_flight.clear()
        marks = self._clock.read()
        for i, event in enumerate(self._events):
            event["before"] = max(0.0, marks[2 * i + 1] - marks[2 * i])
        return self._events

    def _timed(self, event: Event, action: Callable[[], Any]) -> Any:
        event["stage"] = "backward" if _compat.in_backward() else "forward"
        self._events.append(event)
        self._clock.mark()
        try:
            return action()
        finally:
            self._clock.mark()

    def _forget_finished(self) -> None:
        """Drops old `Work` objects, which keep tensors alive. A wait in C++ never reaches us."""
        while len(self._in_flight) > 256:
            del self._in_flight[next(iter(self._in_flight))]

    def _describe(self, name: str, arguments: dict[str, Any]) -> Event | None:
        if name not in _OPERATIONS:
            self.left_out[name.strip("_")] += 1
            return None
        operation, measured = _OPERATIONS[name]
        ranks = dist.get_process_group_ranks(arguments["process_group"])
        members = tuple(self._index.get(rank, -1) for rank in ranks)
        everyone, n = tuple(range(len(self._index))), len(members)
        options = (None, f"block:{n}", f"stride:{max(1, len(everyone) // n)}")
        fitting = [one for one in options if tuple(sorted(members)) in divided(everyone, one)]
        if not fitting or len(everyone) % n:
            self.left_out[f"{operation} on another group"] += 1
            return None
        event: Event = {"operation": operation, "subgroup": fitting[0], "overlap": False}
        event["root"] = sorted(members).index(members[arguments.get("root_rank", 0)])
        event["size"] = _bytes(arguments[measured]) if measured else 0
        if operation == "all_to_all":
            sizes = zip(members, _sent(arguments, n), strict=True)
            event["sent"] = [(member, size) for member, size in sizes if size]
        return event


def _bytes(tensors: Any) -> int:
    if isinstance(tensors, torch.Tensor):
        return tensors.numel() * tensors.element_size()
    return sum(map(_bytes, tensors))


def _sent(arguments: dict[str, Any], members: int) -> list[int]:
    if "input_tensors" in arguments:
        return list(map(_bytes, arguments["input_tensors"]))
    tensor = arguments["input"]
    line = math.prod(tensor.shape[1:]) * tensor.element_size()
    splits = arguments["input_split_sizes"] or [len(tensor) // members] * members
    return [line * count for count in splits]
