"""A stretch of a traced graph that runs on plain shards. See Note [Compiling]."""

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from dtensor_cp import _compat
from dtensor_cp._core.calls import emit, op_name, written_argument
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._tensor import dispatch
from dtensor_cp._tensor.rule_table import RULES, AlongTokens, LocalOp
from dtensor_cp._tensor.sharded import Sharded, wrap
from dtensor_cp._tensor.views import note_view

Values = dict[fx.Node, Any]


def has_tokens(tree: Any) -> bool:
    return any(isinstance(tensor, Sharded) for tensor in tensors_in(tree))


def has_logits(tree: Any) -> bool:
    """Compiled code would hold deferred logits whole, so their ops run as in eager mode.

    It goes by the shape, since ranks may differ in whether they have computed theirs.
    """
    sharded = (x for x in tensors_in(tree) if isinstance(x, Sharded))
    return any(
        x._context.cache.head_widths.intersection(x._split.resized(x.shape, 0)) for x in sharded
    )


def _arguments(node: fx.Node, values: Mapping[fx.Node, Any]) -> tuple[Any, Any]:
    def filled(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(filled, value))
        return fx.map_arg(value, values.__getitem__)

    return filled(node.args), {name: filled(value) for name, value in node.kwargs.items()}


def evaluate(node: fx.Node, values: Values) -> None:
    """Runs one node as eager code would."""
    if node in values:
        return
    args, kwargs = _arguments(node, values)
    target: Any = node.target
    if node.op == "call_method":
        values[node] = getattr(args[0], target)(*args[1:], **kwargs)
    elif node.op == "call_function":
        values[node] = target(*args, **kwargs)
    else:
        found = operator.attrgetter(target)(node.graph.owning_module)
        values[node] = found if node.op == "get_attr" else found(*args, **kwargs)


@dataclass
class GraphSegment:
    """Consecutive nodes that are compiled as one function of plain shards."""

    size: int = 0  # in nodes
    hoisted: list[fx.Node] = field(default_factory=list)  # do no work on tokens, and run first
    constants: Values = field(default_factory=dict)
    anchor: Any = None  # the node whose layout the segment works in
    inputs: list[tuple[fx.Node, int | None]] = field(default_factory=list)  # and where to cut each
    outputs: Values = field(default_factory=dict)  # stand-ins, placed like the results
    memory: dict[int, Any] = field(default_factory=dict)  # whose memory each stand-in shares
    function: Any = None

    def run(self, values: Values) -> None:
        values.update(self.constants)
        with _compat.outside_selective_checkpoint():  # as when the builder ran them
            for node in self.hoisted:
                evaluate(node, values)
        anchor, shards = values[self.anchor], []
        for node, dim in self.inputs:
            operand = values[node] if dim is None else AlongTokens(values[node], dim)
            shard = dispatch.local_operand(operand, anchor, "torch.compile")
            if dim is not None:
                shard = shard.view_as(shard)  # so that the mark stays off the caller's tensor
                _compat.mark_size_dynamic(shard, dim)
            shards.append(shard)
        results, owners = iter(self.function(*shards)), ChainMap({}, values)

        def placed(like: Any) -> Sharded:
            split = Split(like._split.dim, anchor._split.layout)
            x = wrap(next(results), split, anchor._context, like.stride())
            if (owner := owners.setdefault(self.memory[id(like)], x)) is not x:
                note_view(x, owner)
            return x

        values.update({node: map_tensors(placed, like) for node, like in self.outputs.items()})


