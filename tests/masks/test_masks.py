"""The built-in masks: their tiles and their mask_mods, against dense masks."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from dtensor_cp import LoadBalancedShard, attention, distribute_tensor, masks, plan
from dtensor_cp._core.runs import CPU
from dtensor_cp.masks._bands import Band, Edge, Span
from dtensor_cp.masks._base import Kind
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._convert import as_mask
from dtensor_cp.masks._padding import Padding
from tests.helpers import mask_cases as cases
from tests.helpers.harness import assert_matches, randn, ranks

N = 300
PACKED = [[100, 0, 7, 193], [100, 199, 1]]
CASES = {
    "causal": cases.causal(N),
    "window": cases.window(N, 150),
    "narrow window": cases.window(N, 1),
    "two-sided window": cases.two_sided(N, 20, 140),
    "prefix": cases.prefix(N, 77),
    "documents": cases.documents(PACKED[0]),
    "documents by row": cases.documents(PACKED, causal=False),
    "windows in documents": cases.documents(PACKED) & cases.window(N, 40),
    "window or documents": cases.window(N, 9) | cases.documents(PACKED[0], causal=False),
    "block-causal": cases.block_causal(N, 70, window=2, prefix=11),
    "neighbourhood": cases.neighborhood((4, 8, 9), (3, 3, 4), prefix=5, suffix=7),
    "sliding tile": cases.neighborhood((5, 6, 10), (2, 4, 6), (1, 4, 2)),
    "few holes": cases.padding(cases.holes(N, 0.02)) & cases.causal(N),
    "many holes": cases.padding(cases.holes(N, 0.5)),
    "offset": cases.offset(cases.window(N, 130) & cases.documents(PACKED), 101),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def times_covered(mask, shape):
    counts = torch.zeros(shape, dtype=torch.int64)
    for tile in mask.tiles(*shape[1:]):
        batch = slice(None) if tile.batch is None else slice(tile.batch, tile.batch + 1)
        inside = counts[batch, slice(*tile.rows), slice(*tile.keys)]
        assert inside[0].numel() == tile.area > 0
        if tile.kind is Kind.FULL:
            inside += 1
        elif tile.kind is Kind.CAUSAL:
            inside += torch.ones_like(inside).tril(tile.rows[0] + tile.diagonal - tile.keys[0])
        else:
            inside += mask.piece((tile.rows,), (tile.keys,), CPU, tile.batch).bias[:, 0]
    return counts


@each_case
def test_tiles_cover_each_visible_pair_once(case):
    assert torch.equal(times_covered(case.mask, case.dense.shape), case.dense.long())


@given(cases.combinations())
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
def test_tiles_of_any_combination(case):
    assert torch.equal(times_covered(case.mask, case.dense.shape), case.dense.long())


@pytest.mark.parametrize("lengths", [(5, 9), (9, 5), (0, 4), (4, 0), (1, 1)])
@pytest.mark.parametrize("diagonal", [-20, -2, 0, 4, 20])
def test_causal_with_unequal_lengths(lengths, diagonal):
    expected = torch.ones(1, *lengths, dtype=torch.int64).tril(diagonal)
    assert torch.equal(times_covered(Causal(diagonal), expected.shape), expected)


@given(cases.combinations(offsets=False), st.sampled_from([None, 16, 128]))
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
def test_tiles_found_in_a_mask_mod_or_a_block_mask(case, block_size):
    batch, length = case.dense.shape[:2]

    def mask_mod(b, h, q, k):
        return case.dense[b, q, k]

    form = mask_mod
    if block_size:
        form = create_block_mask(mask_mod, batch, None, length, length, "cpu", block_size)
    mask = as_mask(form, length, length, (batch, 2))
    assert torch.equal(times_covered(mask, case.dense.shape), case.dense.long())


def test_a_block_mask_of_documents_gets_their_closed_form():
    mask = masks.documents([700, 1, 299, 24])
    blocks = create_block_mask(mask, None, None, 1024, 1024, "cpu")
    assert [tile.kind for tile in as_mask(blocks, 1024, 1024).tiles(1024, 1024)].count(
        Kind.PARTIAL
    ) == 0


def test_a_window_wider_than_its_tallest_strip():
    case = cases.window(4500, 2100)
    assert torch.equal(times_covered(case.mask, case.dense.shape), case.dense.long())


def test_tiles_are_few_and_large():
    def listing(mask):
        return "\n".join(f"{t.kind.value} {t.rows} {t.keys} {t.batch}" for t in mask.tiles(9, 9))

    assert masks.documents([4, 5]).tiles(9, 9) == (
        masks.documents([4, 0, 5], causal=False) & masks.causal()
    ).tiles(9, 9)
    assert (masks.causal() | masks.sliding_window(3)).tiles(9, 9) == masks.causal().tiles(9, 9)
    assert_expected_inline(
        listing(masks.prefix_lm(4)),
        """\
