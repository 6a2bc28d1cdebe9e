"""What each rank runs: every step twice, on rank 0 alone and then on all ranks."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, GatherWarning
from dtensor_cp._cli.bench.settings import PACKED
from dtensor_cp._cli.demo import huggingface
from dtensor_cp._cli.demo.generation import Generated, generate
from dtensor_cp._cli.demo.report import Generation, Report, Step
from dtensor_cp._cli.demo.task import Task
from dtensor_cp._cli.demo.trainer import Trainer
from dtensor_cp._cli.demo.transformer import Transformer
from dtensor_cp._cli.launcher import phases
from dtensor_cp.testing._launch.job import Job, usable_cores


def compare(task: Task, job: Job) -> Report | None:
    """The report on rank 0, and None on the others."""
    with phases(job, 3 + 2 * task.steps + bool(task.new_tokens)) as begin:
        return _compare(task, job, begin)


def _compare(task: Task, job: Job, begin: Callable[[str], None]) -> Report | None:
    begin("loading the model")
    torch.manual_seed(0)
    model = Transformer() if task.folder is None else huggingface.load(task.folder)
    # Dropout would draw other masks on the ranks than in one process.
    model.eval().to(job.device)
    tokens = torch.tensor([task.tokens], device=job.device)
    positions = _packed_positions(model, tokens) if task.folder else None
    single = Trainer(deepcopy(model), tokens, positions) if job.rank == 0 else None
    parallel = Trainer(parallelize_module(model, job.mesh, ContextParallel()), tokens, positions)

    steps, generation, notes = [], None, list(task.notes)
    if positions is not None:
        notes.append(f"The text is packed as {int((positions == 0).sum())} documents.")
    with _collecting_gather_warnings() as gathers:
        begin("warm-up, one process")
        single_bytes = job.alone(lambda: single.warm_up() if single else None)
        begin("warm-up, all ranks")
        rank_bytes = job.largest(parallel.warm_up())
        for number in range(1, task.steps + 1):
            begin(f"step {number} of {task.steps}, one process")
            if single:
                # From the same weights each time, or rounding would grow from step to step.
                single.model.load_state_dict(model.state_dict())
            baseline = job.alone(lambda: single.step() if single else None)
            single_loss, single_s = baseline or (0.0, 0.0)
            begin(f"step {number} of {task.steps}, all ranks")
            loss, seconds = parallel.step()
            step = Step(
                loss=loss,
                single_loss=single_loss,
                loss_error=_loss_error(loss, single_loss, job),
                gradient_error=gradient_error(model, single.model if single else None, job),
                seconds=job.largest(seconds),
                single_seconds=single_s,
            )
            steps.append(step)
        if task.new_tokens:
            begin("generating")
            prompt = tokens[:, : -task.new_tokens]
            generation = _generation(
                task, prompt, model, single.model if single else None, job, notes
            )
    if single_bytes is None:
        return None
    return Report(
        model=task.model,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        text=task.text,
        seq_len=len(task.tokens),
        ranks=job.size,
        device=job.device.type,
        backend=str(dist.get_backend()),
        threads=torch.get_num_threads(),
        torch=str(torch.__version__),
        steps=steps,
        activation_bytes=int(rank_bytes),
        single_activation_bytes=single_bytes,
        gather_warnings=gathers,
        notes=[*notes, *_notes(task, model, job)],
        generation=generation,
    )


def _packed_positions(model: nn.Module, tokens: Tensor) -> Tensor | None:
    """They restart with each document. None if the model takes no positions."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return None
    ends = (end * tokens.size(1) // sum(PACKED) for end in accumulate(PACKED, initial=0))
    return torch.cat([torch.arange(stop - start) for start, stop in pairwise(ends)])[None].to(
        tokens
    )


def _generation(
    task: Task, prompt: Tensor, model: nn.Module, single: Any, job: Job, notes: list[str]
) -> Generation | None:
    def on_one_process() -> Generated | None:
        single.load_state_dict(model.state_dict())
        try:
            return generate(single, prompt, task.new_tokens)
        except Exception as error:  # a model that trains need not be able to generate
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            notes.append(f"Generation is left out, since it fails even in one process: {reason}")
            return None

    expected = job.alone(on_one_process)
    if not job.largest(expected is not None):
        return None
    ours = generate(model, prompt, task.new_tokens, job.mesh)
    seconds = job.largest(ours.token_seconds) if len(ours.tokens) > 1 else ours.token_seconds
    cache_bytes = int(job.largest(ours.cache_bytes))
    if expected is None:
        return None
    same = [a == b for a, b in zip(ours.tokens, expected.tokens, strict=False)]
    shared = same.index(False) + 1 if False in same else len(same)
    difference = (ours.logits[:shared] - expected.logits[:shared]).abs().max()
    return Generation(
        prompt_tokens=prompt.size(1),
        tokens=ours.tokens,
        single_tokens=expected.tokens,
        text=(
            bytes(ours.tokens).decode(errors="replace")
            if task.model is None
            else huggingface.text_of(task.model, ours.tokens)
        ),
        logit_error=_relative(difference, expected.logits[:shared].abs().max()),
        token_seconds=seconds,
        single_token_seconds=expected.token_seconds,
        cache_bytes=cache_bytes,
        single_cache_bytes=expected.cache_bytes,
    )


def _loss_error(loss: float, single_loss: float, job: Job) -> float:
    expected = torch.tensor([single_loss], dtype=torch.float64, device=job.device)
    dist.broadcast(expected, src=0)
    return job.largest(_relative((loss - expected).abs(), expected.abs()))


def gradient_error(model: nn.Module, single: nn.Module | None, job: Job) -> float:
    """The largest difference on any rank, over the largest value of one process's gradients."""
    difference = largest = torch.zeros((), device=job.device)
    for ours, theirs in zip(model.parameters(), (single or model).parameters(), strict=True):
        if not ours.numel():
            continue
        expected = _gradient(theirs).contiguous() if single else ours.new_empty(ours.shape)
        dist.broadcast(expected, src=0)
        difference = difference.maximum((_gradient(ours) - expected).abs().max())
        largest = largest.maximum(expected.abs().max())
    return job.largest(_relative(difference, largest))


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _relative(difference: Tensor, scale: Tensor) -> float:
    return 0.0 if difference == 0 else (difference / scale).item()


@contextmanager
def _collecting_gather_warnings() -> Iterator[list[str]]:
    """Gathers are collective, so one rank's warnings are those of all. Others show as usual."""
    messages: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", GatherWarning)
        show = warnings.showwarning

        def collect(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            if not isinstance(message, GatherWarning):
                show(message, *args, **kwargs)
            elif str(message) not in messages:
                messages.append(str(message))

        warnings.showwarning = collect  # type: ignore[assignment]
        yield messages


def _notes(task: Task, model: nn.Module, job: Job) -> Iterator[str]:
    if task.folder is not None and huggingface.has_dropout(model):
        yield "Dropout is switched off, so that the two runs can be compared."
    if job.device.type != "cpu":
        if dist.get_backend() == "gloo":
            yield "The ranks shared GPUs, over gloo: that shows their results, but not their speed."
        return
    if (threads := job.local_size * torch.get_num_threads()) > usable_cores():
        yield f"{threads} threads shared {usable_cores()} cores, which limits the speed-up."
