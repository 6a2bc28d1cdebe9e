"""What each rank runs: every step twice, on rank 0 alone and then on all ranks."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, GatherWarning
from dtensor_cp._cli.demo.generation import Generated, generate
from dtensor_cp._cli.demo.report import ComparedStep, DemoReport, Generation
from dtensor_cp._cli.demo.task import Task
from dtensor_cp._cli.flags import first_line
from dtensor_cp._cli.launcher import phases
from dtensor_cp._cli.mask_syntax import PACKED
from dtensor_cp._cli.models import huggingface, load_trainer
from dtensor_cp._cli.models.trainer import gradient_error, relative
from dtensor_cp.testing._launch.job import Job, usable_cores


def compare(task: Task, job: Job) -> DemoReport | None:
    """The report on rank 0, and None on the others."""
    with phases(job, 3 + 2 * task.steps + bool(task.new_tokens)) as begin:
        return _compare(task, job, begin)


def _compare(task: Task, job: Job, begin: Callable[[str], None]) -> DemoReport | None:
    begin("loading the model")
    tokens = torch.tensor([task.tokens], device=job.device)
    parallel = load_trainer(task.model, task.folder, tokens)
    model, steps, generation, notes = parallel.model, [], None, list(task.notes)
    if "position_ids" in inspect.signature(model.forward).parameters:
        positions = _packed_positions(tokens)
        parallel.loss = partial(parallel.loss, position_ids=positions)
        notes.append(f"The text is packed as {int((positions == 0).sum())} documents.")
    single = parallel.copy() if job.rank == 0 else parallel  # only rank 0 runs it
    parallelize_module(model, job.mesh, ContextParallel())

    with _collecting_gather_warnings() as gathers:
        begin("warm-up, one process")
        single_bytes = job.alone(single.warm_up)
        begin("warm-up, all ranks")
        rank_bytes = job.largest(parallel.warm_up())
        for number in range(1, task.steps + 1):
            begin(f"step {number} of {task.steps}, one process")
            if job.rank == 0:
                # From the same weights each time, or rounding would grow from step to step.
                single.model.load_state_dict(model.state_dict())
            single_loss, single_s = job.alone(single.step) or (0.0, 0.0)
            begin(f"step {number} of {task.steps}, all ranks")
            loss, seconds = parallel.step()
            step = ComparedStep(
                loss=loss,
                single_loss=single_loss,
                loss_error=_loss_error(loss, single_loss, job),
                gradient_error=gradient_error(model, single.model, job),
                seconds=job.largest(seconds),
                single_seconds=single_s,
            )
            steps.append(step)
        if task.new_tokens:
            begin("generating")
            prompt = tokens[:, : -task.new_tokens]
            generation = _generation(task, prompt, model, single.model, job, notes)
    if single_bytes is None:
        return None
    return DemoReport(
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


def _packed_positions(tokens: Tensor) -> Tensor:
    """Positions that restart with each document, as if the text were several."""
    ends = (end * tokens.size(1) // sum(PACKED) for end in accumulate(PACKED, initial=0))
    documents = [torch.arange(stop - start) for start, stop in pairwise(ends)]
    return torch.cat(documents)[None].to(tokens)


def _generation(
    task: Task, prompt: Tensor, model: nn.Module, single: Any, job: Job, notes: list[str]
) -> Generation | None:
    def on_one_process() -> Generated | None:
        single.load_state_dict(model.state_dict())
        try:
            return generate(single, prompt, task.new_tokens)
        except Exception as error:  # a model that trains need not be able to generate
            reason = first_line(error)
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
        logit_error=relative(difference, expected.logits[:shared].abs().max()),
        token_seconds=seconds,
        single_token_seconds=expected.token_seconds,
        cache_bytes=cache_bytes,
        single_cache_bytes=expected.cache_bytes,
    )


def _loss_error(loss: float, single_loss: float, job: Job) -> float:
    expected = torch.tensor([single_loss], dtype=torch.float64, device=job.device)
    dist.broadcast(expected, src=0)
    return job.largest(relative((loss - expected).abs(), expected.abs()))


@contextmanager
def _collecting_gather_warnings() -> Iterator[list[str]]:
    """Yields the distinct gather warnings, which all ranks share. Other warnings show as usual."""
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
