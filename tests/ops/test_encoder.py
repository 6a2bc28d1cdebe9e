"""``nn.TransformerEncoder`` with padding, which one device drops in inference."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ZigZagShard, distribute_tensor
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn, ranks
from tests.helpers.models import initialized

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

X = randn(3, 11, 16)
RIGHT = torch.arange(11) >= torch.tensor([[9], [4], [1]])
PADDING = {
    "right": RIGHT,
    "additive": torch.zeros(3, 11, dtype=X.dtype).masked_fill(RIGHT, -torch.inf),
    "empty row": torch.arange(11) >= torch.tensor([[11], [0], [5]]),
    "left": RIGHT.flip(1),
}


def encoder(norm_first=False, **options):
    layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True, norm_first=norm_first)
    return initialized(nn.TransformerEncoder(layer, 2, **options)).eval()


@torch.no_grad()
def check(mesh, reference, padding, styled=""):
    style = ContextParallel(strict=True)
    model = parallelize_module(copy.deepcopy(reference), mesh, {styled: style} if styled else style)
    expected = reference(X, src_key_padding_mask=padding)
    assert_matches(model(X, src_key_padding_mask=padding), expected)
    return expected


@ranks(1, 3)
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("styled", ["", "layers.*"])
def test_padded_tokens_are_zero_where_one_device_drops_them(mesh, padding, styled):
    expected = check(mesh, encoder(), PADDING[padding], styled)
    assert bool((expected == 0).any()) == (padding != "left")


@ranks(2)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
@pytest.mark.parametrize(
    "options",
    [
        {"norm": nn.LayerNorm(16)},
        {"enable_nested_tensor": False},
        {"norm_first": True},
        {"mask_check": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_encoders_options_decide_as_on_one_device(mesh, options):
    check(mesh, encoder(**copy.deepcopy(options)), RIGHT)


@ranks(2)
def test_with_gradients_no_token_is_dropped(mesh):
    reference = encoder()
    model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
    outputs = [one(X, src_key_padding_mask=RIGHT) for one in (model, reference)]
    for out in outputs:
        out.pow(3).sum().backward()
    assert_matches(*outputs)
    assert_same_gradients(model, reference)


@ranks(2)
def test_an_input_that_was_sharded_by_hand(mesh):
    model = encoder().requires_grad_(False)
    out = model(distribute_tensor(X, mesh, [ZigZagShard(1)]), None, RIGHT)
    assert_matches(out, model(X, None, RIGHT))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@torch.no_grad()
def test_other_encoders_can_still_be_scripted_and_compiled():
    on_threads(2, lambda mesh: check(mesh, encoder(), RIGHT))
    model = encoder()
    expected = model(X, src_key_padding_mask=RIGHT)
    assert_matches(torch.jit.script(model)(X, src_key_padding_mask=RIGHT), expected)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_matches(compiled(X, src_key_padding_mask=RIGHT)[~RIGHT], expected[~RIGHT])
