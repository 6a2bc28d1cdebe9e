"""What can be done with the logits of a wide head, against one device."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dtensor_cp import ContextParallel, token_wise
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randint,
    randn,
    whole,
)
from tests.helpers.models import initialized
from tests.helpers.small_heads import is_deferred, small_heads

VOCABULARY = 19


class TwoHeads(nn.Module):
    """``then(logits, others, labels)`` is its result."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 4)
        self.head, self.other = nn.Linear(4, VOCABULARY), nn.Parameter(torch.empty(VOCABULARY, 4))

    def forward(self, ids, labels, then):
        x = self.embedding(ids)
        return then(self.head(x), x.sin() @ self.other.T, labels)


def cross_entropy(x, labels, **options):
    return F.cross_entropy(x.reshape(-1, x.size(-1)), labels.reshape(-1), **options)


def some_ignored(labels):
    return labels.masked_fill(labels % 3 == 0, -100)


def picked(x, labels):
    return x.gather(-1, labels[..., None]).squeeze(-1)


def entropy_in_chunks(x):
    chunks = (F.log_softmax(chunk, dim=-1) for chunk in x.reshape(-1, VOCABULARY).split(7))
    return torch.cat([-(torch.exp(logs) * logs).sum(-1) for logs in chunks]).reshape(x.shape[:-1])


def jensen_shannon(x, y, labels):
    own, other = F.log_softmax(x / 2, dim=-1), F.log_softmax(y / 2, dim=-1)
    beta = torch.tensor(0.3, dtype=x.dtype)
    mixed = torch.logsumexp(torch.stack([own + torch.log1p(-beta), other + beta.log()]), dim=0)
    terms = [F.kl_div(mixed, side, reduction="none", log_target=True) for side in (own, other)]
    return (beta * terms[1] + (1 - beta) * terms[0])[labels > 4].sum()


def without_gradient(x, y, labels):
    with torch.no_grad():
        weights = y.softmax(-1)
    return (weights * x).sum(-1)


# None of these may compute the logits.
IN_TILES = {
    "mean": lambda x, y, t: cross_entropy(x, some_ignored(t)),
    "sum": lambda x, y, t: 3 * cross_entropy(x, t, reduction="sum", label_smoothing=0.1),
    "terms": lambda x, y, t: cross_entropy(x, t, reduction="none", ignore_index=2),
    "class weights": lambda x, y, t: cross_entropy(x, t, weight=randn(VOCABULARY).abs()),
    "all ignored": lambda x, y, t: cross_entropy(x, torch.full_like(t, -100)),
    "shifted": lambda x, y, t: cross_entropy(x[..., :-1, :].contiguous(), t[:, 1:]),
    "classes second": lambda x, y, t: F.cross_entropy(x.transpose(1, 2), t),
    "soft labels": lambda x, y, t: F.cross_entropy(x.flatten(0, 1), y.softmax(-1).flatten(0, 1)),
    "nll": lambda x, y, t: F.nll_loss(x.log_softmax(-1).flatten(0, 1), t.flatten()),
    "soft cap": lambda x, y, t: cross_entropy(torch.tanh(x / 0.7) * 0.7, t),
    "adapter": lambda x, y, t: cross_entropy((x + y * 0.5).to(x.dtype), t),
    "padded vocabulary": lambda x, y, t: cross_entropy(x[..., 1:17].contiguous(), t % 16),
    "masked classes": lambda x, y, t: x.masked_fill(torch.arange(19) > 16, -math.inf).logsumexp(2),
    "log-probability": lambda x, y, t: picked(x.log_softmax(-1), t),
    "row by row": lambda x, y, t: picked(x, t) - torch.stack([r.logsumexp(-1) for r in x]),
    "normalized by hand": lambda x, y, t: picked(x - x.logsumexp(-1, keepdim=True), t),
    "temperatures": lambda x, y, t: picked((x / (1 + t[..., None])).log_softmax(-1), t),
    "entropy": lambda x, y, t: entropy_in_chunks(x),
    "divergence": lambda x, y, t: F.kl_div(
        x.log_softmax(-1), y.detach().softmax(-1), reduction="batchmean"
    ),
    "plain teacher": lambda x, y, t: F.kl_div(
        x.log_softmax(-1), randn(*x.shape).softmax(-1), reduction="none"
    ).sum(-1),
    "mixture": jensen_shannon,
    "no_grad": without_gradient,
    "selected tokens": lambda x, y, t: cross_entropy(x[t > 5], t[t > 5]),
    "accuracy": lambda x, y, t: (x.argmax(-1) == t).double().mean() + x.detach().mean(),
    "best": lambda x, y, t: x.topk(3).values + x.max(-1, keepdim=True).values,
    "last token": lambda x, y, t: x[:, -1],
}


