"""`verify`: compares a model under context parallelism with the same model in one process."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp._core.collectives import gather_integers
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.replicas import broadcast_state
from dtensor_cp._style.style import ContextParallel
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp.testing._verify.report import Verification, agreed
from dtensor_cp.testing._verify.step import LossFn, StepTensors, copied, default_tolerance, run_step
from dtensor_cp.testing._verify.tracing import ModuleTrace

_WRAPPERS = nn.parallel.DistributedDataParallel, FullyShardedDataParallel


def verify(model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> Verification:
    """Runs ``model(*args, **kwargs)`` and its backward with and without `ContextParallel`.

    Compares the outputs, the gradients of parameters and inputs, and the buffers. Every rank must
    call it with the same plain inputs, short enough for one device. It works on copies that have
    rank 0's weights and no dropout. The model, the inputs and torch's generators stay as they were.

    Backward starts from the scalar outputs, or if there are none, from a random weighting of all.
    All keywords go to the model; `Verifier` takes a style, a tolerance and a loss.

    Args:
        model: A module that is not parallelized or wrapped in any way.
        mesh: The 1-D mesh to split the sequence over.

    Example::

        report = verify(model, mesh, input_ids=ids, labels=ids)
        assert report.ok, str(report)  # the text names the first module that differs
    """
    return Verifier()(model, mesh, *args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """`verify` with settings. Call it as you would that function.

    Keyword Args:
        style: The style to apply. Its input and output layouts are set aside, since full tensors
            are compared. With ``strict=True``, a gather raises.
        tolerance: The largest difference allowed, relative to a tensor's largest value. By default
            1e-6 in fp64, 1e-4 in fp32, 1e-2 in fp16 or TF32, and 5e-2 in bf16.
        loss_fn: From the model's output, the loss to compare and to start backward from.

    Example::

        check = Verifier(style=ContextParallel(seq_dim=0), loss_fn=lambda out: out.square().mean())
        print(check(model, mesh, x))
    """

    style: ContextParallel | None = None
    tolerance: float | None = None
    loss_fn: Callable[[Any], Tensor] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.style, ContextParallel | None):
            raise TypeError(f"style must be a ContextParallel, but is {self.style!r}.")
        if self.tolerance is not None and not 0 <= self.tolerance < float("inf"):
            raise ValueError(f"tolerance must be finite and at least 0, but is {self.tolerance}.")

    def __call__(
        self, model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
    ) -> Verification:
        _check_plain(model, mesh, (args, kwargs))
        style = copy.copy(self.style or ContextParallel())
        style._options = replace(
            style._options, input_layouts=None, output_layouts=None, use_local_output=False
        )
        runs = _ModelRuns(model, mesh, (args, kwargs), style, self.loss_fn)
        on_cpu = mesh.device_type == "cpu"
        devices = [] if on_cpu else [torch.get_device_module(mesh.device_type).current_device()]
        with torch.random.fork_rng(devices, device_type=mesh.device_type):
            return agreed(self._compare(runs), runs.ranks, runs.device)

    def _compare(self, runs: "_ModelRuns") -> Verification:
        actual, expected = runs.step(parallel=True), runs.step(parallel=False)
        tolerance = self.tolerance
        if tolerance is None:
            tensors = [*runs.model.parameters(), *expected.outputs.values()]
            tolerance = default_tolerance(tensors, runs.device.type)
        errors, module = actual.errors_from(expected), None
        wrong = [name for name, error in errors.items() if error > tolerance]
        if runs.on_any_rank(bool(wrong)):
            again = runs.step(parallel=False).errors_from(expected)
            # Kernels may vary in their last bits, which a tight tolerance would take for chance.
            limit = max(tolerance, default_tolerance(expected.outputs.values(), runs.device.type))
            if runs.on_any_rank(max(again.values()) > limit):
                runs.switch_to_eval()
                return self._compare(runs)
            module = _first_module(runs, wrong, expected, tolerance)
        notes = list(runs.notes)
        if not expected.gradients:
            notes.append("No gradients were compared: no output needs one.")
        elif not expected.has_loss:
            notes.append("There is no scalar loss, so gradients are of a weighted sum of outputs.")
        return Verification(errors, tolerance, module, runs.gathers.listed(), notes)


class _Gathers(set[tuple[str, str, int]]):
    """Collects gather sites silently, in place of the set of those that a style has warned of."""

    def __contains__(self, site: Any) -> bool:
        self.add(site)
        return True

    def listed(self) -> list[str]:
        sites = sorted(self, key=lambda site: (*site[1:], site[0]))
        return [f"{op} at {file}:{line}" for op, file, line in sites]


class _ModelRuns:
    """Runs steps of a model, each on a new copy, so that none sees another's buffers or caches."""

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        call: Any,
        style: ContextParallel,
        loss_fn: LossFn | None,
    ) -> None:
        self._mesh, self._call, self._style, self._loss_fn = mesh, call, style, loss_fn
        self.ranks, self.device = ranks_of(mesh), torch.device(mesh.device_type)
        self.gathers, self.notes, self.model = _Gathers(), list[str](), model
        self._in_eval = False

    def step(self, parallel: bool) -> StepTensors:
        return run_step(self._copy(parallel), self._call, self._mesh, self._loss_fn)

    def trace(self, parallel: bool) -> ModuleTrace:
        """A step with hooks on every module, which take memory and turn off fast paths."""
        model = self._copy(parallel)
        trace = ModuleTrace(model)
        run_step(model, self._call, self._mesh, self._loss_fn, trace.stop)
        trace.gather()
        return trace

    def on_any_rank(self, flag: bool) -> bool:
        return any(own for (own,) in gather_integers([flag], self.ranks, self.device))

    def switch_to_eval(self) -> None:
        if self._in_eval:
            raise ValueError(
                f"{type(self.model).__name__} gives other results each time on one process, even "
                "in eval mode, so there is nothing to compare with. Turn its randomness off, or "
                "pass its noise in as an input."
            )
        self._in_eval = True
        self.notes = ["The model draws random numbers in training, so it ran in eval mode."]

    def _copy(self, parallel: bool) -> nn.Module:
        kept = tensors_in([list(vars(part).values()) for part in self.model.modules()])
        model = copied(self.model, [tensor for tensor in kept if not tensor.is_leaf], self._mesh)
        if self._in_eval:
            model.eval()
        elif _turn_off_dropout(model):
            self.notes = ["Dropout was turned off."]
        if parallel:
            parallelize_module(model, self._mesh, self._style, src_data_rank=0)
            Boundary.within(model)[0]._warned = self.gathers
        else:
            broadcast_state(model, 0, self.ranks, self._mesh)
        return model


