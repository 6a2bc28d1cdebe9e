"""Measures a model's whole training step, on the job's ranks and in one process."""

from itertools import product

import torch
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel
from dtensor_cp._cli.bench.attention import optional
from dtensor_cp._cli.bench.case import require_right
from dtensor_cp._cli.bench.report import BenchRow, BenchTable
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.bench.timing import bytes_received, peak_memory, ratio, ratio_interval
from dtensor_cp._cli.models import load_trainer
from dtensor_cp._cli.models.trainer import Trainer, gradient_error
from dtensor_cp._planning.profile import Profile
from dtensor_cp.testing._launch.job import Job

_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}  # of the largest gradient


def measure(text: CaseText, settings: Settings, profile: Profile, job: Job) -> BenchTable:
    tokens = torch.randint(256, (1, text.seq_len), generator=torch.Generator().manual_seed(0))
    single = load_trainer(settings.model, settings.folder, tokens.to(job.device))
    single.model.to(getattr(torch, text.dtype))
    variants = list(product(settings.strategies, settings.recurrences))
    trainers = [single.copy() for _ in variants]
    single_bytes = job.alone(single.warm_up)

    rows = []
    for (strategy, recurrence), trainer in zip(variants, trainers, strict=True):
        style = ContextParallel(strategy=strategy, recurrence=recurrence, profile=profile)
        parallelize_module(trainer.model, job.mesh, style)
        name = f"dtensor_cp, {strategy}" + f", by {recurrence}" * (recurrence != "auto")
        rows.append(_warmed_up(name, trainer, single, text.dtype, job))
    notes = ["No other library splits this model."] * (settings.peers and not single.peers)
    for name, split in single.peers.items() if settings.peers else ():
        with optional(name, notes):
            trainer = split(single, job.mesh)
            rows.append(_warmed_up(name, trainer, single, text.dtype, job))
            trainers.append(trainer)

    single_peak = job.alone(lambda: _peak(single, job))
    for row, trainer in zip(rows, trainers, strict=True):
        row.peak_bytes = int(job.largest(_peak(trainer, job)))

    alone: list[float] = []
    together: list[list[float]] = [[] for _ in trainers]
    for _ in range(settings.repeats):
        alone.append(job.alone(lambda: single.step()[1]) or 0.0)
        for trainer, seconds in zip(trainers, together, strict=True):
            seconds.append(job.largest(trainer.step()[1]))
    ideal = [seconds / job.size for seconds in alone]
    for row, own in zip(rows, together, strict=True):
        row.seconds = own
        row.share_of_ideal, row.share_interval = ratio(ideal, own), ratio_interval(ideal, own)
    rows.append(
        BenchRow("one process", alone, peak_bytes=single_peak, activation_bytes=single_bytes)
    )
    for row in rows if job.rank == 0 else ():
        row.slowdown = ratio(row.seconds or [], together[0])
    title = f"{settings.model or 'built-in model'}, {text.seq_len:,} tokens, {text.dtype}"
    case = {"model": settings.model, "seq_len": text.seq_len, "dtype": text.dtype}
    note = f"Ideal is one process ÷ {job.size}. Peak memory is beyond weights and gradients."
    return BenchTable(title, case, rows, [note, *notes])


def _warmed_up(name: str, trainer: Trainer, single: Trainer, dtype: str, job: Job) -> BenchRow:
    """A row with the counts of a first step, whose gradients must be those of ``single``."""
    saved: list[int] = []
    received = bytes_received(lambda: saved.append(trainer.warm_up()), job)
    row = BenchRow(name, [], bytes_received=received, activation_bytes=int(job.largest(saved[0])))
    require_right(gradient_error(trainer.model, single.model, job) / _TOLERANCES.get(dtype, 1e-4))
    return row


def _peak(trainer: Trainer, job: Job) -> int:
    """After the warm-up, so that the gradients are there already."""
    return peak_memory(lambda: trainer.loss(trainer.model).backward(), job.device)
