"""The plans that `dtensor-cp plan` compares, as tables and as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dtensor_cp._cli.mask_syntax import shortened

if TYPE_CHECKING:
    from dtensor_cp import Plan
    from dtensor_cp._core.runs import Runs

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning


@dataclass(frozen=True)
class Report:
    masks: list[str]
    kv_bytes: int
    plans: dict[str, Plan]
    chosen: str

    @property
    def title(self) -> str:
        plan = self.plans[self.chosen]
        ranks = f"{plan.world_size} rank{'' if plan.world_size == 1 else 's'}"
        masks = "; ".join(map(shortened, dict.fromkeys(self.masks)))
        return f"{masks}: {plan.seq_len:,} tokens on {ranks}"

    def as_json(self, **more: Any) -> str:
        plan = self.plans[self.chosen]
        document = {
            "format_version": FORMAT_VERSION,
            "masks": self.masks,
            "seq_len": plan.seq_len,
            "ranks": plan.world_size,
            "kv_bytes": self.kv_bytes,
            "chosen": self.chosen,
            "placements": {name: self._figures(plan) for name, plan in self.plans.items()},
        }
        return json.dumps(document | more, indent=2)

    def _figures(self, plan: Plan) -> dict[str, Any]:
        return {
            "work_imbalance": max(over_mean(plan.work)),
            "token_imbalance": max(over_mean(plan.tokens)),
            "remote_share": remote_share(plan),
            "work": plan.work,
            "tokens": plan.tokens,
            "bytes_received": plan.bytes_received(self.kv_bytes),
            "bytes_sent": [keys * self.kv_bytes for keys in plan.keys_sent],
            "runs": runs_of(plan),
        }

    def as_text(self, by_rank: bool = True) -> str:
        layers = "one layer" if len(self.masks) == 1 else f"{len(self.masks)} layers"
        scope = f"One forward pass of {layers}, with {self.kv_bytes:,} bytes of K/V for each token"
        tables = [self._ranks(name, plan) for name, plan in self.plans.items() if by_rank]
        verdict = f"The planner chooses {self.chosen}."
        return "\n\n".join([f"{self.title}\n{scope}", *tables, self._summary(), verdict])

    def _ranks(self, name: str, plan: Plan) -> str:
        figures = self._figures(plan)
        columns = {
            name: [f"rank {rank}" for rank in range(plan.world_size)],
            "work (pairs)": [f"{pairs:,}" for pairs in plan.work],
            "/ mean": [f"{ratio:.3f}" for ratio in over_mean(plan.work)],
            "tokens": [f"{tokens:,}" for tokens in plan.tokens],
            "received": [_mib(size) for size in figures["bytes_received"]],
            "sent": [_mib(size) for size in figures["bytes_sent"]],
        }
        return table(list(zip(*columns.values(), strict=True)), list(columns))

    def _summary(self) -> str:
        rows = []
        for name, plan in self.plans.items():
            figures = self._figures(plan)
            ratios = (figures[key] for key in ("work_imbalance", "token_imbalance", "remote_share"))
            moved = _mib(sum(figures["bytes_received"]))
            rows.append([name, *(f"{ratio:.3f}" for ratio in ratios), moved])
        headers = ["most work\n/ mean", "most tokens\n/ mean", "share of\nremote K/V"]
        return table(rows, ["placement", *headers, "all\ntraffic"])


def over_mean(values: Sequence[int]) -> list[float]:
    total = sum(values)
    return [value * len(values) / total if total else 1.0 for value in values]


def remote_share(plan: Plan) -> float:
    """The mean share of the other ranks' K/V that a rank fetches. An all-gather has 1."""
    remote = [len(plan.mask) * (plan.seq_len - own) for own in plan.tokens]
    pairs = zip(plan.keys_received, remote, strict=True)
    return sum(keys / most for keys, most in pairs if most) / plan.world_size


def runs_of(plan: Any) -> tuple[Runs, ...]:
    from dtensor_cp.placements import _layout_of

    return _layout_of(plan.placement, plan.seq_len, plan.world_size).runs


def table(rows: Sequence[Sequence[str]], headers: list[str]) -> str:
    from tabulate import tabulate  # slow to import, for --help

    alignment = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
