"""``generate`` on a context-parallel model: a sharded cache, and ranks that stay in step.

Transformers has no hook around ``generate``, so four methods of its mixin are wrapped. They do as
before for any other model.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationMixin, LogitsProcessor, StoppingCriteriaList

from dtensor_cp._checks.generators import torch_generator
from dtensor_cp._checks.rank_check import RankCheck
from dtensor_cp._core.failures import collective
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._decode.cache import ShardedKVCache
from dtensor_cp._integrations.transformers import cache as caches
from dtensor_cp._integrations.transformers import towers
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.replicas import broadcast
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp._tensor.sharded import replicate


class Parallelism(NamedTuple):
    """How a generating model is parallelized."""

    mesh: DeviceMesh
    is_whole_model: bool  # and not just some of its layers


_ACTIVITY = "keeping the ranks in step for decoding"
_current: ContextVar[Parallelism | None] = ContextVar("dtensor_cp_generation", default=None)


@functools.cache
def install() -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "generate": _generate,
        "_prepare_cache_for_generation": _prepare_cache,
        "_get_logits_processor": _logits_processors,
        "_get_stopping_criteria": _stopping_criteria,
    }
    if not all(hasattr(GenerationMixin, name) for name in wrappers):
        wrappers = {"generate": _refuse}
    for name, wrapper in wrappers.items():
        setattr(GenerationMixin, name, _method(getattr(GenerationMixin, name), wrapper))


def _method(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(original, self), self, *args, **kwargs)

    return method


@contextmanager
def _generating(model: nn.Module) -> Iterator[Parallelism | None]:
    """Sets the model's styles up for generation. Gives None if none of them is switched on."""
    with ExitStack() as scopes:
        enclosing = vars(model).get("_enclosing_boundary")
        if enclosing is not None and not Boundary.within(model):
            for handle in enclosing.hook(model):
                scopes.enter_context(handle)
        boundaries = [boundary for boundary in Boundary.within(model) if boundary.enabled]
        for boundary in boundaries:
            scopes.enter_context(boundary.generating())
        if not boundaries:
            yield None
            return
        models = (part for part in model.modules() if hasattr(part, "base_model_prefix"))
        outermost = [boundary for boundary in boundaries if not boundary.is_part]
        covers_all = len(outermost) == 1 and any(outermost[0] in Boundary.on(m) for m in models)
        for encoder in towers.encoders_of(model) if covers_all else ():
            if not Boundary.on(encoder):
                handles = outermost[0].for_part().hook(encoder)
                if towers.is_packed_tower(encoder):
                    handles.append(towers.hook_packed_tower(encoder))
                for handle in handles:
                    scopes.enter_context(handle)
        yield Parallelism(boundaries[0]._mesh, covers_all)


def _refuse(generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _generating(model) as parallel:
        if parallel is None:
            return generate(*args, **kwargs)
    raise NotImplementedError(
        "This release of Transformers generates in a way that dtensor_cp does not know, so the "
        "ranks could not be kept in step. Use Transformers 5."
    )


def _generate(generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _generating(model) as parallel:
        for name, value in kwargs.items():
            if isinstance(value, ShardedKVCache):
                kwargs[name] = caches.adapted(value, model.config)
        shared = parallel if parallel and parallel.mesh.size() > 1 else None
        token = _current.set(shared)  # None too: an assistant model may not be split
        try:
            if shared is None:
                return generate(*args, **kwargs)
            args, kwargs = map_tensors(replicate, (args, kwargs))
            _check_same_prompt({"input": args, **kwargs}, shared.mesh)
            with _first_ranks_generator(shared.mesh):
                return generate(*args, **kwargs)
        finally:
            _current.reset(token)


def _check_same_prompt(arguments: dict[str, Any], mesh: DeviceMesh) -> None:
    checked = RankCheck()
    for name, value in arguments.items():
        tensors = tensors_in(value)
        checked.add(f"generate's {name}", tensors[0] if len(tensors) == 1 else tensors)
    cure = "Pass the same whole prompts on every rank of the context-parallel mesh."
    checked.check(ranks_of(mesh), torch.device(mesh.device_type), cure)


@contextmanager
def _first_ranks_generator(mesh: DeviceMesh) -> Iterator[None]:
    """All ranks draw what rank 0 would draw alone. A rank with another seed gets it back after."""
    generator = torch_generator(torch.device(mesh.device_type))
    own = generator.get_state()
    first = broadcast(own.clone(), mesh, _ACTIVITY)
    if torch.equal(own, first):
        yield
        return
    generator.set_state(first)
    try:
        yield
    finally:
        generator.set_state(own)


def _prepare_cache(
    prepare: Any,
    model: Any,
    /,
    generation_config: Any,
    model_kwargs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = {name for name, value in model_kwargs.items() if value is not None}
    result = prepare(generation_config, model_kwargs, *args, **kwargs)
    parallel = _current.get()
    if parallel is not None and parallel.is_whole_model and not generation_config.output_attentions:
        for name in model_kwargs.keys() - given:
            caches.shard(model_kwargs[name], ShardedKVCache(parallel.mesh))
    return result


def _logits_processors(make: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    processors, parallel = make(*args, **kwargs), _current.get()
    if parallel is None:
        return processors
    return type(processors)([*processors, _SameScores(parallel.mesh)])


def _stopping_criteria(make: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    criteria, parallel = make(*args, **kwargs), _current.get()
    return criteria if parallel is None else _StopTogether(criteria, parallel.mesh)


class _SameScores(LogitsProcessor):
    """Gives all ranks the first one's scores, which rounding or a processor may have changed."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return broadcast(scores.clone(), self._mesh, _ACTIVITY)


class _StopTogether(StoppingCriteriaList):
    """A row stops when it does on any rank: clocks differ, and so may a user's criteria."""

    def __init__(self, criteria: list[Any], mesh: DeviceMesh) -> None:
        super().__init__(criteria)
        self._mesh = mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        own = super().__call__(*args, **kwargs)
        votes = own.to(self._mesh.device_type, torch.int32)
        with collective(_ACTIVITY, self._mesh.get_group(), votes):
            dist.all_reduce(votes, group=self._mesh.get_group())
        return votes.to(own.device) > 0
