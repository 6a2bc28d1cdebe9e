"""Makes Dynamo record a call as one node, whatever Python objects it is given.

Dynamo's own opaque ops take only tensors and constants, and would compile again for each new mask.
Here an object that the frame was given becomes an input of the graph, with no guard on it. One that
the frame made is made again, from its parts, when the node runs. No backend could take such a
graph, so this is only for those that come to us.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import GraphArg, VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._subclasses.fake_tensor import FakeTensor

from dtensor_cp._compat import dynamo

_Recipe = Callable[[tuple[Any, ...]], Any]  # makes a value from the node's arguments


def trace_as_one_node(function: Any, example: Callable[..., Any], described: set[str]) -> None:
    """In graphs with sharded inputs; in others, a call of ``function`` breaks the graph.

    ``example`` makes a result from the arguments named in ``described``: constants or fake tensors.
    """

    class Variable(variables.SkipFunctionVariable):
        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            try:
                given = inspect.signature(function).bind(*args, **kwargs).arguments
                known = {name: given[name].realize() for name in described & set(given)}
                if dynamo.tracing_shards():
                    return _record(tx, function, example, {**given, **known}, set(known))
            except (NotImplementedError, TypeError):
                pass
            return super().call_function(tx, args, kwargs)

    def build(builder: Any, value: Any) -> Any:
        builder.install_guards(GuardBuilder.CLOSURE_MATCH)
        return Variable(value, source=builder.source)

    VariableBuilder._id_dispatch()[id(function)] = build


def _record(tx: Any, function: Any, example: Any, given: dict[str, Any], known: set[str]) -> Any:
    arguments = _Arguments(tx)
    recipes = {name: arguments.recipe(variable) for name, variable in given.items()}

    def opaque_call(*values: Any) -> Any:
        if isinstance(values[0], FakeTensor):
            return example(**{name: recipes[name](values) for name in known})
        return function(**{name: recipe(values) for name, recipe in recipes.items()})

    proxy = tx.output.create_proxy("call_function", opaque_call, tuple(arguments.proxies), {})
    return wrap_fx_proxy(tx, proxy)


class _Arguments:
    def __init__(self, tx: Any) -> None:
        self._output = tx.output
        self._open: set[int] = set()
        self.proxies: list[Any] = []

    def recipe(self, variable: Any) -> _Recipe:
        """Raises NotImplementedError for a value that cannot be passed."""
        is_unseen = type(variable) is LazyVariableTracker and not variable.is_realized()
        if is_unseen and not issubclass(variable.peek_type(), Tensor):
            return self._input(variable.source)
        variable = variable.realize()
        if isinstance(variable, (variables.TensorVariable, variables.SymNodeVariable)):
            return self._argument(variable.as_proxy())
        if isinstance(variable, variables.ConstantVariable):
            return _constant(variable.value)
        if variable.source is not None and not _is_new(variable):
            return self._input(variable.source)
        if id(variable) in self._open:
            raise NotImplementedError("it refers to itself")
        self._open.add(id(variable))
        recipe = self._remade(variable)
        self._open.remove(id(variable))
        return recipe

    def _check_nothing_is_pending(self) -> None:
        """The frame's changes to objects are made after the graph, whose code would miss them."""
        effects = self._output.side_effects
        for variable in effects.id_to_variable.values():
            if not _is_new(variable) and effects.is_modified(variable):
                raise NotImplementedError("the frame has changed an object")

    def _remade(self, variable: Any) -> _Recipe:
        self._check_nothing_is_pending()
        kind, effects = variable.python_type(), self._output.side_effects
        if kind in (tuple, list):
            items = [self.recipe(item) for item in variable.items]
            return lambda values: kind(item(values) for item in items)
        if isinstance(variable, variables.NestedUserFunctionVariable) and not variable.kwdefaults:
            closure: Any = variable.closure
            cells = [self.recipe(effects.load_cell(c)) for c in (closure.items if closure else ())]
            defaults = self.recipe(variable.defaults) if variable.defaults else _constant(None)
            code, scope = variable.get_code(), variable.f_globals
            return lambda values: types.FunctionType(
                code, scope, None, defaults(values), tuple(types.CellType(c(values)) for c in cells)
            )
        if isinstance(variable, variables.UserMethodVariable):
            method: Any = variable
            bound_to = method.im_self if hasattr(method, "im_self") else method.obj  # by version
            function, owner = method.fn, self.recipe(bound_to)
            return lambda values: types.MethodType(function, owner(values))
        if isinstance(variable, variables.UserDefinedObjectVariable) and _is_new(variable):
            if kind.__new__ is not object.__new__:
                raise NotImplementedError("its state is not in its attributes")
            stored = effects.store_attr_mutations.get(variable, {})
            fields = {name: self.recipe(value) for name, value in stored.items()}
            return lambda values: _instance(kind, {n: field(values) for n, field in fields.items()})
        return _constant(variable.as_python_constant())

    def _argument(self, proxy: Any) -> _Recipe:
        place = len(self.proxies)
        self.proxies.append(proxy)
        return lambda values: values[place]

    def _input(self, source: Any) -> _Recipe:
        self._check_nothing_is_pending()
        with self._output.fake_mode:
            blank = torch.empty(0)
        proxy = self._output.root_tracer.create_graph_input("opaque", None, blank, source=source)
        proxy.node.meta["grapharg"] = GraphArg(source, 0, False, None, is_tensor=False)
        return self._argument(proxy)


def _is_new(variable: Any) -> bool:
    return type(variable.mutation_type).__name__.endswith("New")


def _constant(value: Any) -> _Recipe:
    return lambda values: value


def _instance(kind: type, fields: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made
