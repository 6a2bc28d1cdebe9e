"""Models whose main input is pixels, latents or sound: sharding starts where tokens do."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, GatherWarning, ZigZagShard
from tests.helpers import families
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randn,
    whole,
)
from tests.helpers.work import LinearWork

WIDTH = 8


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def by_convolution(model, x):
    return model.convolution(x).flatten(2).transpose(1, 2)


def by_reshape(model, x):
    x = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 1, 3, 5)
    return model.linear(x.flatten(3).flatten(1, 2))


def by_linear_on_the_grid(model, x):
    return model.linear(F.pixel_unshuffle(x, 2).movedim(1, -1)).flatten(1, 2)


def channels_last(model, x):
    return model.convolution(x).double().permute(0, 2, 3, 1).contiguous().view(len(x), -1, WIDTH)


def padded_first(model, x):
    return by_convolution(model, F.pad(x, (1, 0, 0, 0), mode="replicate"))


def overlapping(model, x):
    weight = model.convolution.weight
    return (
        F.conv2d(F.pad(x, (0, 1, 0, 1)), F.pad(weight, (0, 1, 0, 1), value=0.1), stride=2)
        .flatten(2)
        .mT
    )


def changed_as_a_grid(model, x):
    patches = model.convolution(x)
    patches += torch.arange(patches.size(-1))
    return patches.relu().flatten(2).mT


def through_functions(model, x):
    return Doubled.apply(model.convolution(Doubled.apply(x))).flatten(2).mT


def checkpointed(model, x):
    return checkpoint(by_convolution, model, x, use_reentrant=False)


def reentrant(model, x):
    return checkpoint(by_convolution, model, x, use_reentrant=True)


EMBEDDINGS = [by_convolution, by_reshape, by_linear_on_the_grid, channels_last, padded_first]
EMBEDDINGS += [overlapping, changed_as_a_grid, through_functions, checkpointed, reentrant]


class Denoiser(nn.Module):
    """Patches, a class token, one attention layer, and the patches put back."""

    def __init__(self, embed=by_convolution):
        super().__init__()
        self.embed = embed
        if embed in (by_reshape, by_linear_on_the_grid):
            self.linear = nn.Linear(12, WIDTH)
        else:
            self.convolution = nn.Conv2d(3, WIDTH, 2, stride=2)
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, 12)

    def forward(self, x):
        batch, _, height, width = x.shape
        tokens = torch.cat([self.token.expand(batch, -1, -1), self.embed(self, x)], 1)
        q, k, v = self.qkv(self.norm(tokens)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        patches = self.out(tokens[:, 1:]).view(batch, height // 2, width // 2, 3, 2, 2)
        return patches.permute(0, 3, 1, 4, 2, 5).reshape(x.shape), tokens


def check(reference, shape, world_size, **options):
    """Compares with one process. Returns the largest share of the linear layers' work."""
    models = [copy.deepcopy(reference) for _ in range(world_size)]

    def step(model):
        x = randn(*shape).requires_grad_()
        with LinearWork() as work:
            image, tokens = model(x)
        (image.square().sum() + whole(tokens).sin().sum()).backward()
        return image, tokens, x.grad, work.total

    *expected, total = step(reference)

    def run(mesh):
        style = ContextParallel(strict=True, **options)
        model = parallelize_module(models[mesh.get_local_rank()], mesh, style)
        *actual, own = step(model)
        assert type(actual[0]) is torch.Tensor and isinstance(actual[1], DTensor)
        for one, wanted in zip(actual, expected, strict=True):
            assert_matches(one, wanted)
        assert_same_gradients(model, reference)
        return own / total

    return max(on_threads(world_size, run))


@pytest.mark.parametrize("embed", EMBEDDINGS)
def test_sharding_starts_at_the_patches(embed):
    share = check(Denoiser(embed).double(), (2, 3, 10, 14), 3)
    # These two embeddings run whole, and are this much of the work.
    replicated = {overlapping: 0.43, reentrant: 0.25}.get(embed, 0)
    assert share < replicated + (1 - replicated) * 1.25 / 3


@pytest.mark.parametrize(("size", "world_size"), [((2, 2), 2), ((2, 4), 3), ((6, 2), 1)])
def test_fewer_patches_than_ranks_and_one_rank(size, world_size):
    check(Denoiser().double(), (2, 3, *size), world_size)


@pytest.mark.parametrize("name", ["zigzag", "shuffled", "shard"])
def test_a_placement_describes_the_patches(name):
    check(Denoiser().double(), (1, 3, 10, 6), 2, placement=placement_named(name, 1, 15, 2))


def test_local_outputs_are_in_zigzag_order():
    reference, x = Denoiser().double(), randn(1, 3, 6, 10)

    def run(mesh):
        style = ContextParallel(use_local_output=True)
        _, tokens = parallelize_module(copy.deepcopy(reference), mesh, style)(x)
        own = ZigZagShard(1).indices(16, 3, mesh.get_local_rank())
        assert_matches(tokens, reference(x)[1][:, own])

    on_threads(3, run)


def test_a_model_that_makes_no_tokens_says_so():
    reference = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    reference, x = reference.append(nn.Linear(4, 2)).double(), randn(2, 3, 6, 6)

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
        with pytest.raises(RuntimeError, match="Nothing was split"):
            model(x)
        out = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())(x)
        assert type(out) is torch.Tensor
        assert_matches(out, reference(x))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        on_threads(2, run)
    assert any("Nothing was split" in str(one.message) for one in caught)


def test_heads_are_not_taken_for_pixels():
    layer, x = nn.Linear(4, 4).double(), randn(1, 4, 2, 4)

    def run(mesh):
        out = parallelize_module(copy.deepcopy(layer), mesh, ContextParallel(placement=Shard(1)))(x)
        assert out.placements == (Shard(1),)

    on_threads(2, run)


def test_pixels_that_outlive_the_call_are_plain():
    reference = Denoiser().double()

    def run(mesh):
        model, kept = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel()), []
        model.convolution.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
        model(randn(1, 3, 4, 4))
        assert type(reference.convolution(kept[0])) is torch.Tensor
        assert type(pickle.loads(pickle.dumps(kept[0]))) is torch.Tensor

    on_threads(2, run)


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("vit", (40, 56)),
        ("dinov2", (40, 56)),
        ("dinov2_with_registers", (40, 56)),
        ("siglip", (40, 56)),
    ],
)
def test_image_encoders_with_interpolated_positions(family, size):
    pytest.importorskip("transformers")
    model = families.tiny(family, "ImageClassification")
    inputs = {"pixel_values": randn(2, 3, *size).float(), "labels": torch.tensor([1, 0])}
    inputs |= {} if "dinov2" in family else {"interpolate_pos_encoding": True}
    works = []

    def watch(model):
        works.append(LinearWork())
        model.register_forward_pre_hook(lambda *_: works[-1].__enter__() and None)
        model.register_forward_hook(lambda *_: works[-1].__exit__(None, None, None))

    with LinearWork() as whole_work:
        model(**inputs)
    assert not families.compare(model, inputs, 3, ContextParallel(strict=True), watch)
    assert works[0].total < 1.25 / 3 * whole_work.total
