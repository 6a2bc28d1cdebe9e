"""Generated programs of tensor ops, on sharded tensors against plain ones.

Any earlier result may be an operand or be changed in place, so views and their bases both stay in
use. At the end all results are compared, and the gradients.
"""

import random
import warnings

import torch
import torch.nn.functional as F
from hypothesis import event
from hypothesis import strategies as st

from dtensor_cp import GatherWarning, distribute_tensor
from tests.helpers.generated import generated, randoms
from tests.helpers.harness import (
    assert_matches,
    on_threads,
    placement_named,
    randint,
    randn,
    shuffled,
)
from tests.ops.test_ops import STEPS

_LARGEST = 600  # elements


def dim(x, rng):
    return rng.randrange(-x.ndim, x.ndim)


def dims(x, rng):
    return rng.sample(range(x.ndim), rng.randint(1, x.ndim))


def noise(shape, rng):
    return randn(*shape, seed=rng.randrange(999))


def flags(shape, rng):
    return noise(shape, rng) > rng.choice([-1, 0, 1, 9])


def index(x, rng, unique=False):
    """Any mix of what may stand between brackets. With ``unique``, it names no element twice."""

    def entry(n):
        ends = [rng.choice([None, rng.randint(-n - 1, n + 1)]) for _ in range(2)]
        listed = rng.sample(range(n), min(n, 2)) if unique else rng.choices(range(-n, n), k=2)
        kinds = [slice(None), slice(*ends), slice(ends[0], None, 2), rng.randrange(-n, n)]
        return rng.choice([*kinds, *kinds, listed, flags([n], rng)])

    if rng.random() < 0.15:
        return flags(x.shape[: rng.randint(1, x.ndim)], rng)
    entries = [entry(n) for n in x.shape]
    cut = rng.randint(0, x.ndim)
    head, tail = entries[:cut], entries[cut:]
    return tuple(rng.choice([entries, head, [..., *tail], [*head, None, *tail]]))


def along(op, choose=dim):
    return lambda x, rng: op(x, choose(x, rng))


def reducing(name, choose=dims):
    def step(x, rng):
        result = getattr(x, name)(dim=choose(x, rng), keepdim=rng.random() < 0.5)
        return result[0] if isinstance(result, tuple) else result

    return step


def with_positions(op):
    def step(x, rng):
        d = rng.randrange(x.ndim)
        shape = [rng.choice([n, n, rng.randint(1, n)]) for n in x.shape]
        return op(x, d, randint(x.size(d), *shape, seed=rng.randrange(99)))

    return step


def assign(x, rng):
    where = index(x, rng, unique=True)
    x[where] = rng.choice([0.5, noise(x.shape, rng)[where]])
    return x


def add_at(x, rng):
    x[index(x, rng, unique=True)] += 1
    return x


def classified(x, rng):
    labels = randint(x.size(1) + 1, len(x), *x.shape[2:], seed=rng.randrange(99)) - 1
    return F.cross_entropy(x, labels, ignore_index=-1, reduction=rng.choice(["none", "sum"]))


def distinct(x, rng):
    """Without ties, which rounding would settle."""
    return x + noise(x.shape, rng)


UNARY = [
    *STEPS,
    *[lambda x, rng: x[index(x, rng)]] * 6,
    *(reducing(name) for name in ("sum", "mean", "logsumexp")),
    lambda x, rng: reducing("amax")(distinct(x, rng), rng),
    lambda x, rng: reducing("min", dim)(distinct(x, rng), rng),
    lambda x, rng: reducing("prod", dim)(x.tanh(), rng),
    lambda x, rng: reducing("norm")(distinct(x, rng), rng),
    lambda x, rng: x.var(dims(x, rng), correction=0),
    lambda x, rng: distinct(x, rng).sort(dim(x, rng)).values,
    lambda x, rng: x.transpose(dim(x, rng), dim(x, rng)),
    lambda x, rng: x.movedim(dim(x, rng), dim(x, rng)),
    lambda x, rng: x.repeat([rng.randint(1, 2) for _ in x.shape]),
    lambda x, rng: x.masked_fill(flags(x.shape[rng.randrange(x.ndim) :], rng), 2),
    lambda x, rng: x[distinct(x, rng) > 0],
    lambda x, rng: F.pad(x, [rng.randint(-1, 2) for _ in range(2 * rng.randint(1, x.ndim))]),
    lambda x, rng: F.layer_norm(distinct(x, rng), x.shape[rng.randrange(x.ndim) :], eps=0.1),
    lambda x, rng: rng.choice(x.split(rng.randint(1, 4), dim(x, rng))),
    lambda x, rng: rng.choice(x.unbind(dim(x, rng))),
    lambda x, rng: x.squeeze(),
    lambda x, rng: x.clone(),
    lambda x, rng: x.detach(),
    lambda x, rng: x.tril(),
    along(torch.flip, dims),
    along(torch.cumsum),
    along(torch.log_softmax),
    along(lambda x, d: x.roll(1, d)),
    along(lambda x, d: x.diff(dim=d)),
    along(lambda x, d: x.repeat_interleave(2, d)),
    along(lambda x, d: x.unflatten(d, (2, -1))),
    along(lambda x, d: x.unfold(d, 2, 1)),
    with_positions(torch.gather),
    with_positions(lambda x, d, at: x.scatter_add(d, at, x.sin())),
    with_positions(lambda x, d, at: x.index_select(d, at.flatten()[:5])),
    with_positions(lambda x, d, at: x.index_add(d, at.flatten()[:1], x.narrow(d, 0, 1))),
    classified,
]
IN_PLACE = [
    assign,
    add_at,
    lambda x, rng: x.add_(noise(x.shape, rng)),
    lambda x, rng: x.mul_(0.5),
    lambda x, rng: x.masked_fill_(flags(x.shape, rng), 1),
]
BINARY = [
    lambda x, y, rng: x + y,
    lambda x, y, rng: x.tanh() * y,
    lambda x, y, rng: torch.where(flags(x.shape, rng), x, y),
    lambda x, y, rng: torch.cat([x, y], dim(x, rng)),
    lambda x, y, rng: torch.stack([x, y], dim(x, rng)),
    lambda x, y, rng: x.tanh() @ y.mT,
    lambda x, y, rng: x.tanh().mT @ y,
    lambda x, y, rng: torch.tensordot(x.tanh(), y, [dims(x, rng)] * 2),
    lambda x, y, rng: x.reshape_as(y) - y,
    lambda x, y, rng: F.mse_loss(x.tanh(), y.tanh().expand_as(x)),
]
CHANGING = [lambda x, y, rng: x.copy_(y.sin()), lambda x, y, rng: x.add_(y * 2)]