def changed_through_view(x, y, labels):
    before, view = x * 1, x.flatten(0, 1)
    view[:, 2] = 0
    return cross_entropy(x.div_(2), labels) + picked(before, labels) + view.sum()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


COMPUTED = {
    "returned": lambda x, y, t: (x / 3).tanh(),
    "unknown op": lambda x, y, t: x.cumsum(-1) + cross_entropy(x, t),
    "unknown op on a view": lambda x, y, t: x[1:, :, 2:9].permute(2, 0, 1).sin(),
    "one class": lambda x, y, t: x[..., 3],
    "over the batch": lambda x, y, t: x.softmax(0).sum(-1) + torch.stack([x, y]).sum((0, 3)),
    "in place": changed_through_view,
    "custom function": lambda x, y, t: cross_entropy(Doubled.apply(x), t),
    "token_wise": lambda x, y, t: token_wise(lambda x: x.sort(-1).values)(x),
}


def pair(mesh, placement="zigzag", length=13, dtype=torch.float64):
    reference = initialized(TwoHeads(), dtype)
    style = ContextParallel(placement=placement_named(placement, 1, length, mesh.size()))
    return parallelize_module(copy.deepcopy(reference), mesh, style), reference


def batch(length=13, rows=3):
    return randint(VOCABULARY, rows, length), randint(VOCABULARY, rows, length, seed=1)


def compare(mesh, cases, placement, length, rows):
    for name, then in cases.items():
        models, results = pair(mesh, placement, length), []
        for model in models:
            results.append(result := whole(model(*batch(length, rows), then)))
            if result.requires_grad:
                result.backward(randn(*result.shape, seed=2))
        try:
            assert_matches(*results)
            assert_same_gradients(*models)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


LAYOUTS = [
    (2, "zigzag", 13, 3),
    (3, "shard", 2, 7),  # one rank has no tokens
    pytest.param(3, "shuffled", 29, 1, marks=pytest.mark.slow),
    pytest.param(2, "zigzag", 1, 8, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("size", "placement", "length", "rows"), LAYOUTS)
def test_losses_never_compute_the_logits(size, placement, length, rows):
    for name, then in IN_TILES.items():
        with small_heads() as computed:
            cases = {name: then}
            on_threads(size, lambda mesh, c=cases: compare(mesh, c, placement, length, rows))
        if length > 2:
            assert all(recipe.rows <= rows for recipe in computed), name


@pytest.mark.parametrize(("size", "placement", "length", "rows"), LAYOUTS)
def test_any_other_use_gets_the_exact_values(size, placement, length, rows):
    with small_heads() as computed:
        on_threads(size, lambda mesh: compare(mesh, COMPUTED, placement, length, rows))
    assert computed


def loss_and_logits(x, y, labels):
    x = (x / 2).tanh()
    return cross_entropy(x, labels), x


def both_ways(check, **options):
    """``check(model)`` must give the same tensors with the style as without."""

    def run(mesh):
        models = pair(mesh, **options)
        for actual, expected in zip(*map(check, models), strict=True):
            assert_matches(actual, expected)
        assert_same_gradients(*models)

    with small_heads() as computed:
        on_threads(2, run)
    return computed


def test_logits_that_are_read_late_are_those_of_the_forward_pass():
    def check(model):
        loss, logits = model(*batch(), loss_and_logits)
        assert type(logits) is torch.Tensor or is_deferred(logits)
        loss.backward()
        for parameter in model.parameters():
            parameter.data.mul_(3)  # which no version counter sees
        with torch.inference_mode():
            assert whole(logits).isfinite().all()
        assert logits.requires_grad
        return [logits]

    both_ways(check)


def test_one_rank_alone_may_read_its_logits():
    def then(x, y, labels):
        if type(x) is not torch.Tensor and x.device_mesh.get_local_rank():
            x.to_local()
        return cross_entropy(x, labels)

    def check(model):
        (loss := model(*batch(), then)).backward()
        return [loss]

    assert len(both_ways(check)) == 1


def test_the_gradient_of_logits_that_a_loss_has_read_already():
    def check(model):
        loss, logits = model(*batch(), loss_and_logits)
        (asked,) = torch.autograd.grad(loss, logits, retain_graph=True)
        shifted = logits[:, 1:]
        for one in (logits, shifted):
            one.retain_grad()
        logits.register_hook(lambda grad: 2 * grad)
        (loss + shifted.logsumexp(-1).sum()).backward()
        return asked, logits.grad

    both_ways(check)


def test_the_gradient_of_a_view_that_a_loss_has_read_is_refused():
    def run(mesh):
        view = pair(mesh)[0](*batch(), lambda x, y, t: x.flatten(0, 1))
        view.logsumexp(-1)
        with pytest.raises(NotImplementedError, match="Ask before the view is used"):
            view.retain_grad()

    with small_heads():
        on_threads(2, run)


def in_two_stages(model):
    logits, (_, labels) = model(*batch(), lambda x, y, t: x), batch()
    leaf = logits.detach().requires_grad_()
    cross_entropy(leaf, labels).backward()
    logits.backward(leaf.grad)
    return [leaf.grad]


def with_hooks_on_the_head(model):
    model.head.register_forward_hook(lambda _, args, out: out.tanh() + args[0].sum(-1, True))
    model.head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    (first := model(*batch(), IN_TILES["mean"])).backward()
    model.head.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))
    (second := model(*batch(), IN_TILES["mean"])).backward()
    return first, second


