"""Every op in torch's OpInfo database, with each operand sharded along each dimension."""

import operator
import random
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from dtensor_cp import ZigZagShard, distribute_tensor
from dtensor_cp._tensor.rule_table import RULES
from tests.helpers.harness import on_threads, randn, shuffled, whole

pytestmark = pytest.mark.filterwarnings("ignore")

_SKIPS = {
    "its values are random; test_ops.py checks how they are drawn": """
        bernoulli cauchy exponential geometric log_normal multinomial normal uniform rand_like
        randint_like randn_like nn.functional.alpha_dropout nn.functional.dropout
        nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout
        nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d nn.functional.rrelu
        pca_lowrank svd_lowrank
    """,
    "it changes the shape in place, which is refused": "resize_ resize_as_",
    "its values are uninitialized": "empty_like new_empty new_empty_strided",
    "attention has tests of its own": """
        nn.functional.scaled_dot_product_attention nn.functional.multi_head_attention_forward
    """,
}
SKIPS = {name: reason for reason, names in _SKIPS.items() for name in names.split()}

# A sharded tensor cannot change its shape in place; test_ops.py checks the error.
RESHAPING = {"squeeze", "unsqueeze", "transpose", "t", "as_strided", "addbmm"}
ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)


def has_rule(op):
    try:
        function = operator.attrgetter(op.name)(torch)
    except AttributeError:
        function = None
    method = getattr(torch.Tensor, op.name, None)
    return any(f in RULES for f in (function, method, getattr(method, "__get__", None)))


def parameters(ops):
    return [
        pytest.param(
            op,
            id=op.full_name,
            marks=[pytest.mark.skip(reason=SKIPS[op.name])] if op.name in SKIPS else [],
        )
        for op in ops
    ]


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@dataclass
class Case:
    function: Any
    in_place: bool
    arguments: Any  # (args, kwargs)
    operand: int
    dim: int
    placement: str
    others: str  # "plain", "alike" or "unlike": how operands of the same shape are placed
    differentiable: bool = False

    def __str__(self):
        arguments = tree_map_only(
            torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", self.arguments
        )
        return (
            f"{getattr(self.function, '__name__', '')}{arguments}: operand {self.operand} is "
            f"{self.placement} along {self.dim}, and the others are {self.others}"
        )

    def placed(self, tensor, index, mesh):
        chosen = tensors_of(self.arguments)[self.operand]
        if index != self.operand and (self.others == "plain" or tensor.shape != chosen.shape):
            return tensor
        seed = index if self.others == "unlike" else self.operand
        if self.placement == "zigzag" and seed == self.operand:
            placement = ZigZagShard(self.dim)
        else:
            placement = shuffled(self.dim, tensor.size(self.dim), mesh.size(), 1, seed)
        return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)

    def call(self, mesh=None):
        """The results, the operands after the call, and the leaves that these came from."""
        leaves = []

        def fresh(tensor):
            leaf = tensor.detach().clone(memory_format=torch.contiguous_format)
            leaf.requires_grad_(self.differentiable and tensor.requires_grad)
            leaves.append(leaf if mesh is None else self.placed(leaf, len(leaves), mesh))
            return leaves[-1].clone() if self.in_place else leaves[-1]

        args, kwargs = tree_map_only(torch.Tensor, fresh, self.arguments)
        return self.function(*args, **kwargs), tensors_of((args, kwargs)), leaves

    def outcome(self, mesh=None):
        results, operands, leaves = self.call(mesh)
        results = [whole(result) for result in tree_leaves(results)]
        dense = [r for r in tensors_of(results) if r.requires_grad and r.layout == torch.strided]
        if dense:
            weights = [randn(*r.shape, seed=i).to(r.dtype) for i, r in enumerate(dense)]
            torch.autograd.backward(dense, weights)
        return {
            "results": results,
            "operands": [whole(operand) for operand in operands],
            "gradients": [
                whole(leaf.grad)
                if leaf.grad is not None
                else torch.zeros(leaf.shape).to(leaf.dtype)
                for leaf in leaves
            ],
        }


def cases_of(sample, variants, rng):
    arguments = (sample.input, *sample.args), sample.kwargs
    tensors = tensors_of(arguments)
    if any(tensor.layout != torch.strided for tensor in tensors):
        return []
    return [
        Case(function, in_place, arguments, i, dim, placement, others)
        for function, in_place in variants
        for i, tensor in enumerate(tensors)
        for dim in range(tensor.ndim)
        for placement in ("zigzag", "shuffled")
        for others in [rng.choice(["plain", "alike", "unlike"])]
    ]


