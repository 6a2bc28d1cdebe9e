"""Works out how to split the arguments and results of `token_wise` and `head_wise`."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import consecutive
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._ops.local_call import LocalCall, weight_slots
from dtensor_cp._tensor.dispatch import make_call
from dtensor_cp._tensor.gathering import run_gathered
from dtensor_cp._tensor.local import as_plain
from dtensor_cp._tensor.placing import mixed_meshes
from dtensor_cp._tensor.sharded import Sharded, adopt, replicate
from dtensor_cp._tensor.views import resplit

InDims = Sequence[int | None] | Mapping[int | str, int | None]
OutDims = int | Sequence[int | None] | None


@torch.compiler.disable
def run_split(
    run: Any, name: str, function: Any, args: Any, kwargs: Any, in_dims: InDims, is_method: bool
) -> Any:
    anchor = next((t for t in tensors_in((args, kwargs)) if isinstance(t, Sharded)), None)
    if anchor is None:  # as for another call in a graph that has sharded inputs
        return function(*args, **kwargs)
    context = anchor._context

    def ours(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Sharded | DTensor) or tensor.device_mesh == context.mesh:
            return adopt(as_plain(tensor), context)
        if isinstance(tensor, Sharded):
            raise mixed_meshes(context.mesh, tensor.device_mesh)
        return tensor

    args, kwargs = map_tensors(ours, (args, kwargs))
    call = UserCall(name, function, args, kwargs, anchor)
    return run(call, call.declared(in_dims, is_method))


class UserCall:
    """One call of an extended function. ``anchor`` is its first sharded tensor."""

    def __init__(self, name: str, function: Any, args: Any, kwargs: Any, anchor: Sharded) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.anchor, self.tensors = anchor, tensors_in((args, kwargs))
        self.sharded = [tensor for tensor in self.tensors if isinstance(tensor, Sharded)]
        self.weights = [table[key] for table, key in weight_slots([*args, *kwargs.values()])]

    def declared(self, in_dims: InDims, is_method: bool) -> dict[int, int | None]:
        """What ``in_dims`` says, by the id of each tensor."""
        given = dict(in_dims if isinstance(in_dims, Mapping) else enumerate(in_dims))
        values: dict[Any, Any] = {**dict(enumerate(self.args[is_method:])), **self.kwargs}
        if any(isinstance(key, str) or key not in values for key in given):
            signature = inspect.signature(self.function)
            named = dict.fromkeys(signature.parameters)
            named |= signature.bind(*self.args, **self.kwargs).arguments
            values = dict(enumerate(list(named.values())[is_method:])) | named | values
            for module in (one for one in self.args if isinstance(one, nn.Module)):
                values = dict(module.named_buffers()) | dict(module.named_parameters()) | values
        dims: dict[int, int | None] = {}
        for key, dim in given.items():
            if key not in values and isinstance(key, str):
                raise ValueError(f"in_dims names {key!r}, which {self.name} does not take.")
            for tensor in tensors_in(values.get(key)):
                dims[id(tensor)] = None if dim is None else self.axis(dim, tensor, "in_dims")
        return dims

    def axis(self, dim: int, tensor: Tensor, keyword: str) -> int:
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                f"A tensor of {self.name} has shape {tuple(tensor.shape)}, and so no dimension "
                f'{dim}. Set {keyword}, or reduce="sum" for a result that the ranks add up.'
            )
        return dim % tensor.ndim

    def each(self, option: Any, result: Any, keyword: str) -> list[Any]:
        """The entry of ``option`` for each tensor in ``result``."""
        if not isinstance(option, list | tuple):
            return [option] * len(tensors_in(result))
        items = result if isinstance(result, list | tuple) else [result]
        if len(option) != len(items):
            raise ValueError(
                f"{keyword} has {len(option)} entries, but {self.name} returned {len(items)} "
                "results. Give one for each."
            )
        return [entry for entry, item in zip(option, items, strict=True) for _ in tensors_in(item)]

    def gathered(self, doubtful: Tensor | None = None) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            return self.function(*args, **kwargs)

        function.__name__ = self.name
        if doubtful is not None:
            function.__name__ += f", without in_dims for a tensor of shape {tuple(doubtful.shape)},"
        return run_gathered(make_call(function, self.args, self.kwargs))


def token_dims(call: UserCall, declared: Any) -> dict[int, int] | Tensor | None:
    """By id, the token dimension of each argument that has one.

    If the call must gather instead, it gives the argument that is in doubt, or None.
    """
    anchor, layout = call.anchor, call.anchor._split.layout
    if layout.length < 2:  # any dimension of size 1 would look like it
        return None
    features = {n for x in call.sharded for i, n in enumerate(x.shape) if i != x._split.dim}
    features |= {n for t in call.tensors if isinstance(t, nn.Parameter) for n in t.shape}
    dims = {}
    for tensor in call.tensors:
        if id(tensor) in declared:
            found = [] if declared[id(tensor)] is None else [declared[id(tensor)]]
        elif isinstance(tensor, Sharded):
            found = [tensor._split.dim]
            if tensor._split.layout.length != layout.length:
                found = []
                anchor._context.warn_if_inside(call.name, tensor._split)
        elif (guess := _guess_token_dim(tensor, anchor, features)) is None:
            return tensor
        else:
            found = guess
        for dim in found:
            if tensor.size(dim) != layout.length:
                raise ValueError(
                    f"in_dims gives {call.name} a tensor of shape {tuple(tensor.shape)} with "
                    f"tokens along dimension {dim}, but the sequence has {layout.length}."
                )
            dims[id(tensor)] = dim
    return dims


def on_tokens(reduce: Any, out_dims: OutDims, call: UserCall, declared: Any) -> Any:
    anchor, dims = call.anchor, token_dims(call, declared)
    if not isinstance(dims, dict):
        return call.gathered(dims)
    own_dim, layout = anchor._split
    local = LocalCall(call.name, anchor._context, layout, dims)
    result = local.run(call.function, call.args, call.kwargs)
    options = zip(
        call.each(reduce, result, "reduce"), call.each(out_dims, result, "out_dims"), strict=True
    )

    def placed(tensor: Tensor) -> Tensor:
        is_summed, dim = next(options)
        if is_summed:
            return local.summed(tensor)
        dim = call.axis(own_dim if dim is None else dim, tensor, "out_dims")
        if tensor.size(dim) != local.units:
            raise ValueError(
                f"{call.name} got {local.units} tokens, but returned shape {tuple(tensor.shape)}. "
                'Set out_dims to its token dimension, or reduce="sum" if the ranks add it up.'
            )
        return local.joined(tensor, dim, call.sharded)

    return map_tensors(placed, result)


def _guess_token_dim(tensor: Tensor, anchor: Sharded, features: set[int]) -> list[int] | None:
    """A plain tensor's token dimension, in a list that may be empty. None if it is in doubt."""
    own_dim, length = anchor._split.dim, anchor._split.layout.length
    if isinstance(tensor, nn.Parameter | DTensor) or not tensor.ndim:
        return []
    found = [dim for dim, size in enumerate(tensor.shape) if size == length]
    if not found:  # it may hold the tokens of all batch rows in one dimension
        return None if len(tensor) == math.prod(anchor.shape[: own_dim + 1]) else []
    if own_dim in found and _leads_alike(tensor, anchor, own_dim):
        found = [own_dim]
    if tensor.dtype in (torch.int64, torch.int32, torch.bool):  # labels, positions or a mask
        return found if len(found) == 1 else None
    # A weight that was cast or scaled may have such a size by chance.
    is_matrix = found == [0] and tensor.ndim > 1
    is_feature = found == [tensor.ndim - 1] and length in features
    return None if len(found) > 1 or is_matrix or is_feature else found