class SegmentBuilder:
    """Grows a segment node by node. Fake tensors stand for the values inside it."""

    def __init__(self, values: Values) -> None:
        self._outer, self._inner = values, Values()
        self._segment, self._graph = GraphSegment(), fx.Graph()
        self._fake_mode = _compat.fake_mode()
        self._operands: dict[tuple[int, int | None], tuple[fx.Node, Tensor]] = {}  # by id and cut
        self._length: tuple[fx.Node, int] | None = None

    def build(
        self, nodes: Sequence[fx.Node], last_use: Callable[[fx.Node], int], compile: Any
    ) -> GraphSegment | None:
        segment = self._segment
        while self._absorb(nodes[segment.size]):
            segment.size += 1
        if segment.anchor is None:
            return None
        segment.outputs = {n: x for n, x in self._inner.items() if last_use(n) >= segment.size}
        results: list[Any] = tensors_in(list(segment.outputs.values()))
        self._graph.output(tuple(self._operands[id(x), x._split.dim][0] for x in results))
        segment.function = compile(self._graph)
        return segment

    def _absorb(self, node: fx.Node) -> bool:
        # A node without a value may change a mode, such as autocast.
        if (
            node.op not in ("call_function", "call_method")
            or node.meta.get("example_value") is None
        ):
            return False
        args, kwargs = _arguments(node, ChainMap(self._inner, self._outer))
        func: Any = node.target
        if _written(node) is not None or _compat.declared_writes(func, args):
            return False

        uses_inner = any(used in self._inner for used in node.all_input_nodes)
        picks_item = func is operator.getitem and not isinstance(args[0], Tensor)
        if picks_item and uses_inner:
            self._inner[node] = args[0][args[1]]
        elif picks_item or not has_tokens((args, kwargs)):
            self._segment.hoisted.append(node)
            evaluate(node, self._outer)
        elif func == "size":
            self._outer[node] = self._segment.constants[node] = args[0].size(*args[1:], **kwargs)
        else:
            route = None if has_logits((args, kwargs)) else _route(node, args, kwargs)
            # Autograd refuses a write to a view that compiled code has returned.
            if route is None or (route.meta_views and _is_written_to(node)):
                return False
            return self._add(node, route)
        return True

    def _add(self, node: fx.Node, route: LocalOp) -> bool:
        segment, layout = self._segment, route.anchor._split.layout
        sources = {id(self._outer[n]): n for n in node.all_input_nodes if n in self._outer}
        operands: list[Any] = []
        dispatch.substitute(route, operands.append, None)
        keys = [
            (id(o.tensor), o.dim) if isinstance(o, AlongTokens) else (id(o), None) for o in operands
        ]
        if (
            route.split is None
            or route.split.layout != layout
            or route.random
            or (segment.anchor and self._outer[segment.anchor]._split.layout != layout)
            or any(isinstance(operand, Sharded) for operand in operands)  # it would be gathered
            or any(key not in self._operands and key[0] not in sources for key in keys)
        ):
            return False

        if segment.anchor is None:
            segment.anchor = sources[id(route.anchor)]
            self._start(route.anchor)
        for tensor_id, dim in keys:
            if (tensor_id, dim) not in self._operands:
                self._add_input(sources[tensor_id], dim)
        assert self._length is not None

        def arguments(which: int) -> tuple[list[Any], Any]:
            ordered = (self._operands[key][which] for key in keys)
            return dispatch.substitute(route, lambda _: next(ordered), self._length[which])  # type: ignore[index]

        fakes, fake_kwargs = arguments(1)
        with self._fake_mode, torch.no_grad():
            result = route.func(*fakes, **fake_kwargs)
        handle = emit(self._graph, route.func, *arguments(0))
        self._inner[node] = dispatch.wrap_results(result, route)
        is_view = bool(route.meta_views) or (bool(fakes) and result is fakes[0])
        stand_ins: list[Any] = tensors_in(self._inner[node])
        for i, (x, shard) in enumerate(zip(stand_ins, tensors_in(result), strict=True)):
            item = (
                handle
                if isinstance(result, Tensor)
                else self._graph.call_function(operator.getitem, (handle, i))
            )
            self._operands[id(x), x._split.dim] = item, shard
            segment.memory[id(x)] = segment.memory[id(route.anchor)] if is_view else id(x)
        return True

    def _start(self, anchor: Sharded) -> None:
        dim = anchor._split.dim
        self._add_input(self._segment.anchor, dim)
        handle = self._operands[id(anchor), dim][0]
        self._length = self._graph.call_method("size", (handle, dim)), anchor._shard.size(dim)

    def _add_input(self, node: fx.Node, dim: int | None) -> None:
        segment, tensor = self._segment, self._outer[node]
        anchor = self._outer[segment.anchor]
        with self._graph.inserting_before(self._length[0]) if self._length else nullcontext():
            handle = self._graph.placeholder(f"input_{len(segment.inputs)}")
        segment.inputs.append((node, dim))
        segment.memory[id(tensor)] = node
        shape, dtype, device = list(tensor.shape), tensor.dtype, tensor.device
        if dim is not None:
            shape[dim] = anchor._shard.size(anchor._split.dim)
        in_place = isinstance(tensor, Sharded) and tensor._split == Split(
            dim or 0, anchor._split.layout
        )
        strides = tensor._shard.stride() if in_place else None
        with self._fake_mode:
            fake = (
                torch.empty(shape, dtype=dtype, device=device)
                if strides is None
                else torch.empty_strided(shape, strides, dtype=dtype, device=device)
            )
        self._operands[id(tensor), dim] = handle, fake


def _written(node: fx.Node) -> Any:
    """The argument that the node changes in place, or None."""
    if node.op not in ("call_function", "call_method"):
        return None
    func: Any = node.target
    name = func if node.op == "call_method" else op_name(func)
    name = f"__{name}__" if getattr(func, "__module__", "") == "_operator" else name
    return written_argument(name, node.args, node.kwargs)


def _is_written_to(node: fx.Node) -> bool:
    """Whether a later node changes this one's result, or a view of it."""
    results = tensors_in(node.meta.get("example_value"))

    def is_view(user: fx.Node) -> bool:
        views = tensors_in(user.meta.get("example_value"))
        return any(_compat.is_view_of(view, base) for view in views for base in results)

    return any(
        _written(user) is node or (is_view(user) and _is_written_to(user)) for user in node.users
    )


class _Intercepted(Exception):
    pass


class _Intercept(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Intercepted(func, args, kwargs or {})


def _route(node: fx.Node, args: Any, kwargs: Any) -> LocalOp | None:
    """The `LocalOp` that eager code would run for this node, or None."""
    func: Any = node.target
    func = getattr(Tensor, func, None) if node.op == "call_method" else func
    if func not in RULES and not (
        func is getattr or getattr(func, "__module__", "") == "_operator"
    ):
        return None
    if any(
        isinstance(t, DTensor) and not isinstance(t, Sharded) for t in tensors_in((args, kwargs))
    ):
        return None
    try:
        # The call as eager code hands it to the rules: operators as methods, defaults filled in.
        with _Intercept():
            func(*args, **kwargs)
    except _Intercepted as call:
        route = dispatch.find_route(dispatch.make_call(*call.args))
        return route if isinstance(route, LocalOp) and route.target is None else None
    return None
