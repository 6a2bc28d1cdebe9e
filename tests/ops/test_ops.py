"""Ops as models write them: exact, still sharded, and without a gather."""

import inspect
import random
import warnings

import einops
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import distribute_tensor as distribute_stock
from torch.utils._pytree import tree_leaves

from dtensor_cp import GatherWarning, ZigZagShard, distribute_tensor
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    on_threads,
    randint,
    randn,
    ranks,
    shuffled,
    whole,
)

B, D, V = 2, 8, 6


def sharded(tensor, mesh, placement="zigzag", dim=1, seed=0):
    if mesh is None:
        return tensor
    if placement == "zigzag":
        return distribute_tensor(tensor, mesh, [ZigZagShard(dim)], src_data_rank=None)
    order = shuffled(dim, tensor.size(dim), mesh.size(), 1, seed)
    return distribute_tensor(tensor, mesh, [order], src_data_rank=None)


class Operands:
    """What an op may ask for by name. Without a mesh, all are plain."""

    def __init__(self, length, mesh=None, placement="zigzag"):
        self.length, self.mesh, self.placement, self.leaves = length, mesh, placement, []

    def leaf(self, *shape, placement=None):
        seed = len(self.leaves)
        tensor = randn(*shape, seed=seed).requires_grad_()
        self.leaves.append(sharded(tensor, self.mesh, placement, 1, seed) if placement else tensor)
        return self.leaves[-1]

    def get(self, name):
        length, labels = self.length, randint(V, B, self.length)
        return {
            "x": lambda: self.leaf(B, length, D, placement=self.placement),
            "other": lambda: self.leaf(B, length, D, placement="shuffled"),
            "plain": lambda: self.leaf(B, length, D),
            "w": lambda: self.leaf(V, D),
            "b": lambda: self.leaf(D),
            "ids": lambda: sharded(labels, self.mesh, self.placement),
            "labels": lambda: labels,
            "mask": lambda: labels != labels[0, 0] - 1,
            "S": lambda: length,
        }[name]()

    def run(self, op):
        """The results of ``op``, and the gradients of the leaves that it asked for."""
        results = tree_leaves(op(*map(self.get, inspect.getfullargspec(op).args)))
        terms = [(r * randn(*r.shape, seed=9)).sum() for r in results if r.requires_grad]
        if terms:
            sum(terms).backward()
        return results, [leaf.grad for leaf in self.leaves]


def assert_exact(op, mesh, length, placement):
    results, grads = Operands(length, mesh, placement).run(op)
    expected, expected_grads = Operands(length).run(op)
    for actual, value in zip(results + grads, expected + expected_grads, strict=True):
        assert_matches(actual, value)
    return results


def changed(x, change):
    y = x.clone()
    change(y)
    return y


def assigned(x, index, value):
    return changed(x, lambda y: y.__setitem__(index, value))


def added_to(x, index, value):
    y = x.clone()
    y[index] += value
    return y