def _turn_off_dropout(model: nn.Module) -> bool:
    """Zeroes dropout rates, and says if there were any. ``eval()`` would change much more."""
    rates = [
        (part, name)
        for part in model.modules()
        for name, value in vars(part).items()
        if part.training and isinstance(value, float) and value > 0
        if "dropout" in name or (name == "p" and "Dropout" in type(part).__name__)
    ]
    for part, name in rates:
        setattr(part, name, 0.0)
    return bool(rates)


def _first_module(
    runs: _ModelRuns, wrong: list[str], expected: StepTensors, tolerance: float
) -> str | None:
    actual, reference = runs.trace(parallel=True), runs.trace(parallel=False)
    if not wrong:
        return None
    is_forward = any(name not in expected.gradients | expected.buffers for name in wrong)
    found = actual.first_difference(reference, tolerance, backward=not is_forward)
    if found is not None or is_forward:
        return found or ""
    # Nothing that passes between modules differs: the last module with a wrong tensor of its own.
    name = wrong[-1].removeprefix("gradient of ").removeprefix("buffer ").rpartition(".")[0]
    return name if name in dict(runs.model.named_modules()) else ""


def _check_plain(model: nn.Module, mesh: DeviceMesh, call: Any) -> None:
    if not isinstance(model, nn.Module) or not isinstance(mesh, DeviceMesh):
        raise TypeError("verify takes a module, then a DeviceMesh, then the module's inputs.")
    if (
        any(isinstance(parameter, DTensor) for parameter in model.parameters())
        or any(isinstance(part, _WRAPPERS) for part in model.modules())
        or getattr(model, "_inside_context_parallel", False)
        or Boundary.within(model)
    ):
        raise ValueError(
            f"{type(model).__name__} is parallelized already, so it cannot run as one process. "
            "Call verify before parallelize_module, DDP and FSDP."
        )
    if any(p.is_meta or nn.parameter.is_lazy(p) for p in model.parameters()):
        raise ValueError(f"{type(model).__name__} has parameters without values. Initialize them.")
    if any(isinstance(tensor, DTensor) for tensor in tensors_in(call)):
        raise ValueError("verify takes whole inputs, but got a DTensor. Pass its full_tensor().")
