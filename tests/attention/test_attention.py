"""Attention on sharded tensors against the dense definition in fp64."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import dtensor_cp
from dtensor_cp import ContextParallel, ZigZagShard, distribute_tensor, masks
from dtensor_cp._kernels.tiled import backend as tiles
from dtensor_cp._ops.attention import sharded_attention
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randint,
    randn,
    ranks,
    whole,
)
from tests.helpers.models import causal_mask, dense_attention, initialized


def qkv(q_len, k_len=None, heads=4, kv_heads=4, head_dim=8, value_dim=8, batch=2):
    k_len = q_len if k_len is None else k_len
    return [
        randn(batch, heads, q_len, head_dim, seed=1),
        randn(batch, kv_heads, k_len, head_dim, seed=2),
        randn(batch, kv_heads, k_len, value_dim, seed=3),
    ]


def with_gradients(function, inputs):
    """The outputs, then the gradient of each floating-point input."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum(
        (out.where(out.isfinite(), 0).double() * randn(*out.shape, seed=9)).sum() for out in outputs
    )
    return [*outputs, *torch.autograd.grad(loss, [t for t in inputs if t.requires_grad])]


def leaves(tensors, dtype=None):
    return [t.detach().to(dtype or t.dtype).requires_grad_(t.is_floating_point()) for t in tensors]


def spread(mesh, tensors, names="zigzag"):
    """Shards the first three along their sequence. A name of None leaves one plain."""
    names = [names] * 3 if isinstance(names, str) else names
    sharded = [
        t
        if name is None
        else distribute_tensor(
            t, mesh, [placement_named(name, t.ndim - 2, t.size(-2), mesh.size())]
        )
        for t, name in zip(tensors, names, strict=False)
    ]
    return [*sharded, *tensors[3:]]


def check(world_size, inputs, function, reference, names="zigzag", dtype=torch.float64):
    expected = with_gradients(reference, leaves(inputs))

    def run(mesh):
        actual = with_gradients(function, spread(mesh, leaves(inputs, dtype), names))
        assert isinstance(actual[0], DTensor) == (names[0] is not None)
        for got, wanted in zip(actual, expected, strict=True):
            # A gradient that is exactly zero is the difference of two terms of order one.
            floor = 1e-6 if dtype == torch.float32 and not wanted.any() else None
            assert_matches(got, wanted.to(dtype), floor)

    on_threads(world_size, run)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("length", [1, 5, 31, 1000])
@pytest.mark.parametrize("causal", [True, False])
def test_causal_and_full(world_size, length, causal):
    mask = causal_mask(length) if causal else None
    for name, dtype in [("zigzag", torch.float64), ("shuffled", torch.float32)]:
        check(
            world_size,
            qkv(length, heads=2, kv_heads=1, batch=1),
            lambda *t: sdpa(*t, is_causal=causal, enable_gqa=True),
            lambda *t: dense_attention(*t, mask)[0],
            name,
            dtype,
        )


@pytest.mark.parametrize("dtype", [torch.bool, torch.float64, torch.float32])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 4, 9, 13),
        (1, 4, 9, 13),
        (2, 1, 9, 13),
        (2, 1, 1, 13),
        (2, 4, 9, 1),
        (1, 1, 1, 1),
        (4, 9, 13),
        (9, 13),
        (1, 13),
        (13,),
        (),
    ],
)
def test_masks_in_every_broadcast_shape(shape, dtype):
    hidden = randint(3, *shape, seed=4) == 0
    mask = (
        ~hidden if dtype == torch.bool else randn(*shape).masked_fill(hidden, -math.inf).to(dtype)
    )
    check(3, qkv(9, 13), lambda *t: sdpa(*t, mask), lambda *t: dense_attention(*t, mask)[0])


@pytest.mark.parametrize("shape", [(2, 4, 150, 150), (1, 4, 1, 150), (150, 1), (150, 150)])
@pytest.mark.parametrize("zero", [True, False])
def test_a_learned_bias_gets_its_gradient(shape, zero):
    inputs = [*qkv(150), randn(*shape) * (not zero)]
    check(3, inputs, sdpa, lambda *t: dense_attention(*t)[0], "shuffled")


@pytest.mark.parametrize("fill", [torch.finfo(torch.float64).min, -1e9, -1e4])
def test_rows_of_only_huge_negative_numbers_behave_as_on_one_device(fill):
    seen = causal_mask(300) & (torch.arange(300) >= 140)
    mask = torch.zeros(300, 300, dtype=torch.float64).masked_fill(~seen, fill)
    # Small integers, so that adding the mask rounds no score differently than the reference does.
    inputs = [t.round() for t in qkv(300, head_dim=4)]
    check(3, inputs, lambda *t: sdpa(*t, mask), lambda *t: dense_attention(*t, mask)[0])


