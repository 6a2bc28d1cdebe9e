"""Autograd nodes that run a recipe in tiles, and keep only its operands for backward.

Note [Gradients of deferred tensors]
A node takes the recipe's operands, and the deferred tensors that stand for its parts. Gradients go
straight to the operands, tile by tile. The deferred tensors get None, which still sets off their
hooks in order, as FSDP2 needs. Only one that is *watched*, by a user's hook, `retain_grad` or
`autograd.grad`, gets its whole gradient, which its own node then passes on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._memory.recipes import Evaluation, LinearRecipe, Operand, Recipe, uses_in

Inputs = Mapping[Any, Tensor]  # by the operand or the recipe that each stands for


def in_tiles(recipe: Recipe, tensors: Mapping[Operand, Tensor]) -> list[Tensor]:
    """The results for all rows, with no history."""
    evaluation = Evaluation(recipe, tensors)
    results: list[Tensor] = []
    for rows in recipe.tiles():
        tiles = tensors_in(evaluation.results(rows))
        results = results or [tile.new_empty(recipe.rows, *tile.shape[1:]) for tile in tiles]
        for result, tile in zip(results, tiles, strict=True):
            result[rows] = tile
    return results


def recorded(recipe: Recipe, inputs: Inputs, forward: Callable[[Any], Sequence[Tensor]]) -> Any:
    """``forward(ctx)``, which stands for the recipe's results, as part of the autograd graph."""
    reached = uses_in(recipe, learned_only=True)
    keys = [key for key in inputs if isinstance(key, Operand) or key in reached]
    # An edge that no gradient takes would still give the parameters behind it zeros.
    tensors = [inputs[key] if key in reached else inputs[key].detach() for key in keys]
    return _Tiled.apply(recipe, keys, forward, *tensors)


def summed(recipe: Recipe, inputs: Inputs) -> Tensor:
    """The sum of a recipe's one value for each row, in fp32 or wider.

    All rows then get the same gradient, so backward's work can be done while a tile is at hand,
    and scaled later. That saves computing the linear layers twice.
    """
    tensors = {key: tensor for key, tensor in inputs.items() if isinstance(key, Operand)}
    linears = [part for part in uses_in(recipe) if isinstance(part, LinearRecipe)]
    # fp16 needs the loss scale first. Many small sums would each hold a gradient for the weight.
    works_ahead = all(
        tensors[one.input].dtype != torch.float16 and one.rows <= 2 * recipe.rows for one in linears
    )

    def forward(ctx: Any) -> list[Tensor]:
        wanted = _wanted(ctx) if works_ahead and recipe.requires_grad else set()
        evaluation = Evaluation(recipe, tensors, {key for key in wanted if key in tensors})
        sums = []
        with _compat.without_saved_tensor_hooks():
            for rows in recipe.tiles():
                terms = evaluation.results(rows)
                evaluation.backward([terms], [torch.ones_like(terms)])
                sums.append(terms.sum(dtype=acc_dtype(terms.dtype)))
        ctx.is_sum, ctx.unscaled = True, evaluation.grads if wanted else None
        return [torch.stack(sums).sum()]

    return recorded(recipe, inputs, forward)[0]


def _wanted(ctx: Any) -> set[Any]:
    needed = (key for key, needs in zip(ctx.keys, ctx.needs_input_grad[3:], strict=True) if needs)
    return {key for key in needed if isinstance(key, Operand) or key.is_watched}


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, keys: list[Any], forward: Any, *tensors: Tensor) -> Any:
        ctx.recipe, ctx.keys, ctx.is_sum, ctx.unscaled = recipe, keys, False, None
        ctx.wide_dim, ctx.shapes = -1, [tensor.shape for tensor in tensors]
        ctx.set_materialize_grads(False)
        pairs = zip(keys, tensors, strict=True)
        ctx.save_for_backward(*(tensor for key, tensor in pairs if isinstance(key, Operand)))
        return tuple(forward(ctx))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        found = _gradients(ctx, grads) if any(grad is not None for grad in grads) else {}
        pairs = zip(map(found.get, ctx.keys), ctx.shapes, strict=True)
        return (
            None,
            None,
            None,
            *(grad if grad is None else grad.reshape(shape) for grad, shape in pairs),
        )


def _gradients(ctx: Any, grads: Sequence[Any]) -> Mapping[Any, Tensor]:
    recipe, wanted, unscaled, ctx.unscaled = ctx.recipe, _wanted(ctx), ctx.unscaled, None
    operands = (key for key in ctx.keys if isinstance(key, Operand))
    tensors = dict(zip(operands, ctx.saved_tensors, strict=True))
    is_watched = not wanted <= tensors.keys()
    if unscaled is not None and not is_watched and not torch.is_grad_enabled():
        return {key: grad.mul_(grads[0]) for key, grad in unscaled.items()}
    del unscaled
    if ctx.is_sum:
        grads = [grads[0].expand(recipe.rows)]
    elif len(grads) == 1:
        grads = [grads[0].movedim(ctx.wide_dim, -1).contiguous()]
    if torch.is_grad_enabled():
        if is_watched:
            raise NotImplementedError(
                "create_graph=True cannot give the gradient of logits that a loss has read in "
                "tiles. Compute the loss from `logits.to_local()`, or after `logits.add_(0)`."
            )
        return _differentiable(recipe, tensors, wanted, grads)
    evaluation = Evaluation(recipe, tensors, wanted)
    for rows in recipe.tiles():
        if isinstance(recipe, LinearRecipe):
            evaluation.add_gradient(recipe, rows, grads[0].reshape(-1, recipe.width)[rows])
        else:
            results = tensors_in(evaluation.results(rows))
            evaluation.backward(results, _for_rows(recipe, results, grads, rows))
    return evaluation.grads


def _for_rows(
    recipe: Recipe, results: list[Tensor], grads: Sequence[Any], rows: slice
) -> list[Any]:
    return [
        None if grad is None else grad.reshape(recipe.rows, *like.shape[1:])[rows].to(like.dtype)
        for like, grad in zip(results, grads, strict=True)
    ]


def _differentiable(
    recipe: Recipe, tensors: dict[Operand, Tensor], wanted: set[Any], grads: Sequence[Any]
) -> dict[Any, Tensor]:
    """For ``create_graph``, which would hold every tile anyway."""
    # Aliases, since one operand may have been computed from another.
    aliases = {key: tensor.view_as(tensor) for key, tensor in tensors.items()}
    results = tensors_in(Evaluation(recipe, aliases, is_recorded=True).results(slice(None)))
    pairs = zip(results, _for_rows(recipe, results, grads, slice(None)), strict=True)
    outputs, seeds = zip(*((out, grad) for out, grad in pairs if grad is not None), strict=True)
    keys = [key for key in tensors if key in wanted]
    inputs = [aliases[key] for key in keys]
    found = torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True)
    return dict(zip(keys, found, strict=True))
