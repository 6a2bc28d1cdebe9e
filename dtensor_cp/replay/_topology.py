"""Which ranks form each group, in AICB's order."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, product

Parts = tuple[tuple[int, ...], ...]

MAX_RANKS = 2**17
# The coordinates in which a group's members differ.
_VARIES = {
    "tp": {"tp"},
    "cp": {"cp"},
    "ep": {"ep"},
    "ep_dp": {"ep_dp"},
    "dp": {"ep", "ep_dp"},
    "ep_tp": {"tp", "ep"},
    "pp": {"pp"},
    "all": {"tp", "cp", "ep", "ep_dp", "pp"},
}


@dataclass(frozen=True)
class Topology:
    """A job's parallel sizes: rank = t + tp · (c + cp · (d + dp · p)), where d = e + ep · d′."""

    world_size: int
    tp: int = 1
    cp: int = 1
    ep: int = 1
    pp: int = 1
    shares_embedding: bool = True  # between the first stage and the last

    def __post_init__(self) -> None:
        for name in ("world_size", "tp", "cp", "ep", "pp"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"{name} needs a whole number from 1 up, not {size!r}.")
        if self.world_size > MAX_RANKS:
            raise ValueError(f"the limit is {MAX_RANKS:,} ranks, not {self.world_size:,}.")
        if self.world_size % (least := self.tp * self.cp * self.ep * self.pp):
            raise ValueError(
                f"tp {self.tp} × cp {self.cp} × ep {self.ep} × pp {self.pp} needs a multiple of "
                f"{least} ranks, not {self.world_size}. Change the number of ranks or these sizes."
            )

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("tp", "cp", "ep", "dp", "pp")}

    def ranks_of(self, stage: int) -> range:
        each = self.world_size // self.pp
        return range(stage * each, (stage + 1) * each)

    def stage_of(self, rank: int) -> int:
        return rank // (self.world_size // self.pp)

    def groups(self, name: str, subgroup: str | None = None) -> Parts:
        """All groups of a kind. Each rank is in one, and each lists its ranks in order."""
        return _groups(self, name, subgroup)[0]

    def members(self, rank: int, name: str, subgroup: str | None = None) -> tuple[int, ...]:
        return _groups(self, name, subgroup)[1][rank]


def divided(members: tuple[int, ...], subgroup: str | None) -> Parts:
    """The parts into which ``"block:n"`` or ``"stride:n"`` divides a group's members."""
    if subgroup is None:
        return (members,)
    kind, _, number = subgroup.partition(":")
    n = int(number)
    if kind == "block":
        return tuple(members[start : start + n] for start in range(0, len(members), n))
    return tuple(members[start::n] for start in range(n))


@lru_cache(maxsize=256)
def _groups(
    topology: Topology, name: str, subgroup: str | None
) -> tuple[Parts, dict[int, tuple[int, ...]]]:
    groups = _embedding(topology) if name == "embedding" else _along(topology, _VARIES[name])
    parts = tuple(part for group in groups for part in divided(group, subgroup) if part)
    return parts, {rank: part for part in parts for rank in part}


def _along(topology: Topology, varying: set[str]) -> Parts:
    t = topology
    axes = {"pp": t.pp, "ep_dp": t.dp // t.ep, "ep": t.ep, "cp": t.cp, "tp": t.tp}
    is_fixed = [axis not in varying for axis in axes]
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, coordinates in enumerate(product(*map(range, axes.values()))):
        groups.setdefault(tuple(compress(coordinates, is_fixed)), []).append(rank)
    return tuple(map(tuple, groups.values()))


def _embedding(topology: Topology) -> Parts:
    parts: list[tuple[int, ...]] = []
    for pipeline in topology.groups("pp"):
        if topology.shares_embedding and len(pipeline) > 1:
            parts.append((pipeline[0], pipeline[-1]))
            pipeline = pipeline[1:-1]
        parts += [(rank,) for rank in pipeline]
    return tuple(parts)