def changed_behind_autograd(model):
    def then(x, y, labels):
        before, temperature = cross_entropy(x, labels), torch.tensor(2.0)
        scaled = y.detach() / temperature
        temperature.fill_(5)
        x.detach().mul_(2)
        return before + cross_entropy(x + scaled, labels)

    (loss := model(*batch(), then)).backward()
    return [loss]


@pytest.mark.parametrize("check", [in_two_stages, with_hooks_on_the_head, changed_behind_autograd])
def test_what_goes_around_the_graph(check):
    both_ways(check)


def test_backward_twice_and_second_derivatives():
    def check(model):
        loss, logits = model(*batch(), loss_and_logits)
        loss = loss + (logits - logits.logsumexp(-1, keepdim=True)).amax(-1).mean()
        for _ in range(2):
            loss.backward(retain_graph=True)
        grads = torch.autograd.grad(loss, list(model.head.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return grads

    assert not both_ways(check)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_head_and_loss_inside_a_checkpoint(kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        options["context_fn"] = lambda: create_selective_checkpoint_contexts(saved)

    def check(model):
        def then(x, y, labels):
            def inside(hidden):
                logits = model.head(hidden)
                return cross_entropy(logits, labels) + logits.logsumexp(-1).mean()

            return checkpoint(inside, x.topk(4).values, **options)

        (loss := model(*batch(), then)).backward()
        return [loss]

    assert not both_ways(check)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_that_of_the_forward_pass(dtype):
    def run(mesh):
        models, results = pair(mesh, dtype=torch.float32), []
        for model in models:
            with torch.autocast("cpu", dtype, cache_enabled=False):
                loss, logits = model(*batch(), loss_and_logits)
            (loss * 1024).backward()
            results.append((loss, logits))
        assert_matches(results[0][0], results[1][0])
        assert_matches(results[0][1], results[1][1], tolerance=0)
        # The ranks and the tiles round their parts of a gradient, and one device the sum.
        for actual, expected in zip(*(model.head.parameters() for model in models), strict=True):
            tolerance = 2 * torch.finfo(dtype).eps * expected.grad.abs().max().item()
            assert_matches(actual.grad, expected.grad, tolerance)

    with small_heads():
        on_threads(2, run)


def test_a_label_out_of_range_raises_on_every_rank():
    def run(mesh):
        ids, labels = batch()
        labels[0, 0] = VOCABULARY
        with pytest.raises(IndexError):
            pair(mesh)[0](ids, labels, IN_TILES["sum"])

    with small_heads():
        on_threads(2, run)


def test_detached_logits_keep_no_graph():
    def run(mesh):
        logits = pair(mesh)[0](*batch(), lambda x, y, t: x * 2).detach()
        shard = logits._shard
        assert is_deferred(logits) and shard.base is None
        assert not any(
            t.requires_grad for t in (*shard.inputs.values(), *shard.memory.tensors.values())
        )

    with small_heads():
        on_threads(2, run)


def test_a_slice_that_is_a_copy_notices_a_change():
    def run(mesh):
        logits = pair(mesh)[0](*batch(), lambda x, y, t: x)
        some = logits[:, ::2]
        assert is_deferred(some)
        some.mul_(2)
        with pytest.raises(RuntimeError, match="That copy was changed in place"):
            logits.sum()

    with small_heads():
        on_threads(2, run)
