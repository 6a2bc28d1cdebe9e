"""The one line, on threaded ranks, against the same model in one process."""

import copy
import dataclasses
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dtensor_cp import (
    ContextParallel,
    LoadBalancedShard,
    ZigZagShard,
    attention,
    distribute_tensor,
    masks,
    plan,
)
from dtensor_cp._gradients import buckets, wrappers
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
    ranks,
    shuffled,
)
from tests.helpers.models import (
    Attention,
    Block,
    LanguageModel,
    causal_mask,
    dense_attention,
    initialized,
)

aten = torch.ops.aten


def pair(mesh, reference, **style):
    """A parallelized copy, and the reference."""
    return parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(**style)), reference


def step(model, length=13, seed=0):
    ids = randint(23, 2, length, seed=seed)
    loss, logits = model(ids, ids)
    loss.backward()
    return loss, logits


def check_step(model, reference, **options):
    for actual, expected in zip(step(model, **options), step(reference, **options), strict=True):
        assert_matches(actual, expected)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("length", [1, 5, 31, 1000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_loss_and_gradients_match_one_process(world_size, length, dtype):
    reference = initialized(LanguageModel(), dtype)
    expected_loss, expected_logits = step(reference, length)

    def run(mesh):
        model, _ = pair(mesh, initialized(LanguageModel(), dtype))
        loss, logits = step(model, length)
        assert type(loss) is torch.Tensor
        assert logits.placements == (ZigZagShard(1),)
        assert_matches(loss, expected_loss)
        assert_matches(logits, expected_logits)
        # With one token, the gradients of wq and wk are zero but for rounding.
        largest = max(p.grad.abs().max() for p in reference.parameters())
        is_noise = length == 1 and dtype == torch.float32
        assert_same_gradients(model, reference, 1e-5 * float(largest) if is_noise else None)
        assert all(type(p.grad) is torch.Tensor for p in model.parameters())

    on_threads(world_size, run)


@ranks(3)
def test_other_placements(mesh):
    for placement in (shuffled(1, 13, 3), Shard(1), ZigZagShard(-1)):
        check_step(*pair(mesh, initialized(LanguageModel()), placement=placement))


@ranks(3)
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_accumulation_frozen_and_unused_parameters_and_checkpointing(mesh, reentrant):
    reference = initialized(LanguageModel(reentrant=reentrant))
    reference.unused = nn.Linear(2, 2)
    reference.blocks[0].attention.wk.weight.requires_grad_(False)
    model, _ = pair(mesh, reference)
    for length in (13, 2, 20):
        check_step(model, reference, length=length, seed=length)
    assert model.unused.weight.grad is None


@ranks(2)
def test_two_forwards_then_autograd_grad_and_hooks_see_true_gradients(mesh):
    results = []
    for model in pair(mesh, initialized(LanguageModel(reentrant=False))):
        seen, weight = [], model.blocks[1].up.weight
        weight.register_hook(seen.append)
        loss = sum(model(ids, ids)[0] for ids in (randint(23, 2, 7), randint(23, 1, 10)))
        first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        assert weight.grad is None
        loss.backward()
        results.append([*first, *seen, weight.grad])
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


@ranks(2)
def test_a_selective_checkpoint_that_keeps_products_and_copies(mesh):
    class Capped(Attention):
        def forward(self, x):
            kept = [
                aten.bmm.default,
                aten.mm.default,
                aten._to_copy.default,
                aten.zeros_like.default,
            ]
            contexts = functools.partial(create_selective_checkpoint_contexts, kept)
            inner = super().forward
            return checkpoint(
                lambda x: inner(x - x.mean(1, keepdim=True)).square(),
                x,
                use_reentrant=False,
                context_fn=contexts,
            )

    def capped(*tensors):
        return attention(*tensors, masks.causal(), score_mod=lambda score, *_: score.tanh())

    def dense(*tensors):
        return dense_attention(*tensors, causal_mask(9), modify=torch.tanh)[0]

    model = pair(mesh, initialized(Capped(attend=capped)))[0]
    reference, x = initialized(Attention(attend=dense)), randn(2, 9, 16)
    model(x).sum().backward()
    reference(x - x.mean(1, keepdim=True)).square().sum().backward()
    assert_same_gradients(model, reference)


@ranks(2)
def test_the_sequence_is_found_by_its_key_in_a_dict(mesh):
    class FromDict(LanguageModel):
        def forward(self, batch):
            return super().forward(batch["input_ids"], batch["labels"])

    ids = randint(23, 2, 9)
    model, _ = pair(mesh, initialized(FromDict()))
    assert model({"labels": ids.clone(), "input_ids": ids})[1].placements == (ZigZagShard(1),)


@ranks(2)
def test_what_is_not_split_must_agree_between_batches_of_their_own(mesh):
    class Ignoring(Block):
        def forward(self, x, extra):
            return super().forward(x)

    def extras(n):
        documents = masks.documents([n, 7 - n])
        blocks = create_block_mask(documents, None, None, 7, 7, "cpu")
        return [torch.arange(7).roll(n)[None], documents, blocks, plan(documents, 7, 2)]

    model, _ = pair(mesh, initialized(Ignoring()), input_layouts=Shard(0))
    for own, same in zip(extras(1 + mesh.get_local_rank()), extras(3), strict=True):
        with pytest.raises(ValueError, match="extra differs between ranks 0 and 1"):
            model(randn(2, 7, 16), own)
        assert model(randn(2, 7, 16), same).shape == (4, 7, 16)


@ranks(2)
def test_second_derivatives(mesh):
    reference = initialized(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))
    model, _ = pair(mesh, reference)
    for module in (model, reference):
        loss = module(randn(2, 5, 4)).square().mean()
        grads = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("bucket_bytes", [4096, 2**20])
def test_gradients_leave_in_buckets_while_backward_goes_on(monkeypatch, bucket_bytes):
    events, all_reduce = [], dist.all_reduce

    def recording(tensor, async_op=False, **kwargs):
        if async_op and dist.get_rank() == 0:
            events.append(tensor.numel())
        return all_reduce(tensor, async_op=async_op, **kwargs)

    def run(mesh):
        model, reference = pair(mesh, initialized(LanguageModel()))
        if mesh.get_local_rank() == 0:
            model.blocks[0].register_full_backward_hook(lambda *_: events.append("first block"))
        check_step(model, reference)

    monkeypatch.setattr(dist, "all_reduce", recording)
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", bucket_bytes)
    on_threads(2, run)
    sizes = [event for event in events if event != "first block"]
    # Each gradient travels once. The positions are looked up whole, so they need no sum.
    assert sum(sizes) == sum(p.numel() for p in LanguageModel().parameters()) - 1000 * 16
    assert len(sizes) == 1 if bucket_bytes == 2**20 else events.index("first block") > 2


def test_gradients_stay_in_their_bucket_and_parameters_are_forgotten():
    def run(mesh):
        model, _ = pair(mesh, initialized(LanguageModel()))
        step(model)
        grads = [p.grad for p in model.blocks.parameters()]
        assert len({grad.untyped_storage().data_ptr() for grad in grads}) == 1
        return {id(p) for p in model.blocks.parameters()}, model

    results = on_threads(2, run)
    ids = results[0][0]
    assert ids <= wrappers._FSDPS.keys()
    del results
    gc.collect()
    assert not ids & wrappers._FSDPS.keys()  # another parameter may get one of these ids


def test_a_step_leaves_nothing_to_the_cycle_collector():
    def run(mesh):
        model, _ = pair(mesh, initialized(LanguageModel()))
        seen = []
        model.blocks[0].register_forward_hook(lambda *a: seen.append(weakref.ref(a[2].to_local())))
        step(model)
        assert seen[0]() is None

    gc.disable()
    try:
        on_threads(2, run)
    finally:
        gc.enable()


@ranks(1, 3)
def test_gradients_of_inputs(mesh):
    class Conditioned(Block):
        def forward(self, time, x, gain):
            return super().forward(x * gain + time[:, None, None]).square().mean()

    model, reference = pair(mesh, initialized(Conditioned()))
    grads = []
    for module in (model, reference):
        inputs = [t.requires_grad_() for t in (randn(2), randn(2, 7, 16), randn(2, 7, 1))]
        module(inputs[0], gain=inputs[2], x=inputs[1]).backward()
        grads.append([t.grad for t in inputs])
    for actual, expected in zip(*grads, strict=True):
        assert type(actual) is torch.Tensor
        assert_matches(actual, expected)


@ranks(2)
def test_state_dict_and_deepcopy(mesh):
    model, reference = pair(mesh, initialized(LanguageModel()))
    assert list(model.state_dict()) == list(reference.state_dict())
    assert all(type(p) is nn.Parameter for p in model.parameters())
    assert model.head.weight is model.embedding.weight
    check_step(copy.deepcopy(model), reference)
    assert model.head.weight.grad is None


@ranks(3)
@pytest.mark.parametrize("source", [0, 2, None])
def test_src_data_rank(mesh, source):
    def made(rank):
        module = initialized(Block(), seed=rank)
        module.register_buffer("steps", torch.tensor(rank))
        return module

    rank = mesh.get_local_rank()
    model = parallelize_module(made(rank), mesh, ContextParallel(), src_data_rank=source)
    expected = made(rank if source is None else source).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@ranks(3)
@pytest.mark.parametrize(
    "plan",
    [
        {"blocks.0": {}},
        {"blocks.*": {}},
        {"blocks.*.attention": {"output_layouts": Replicate(), "use_local_output": True}},
    ],
)
def test_submodules_in_a_plan(mesh, plan):
    reference = initialized(LanguageModel())
    styles = {name: ContextParallel(**options) for name, options in plan.items()}
    check_step(parallelize_module(copy.deepcopy(reference), mesh, styles), reference)


@ranks(2)
def test_styled_modules_may_share_a_layer(mesh):
    reference = initialized(LanguageModel())
    reference.blocks[1].attention = reference.blocks[0].attention
    model = parallelize_module(copy.deepcopy(reference), mesh, {"blocks.*": ContextParallel()})
    check_step(model, reference)


@ranks(1, 3)
@pytest.mark.parametrize("arrival", ["whole", "zigzag", "shuffled", "contiguous"])
@pytest.mark.parametrize("placement", [None, ZigZagShard(1)])
def test_local_outputs_behave_as_under_ddp(mesh, arrival, placement):
    rank, size = mesh.get_local_rank(), mesh.size()
    layouts = {"zigzag": ZigZagShard(1), "shuffled": shuffled(1, 11, size), "contiguous": Shard(1)}
    layout = layouts.get(arrival)
    own = (layout or ZigZagShard(1)).indices(11, size, rank) if arrival != "contiguous" else None
    own = torch.arange(11).tensor_split(size)[rank] if own is None else own
    model, reference = pair(
        mesh, initialized(Block()), placement=placement, input_layouts=layout, use_local_output=True
    )
    x = randn(2, 11, 16).requires_grad_()
    expected = reference(x)
    (expected.square().sum() / size).backward()

    given = (x if layout is None else x[:, own]).detach().requires_grad_()
    out = model(given)
    out.square().sum().backward()
    assert type(out) is torch.Tensor
    assert_matches(out, expected[:, own])
    assert_matches(given.grad, size * (x.grad if layout is None else x.grad[:, own]))
    assert_same_gradients(model, reference)


class WithSideInputs(Block):
    def forward(self, x, keep, offset):
        out = super().forward(x * keep[..., None] + offset)
        return out, out.mean(1)


@ranks(1, 3)
@pytest.mark.parametrize("sizes", [(2, 3, 4), (1, 0, 2)])
@pytest.mark.parametrize(
    "layouts", [Shard(0), (Shard(0), Shard(0), None), {"x": Shard(0), "keep": Shard(0)}]
)
def test_each_rank_passes_a_batch_of_its_own(mesh, sizes, layouts):
    rank, size = mesh.get_local_rank(), mesh.size()
    model, reference = pair(
        mesh,
        initialized(WithSideInputs()),
        input_layouts=layouts,
        output_layouts=Shard(0),
        use_local_output=True,
    )
    batches = [
        (randn(n, 7, 16, seed=r).requires_grad_(), randint(2, n, 7, seed=r), randn(16))
        for r, n in enumerate(sizes[:size])
    ]
    expected = reference(
        *(torch.cat(parts) for parts in [*zip(*batches, strict=True)][:2]), randn(16)
    )
    (sum(t.square().sum() for t in expected) / size).backward()

    x = batches[rank][0].detach().requires_grad_()
    outputs = model(x, *batches[rank][1:])
    sum(t.square().sum() for t in outputs).backward()
    for actual, all_rows in zip(outputs, expected, strict=True):
        assert_matches(actual, all_rows.split(sizes[:size])[rank])
    assert_matches(x.grad, size * batches[rank][0].grad)
    assert_same_gradients(model, reference)


@ranks(3)
def test_labels_that_arrive_as_shards_are_shifted_across_their_edges(mesh):
    model, reference = pair(mesh, initialized(LanguageModel()), input_layouts=ZigZagShard(1))
    own = randint(23, 2, 13)[:, ZigZagShard(1).indices(13, 3, mesh.get_local_rank())]
    loss, _ = model(own, labels=own)
    loss.backward()
    assert_matches(loss, step(reference)[0])
    assert_same_gradients(model, reference)


@ranks(2)
def test_inputs_that_are_dtensors_keep_their_placement(mesh):
    model, reference = pair(mesh, initialized(Block()))
    x, placement = randn(2, 9, 16), shuffled(1, 9, 2)
    for sharded in (
        distribute_tensor(x, mesh, [placement]),
        torch.distributed.tensor.distribute_tensor(x, mesh, [Shard(1)]),
    ):
        out = model(sharded)
        assert out.placements == sharded.placements
        assert_matches(out, reference(x))


@dataclasses.dataclass(frozen=True)
class Result:
    states: torch.Tensor
    extras: dict


class Nested(Attention):
    def forward(self, batch):
        states = super().forward(batch["x"])
        return Result(states, {"doubled": 2 * states, "name": batch["name"]})


@ranks(1, 2)
def test_nested_inputs_and_output_layouts(mesh):
    batch, reference = {"name": "text", "x": randn(2, 9, 16)}, initialized(Nested())
    for layouts, first, second in [
        (Shard(1), Shard(1), Shard(1)),
        (Replicate(), Replicate(), Replicate()),
        ({"states": Shard(2)}, Shard(2), ZigZagShard(1)),
    ]:
        out = pair(mesh, reference, output_layouts=layouts)[0](batch)
        assert (out.states.placements, out.extras["doubled"].placements) == ((first,), (second,))
        assert out.extras["name"] == "text" and not isinstance(batch["x"], DTensor)
        assert_matches(out.states.full_tensor(), reference(batch).states)


@ranks(2)
def test_inference_mode(mesh):
    model, reference = pair(mesh, initialized(LanguageModel()))
    ids = randint(23, 2, 17)
    with torch.inference_mode():
        assert_matches(model(ids, ids)[1], reference(ids, ids)[1])
    check_step(model, reference, length=17)


@ranks(1)
def test_one_rank_runs_the_model_on_plain_tensors(mesh):
    model, reference = pair(mesh, initialized(LanguageModel()))
    seen = []
    model.blocks[0].register_forward_hook(lambda _, args, out: seen.append(type(out)))
    assert torch.equal(step(model)[0], step(reference)[0])
    assert seen == [torch.Tensor]


def test_repr():
    assert_expected_inline(
        repr(ContextParallel(placement=ZigZagShard(1))),
        """ContextParallel(placement=ZigZagShard(dim=1), strategy='auto', seq_dim=1, input_layouts=None, output_layouts=None, use_local_output=False, profile=None, check_ranks=True, strict=False, recurrence='auto', tile_tokens=None, offload_checkpoints=False)""",
    )


def test_bad_input_names_its_cause_and_the_model_stays_usable():
    def run(mesh):
        faults, x = [], randn(2, 9, 16)

        def fails(function, *args, **kwargs):
            with pytest.raises((ValueError, TypeError)) as caught:
                function(*args, **kwargs)
            faults.append(str(caught.value))

        def styled(**options):
            return parallelize_module(initialized(Block()), mesh, ContextParallel(**options))

        for names in (("dp", "cp"), None):
            grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
            fails(ContextParallel()._apply, Block(), grid)
        with pytest.raises(ValueError, match=r"mesh\["):
            parallelize_module(Block(), grid, ContextParallel())
        model = styled()
        fails(parallelize_module, model, mesh, ContextParallel())
        fails(model, "text")
        fails(styled(seq_dim=3), x)
        fails(styled(placement=ZigZagShard(2)), x)
        fails(styled, placement=LoadBalancedShard(1, [[0], [1]]))
        fails(styled, placement=Replicate())
        fails(styled, strategy="fastest")
        fails(styled, input_layouts=Partial())
        fails(styled(input_layouts=(Shard(0), None)), x)
        fails(styled(input_layouts={"y": Shard(0)}), x)
        fails(styled(input_layouts=Shard(0)), x[:, : 1 + mesh.get_local_rank()])
        fails(styled(output_layouts=(Shard(0), None)), x)
        assert_matches(model(x), initialized(Block())(x))
        return "\n".join(faults)

    messages = on_threads(4, run)
    assert len(set(messages)) == 1
    assert_expected_inline(
        messages[0],
        """\
The mesh must have one dimension, but has 2. Slice out the one for context parallelism, as in mesh["cp"].
The mesh must have one dimension, but has 2. Name them with mesh_dim_names=("dp", "cp"), and pass the slice mesh["cp"].
Block is context-parallel already. Apply the style to it once.
No input of Block could be sharded: the call holds no tensor. Pass the sequence as a tensor, or apply ContextParallel to a submodule that gets it as one.
seq_dim=3 is out of range for x of Block, which has shape (2, 9, 16). Set seq_dim to the dimension of the sequence.
placement=ZigZagShard(dim=2) and seq_dim=1 name different dimensions. Give both the dimension of the sequence.
assignment lists blocks for 2 ranks, but there are 4. Give one list for each rank; a list may be empty.
placement must be a ZigZagShard, a LoadBalancedShard or a Shard, not Replicate().
Unknown strategy 'fastest'. Choose one of 'auto', 'sparse', 'ring', 'all_gather', 'ulysses', 'hybrid', or 'hybrid:N' to split the heads over N ranks.
input_layouts holds Partial(sum). Use ZigZagShard, LoadBalancedShard, Shard, Replicate or None: one alone, a tuple of them, or a dict by name.
input_layouts has 2 entries, but the call has 1 positional arguments. Give one entry for each, None for one that is whole.
input_layouts names 'y', which is not an argument of Block.forward. Use one of ['x'].
Rank 1 has a shard of shape (2, 2, 16), but Shard(dim=0) gives it (2, 1, 16) of (8, 1, 16). Cut each shard at the positions of `placement.indices`, and keep its other dimensions the same on all ranks.
output_layouts has 2 entries, but the module returned 1 outputs. Give one for each, a dict by name, or a single placement for all.""",
    )
