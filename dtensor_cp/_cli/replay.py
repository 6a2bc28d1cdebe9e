"""`dtensor-cp replay`: runs a workload's communication on the ranks at hand."""

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from dtensor_cp._cli import calibrate, flags, outputs
from dtensor_cp._cli.flags import DEFAULT_NPROC, UserError, bad_input
from dtensor_cp._cli.launcher import launch, progress_bar, torchrun_job
from dtensor_cp.replay import Result, Workload
from dtensor_cp.replay._plan import ReplayPlan, check_usable, default_sizes
from dtensor_cp.replay._steps import COMPUTE_MODES, ReplayOptions
from dtensor_cp.replay._topology import Topology
from dtensor_cp.testing import RankError

if TYPE_CHECKING:
    from dtensor_cp._planning.profile import Profile
    from dtensor_cp.testing._launch.job import Job

SUMMARY = "replay a training job's communication from a workload file, and measure it"
EXAMPLES = [
    "dtensor-cp replay samples/context_parallel.csv --check",
    "dtensor-cp replay samples/pipeline.csv --tp 2 --nproc 4 --trace trace.json",
    "dtensor-cp replay samples/data_parallel.csv --scale 0.01 --iterations 1 --json",
    "dtensor-cp replay samples/data_parallel.csv --nproc 128 --dry-run",
    "torchrun --nproc-per-node 4 -m dtensor_cp replay samples/data_parallel.csv",
]
_MOST_UNASKED_RANKS = 16
_SIZES = {
    "tp": ("tensor", "1", ["tensor_model_parallel_size"]),
    "cp": ("context", "the file's, or 1", ["context_parallel_size"]),
    "ep": ("expert", "1", ["expert_model_parallel_size"]),
    "pp": (
        "pipeline",
        "the number of sections or files",
        ["pipeline_model_parallel", "pipeline_model_parallel_size"],
    ),
}
_OUTPUTS = {
    "csv": (Result.save_csv, "write AICB's result log"),
    "report": (Result.save_json, "write the JSON document"),
    "trace": (Result.save_trace, "write a Chrome trace with a lane for each rank"),
    "plot": (Result.save_plot, "draw bandwidth against size, as .png, .svg or .pdf"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a workload, or one for each pipeline stage")
    for name, (kind, default, aliases) in _SIZES.items():
        text = f"the {kind}-parallel size, also --{aliases[0]} (default: {default})"
        flags.add_count(parser, f"--{name}", text)
        spellings = [f"--{one}" for alias in aliases for one in (alias, alias.replace("_", "-"))]
        add(*spellings, dest=name, type=flags.at_least(1), help=argparse.SUPPRESS)
    flags.add_nproc(parser, f"the fewest that fit the sizes, and at least {DEFAULT_NPROC}")
    add("--scale", type=float, default=1.0, metavar="F", help="multiply message sizes by F")
    flags.add_count(parser, "--iterations", "stop after N iterations")
    add(
        "--compute",
        choices=COMPUTE_MODES,
        default="auto",
        help="how computation runs (default: sleep for its time if it has one, or run its GEMM)",
    )
    add(
        "--overlap-backward",
        "--aiob_enable",
        action="store_true",
        help="take backward all-reduces as overlapped and leave them out, as AICB does",
    )
    add("--check", action="store_true", help="verify what each message delivered")
    add("--dry-run", action="store_true", help="validate and sum up, without starting ranks")
    for name, (_, text) in _OUTPUTS.items():
        add(f"--{name}", metavar="FILE", help=text)
    add("--save-profile", metavar="FILE", help="fit the cost model to this run, and write it")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    rank, ranks = torchrun_job() or (0, None)
    paths = {name: path for name in _OUTPUTS if (path := getattr(args, name)) is not None}
    with bad_input():
        if rank == 0:
            _check_outputs(paths, args)
        plan = _plan(args, ranks)
        if args.save_profile is not None:
            check_usable(plan)
    if plan.warning and rank == 0:
        outputs.warn(plan.warning)
    done: tuple[Result, Profile | None] | None
    if args.dry_run:
        done = (Result(plan, None), None) if rank == 0 else None
    else:
        work = partial(_on_rank, plan, args.save_profile is not None)
        done = launch(work, plan.topology.world_size)
    if done is None:
        return 0
    result, profile = done
    try:  # the files first, since the reader of stdout may hang up
        for name, path in paths.items():
            with outputs.writing(path):
                _OUTPUTS[name][0](result, path)
        if profile is not None:
            with outputs.writing(args.save_profile):
                profile.save(args.save_profile)
    finally:
        print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    return 0


def _plan(args: argparse.Namespace, job_size: int | None) -> ReplayPlan:
    options = ReplayOptions(
        args.scale, args.iterations, args.compute, args.overlap_backward, args.check
    )
    workload = Workload.load(*args.files)
    tp, ep, (cp, pp) = args.tp or 1, args.ep or 1, default_sizes(workload, args.cp, args.pp)
    ranks = args.nproc or job_size
    if ranks is None:
        ranks = max(DEFAULT_NPROC, tp * cp * ep * pp)
        if ranks > _MOST_UNASKED_RANKS and not args.dry_run:
            raise UserError(
                f"these sizes need {ranks:,} ranks. Run under torchrun, or pass --nproc {ranks} "
                "to start them all here."
            )
    return ReplayPlan(workload, Topology(ranks, tp, cp, ep, pp), options)


def _check_outputs(paths: dict[str, str], args: argparse.Namespace) -> None:
    by_flag = {f"--{name}": path for name, path in paths.items()}
    if args.save_profile is not None:
        by_flag["--save-profile"] = args.save_profile
    for flag in by_flag:
        if args.dry_run and flag != "--report":
            raise UserError(f"a dry run measures nothing for {flag}. Leave one of them out.")
    outputs.check_plot(args.plot)
    outputs.check(by_flag, args.files)


def _on_rank(plan: ReplayPlan, fits: bool, job: "Job") -> tuple[Result, "Profile | None"]:
    from dtensor_cp.replay import _runner

    job.phase = "replaying"
    try:
        with progress_bar(job, len(plan.schedule_of(job.rank).steps), unit="row") as bar:
            show = None if bar.disable else lambda done: bar.update(done - bar.n)
            result = _runner.run(plan, job.device, show)
    except _runner.Refusal as error:
        raise UserError(str(error)) from None
    except _runner.DeliveryError as error:
        raise RankError(f"check failed: {error}") from None
    return result, calibrate.on_rank(job, result) if fits else None