def _leads_alike(tensor: Tensor, x: Tensor, dim: int) -> bool:
    return all(tensor.size(i) in (1, x.size(i)) for i in range(dim))


def on_heads(
    head_dim: int, heads: int | None, out_dims: OutDims, call: UserCall, declared: Any
) -> Any:
    anchor, context = call.anchor, call.anchor._context
    dims = {id(x): call.axis(head_dim, x, "in_dims") for x in call.sharded if id(x) not in declared}
    dims |= {key: dim for key, dim in declared.items() if dim is not None}
    tensors = {id(tensor): tensor for tensor in (*call.tensors, *call.weights)}
    if any(dims.get(id(x)) == x._split.dim for x in call.sharded):
        raise ValueError(f"{call.name} was given the sequence's dimension as that of the heads.")
    sizes = {tensors[key].size(dim) for key, dim in dims.items()} - {1}
    others = {n for x in call.sharded for i, n in enumerate(x.shape) if i != dims.get(id(x))}
    own_dim = dims.get(id(anchor), head_dim % anchor.ndim)
    for key, tensor in tensors.items():
        if key in dims or key in declared or isinstance(tensor, DTensor):
            continue
        found = [dim for dim, size in enumerate(tensor.shape) if size in sizes]
        if own_dim in found and own_dim and _leads_alike(tensor, anchor, own_dim):
            dims[key] = own_dim
        elif len(found) == 1 and tensor.size(found[0]) not in others and tensor.is_floating_point():
            dims[key] = found[0]
        elif found:
            return call.gathered(tensor)
    dims = {key: dim for key, dim in dims.items() if tensors[key].size(dim) > 1}
    if not dims or not anchor.numel():
        return call.gathered()
    groups = math.gcd(*sizes, heads or 0)
    each, longer = divmod(groups, context.ranks.size)
    layout = consecutive([each + (rank < longer) for rank in range(context.ranks.size)])
    local = LocalCall(call.name, context, layout, dims)
    result = local.run(call.function, call.args, call.kwargs)
    options, (seq_dim, tokens) = iter(call.each(out_dims, result, "out_dims")), anchor._split

    def placed(tensor: Tensor) -> Tensor:
        given = next(options)
        dim = call.axis(head_dim if given is None else given, tensor, "out_dims")
        has_tokens = dim != seq_dim < tensor.ndim and tensor.size(seq_dim) == tokens.length
        if tensor.size(dim) % local.units or (given is None and not has_tokens):
            raise ValueError(
                f"{call.name} returned shape {tuple(tensor.shape)}, in which the heads cannot be "
                "found. Set out_dims to the head dimension of each result."
            )
        x = local.joined(tensor, dim, ())
        return resplit(x, Split(seq_dim, tokens), context) if has_tokens else replicate(x)

    return map_tensors(placed, result)
