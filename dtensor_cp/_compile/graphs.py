"""``torch.compile`` on sharded tensors, without a guard on the token layout.

Note [Compiling]
Dynamo traces a sharded tensor as a plain one of the global shape, so its graph is the single-device
one and holds for every layout. We run that graph on the real tensors. Each stretch of ops whose
rules say `LocalOp` becomes a *segment*: a graph over plain shards with a dynamic number of tokens,
which goes to the user's backend. The ops between segments, attention among them, run as in eager
mode. So compiled code has the same rules as eager code, and no others.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from dtensor_cp import _compat
from dtensor_cp._compat import dynamo, patches
from dtensor_cp._compile.segments import (
    GraphSegment,
    SegmentBuilder,
    Values,
    evaluate,
    has_logits,
    has_tokens,
)
from dtensor_cp._core.layout import Layout
from dtensor_cp._tensor.grids import UNSETTLED
from dtensor_cp._tensor.local import LocalTensor, as_plain, draws_random, make_local, own_seed
from dtensor_cp._tensor.sharded import Sharded, ShardedDTensor

# Code that uses these names may ask whether a tensor is sharded, and Dynamo would answer no.
_SHARD_AWARE = {"to_local", "full_tensor", "redistribute", "placements", "device_mesh", "DTensor"}
_MAX_SEGMENTS = 1024


def compile_graph(module: fx.GraphModule, backend: Any) -> Any:
    """What to run in place of Dynamo's graph, or None if the frame must run uncompiled."""
    for node in module.graph.nodes:
        if _compat.is_checkpoint(node.target):
            body: Any = module.get_submodule(node.args[0].target)
            if (run := compile_graph(body, backend)) is None:
                return None
            node.target = _checkpointed(run, _compat.checkpoint_options(body))
        elif _compat.is_higher_order(node.target):
            return None
    return _Runner(module, backend).run


def _checkpointed(run: Any, kept_options: dict[str, Any]) -> Any:
    """An eager checkpoint around the compiled parts. Traced ones are never reentrant."""
    run = torch.compiler.disable(run)

    def checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
        return checkpoint(run, *args, **{**options, **kept_options, "use_reentrant": False})

    return checkpointed


class _Runner:
    """Runs Dynamo's graph on sharded tensors, and compiles its segments as it meets them."""

    def __init__(self, module: fx.GraphModule, backend: Any) -> None:
        self._backend = backend
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._nodes = [node for node in module.graph.nodes if node.op != "placeholder"]
        self._module = module  # nodes refer to it weakly
        self._last_use = {
            used: i for i, node in enumerate(self._nodes) for used in node.all_input_nodes
        }
        self._segments: dict[Hashable, GraphSegment | None] = {}
        self._functions: dict[str, Any] = {}

    def run(self, *inputs: Any) -> Any:
        values: Values = dict(zip(self._inputs, inputs, strict=True))
        i = 0
        while (node := self._nodes[i]).op != "output":
            if (segment := self._segment_at(i, values)) is None:
                evaluate(node, values)
                i += 1
            else:
                segment.run(values)
                i += segment.size
            values = {n: value for n, value in values.items() if self._last_use.get(n, -1) >= i}
        return fx.map_arg(node.args[0], values.__getitem__)

    def _segment_at(self, start: int, values: Values) -> GraphSegment | None:
        operands = [values[node] for node in self._nodes[start].all_input_nodes]
        if not has_tokens(operands) or has_logits(operands):
            return None
        key = start, _signature(list(values.values()), {})
        if key not in self._segments:
            if len(self._segments) == _MAX_SEGMENTS:
                self._segments.clear()
                self._functions.clear()
            # A recomputation finds the segment built, and must run the same ops.
            with _compat.outside_selective_checkpoint():
                self._segments[key] = SegmentBuilder(values).build(
                    self._nodes[start:],
                    lambda node: self._last_use.get(node, -1) - start,
                    self._compile,
                )
        return self._segments[key]

    def _compile(self, graph: fx.Graph) -> Any:
        module = fx.GraphModule(torch.nn.Module(), graph)
        if module.code not in self._functions:
            self._functions[module.code] = torch.compile(module.forward, backend=self._backend)
        return self._functions[module.code]


def _signature(value: Any, seen: dict[Layout | int, int]) -> Hashable:
    """A key for all that a rule can see of a value. Of layouts, only their equality counts."""
    if isinstance(value, (list, tuple)):
        return tuple(_signature(item, seen) for item in value)
    if not isinstance(value, Tensor):
        return value if isinstance(value, (int, float)) else None
    key = seen.setdefault(id(value), len(seen)), value.shape, value.stride(), value.dtype
    if not isinstance(value, Sharded):
        return key
    return key, value._split.dim, seen.setdefault(value._split.layout, len(seen))


def on_local_tensors(compiled: Callable[..., Any], module: fx.GraphModule, are_local: Any) -> Any:
    """What to run in place of ``compiled``, whose graph was traced with plain tensors."""
    inputs = module.graph.find_nodes(op="placeholder")
    local = {node for node, is_local in zip(inputs, are_local, strict=True) if is_local}
    for node in module.graph.nodes:
        if local.intersection(node.all_input_nodes):
            local.add(node)
    bodies = [part for part in module.modules() if isinstance(part, fx.GraphModule)][1:]
    draws = any(map(_node_draws, [*local, *(n for body in bodies for n in body.graph.nodes)]))
    places = [i for i, node in enumerate(module.graph.output_node().args[0]) if node in local]  # type: ignore[arg-type]

    def run(*args: Any) -> Any:
        first = next(arg for arg in args if isinstance(arg, LocalTensor))
        with own_seed(first) if draws else nullcontext():
            results = compiled(*map(as_plain, args))
        make_local([results[i] for i in places], args, first._context)
        return results

    return run


def _node_draws(node: fx.Node) -> bool:
    func = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    return draws_random(func, node.args, node.kwargs)


@patches.on_first_use
def _register_with_dynamo() -> None:
    dynamo.trace_as_plain([Sharded, ShardedDTensor, *UNSETTLED], compile_graph, _SHARD_AWARE)
    dynamo.trace_without_class(LocalTensor, on_local_tensors)
