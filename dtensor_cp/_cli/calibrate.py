"""`dtensor-cp calibrate`: measures the ranks at hand, for the cost model."""

import argparse
import json
from typing import TYPE_CHECKING

from dtensor_cp._cli import flags, outputs
from dtensor_cp._cli.flags import UserError
from dtensor_cp._cli.launcher import launch, phases, torchrun_job
from dtensor_cp._core.files import shown

if TYPE_CHECKING:
    from dtensor_cp._planning.profile import Profile
    from dtensor_cp.replay import Result
    from dtensor_cp.testing._launch.job import Job

SUMMARY = 'measure the links and kernels, and save the profile that "auto" and `plan` go by'
EXAMPLES = [
    "dtensor-cp calibrate profile.json",
    "torchrun --nproc-per-node 4 -m dtensor_cp calibrate profile.json",
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the profile to write, as JSON")
    flags.add_nproc(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    rank, ranks = torchrun_job() or (0, args.nproc)
    if ranks == 1:
        raise UserError("calibration measures the links between ranks. Start at least 2.")
    if rank == 0:
        outputs.check({"FILE": args.file})
    if (profile := launch(on_rank, args.nproc)) is None:
        return 0
    try:
        with outputs.writing(args.file):
            profile.save(args.file)
    finally:
        print(json.dumps(profile._document(), indent=2) if args.json else _described(profile))
    if not args.json:
        print(f"\nSaved as {shown(args.file)}, for `dtensor-cp plan --profile`.")
    return 0


def on_rank(job: "Job", result: "Result | None" = None) -> "Profile":
    from dtensor_cp.replay._calibration.measure import PARTS, measure

    with phases(job, len(PARTS)) as begin:
        return measure(result, begin)


def _described(profile: "Profile") -> str:
    def link(latency: float, bandwidth: float, is_measured: bool) -> str:
        speeds = f"{bandwidth / 1e9:,.3f} GB/s, {latency * 1e6:,.0f} us a message"
        return speeds if is_measured else f"{speeds} (assumed)"

    node, nodes = profile.ranks_per_node, profile.measured_nodes
    attention = f"{profile.attention_flops / 1e9:,.0f} GFLOP/s"
    lines = {
        "ranks": f"{profile.measured_ranks}, with {node} in a node",
        "attention": f"{attention}, {profile.call_time * 1e6:,.0f} us a kernel call",
        "matrix products": f"{profile.gemm_flops / 1e9:,.0f} GFLOP/s",
        "copies": f"{profile.memory_bandwidth / 1e9:,.1f} GB/s",
        "inside a node": link(profile.latency, profile.bandwidth, node > 1),
        "across nodes": link(profile.cross_latency, profile.cross_bandwidth, nodes > 1),
        "two ranks send": "at the same time" if profile.full_duplex else "in turns",
    }
    return "\n".join(f"{name:17}{text}" for name, text in lines.items())