@pytest.mark.parametrize("additive", [True, False])
def test_a_row_with_no_visible_key_gives_zeros(additive):
    seen = causal_mask(300) & (torch.arange(300) >= 140)
    seen[200] = False
    mask = torch.zeros(300, 300).masked_fill(~seen, -math.inf) if additive else seen
    assert not dense_attention(*qkv(300), mask)[0][:, :, [0, 139, 200]].any()
    check(
        4,
        qkv(300),
        lambda *t: dtensor_cp.attention(*t, mask, return_lse=True),
        lambda *t: dense_attention(*t, mask),
    )


def test_nothing_visible_at_all():
    mask = torch.zeros(5, 5, dtype=torch.bool)
    check(2, qkv(5), lambda *t: sdpa(*t, mask), lambda *t: dense_attention(*t, mask)[0])


@pytest.mark.filterwarnings("ignore:sum needs tokens")  # the loss of an empty output
@pytest.mark.parametrize(("head_dim", "value_dim"), [(0, 8), (8, 0), (0, 0)])
@pytest.mark.parametrize("names", ["zigzag", [None] * 3])
def test_a_head_size_of_zero_still_has_scores(head_dim, value_dim, names):
    inputs, mask = qkv(20, kv_heads=2, head_dim=head_dim, value_dim=value_dim), causal_mask(20)
    check(
        3,
        inputs,
        lambda *t: dtensor_cp.attention(*t, masks.causal(), scale=0.5, return_lse=True),
        lambda *t: dense_attention(*t, mask, scale=0.5),
        names,
    )
    if value_dim:
        causal_sdpa = partial(sdpa, is_causal=True, enable_gqa=True)
        check(3, inputs, causal_sdpa, causal_sdpa, names)


def test_mask_together_with_is_causal():
    padding = (torch.arange(20) < torch.tensor([[20], [7]]))[:, None, None]
    check(
        3,
        qkv(20),
        lambda *t: sdpa(*t, padding, is_causal=True),
        lambda *t: dense_attention(*t, padding & causal_mask(20))[0],
    )


@ranks(3)
def test_a_mask_that_is_sharded_itself(mesh):
    ids, inputs = randint(3, 2, 20), qkv(20)
    sharded_ids = distribute_tensor(ids, mesh, [ZigZagShard(1)])
    out = sdpa(*spread(mesh, inputs), attn_mask=(sharded_ids != 0)[:, None, None])
    assert_matches(out, dense_attention(*inputs, (ids != 0)[:, None, None])[0])


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.5])
@pytest.mark.parametrize(
    "sizes", [{"heads": 9, "kv_heads": 3}, {"value_dim": 3}, {"value_dim": 20, "kv_heads": 1}]
)
def test_scale_grouped_heads_and_value_size(sizes, scale):
    check(
        4,
        qkv(31, **sizes),
        lambda *t: sdpa(*t, is_causal=True, scale=scale, enable_gqa=True),
        lambda *t: dense_attention(*t, causal_mask(31), scale)[0],
    )


@pytest.mark.parametrize(
    "names",
    [
        ("zigzag", None, None),
        (None, "zigzag", "zigzag"),
        ("shuffled", "zigzag", "contiguous"),
        ("contiguous", None, "shuffled"),
    ],
)
@pytest.mark.parametrize("lengths", [(7, 30), (30, 7), (1, 2)])
@pytest.mark.parametrize("causal", [True, False])
def test_cross_attention_with_either_side_sharded(names, lengths, causal):
    mask = causal_mask(*lengths) if causal else None
    check(
        3,
        qkv(*lengths),
        lambda *t: sdpa(*t, is_causal=causal),
        lambda *t: dense_attention(*t, mask)[0],
        names,
    )


def test_causal_from_the_lower_right():
    mask = torch.ones(7, 30, dtype=torch.bool).tril(23)
    bias = causal_lower_right(7, 30)
    check(3, qkv(7, 30), lambda *t: sdpa(*t, bias), lambda *t: dense_attention(*t, mask)[0])


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 8)] * 3,
        [(3, 9, 8)] * 3,
        [(2, 3, 2, 9, 8)] * 3,
        [(2, 3, 9, 8), (1, 1, 9, 8), (2, 1, 9, 8)],
        [(1, 1, 9, 8), (2, 3, 9, 8), (3, 9, 8)],
    ],
)
def test_other_numbers_of_dimensions_and_broadcasting(shapes):
    inputs = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    check(2, inputs, lambda *t: sdpa(*t, is_causal=True), lambda *t: sdpa(*t, is_causal=True))