full (0, 3) (0, 4) None
causal (3, 9) (0, 9) None""",
    )
    assert_expected_inline(
        listing(masks.documents([[4, 5], [4, 2, 3]])),
        """\
causal (0, 4) (0, 4) None
causal (4, 9) (4, 9) 0
causal (4, 6) (4, 6) 1
causal (6, 9) (6, 9) 1""",
    )


def test_a_million_tokens():
    n, size = 2**20, 4096
    lengths = cases.document_mix("short", n, seed=0)
    assert [t.kind for t in masks.documents(lengths).tiles(n, n)] == [Kind.CAUSAL] * len(lengths)
    partial = [t.area for t in masks.sliding_window(size).tiles(n, n) if t.kind is Kind.PARTIAL]
    assert max(partial) <= 2**20 and sum(partial) <= n * size / 8


def test_partial_tiles_are_bounded():
    n = 20_000
    tiles = (Padding.of(cases.holes(n, 0.5)) & masks.causal()).tiles(n, n)
    assert len(tiles) < 300 and max(tile.area for tile in tiles) <= 2**22


@each_case
def test_is_a_mask_mod(case):
    batch, *lengths = case.dense.shape
    assert torch.equal(create_mask(case.mask, batch, 1, *lengths, device="cpu")[:, 0], case.dense)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_compiled_flex_a_new_packing_does_not_recompile(backend):
    torch.compiler.reset()
    flex = torch.compile(flex_attention, backend=backend, fullgraph=True)
    q, k, v = (randn(2, 2, N, 16, seed=seed, dtype=torch.float32) for seed in range(3))
    for stance, packed in [("default", PACKED), ("fail_on_recompile", [[N], [20, 30, 250]])]:
        case = cases.documents(packed) & cases.padding(cases.holes(N, 0.1, len(packed[0])))
        case = case & cases.prefix(N, 5) & cases.documents(packed[1]) | cases.window(N, 3)
        block_mask = create_block_mask(case.mask, 2, None, N, N, device="cpu")
        with torch.compiler.set_stance(stance):
            out = flex(q, k, v, block_mask=block_mask)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        assert_matches(out, sdpa(q, k, v, case.dense[:, None]))


def test_under_compiled_create_block_mask_a_new_packing_does_not_recompile():
    torch.compiler.reset()
    create = torch.compile(create_block_mask, backend="eager", fullgraph=True)
    for stance, lengths in [("default", [128, 172]), ("fail_on_recompile", [10, 246, 44])]:
        case = cases.documents(lengths) & cases.window(N, 9)
        with torch.compiler.set_stance(stance):
            blocks = create(case.mask, 1, 1, N, N, device="cpu").to_dense()
        expected = torch.max_pool2d(case.dense.float(), 128, ceil_mode=True)
        assert torch.equal(blocks[0].float(), expected)


@each_case
def test_follows_the_device_of_its_indices(case):
    seen = case.mask.piece(((0, 3),), ((0, 4),), torch.device("meta")).bias
    assert seen.is_meta and seen.shape[1:] == (1, 3, 4)


@each_case
def test_is_a_value(case):
    copy = pickle.loads(pickle.dumps(case.mask))
    assert copy == case.mask and hash(copy) == hash(case.mask)
    assert sum(other.mask == copy for other in CASES.values()) == 1
    assert copy.tiles(*case.dense.shape[1:]) is case.mask.tiles(*case.dense.shape[1:])


def test_repr_is_the_call_that_makes_it():
    text = "(causal() | prefix_lm(2)) & documents([[1, 2], [3]], causal=False) | sliding_window(4)"
    assert repr(eval(text, vars(masks).copy())) == text
    assert masks.causal() & masks.prefix_lm(1) != masks.causal() | masks.prefix_lm(1)


def test_lengths_may_be_tensors():
    assert masks.documents(torch.tensor([2, 3])) == masks.documents((2, 3))
    rows = masks.documents([[2, 3], [5, 0]])
    assert masks.documents(torch.tensor([[2, 3], [5, 0]], dtype=torch.int32)) == rows
    assert masks.documents([torch.tensor([2, 3]), [torch.tensor(5), 0]]) == rows


def attend(mask, batch=2, keys=6):
    return attention(torch.ones(batch, 1, 6, 4), *[torch.ones(batch, 1, keys, 4)] * 2, mask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: masks.sliding_window(0), ValueError, "window.* at least 1, but is 0"),
        (lambda: masks.sliding_window(2.5), TypeError, "must be an integer, but is 2.5"),
        (lambda: masks.prefix_lm(-1), ValueError, "prefix must be at least 0"),
        (lambda: masks.documents([7, -1]), ValueError, "document must be at least 0, but is -1"),
        (lambda: masks.documents(torch.ones(2)), TypeError, "must be an integer, but is 1.0"),
        (lambda: masks.documents([1, [2]]), TypeError, r"must be an integer, but is \[2\]"),
        (lambda: masks.documents(6), TypeError, "must list the documents' lengths"),
        (lambda: masks.documents([[6], [2, 3]]), ValueError, "6 in batch row 0, but to 5 in row 1"),
        (lambda: attend(masks.documents([2, 3])), ValueError, "sum to 5, but .* 6 tokens"),
        (lambda: attend(masks.documents([6]), keys=8), ValueError, "6 queries and 8 keys"),
        (lambda: attend(masks.documents([[6]] * 3)), ValueError, "3 batch rows, but .* has 2"),
        (lambda: attend(Padding.of(torch.ones(2, 5))), ValueError, "for 5 keys, but there are 6"),
        (lambda: Padding.of(torch.ones(5)), ValueError, r"must be \[batch, keys\]"),
        (lambda: masks.documents([[1]]) & masks.documents([[1], [1]]), ValueError, "same batch"),
        (lambda: masks.causal() & (lambda b, h, q, k: q > k), TypeError, "and_masks"),
        (lambda: (lambda b, h, q, k: q > k) | masks.causal(), TypeError, "or_masks"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@dataclass(frozen=True)
class Chunks(Builtin):
    """A mask that the package does not know: each query sees its own chunk."""

    size: int

    def shape(self, q_len, k_len, batch):
        return [
            Band(top, min(top + self.size, q_len), (Span(Edge(top), Edge(top + self.size)),))
            for top in range(0, q_len, self.size)
        ]

    def __call__(self, batch, head, q_idx, kv_idx):
        return q_idx // self.size == kv_idx // self.size


@ranks(3)
def test_a_new_mask_needs_only_its_shape_and_its_mask_mod(mesh):
    mask, at = Chunks(70) & masks.sliding_window(50), torch.arange(N)
    dense = (at[:, None] // 70 == at // 70).tril().triu(-49)
    made, q = plan(mask, N, mesh.size()), randn(1, 2, N, 8)
    assert sum(made.work) == dense.sum()
    local = distribute_tensor(q, mesh, [LoadBalancedShard.for_mask(2, mask, N, mesh.size())])
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, dense)
    assert_matches(attention(local, local, local, mask=mask), expected)