def heads(x):
    return x.view(B, -1, 2, D // 2).transpose(1, 2)


def rotary(x, plain):
    q, angle = heads(x), plain[0, :, : D // 2]
    low, high = q.chunk(2, dim=-1)
    return q * angle.cos() + torch.cat((-high, low), dim=-1) * angle.sin()


def complex_rotary(x, plain):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    turn = torch.polar(torch.ones_like(plain[..., ::2]), plain[..., ::2])
    return torch.view_as_real(pairs * turn).flatten(2)


def experts(x, w):
    tokens = x.view(-1, D)
    weights, chosen = F.linear(tokens, w).softmax(-1).topk(2)
    out = torch.zeros_like(tokens)
    for expert in range(V):
        rows, slots = torch.where(whole(chosen) == expert)
        out.index_add_(0, rows, tokens[rows] * w[expert] * weights[rows, slots, None])
    return out.view(x.shape)


def packed(x, plain):
    joined, shapes = einops.pack([plain[:, 0], x], "b * d")
    return einops.unpack(joined * 2, shapes, "b * d")[1]


STAY_SHARDED = {
    "arithmetic": lambda x, b, plain: (2 - x) * b / (1 + plain**2) + 3**x,
    "plain first": lambda x, plain: plain[0] - x,
    "swiglu": lambda x: F.silu(x[..., :4]) * x[..., 4:],
    "where": lambda x, mask: torch.where(mask[..., None], x, 0.0),
    "masked_fill": lambda x, mask: x.masked_fill(~mask.unsqueeze(-1), -1.0),
    "casts": lambda x, b: x.to(torch.complex128).real.type_as(b).to(b),
    "isin": lambda ids: torch.isin(ids, torch.tensor([1, 2])),
    "new_zeros": lambda x: x.new_zeros(x.shape) + x.new_ones(D),
    "heads and back": lambda x: (heads(x) * 2).transpose(1, 2).contiguous().view(B, -1, D),
    "rotary": rotary,
    "complex rotary": complex_rotary,
    "repeat_kv": lambda x, S: heads(x)[:, :, None].expand(B, 2, 3, S, 4).reshape(B, 6, S, 4),
    "repeat_interleave": lambda x: heads(x).repeat_interleave(2, dim=1),
    "repeat along tokens": lambda x: (x.repeat(1, 2, 1), x.repeat_interleave(2, 1)),
    "hstack": lambda x: (torch.hstack([x, x]), torch.vstack([x, x]), torch.dstack([x, x])),
    "masked_select": lambda x, mask: x.masked_select(mask[..., None]),
    "masked_scatter": lambda x, mask, plain: x.masked_scatter(mask[..., None].expand_as(x), plain),
    "group_norm": lambda x, b: F.prelu(F.group_norm(x.view(-1, D), 2, b), b),
    "batch with tokens": lambda x: x.flatten(0, 1).tanh().unflatten(0, (B, -1)),
    "time first": lambda x: x.transpose(0, 1).reshape(-1, D).sin(),
    "all flat": lambda x: x.reshape(-1),
    "across tokens": lambda x: x.reshape(B, D, -1),
    "patches": lambda x: torch.cat([x, x, x], 1).reshape(B, -1, 3 * D),
    "permute": lambda x: (x.permute(2, 0, 1), x.mT, x.movedim(1, -1), x[0].T),
    "indexing": lambda x: (x[0], x[..., 1], x[None, :, :, ::2], x[[1, 0]], x[..., [3, 3, 0]]),
    "shift": lambda x: x[:, 1:] - x[:, :-1],
    "slices": lambda x: (x[:, ::2], x[:, -3:], x[:, 2:4], x.narrow(1, 0, 1)),
    "positions": lambda x, labels, S: x[:, labels[0] % S],
    "bool mask": lambda x, mask: x[mask],
    "sharded bool mask": lambda x, ids: x[ids > 1],
    "flip": lambda x: x.flip(1),
    "pad": lambda x: (F.pad(x, (1, 2)), F.pad(x, (0, 0, 2, 1), value=3.0), F.pad(x, (0, 0, 1, -1))),
    "cat features": lambda x, plain: torch.cat([x, plain], -1),
    "cat tokens": lambda x, plain: torch.cat([plain[:, :2], x, x], 1),
    "cat to an empty cache": lambda x: torch.cat([torch.tensor([]), heads(x)], -2),
    "stack": lambda x, plain: (torch.stack([x, plain]), torch.stack([plain, x], -1)),
    "split": lambda x: (x.split([3, 5], -1), x.unbind(0), x.split(2, 1), x.chunk(2, 1)),
    "linear": lambda x, w, b: F.linear(x, w, b[:V]),
    "matmul": lambda x, w: (x @ w.T, w @ x.mT, x @ w[0]),
    "addmm": lambda x, w, b: torch.addmm(b[:V], x.view(-1, D), w.T).view(B, -1, V),
    "bmm": lambda x, plain: torch.bmm(x, plain.mT),
    "einsum": lambda x, w, plain: torch.einsum("bsd,vd,bsd->bvs", x, w, plain),
    "tensordot": lambda x, w: torch.tensordot(x, w, ([2], [1])),
    "linear attention": lambda x: x @ (x.mT @ x),
    "embedding": lambda ids, w: (F.embedding(ids, w, padding_idx=0), w[ids]),
    "one_hot": lambda ids: (F.one_hot(ids, V), F.one_hot(ids)),
    "layer_norm": lambda x, b: F.layer_norm(x, (D,), b, b),
    "rms_norm": lambda x, b: F.rms_norm(x, (D,), b) + x * x.pow(2).mean(-1, True).rsqrt(),
    "normalize": lambda x: (F.normalize(x, dim=-1), F.normalize(x, dim=1)),
    "softmax": lambda x: (x.softmax(-1), x.softmax(1), F.log_softmax(x, 1)),
    "centred": lambda x: x - x.mean(1, keepdim=True),
    "log probabilities": lambda x, labels: x.log_softmax(-1).gather(-1, labels[..., None]),
    "shifted log probabilities": lambda x, ids: x.gather(-1, ids[:, 1:, None]),
    "scatter": lambda x, ids: x.scatter(-1, ids[..., None], 1.0),
    "along features": lambda x: (x.sum(-1), x.max(-1), x.topk(2), x.cumsum(-1), x.var(-1)),
    "token losses": lambda x, labels: F.cross_entropy(x.mT, labels, reduction="none"),
    "experts": experts,
    "in place": lambda x, b, plain: x.clone().mul_(b).add_(plain).clamp_(-1, 1),
    "in-place activation": lambda x: F.relu(x * 2, inplace=True),
    "assign features": lambda x, plain: assigned(x, (..., slice(2, 4)), plain[..., :2]),
    "assign a token": lambda x, b: assigned(x, (slice(None), -1), b),
    "assign a shift": lambda x: assigned(x, (slice(None), slice(1, None)), x[:, :-1]),
    "assign every other": lambda x, b: assigned(x, (slice(None), slice(None, None, 2)), b),
    "assign under a mask": lambda x, mask: assigned(x, mask, 0.0),
    "assign rows under a mask": lambda x, plain, mask: assigned(x, mask, plain[mask]),
    "assign by indices": lambda x, plain: assigned(x, (..., [5, 1]), plain[..., :2]),
    "assign by positions": lambda x, b: assigned(x, ([0, 1], [0, -1]), b),
    "add to a token": lambda x, b: added_to(x, (slice(None), 0), b),
    "add to a slice": lambda x, b: added_to(x, (slice(None), slice(1, None)), b),
    "add under a mask": lambda x, b, mask: added_to(x, mask, b),
    "layouts meet": lambda x, other: (x * other, torch.cat([other, x], -1), x.clone().add_(other)),
    "layouts meet in einsum": lambda x, other: torch.einsum("bsd,bsd->bs", x, other),
    "rearrange": lambda x: einops.rearrange(x, "b s (h d) -> (b h) s d", h=2),
    "rearrange tokens": lambda x: einops.rearrange(x, "b s d -> (s b) d"),
    "rearrange to chunks": lambda x: einops.rearrange(
        torch.cat([x, x], 1), "b (n c) d -> b n c d", c=2
    ),
    "reduce features": lambda x: einops.reduce(x, "b s (h d) -> b h s", "max", h=2),
    "repeat": lambda x: einops.repeat(x, "b s d -> b (r d) s", r=2),
    "repeat tokens": lambda x: einops.repeat(x, "b s d -> b (s r) d", r=2),
    "einops.einsum": lambda x, w: einops.einsum(x, w, "b seq d, v d -> b seq v"),
    "pack": packed,
}

BECOME_WHOLE = {
    "sums": lambda x: (x.sum(), x.mean(), x.sum(1), x.mean((0, 1), keepdim=True)),
    "extremes": lambda x: (x.max(), x.amin(1), x.max(1), x.argmax(1), x.argmin()),
    "ties": lambda x: (x.round().amax(1), x.round().max(), x.round().min(1)),
    "spread": lambda x: (x.var(), x.std((1, 2)), x.var(1, correction=0)),
    "norms": lambda x: (x.norm(), x.norm(dim=1), torch.linalg.vector_norm(x, 1, 1)),
    "logsumexp": lambda x: x.logsumexp(1),
    "prod": lambda x: x.prod(1),
    "logic": lambda ids: ((ids > 2).any(), (ids > 0).all(1), (ids > 2).sum()),
    "masked mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(),
    "one token": lambda x: (x[:, 0], x[:, -1], x.select(1, 0)),
    "pooling by gather": lambda x, labels, S: x.gather(1, labels[:, :1, None].expand(B, 1, D) % S),
    "histc": lambda x: torch.histc(x.detach(), 5, -1, 1),
    "bincount": lambda ids: (ids.flatten().bincount(), torch.bincount(ids[0], minlength=9)),
    "sums in bins": lambda x, ids, plain, b: (
        b.scatter_add(0, ids.flatten(), x[..., 0].flatten()),
        b.clone().scatter_add_(0, ids[0], plain[0, :, 0]),
    ),
    "gram": lambda x, other: x.mT @ other,
    "cross_entropy": lambda x, labels: F.cross_entropy(x.view(-1, D), labels.view(-1)),
    "cross_entropy options": lambda x, ids: F.cross_entropy(
        x.mT, ids, randn(D).abs(), ignore_index=1, label_smoothing=0.1
    ),
    "shifted cross_entropy": lambda x, ids: F.cross_entropy(
        x[:, :-1].reshape(-1, D), ids[:, 1:].reshape(-1), reduction="sum"
    ),
    "regression": lambda x, plain: (F.mse_loss(x, plain), F.l1_loss(plain, x, reduction="sum")),
    "kl_div": lambda x, other: F.kl_div(x, other.softmax(-1), reduction="batchmean"),
    "reduce tokens": lambda x: einops.reduce(x, "b s d -> b d", "mean"),
}


def lstm(x):
    layer = nn.LSTM(D, 3, batch_first=True, dtype=torch.float64)
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters()):
            parameter.copy_(randn(*parameter.shape, seed=seed))
    return layer(x)


MIX_TOKENS = {
    "renorm_": lambda x: x.clone().renorm_(2, 1, 1.0),
    "lstm": lstm,
    "sort": lambda x: x.sort(1),
    "einsum": lambda x: torch.einsum("bsd,btd->bsd", x, x),
}

# One token, fewer tokens than ranks, and primes.
SETTINGS = [(1, "zigzag"), (2, "shuffled"), (3, "zigzag"), (7, "shuffled"), (13, "zigzag")]


@ranks(2, 3)
@pytest.mark.parametrize("name", STAY_SHARDED)
def test_stays_sharded(mesh, name):
    for length, placement in SETTINGS:
        results = assert_exact(STAY_SHARDED[name], mesh, length, placement)
        assert length == 1 or all(isinstance(result, DTensor) for result in results)


@ranks(2, 3)
@pytest.mark.parametrize("name", BECOME_WHOLE)
def test_becomes_whole(mesh, name):
    for length, placement in SETTINGS:
        results = assert_exact(BECOME_WHOLE[name], mesh, length, placement)
        assert not any(isinstance(result, DTensor) for result in results)


def gather_warnings(world_size, function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_threads(world_size, function)
    return [warning for warning in caught if warning.category is GatherWarning]


@pytest.mark.parametrize("name", MIX_TOKENS)
@pytest.mark.parametrize(("length", "placement"), SETTINGS[1:4])
def test_mixing_tokens_is_exact_and_warns_once_on_each_rank(name, length, placement):
    caught = gather_warnings(3, lambda m: assert_exact(MIX_TOKENS[name], m, length, placement))
    assert [str(warning.message).split()[0] for warning in caught] == [name] * 3
    assert {warning.filename for warning in caught} == {__file__}


def test_the_warning():
    def twice(mesh):
        x = sharded(randn(B, 5, D), mesh)
        for _ in range(2):
            x = x.sort(1).values

    first, _ = gather_warnings(2, twice)
    assert first.lineno == twice.__code__.co_firstlineno + 3
    assert_expected_inline(
        str(first.message),
        """sort needs tokens from other ranks, so the whole sequence is gathered for it. The result is exact, but its time and memory do not shrink with more ranks.""",
    )


@ranks(2)
def test_einops_finds_its_backend_from_a_sharded_tensor(mesh, monkeypatch):
    if mesh.get_local_rank() == 0:
        monkeypatch.setattr(einops._backends, "_loaded_backends", {})
        monkeypatch.setattr(einops._backends, "_type2backend", {})
    dist.barrier()
    assert_exact(STAY_SHARDED["rearrange"], mesh, 5, "zigzag")


INVALID = {
    "pointwise": lambda x, n: x + randn(B, n, D),
    "in place": lambda x, n: x.add_(randn(n, D)),
    "cat": lambda x, n: torch.cat([x, randn(B, n, D)], -1),
    "stack": lambda x, n: torch.stack([x, randn(B, n, D)]),
    "matmul": lambda x, n: x.mT @ randn(B, n, D),
    "einsum": lambda x, n: torch.einsum("bsd,sd->bs", x, randn(n, D)),
    "view": lambda x, n: x.view(B, n, D),
    "expand": lambda x, n: x.expand(B, n, D),
    "layer_norm": lambda x, n: F.layer_norm(x, (n, D)),
    "cross_entropy": lambda x, n: F.cross_entropy(x.mT, randint(D, B, n)),
    "mask": lambda x, n: x[randn(B, n) > 0],
    "assignment": lambda x, n: assigned(x, ..., randn(B, n, D)),
    "index_add": lambda x, n: x.index_add(0, torch.arange(B), randn(B, n, D)),
    "bmm does not broadcast": lambda x, n: torch.bmm(x.transpose(0, 1), randn(1, D, 3)),
    "bias beyond the product": lambda x, n: torch.addmm(x[0], randn(1, 3), randn(3, D)),
    "bias beyond the weight": lambda x, n: F.linear(randn(3, D), randn(1, D), x[0, :, 0]),
    "write to an expanded tensor": lambda x, n: x[:1, :1].expand(3, 1, D).add_(1),
    "position": lambda x, n: x[:, 2 * n],
    "positions": lambda x, n: x[:, [0, 2 * n]],
    # Only one rank holds the bad value.
    "token id": lambda x, n: F.embedding(assigned(x.long() * 0, (0, 0, 0), V), randn(V, D)),
    "bin": lambda x, n: randn(V).scatter_add(0, assigned(x[0, :, 0].long() * 0, 0, V), x[0, :, 0]),
    "label": lambda x, n: F.cross_entropy(x.mT, assigned(randint(D, B, 2 * n), (0, 0), D)),
    "index": lambda x, n: x.gather(2, assigned(randint(D, B, 2 * n, 1), (0, 0), D)),
}


@pytest.mark.filterwarnings("ignore::dtensor_cp.GatherWarning")
@ranks(2, 4)
@pytest.mark.parametrize("name", INVALID)
def test_invalid_on_one_device_raises_on_every_rank(mesh, name):
    # Of four tokens, two ranks hold two each, and four ranks hold one each.
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        INVALID[name](randn(B, 4, D), 2)
    x = sharded(randn(B, 4, D), mesh)
    with pytest.raises(expected.type):
        INVALID[name](x, 2)
    assert_matches(x, randn(B, 4, D))


@ranks(2)
def test_changing_the_shape_in_place_is_refused(mesh):
    x = sharded(randn(B, 5, D), mesh)
    for change in (lambda: x.unsqueeze_(0), lambda: x.transpose_(0, 1), lambda: x.resize_(3)):
        with pytest.raises(NotImplementedError, match="out-of-place"):
            change()


@ranks(3)
@pytest.mark.parametrize("length", [2, 4, 7])
def test_ranks_agree_on_strides_whatever_they_hold(mesh, length):
    def results(x):
        q = heads(x)
        last = q.contiguous(memory_format=torch.channels_last)
        return [q * 2, q.float(), q.clone(), q.softmax(-1), torch.ones_like(q), last, last + 1]

    x = randn(B, length, D)
    assert [r.stride() for r in results(sharded(x, mesh))] == [r.stride() for r in results(x)]


def check_stock_dtensors_are_operands(mesh):
    def op(x, w, y):
        return F.linear(x * y, w) + (y + x).sum(-1, keepdim=True)

    plain = [randn(B, 7, D), randn(V, D, seed=1), randn(B, 7, D, seed=2)]
    plain = [tensor.requires_grad_() for tensor in plain]
    x, w, y = (tensor.detach().requires_grad_() for tensor in plain)
    placed = [
        sharded(x, mesh),
        distribute_stock(w, mesh, [Replicate()]),
        distribute_stock(y, mesh, [Shard(1)]),
    ]
    result, expected = op(*placed), op(*plain)
    assert result.placements == (ZigZagShard(1),)
    assert_matches(result, expected)
    result.square().sum().backward()
    expected.square().sum().backward()
    for leaf, reference in zip(placed, plain, strict=True):
        assert_matches(leaf.grad, reference.grad)

    parts = DTensor.from_local(randn(D), mesh, [Partial()])
    assert_matches(parts + placed[0], randn(D) * mesh.size() + x)


@ranks(3)
def test_dropout_scales_what_it_keeps_and_its_gradient(mesh):
    for length in (1, 31):
        x = sharded(torch.ones(B, length, 64, dtype=torch.float64, requires_grad=True), mesh)
        y = F.dropout(x, 0.5)
        y.sum().backward()
        assert y is not x and set(y.full_tensor().unique().tolist()) == {0, 2}
        assert_matches(x.grad, y.full_tensor())
        assert F.dropout(x, 0.5, training=False) is x


def _shifted(x, rng):
    dim = rng.randrange(x.ndim)
    return x.narrow(dim, 1, x.size(dim) - 1) if x.size(dim) > 1 else x


def _reshaped(x, rng):
    sizes, left = [], x.numel()
    for _ in range(rng.randrange(3)):
        sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    return x.reshape(*sizes, left)


def _changed_through_a_view(x, rng):
    y = x * 1
    y.transpose(0, -1).unsqueeze(0).mul_(randn(x.size(0)))
    return y


def _assigned_somewhere(x, rng):
    index = tuple(slice(rng.randrange(n), None, rng.choice([1, 1, 2])) for n in x.shape)
    return assigned(x, index, x[index].sin())


STEPS = [
    _shifted,
    _reshaped,
    _changed_through_a_view,
    _assigned_somewhere,
    lambda x, rng: x.sin() * randn(*x.shape[rng.randrange(x.ndim) :]),
    lambda x, rng: x + x.flip(rng.randrange(x.ndim)),
    lambda x, rng: x.permute(rng.sample(range(x.ndim), x.ndim)),
    lambda x, rng: x.contiguous(),
    lambda x, rng: x.flatten(rng.randrange(x.ndim)),
    lambda x, rng: x.unsqueeze(rng.randrange(x.ndim + 1)),
    lambda x, rng: x.expand(2, *x.shape),
    lambda x, rng: torch.cat([x, x.cos()], rng.randrange(x.ndim)),
    lambda x, rng: torch.stack([randn(*x.shape), x], rng.randrange(x.ndim + 1)),
    lambda x, rng: x.chunk(2, rng.randrange(x.ndim))[-1],
    lambda x, rng: x[..., randint(x.size(-1), 3, seed=rng.randrange(99))],
    lambda x, rng: x.softmax(rng.randrange(x.ndim)),
    lambda x, rng: x - x.mean(rng.randrange(x.ndim), keepdim=True) / 2,
    lambda x, rng: x * x.logsumexp(rng.randrange(x.ndim), keepdim=True).tanh(),
    lambda x, rng: x + (x @ randn(x.size(-1), 1)).tanh(),
    lambda x, rng: F.pad(x, [rng.randrange(2) for _ in range(2 * x.ndim)]),
]


@ranks(2, 3, 4)
@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_random_chains(mesh, first_seed):
    for seed in range(first_seed, first_seed + 20):

        def chain(x, *, seed=seed):
            rng = random.Random(seed)
            for step in rng.choices(STEPS, k=7):
                x = step(x, rng)
            return x

        length, placement = [1, 2, 3, 5, 11][seed % 5], ["zigzag", "shuffled"][seed % 2]
        try:
            assert_exact(chain, mesh, length, placement)
        except Exception as error:
            raise AssertionError(f"chain {seed}: {error!r}") from error


class TestProcesses(ProcessTest):
    """Threads share one default generator, and their backend takes any dtype."""

    world_size = 3

    def from_every_rank(self, value):
        values = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def test_random_ops_differ_between_ranks_and_leave_the_generators_in_step(self):
        for op in (F.dropout, torch.rand_like, torch.normal, lambda x: x.clone().bernoulli_(0.5)):
            torch.manual_seed(0)
            even = sharded(torch.ones(B, 6, 64), self.mesh)
            first = op(even).to_local()
            assert len(set(self.from_every_rank(str(first.tolist())))) == self.world_size
            assert not torch.equal(op(even).to_local(), first)
            op(sharded(torch.ones(B, 1, 64), self.mesh))
            assert len(set(self.from_every_rank(torch.rand(()).item()))) == 1
            torch.manual_seed(0)
            assert torch.equal(op(even).to_local(), first)

    def test_stock_dtensors_are_operands(self):
        # On torch 2.11, stock DTensor code can crash when threads run it at once.
        check_stock_dtensors_are_operands(self.mesh)

    def test_narrow_dtypes(self):
        for dtype in (torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.complex64):
            plain = randint(3, B, 7, D).to(dtype)
            x = sharded(plain, self.mesh)
            assert torch.equal(x.full_tensor(), plain)
            assert torch.equal(x.sum(1, dtype=torch.complex64), plain.sum(1, dtype=torch.complex64))
            assert torch.equal(x.sum(1), plain.sum(1))
            index = randint(7, B, 1, D)
            assert torch.equal(x.gather(1, index), plain.gather(1, index))
