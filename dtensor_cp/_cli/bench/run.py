"""What each rank runs: every case in turn."""

import torch

from dtensor_cp._cli.bench import attention, decode, step
from dtensor_cp._cli.bench.case import Case, WrongResult
from dtensor_cp._cli.bench.report import Report, Table
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.errors import RankError, UserError
from dtensor_cp._cli.launcher import phases
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import check_strategy
from dtensor_cp.testing._launch.job import Job, usable_cores


def run_cases(settings: Settings, job: Job) -> Report:
    cases, ranks = settings.cases_on(job.device.type), settings.emulate or job.size
    try:
        profile = Profile.load(settings.profile) if settings.profile else None
        profile = profile or Profile.typical(job.device.type)
        for strategy in settings.strategies:
            check_strategy(strategy, ranks)
        for text in cases:
            Case(text, job.device).plan(ranks, "sparse", profile)
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None

    tables = []
    with phases(job, len(cases)) as begin:
        for text in cases:
            begin(str(text))
            try:
                tables.append(_measured(text, settings, profile, job))
            except WrongResult as error:
                raise RankError(f"{text}: dtensor_cp was not timed, since {error}.") from None
    on_cpu, threads = job.device.type == "cpu", torch.get_num_threads()
    if on_cpu and job.local_size * threads > usable_cores():
        tables[-1].notes.append(f"The ranks shared {usable_cores()} cores, which slows them.")
    device = "cpu" if on_cpu else torch.cuda.get_device_name(job.device)
    version, is_emulated = str(torch.__version__), settings.emulate is not None
    return Report(settings.target, ranks, is_emulated, device, threads, version, tables)


def _measured(text: CaseText, settings: Settings, profile: Profile, job: Job) -> Table:
    if settings.target == "step":
        return step.measure(text, settings, profile, job)
    if settings.target == "decode":
        return decode.measure(text, settings, job)
    if settings.emulate:
        return attention.emulate(Case(text, job.device), settings, profile)
    return attention.measure(Case(text, job.device), settings, profile, job)
