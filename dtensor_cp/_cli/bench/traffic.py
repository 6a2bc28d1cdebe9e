"""Counts the bytes that any library's collectives bring to a rank."""

from collections.abc import Callable
from typing import Any

from dtensor_cp._compat.watching import watching
from dtensor_cp._core.trees import tensors_in
from dtensor_cp.testing._launch.job import Job


def bytes_received(work: Callable[[], Any], job: Job) -> int:
    """By the rank that receives most. Reductions count as the usual ring algorithms move them."""
    counter = _Counter()
    with watching(counter):
        work()
    return int(job.largest(counter.bytes))


class _Counter:
    bytes = 0.0

    def collective(self, name: str, arguments: dict[str, Any], start: Callable[[], Any]) -> None:
        group = arguments["process_group"]
        results = tensors_in(next(iter(arguments.values())))
        size, ranks = sum(tensor.nbytes for tensor in results), group.size()
        if splits := arguments.get("output_split_sizes"):
            self.bytes += size * (1 - splits[group.rank()] / max(sum(splits), 1))
        elif "reduce_scatter" in name:
            self.bytes += size * (ranks - 1)
        elif "all" in name:
            self.bytes += size * (ranks - 1) / ranks * (2 if "allreduce" in name else 1)
        elif name.startswith(("recv", "broadcast")):
            self.bytes += size
        start()

    def wait(self, work: Any, wait: Callable[[], Any]) -> Any:
        return wait()