def test_inputs_that_are_not_dense_along_the_head():
    def strided(*tensors):
        return sdpa(*(t.mT.contiguous().mT for t in tensors), is_causal=True)

    check(2, qkv(31), strided, lambda *t: dense_attention(*t, causal_mask(31))[0])


@ranks(2)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_stock_dtensors_sharded_along_any_dimension(mesh, dim):
    inputs = qkv(11)
    sharded = [torch.distributed.tensor.distribute_tensor(t, mesh, [Shard(dim)]) for t in inputs]
    out = dtensor_cp.attention(*sharded, masks.causal())
    assert out.placements == (Shard(dim),)
    assert_matches(out, dense_attention(*inputs, causal_mask(11))[0])


def test_plain_tensors_need_no_process_group():
    actual = with_gradients(
        lambda *t: dtensor_cp.attention(*t, masks.causal(), return_lse=True), leaves(qkv(31))
    )
    expected = with_gradients(lambda *t: dense_attention(*t, causal_mask(31)), leaves(qkv(31)))
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("world_size", [2, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_within_twice_the_error_of_one_device(world_size, dtype):
    inputs = [
        t.to(dtype) for t in qkv(1000, heads=2, kv_heads=2, head_dim=32, value_dim=32, batch=1)
    ]

    def causal(*tensors):
        return sdpa(*tensors, is_causal=True)

    exact = with_gradients(causal, leaves(inputs, torch.float64))
    single = with_gradients(causal, leaves(inputs))

    def run(mesh):
        ours = with_gradients(causal, spread(mesh, leaves(inputs)))
        for got, one_device, truth in zip(ours, single, exact, strict=True):
            assert got.dtype == dtype
            assert (whole(got) - truth).abs().max() <= 2 * (one_device - truth).abs().max()

    on_threads(world_size, run)


@ranks(3)
def test_autocast(mesh):
    inputs = [*(t.float() for t in qkv(200)), randn(200, 200, dtype=torch.float32)]
    exact = with_gradients(sdpa, leaves([t.bfloat16() for t in inputs], torch.float64))
    cast = torch.autocast("cpu", torch.bfloat16)(sdpa)
    single = with_gradients(cast, leaves(inputs))
    ours = with_gradients(cast, spread(mesh, leaves(inputs)))
    for got, one_device, truth in zip(ours, single, exact, strict=True):
        assert got.dtype == one_device.dtype
        assert (whole(got) - truth).abs().max() <= 2 * (one_device - truth).abs().max()


@ranks(1, 3)
def test_dropout_is_independent_and_the_same_in_backward(mesh):
    length, p = 96, 0.25
    q, k, _ = qkv(length, heads=2, kv_heads=2)
    # With the identity for values, the output shows the weights after dropout.
    inputs = leaves([q, k, torch.eye(length, dtype=torch.float64).expand(2, 2, -1, -1)])
    out, *grads = with_gradients(lambda *t: sdpa(*t, dropout_p=p), spread(mesh, inputs))
    kept = whole(out).detach() != 0

    def with_that_mask(q, k, v):
        return ((q @ k.mT / math.sqrt(8)).softmax(-1) * kept / (1 - p)) @ v

    for got, wanted in zip([out, *grads], with_gradients(with_that_mask, inputs), strict=True):
        assert_matches(got, wanted)
    assert abs(kept.double().mean() - (1 - p)) < 0.02
    blocks = kept.unfold(2, 16, 16).unfold(3, 16, 16).reshape(-1, 256)
    assert len(blocks.unique(dim=0)) == len(blocks)


def test_dropout_is_the_same_whether_or_not_a_bias_is_learned():
    """A reentrant checkpoint's forward sees no gradients, and its recomputation does."""
    inputs, bias, outs = qkv(300), torch.zeros(300, 300, dtype=torch.float64), []
    bias[200:, :50] = 0.5
    for is_learned in (False, True):
        torch.manual_seed(0)
        outs.append(sharded_attention(*inputs, bias.requires_grad_(is_learned), dropout_p=0.5)[0])
    assert_matches(*outs)


def test_hidden_tiles_are_skipped_and_kv_travel_during_compute(monkeypatch):
    length, events = 1024, []
    documents = torch.arange(length) // 512
    mask = causal_mask(length) & (documents[:, None] == documents)
    choose, exchange = tiles.choose_kernel, torch.distributed.all_to_all_single

    def choose_kernel(q, k, v, scoring):
        events.append((torch.distributed.get_rank(), "pairs", q.size(2) * k.size(2)))
        return choose(q, k, v, scoring)

    def all_to_all_single(received, sent, *args, async_op=False, **kwargs):
        if async_op:
            events.append((torch.distributed.get_rank(), "keys", received.numel() // (2 * 4 * 16)))
        return exchange(received, sent, *args, async_op=async_op, **kwargs)

    monkeypatch.setattr(tiles, "choose_kernel", choose_kernel)
    monkeypatch.setattr(torch.distributed, "all_to_all_single", all_to_all_single)
    on_threads(2, lambda mesh: sdpa(*spread(mesh, qkv(length)), mask))
    # Of 64 blocks of 128 x 128, 20 hold a visible pair; each rank reads one remote quarter.
    assert sum(n for _, kind, n in events if kind == "pairs") == 20 * 128 * 128
    for rank in range(2):
        assert next(event for event in events if event[0] == rank) == (rank, "keys", 256)


@ranks(2)
def test_a_mask_changed_before_backward_raises(mesh):
    mask = causal_mask(9)
    out = sdpa(*spread(mesh, leaves(qkv(9))), mask)
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@ranks(2)
def test_bad_inputs_name_their_cause(mesh):
    q, k, v = spread(mesh, qkv(8, kv_heads=3))
    with pytest.raises(ValueError, match="enable_gqa=True"):
        sdpa(q, k, v)
    with pytest.raises(ValueError, match="must divide"):
        sdpa(q, k, v, enable_gqa=True)
    with pytest.raises(ValueError, match="whole batch and sequence"):
        sdpa(q, q, q, causal_mask(4))  # as long as a shard
    with pytest.raises(ValueError, match="share a floating-point dtype"):
        sdpa(q, q.float(), q)
    with pytest.raises(ValueError, match="bool or floating point"):
        sdpa(q, q, q, causal_mask(8).long())
    with pytest.raises(ValueError, match=r"Unknown strategy 'fast'\. Choose one of 'auto'"):
        dtensor_cp.attention(q, q, q, strategy="fast")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@ranks(2)
def test_jit_trace_is_refused_by_name(mesh):
    model, x = initialized(nn.Linear(8, 8)), randn(1, 4, 6, 8)
    expected = model(x)
    parallelize_module(model, mesh, ContextParallel(seq_dim=2))
    for function in (model, lambda x: dtensor_cp.attention(x, x, x)):
        with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(function, (x,))
    assert_matches(model(x), expected)
    with dtensor_cp.no_context_parallel(model):
        assert_matches(torch.jit.trace(model, (x,))(x), expected)


def check_module(mesh, reference, call, x, **style):
    model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(**style))
    inputs = leaves([x, x])
    outputs = [call(module, t) for module, t in zip((model, reference), inputs, strict=True)]
    for out in outputs:
        out.square().sum().backward()
    assert isinstance(outputs[0], DTensor)
    assert_matches(*outputs)
    assert_matches(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(model, reference)


PADDING = torch.arange(11) >= torch.tensor([[11], [4]])


@ranks(1, 3)
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key_padding_mask": PADDING},
        {"attn_mask": ~causal_mask(11), "is_causal": True},
        {"attn_mask": ~causal_mask(11), "key_padding_mask": PADDING},
    ],
)
@pytest.mark.parametrize("extra_keys", [False, True])
def test_multihead_attention(mesh, batch_first, options, extra_keys):
    layer = nn.MultiheadAttention(
        16, 4, batch_first=batch_first, add_bias_kv=extra_keys, add_zero_attn=extra_keys
    )
    x = randn(2, 11, 16) if batch_first else randn(11, 2, 16)

    def call(module, x):
        return module(x, x, x, need_weights=False, **options)[0]

    check_module(mesh, initialized(layer), call, x, seq_dim=int(batch_first))


def test_multihead_attention_weights_stay_sharded():
    def run(mesh):
        layer = initialized(nn.MultiheadAttention(16, 4, batch_first=True))
        check_module(mesh, layer, lambda module, x: module(x, x, x)[1], randn(2, 11, 16))

    on_threads(3, run)


@ranks(3)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_transformer_encoder_layer(mesh, training, norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True, norm_first=norm_first)
    layer = initialized(layer).train(training)
    x = randn(2, 11, 16)
    check_module(mesh, layer, lambda module, x: module(x, src_key_padding_mask=PADDING), x)
    with torch.no_grad():  # on one device, torch takes a fused path here
        expected = layer(x)
        assert_matches(parallelize_module(layer, mesh, ContextParallel())(x), expected)


@ranks(3)
def test_transformer_decoder_layer_with_whole_memory(mesh):
    layer = initialized(nn.TransformerDecoderLayer(16, 4, 32, 0.0, F.gelu, batch_first=True))
    memory = randn(2, 6, 16, seed=5)
    check_module(mesh, layer, lambda m, x: m(x, memory, ~causal_mask(11)), randn(2, 11, 16))
