"""What hand-written vision models and their callers do around the place where tokens begin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, LoadBalancedShard, ZigZagShard
from dtensor_cp._core.trees import tensors_in
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn, whole
from tests.helpers.work import LinearWork

WIDTH, IMAGES, PATCHES = 8, (2, 3, 10, 14), 35


class Model(nn.Module):
    """A few layers, and any function of them as ``forward``."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.patches, self.stem = nn.Conv2d(3, WIDTH, 2, 2), nn.Conv2d(3, WIDTH, 3, 2, 1)
        self.positions = nn.Parameter(torch.randn(WIDTH, 5, 7))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, norm_first=True)
        self.head = nn.Linear(WIDTH, 12)
        self.double()

    def encode(self, grid):
        return self.layer(grid.flatten(2).permute(2, 0, 1)).transpose(0, 1)

    def forward(self, x, *args):
        return self.function(self, x, *args)


def encoded(model, x):
    return model.encode(model.patches(x))


def train(model, x=None):
    x = randn(*IMAGES).requires_grad_() if x is None else x
    out = whole(model(x))
    out.sin().sum().backward()
    return out, x.grad


def check(function, step=train, **options):
    """Compares with one process. Returns the largest share of the work on three ranks."""
    reference = Model(function)
    models = [copy.deepcopy(reference) for _ in range(3)]
    with LinearWork() as total:
        expected = tensors_in(step(reference))

    def run(mesh):
        model = models[mesh.get_local_rank()]
        parallelize_module(model, mesh, ContextParallel(**{"strict": True} | options))
        with LinearWork() as work:
            actual = tensors_in(step(model))
        for one, wanted in zip(actual, expected, strict=True):
            assert_matches(one, wanted)
        assert_same_gradients(model, reference)
        return work.total / total.total

    return max(on_threads(3, run))


def frozen_and_changed_in_place(model, x):
    grid = F.conv2d(x.detach(), model.patches.weight.detach(), stride=2)
    grid += model.positions
    assert grid.requires_grad
    return model.encode(grid)


def read_after_a_checkpoint(model, x):
    grid = model.patches(x)
    return checkpoint(model.encode, grid, use_reentrant=False) + grid.sin().mean()


def attention_first(model, x):
    tokens = model.stem(x).flatten(2).permute(2, 0, 1)
    return model.layer.linear1(model.layer.self_attn(*[tokens] * 3, need_weights=False)[0])


def masked_autoencoder(model, x):
    kept = randn(2, PATCHES).argsort(1)[:, :9, None].repeat(1, 1, WIDTH)
    tokens = model.patches(x).flatten(2).mT.gather(1, kept)
    return model.layer.linear2(model.layer.linear1(tokens))


def shuffled_back(model, x):
    grid = model.head(encoded(model, x)).mT.unflatten(2, (5, 7))
    return F.pixel_unshuffle(F.pixel_shuffle(grid, 2).sin(), 2)


def folded_back(model, x):
    return F.fold(model.head(encoded(model, x)).mT, (5, 28), (1, 4), stride=(1, 4))


@pytest.mark.parametrize(
    "function",
    [
        frozen_and_changed_in_place,
        read_after_a_checkpoint,
        attention_first,
        masked_autoencoder,
        shuffled_back,
        folded_back,
    ],
)
def test_it_is_exact_and_split(function):
    stem = 0.2 * (function is attention_first)  # it runs whole
    assert check(function) < stem + (1 - stem) * 1.25 / 3


@pytest.mark.parametrize("how", ["grad", "grad of sharded", "retain_grad", "inputs", "hook"])
def test_the_gradient_of_the_patch_embedding(how):
    """As Grad-CAM takes it, where the embedding is used both flattened and as a grid."""

    def twice(model, x):
        grid = model.patches(x)
        return model.encode(grid) * grid.sin().mean()

    def step(model):
        seen = []
        model.patches.register_forward_hook(lambda *call: seen.append(call[2]))
        out = model(randn(*IMAGES))
        (grid,), loss = seen, out.sin().sum()
        if how == "grad":
            return torch.autograd.grad(loss, grid)
        if how == "grad of sharded":
            return torch.autograd.grad(out, grid, torch.ones_like(out))
        if how == "hook":
            grid.register_hook(lambda grad: seen.append(whole(grad)))
        elif how == "retain_grad":
            grid.retain_grad()
        loss.backward(inputs=[grid] if how == "inputs" else None)
        return seen[1] if how == "hook" else grid.grad

    check(twice, step)


def test_tokens_may_come_before_the_batch():
    image = randn(1, *IMAGES[1:])
    assert check(lambda model, x: model.encode(model.stem(x)), lambda m: train(m, image)) < 0.5


def test_pixels_may_be_a_parameter():
    assert check(encoded, lambda model: train(model, nn.Parameter(randn(*IMAGES)))) < 1.25 / 3


def test_pixels_may_be_bytes():
    pixels = (40 * randn(*IMAGES).abs()).to(torch.uint8)
    share = check(lambda model, x: encoded(model, x.double() / 255), lambda m: train(m, pixels))
    assert share < 1.25 / 3


def test_what_is_kept_from_an_earlier_call_does_not_stop_the_split():
    def with_last_features(model, x):
        earlier, model.last = getattr(model, "last", 0), model.patches.bias[0] * x.detach()
        model.last = F.conv2d(model.last, randn(3, 3, 3, 3), padding=1).detach()
        return encoded(model, x + earlier)

    assert check(with_last_features, lambda model: [train(model), train(model)]) < 0.6


@pytest.mark.parametrize("kind", [list, dict])
def test_a_cache_in_the_callers_container_is_updated(kind):
    def with_cache(model, x, cache):
        earlier, cache[0] = cache[0], x.detach()
        return encoded(model, x + earlier)

    def step(model):
        cache = [torch.zeros(IMAGES)] if kind is list else {0: torch.zeros(IMAGES)}
        outputs = [whole(model(randn(*IMAGES, seed=seed), cache)) for seed in range(2)]
        return outputs, whole(model(cache[0], cache))

    assert check(with_cache, step) < 1.25 / 3


@pytest.mark.parametrize("placement", [None, LoadBalancedShard(1, [[4, 0], [1, 3], [2]], 1)])
def test_frames_stay_the_sequence_for_a_caller_that_relies_on_it(placement):
    def each_frame(model, x):
        return model.patches(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    reference, video = Model(each_frame), randn(2, 5, 3, 4, 6)

    def run(mesh):
        style = ContextParallel(placement=placement, use_local_output=placement is None)
        out = parallelize_module(copy.deepcopy(reference), mesh, style)(video)
        own = (placement or ZigZagShard(1)).indices(5, 3, mesh.get_local_rank())
        assert_matches(
            out.to_local() if isinstance(out, DTensor) else out, reference(video)[:, own]
        )

    on_threads(3, run)