def random_step(rng, results):
    (ops,) = rng.choices([UNARY, IN_PLACE, BINARY, CHANGING], [12, 3, 4, 1])
    candidates = [i for i, x in enumerate(results) if x.ndim and x.numel()]
    operands = [rng.choice([candidates[-1], rng.choice(candidates)])]
    if ops in (IN_PLACE, CHANGING):
        # torch leaves it open what a write does to elements that share memory.
        x = results[operands[0]]
        if len(torch.arange(2**14).as_strided(x.shape, x.stride()).unique()) < x.numel():
            return None
    if ops in (BINARY, CHANGING):
        alike = [i for i in candidates if results[i].shape == results[operands[0]].shape]
        operands.append(rng.choice(rng.choice([alike, candidates])))
    return rng.choice(ops), operands, rng.randrange(2**32)


def run(program, leaves):
    results = [leaf * 1 for leaf in leaves]
    for op, operands, seed in program:
        results.append(op(*(results[i] for i in operands), random.Random(seed)))
    return results


def valid_program(rng, make_leaves, steps):
    """Of steps that plain torch takes."""
    program, results = [], run([], make_leaves())
    while len(program) < steps:
        if step := random_step(rng, results):
            try:
                longer = run([*program, step], make_leaves())
            except (RuntimeError, IndexError, ValueError):
                continue
            if longer[-1].numel() <= _LARGEST:
                program, results = [*program, step], longer
    return program


def gradients(results, leaves):
    loss = sum((x * randn(*x.shape, seed=9)).sum() for x in results)
    return torch.autograd.grad(loss, leaves)


@generated(
    quick=100,
    long=2000,
    rng=randoms,
    world_size=st.integers(2, 4),
    length=st.integers(1, 13),
    placement=st.sampled_from(["zigzag", "shuffled", "contiguous"]),
)
def test_programs(rng, world_size, length, placement):
    shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
    shape.insert(own := rng.randint(0, len(shape)), length)
    other = rng.choice([own, rng.randrange(len(shape))])
    places = [
        placement_named(placement, own, length, world_size),
        shuffled(other, shape[other], world_size, 1, rng.randrange(99)),
    ]

    def make_leaves():
        return [randn(*shape, seed=seed).requires_grad_() for seed in range(2)]

    program = valid_program(rng, make_leaves, steps=6)
    passes = rng.randint(1, 2)  # a second one takes the routes that the first has remembered
    expected = run(program, leaves := make_leaves())
    try:
        expected_gradients = gradients(expected, leaves)
    except RuntimeError:  # a step changed what another had saved
        expected_gradients = None

    def on_rank(mesh):
        pairs = zip(make_leaves(), places, strict=True)
        leaves = [distribute_tensor(x, mesh, [place], src_data_rank=None) for x, place in pairs]
        try:
            for _ in range(passes):
                results = run(program, leaves)
            for got, wanted in zip(results, expected, strict=True):
                assert_matches(got, wanted.detach(), 1e-8)
            if expected_gradients is not None:
                for got, wanted in zip(gradients(results, leaves), expected_gradients, strict=True):
                    assert_matches(got, wanted.detach(), 1e-8)
        except RuntimeError as error:
            if "along a sharded sequence it gives a copy" not in str(error):
                raise
            return "refused"  # see Note [Views that are copies]
        return "exact"

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)
        warnings.filterwarnings("ignore", r"var\(\): degrees")  # torch says so of an empty shard
        (outcome,) = set(on_threads(world_size, on_rank))
    event(outcome)