def chosen_cases(op, dtype, count, rng):
    """Up to ``count`` cases that one device can run, each with its outcome there."""
    variants = [(op.op, False), (op.method_variant, False)]
    variants += [] if op.name in RESHAPING else [(op.inplace_variant, True)]
    variants = [variant for variant in variants if variant[0] is not None]
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    differentiable &= dtype.is_floating_point or dtype.is_complex
    torch.manual_seed(0)
    # Not `op.sample_inputs`, which inspects the whole call stack for each sample.
    samples = list(islice(op.sample_inputs_func(op, "cpu", dtype, differentiable), 300))
    cases = [case for sample in samples for case in cases_of(sample, variants, rng)]
    rng.shuffle(cases)
    chosen = []
    for case in cases[: 4 * count]:
        # Not every sample suits every variant, and some in-place variants have no derivative.
        for case.differentiable in dict.fromkeys([differentiable, False]):
            try:
                chosen.append((case, case.outcome()))
                break
            except ERRORS:
                continue
        if len(chosen) == count:
            break
    return chosen


@contextmanager
def in_step(mesh, number, case):
    """Names the case that fails, and fails if the ranks made different numbers of collectives."""
    try:
        yield
        numbers = torch.tensor([number])
        dist.all_reduce(numbers, group=mesh.get_group())
        assert numbers.item() == number * mesh.size()
    except Exception as error:
        raise AssertionError(f"{case}, on {mesh.size()} ranks\n{error!r}") from error


def assert_same(actual, expected, what):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected, what
        return
    # Some samples have huge results, and some ops return a narrower dtype than they take.
    wide = expected.dtype in (torch.float64, torch.complex128)
    tolerances = {"rtol": 1e-10, "atol": 1e-10} if wide else {}
    torch.testing.assert_close(
        actual, expected, equal_nan=True, msg=lambda text: f"{what}: {text}", **tolerances
    )


def sweep(op, count, world_size):
    rng, supported = random.Random(f"{op.full_name} {world_size}"), op.supported_dtypes("cpu")
    main = (torch.float64, torch.complex128, torch.int64, torch.float32)
    counts = {dtype: max(count // 8, 1) for dtype in (torch.int64, torch.bool, torch.complex128)}
    counts[next((dtype for dtype in main if dtype in supported), None)] = count
    cases = [
        case
        for dtype, n in counts.items()
        if dtype in supported
        for case in chosen_cases(op, dtype, n, rng)
    ]
    if not cases:
        pytest.skip("no sample on CPU has a dense tensor with a dimension to shard")

    def check(mesh):
        for number, (case, expected) in enumerate(cases):
            with in_step(mesh, number, case):
                for what, values in case.outcome(mesh).items():
                    for actual, value in zip(values, expected[what], strict=True):
                        assert_same(actual, value, what)

    on_threads(world_size, check)


@pytest.mark.parametrize("op", parameters(filter(has_rule, op_db)))
def test_ops_with_a_rule(op):
    is_pointwise = type(op).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")
    sweep(op, 2 if is_pointwise else 8, world_size=3)


@pytest.mark.slow
@pytest.mark.parametrize("op", parameters(op_db))
def test_all_ops(op):
    is_pointwise = type(op).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")
    sweep(op, 100 if has_rule(op) and not is_pointwise else 12, world_size=4)


def raises(case, mesh=None):
    try:
        case.call(mesh)
    except ERRORS:
        return True
    return False


@pytest.mark.parametrize(
    "op", parameters(op for op in op_db if has_rule(op) and op.error_inputs_func)
)
def test_invalid_calls_raise_on_every_rank(op):
    rng = random.Random(op.full_name)
    torch.manual_seed(0)
    cases = [
        case
        for error in op.error_inputs_func(op, "cpu")
        for case in cases_of(error.sample_input, [(op.op, False)], rng)
    ]
    # The copies that a case makes no longer overlap, so some calls become valid.
    invalid = [case for case in rng.sample(cases, min(len(cases), 20)) if raises(case)]
    if not invalid:
        pytest.skip("no invalid call has a tensor with a dimension to shard")

    def check(mesh):
        for number, case in enumerate(invalid):
            with in_step(mesh, number, case):
                assert raises(case, mesh)

    on_threads(3, check)
