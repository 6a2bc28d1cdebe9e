"""What has gone wrong for users of other context-parallel libraries, on whole models.

The cases that need no model are with their subjects: heads that the ranks do not divide and bf16 in
test_strategies.py, dropout in test_attention.py, empty states in test_states.py, and LoRA under
FSDP2 in stacks/life_cycle.py.
"""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ZigZagShard, attention, distribute_tensor, masks
from dtensor_cp._kernels.tiled.kernel import with_empty_rows
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
)
from tests.helpers.models import Block, dense_attention, initialized

IGNORED, RANKS = -100, 4


class TwoHeads(nn.Module):
    """Predicts the next token, and a tag for each token."""

    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(11, 8), Block(8, heads=6, kv_heads=3, head_dim=2)
        self.head, self.tagger = nn.Linear(8, 11), nn.Linear(8, 3)
        self.sinks = nn.Parameter(torch.zeros(6))

    def forward(self, ids, labels, tags=None, mask=None, attend=attention):
        self.block.attention.attend = lambda *qkv: attend(*qkv, mask, sinks=self.sinks)
        x = self.block(self.embedding(ids))
        loss = F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return loss if tags is None else loss + 0.3 * F.cross_entropy(self.tagger(x).mT, tags)


def by_definition(q, k, v, mask, sinks):
    """A sink is one more key, with a value of zero."""
    hidden = torch.zeros(()).double().where(mask, -math.inf).expand(*q.shape[:-1], k.size(2))
    bias = torch.cat([hidden, sinks[:, None, None].expand(*q.shape[:-1], 1)], -1)
    return dense_attention(q, F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1)), bias)[0]


def case(length, mask=None, labelled=None, tagged=None):
    """``labelled`` and ``tagged`` list the positions that count for each head."""

    def only(positions, values):
        return values.where(torch.isin(torch.arange(length), torch.tensor(positions)), IGNORED)

    ids, ones = randint(11, length, 2).T, torch.ones(length, length, dtype=torch.bool)
    labels = ids if labelled is None else only(labelled, ids)
    return ids, labels, tagged and only(tagged, ids % 3), mask or (masks.causal(), ones.tril())


def packed(*lengths):
    blocks = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths))
    return masks.documents(lengths), blocks.tril()


def padded(kept):
    dense = kept & torch.ones(len(kept), len(kept), dtype=torch.bool).tril()
    return dense, dense


POSITIONS = torch.arange(32)
BEHIND = POSITIONS[:, None] - POSITIONS
# Of 32 tokens, `Shard` gives each rank 8 in a row; `ZigZagShard` gives the last one 12 to 19.
CASES = {
    "1 label on one rank, 7 on another, none on the rest": case(32, labelled=[3, *range(9, 16)]),
    "no label on any rank": case(32, labelled=[]),
    "a second head with other counts": case(32, labelled=[2, 3, 30], tagged=[9, 10, 11, 17]),
    "labels only just past the edges of shards": case(32, labelled=list(range(4, 32, 4))),
    "labels across the edges of documents": case(32, packed(8, 3, 9, 12), [8, 11, 20]),
    "no labels across those edges": case(8, packed(2, 3, 3), [1, 3, 4, 6, 7]),
    **{f"{n} tokens": case(n, tagged=[0]) for n in range(1, 6)},
    "padding fills a rank's share": case(32, padded(POSITIONS < 12), list(range(12))),
    "and from the left": case(32, padded(POSITIONS >= 20), list(range(20, 32))),
    "documents shorter than the number of ranks": case(9, packed(1, 3, 2, 1, 2)),
    "not causal": case(13, (None, torch.tensor(True))),
    "a window": case(32, (masks.sliding_window(5), (BEHIND >= 0) & (BEHIND < 5))),
}


def check(mesh, name, placement):
    """The ids are not contiguous, the model is a copy, and backward runs twice."""
    (*inputs, (mask, dense)), reference = CASES[name], initialized(TwoHeads())
    style = ContextParallel(placement=placement)
    model = copy.deepcopy(parallelize_module(copy.deepcopy(reference), mesh, style))
    with torch.inference_mode():
        evaluated = model(*inputs, mask)
    losses = model(*inputs, mask), reference(*inputs, dense, by_definition)
    for loss in losses:
        loss.backward(retain_graph=True)
        loss.backward()
    assert_matches(*losses)
    assert_matches(evaluated, losses[1].detach())
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("placement", [None, ZigZagShard(1), Shard(1)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_on_threads(name, placement):
    on_threads(RANKS, lambda mesh: check(mesh, name, placement))


class TestOnProcesses(ProcessTest):
    world_size = RANKS

    def test_each_case(self):
        mesh = self.mesh
        for name in CASES:
            check(mesh, name, Shard(1))

    def test_ranks_with_one_seed_drop_different_attention_weights(self):
        # Threads would hide a repeat: they draw from one generator in turn.
        torch.manual_seed(0)
        identity = distribute_tensor(torch.eye(32)[None, None], self.mesh, [Shard(2)])
        weights = F.scaled_dot_product_attention(0 * identity, identity, identity, dropout_p=0.5)
        blocks = weights.full_tensor().view(4, 8, 4, 8).transpose(1, 2).reshape(16, 64)
        assert len(blocks.unique(dim=0)) == 16


@pytest.mark.parametrize("reported", [math.inf, 0.0, -math.inf])
def test_whatever_a_kernel_reports_for_an_empty_row(reported):
    bias = torch.tensor([[-math.inf, -math.inf], [0, -math.inf]])[None, None]
    out = randn(1, 1, 2, 3).index_fill(2, torch.tensor(0), math.nan)
    state = with_empty_rows(out, torch.tensor([[[reported, 0.0]]]), bias)
    assert state.lse.tolist() == [[[-math.inf, 0]]]  # the second row's 0 is a real one
    assert_matches(state.out, out.nan_to_num())


@pytest.mark.parametrize("scalar", [1, 4096])
def test_a_cap_that_the_models_own_function_ignores_is_ignored(scalar, monkeypatch):
    # In Transformers 5.4, Gemma 2 hands its cap to the SDPA function, which does not read it.
    theirs = pytest.importorskip("test_transformers")
    gemma = pytest.importorskip("transformers.models.gemma2.modeling_gemma2")
    eager = gemma.eager_attention_forward

    def uncapped(module, query, key, value, attention_mask, softcap=None, **options):
        return eager(module, query, key, value, attention_mask, **options)

    monkeypatch.setattr(gemma, "eager_attention_forward", uncapped)
    sizes = {"attn_logit_softcapping": 9.0, "query_pre_attn_scalar": scalar}
    reference = theirs.build("gemma2", attention="eager", **sizes)
    for layer in reference.model.layers:
        layer.self_attn.q_proj.weight.data *= scalar**0.5
    theirs.check(reference, theirs.batch(31, "left"))
