"""Autograd on sharded tensors. Each scenario runs on plain tensors too, and must agree."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ZigZagShard, distribute_tensor
from tests.helpers.harness import assert_matches, on_threads, randn, ranks, shuffled

B, D = 2, 4
SCENARIOS, REFUSED = {}, {}


def scenario(function):
    """``function(x, w)`` returns what to compare, besides the gradients of the two leaves."""
    SCENARIOS[function.__name__] = function
    return function


def refused(function):
    REFUSED[function.__name__] = function
    return function


def leaves(length, mesh=None, placement=None):
    x, w = randn(B, length, D).requires_grad_(), randn(D, seed=1).requires_grad_()
    if mesh is not None:
        x = distribute_tensor(x, mesh, [placement or ZigZagShard(1)], src_data_rank=None)
    return x, w


def loss(*tensors):
    return sum((t.sin() * randn(*t.shape, seed=i + 2)).sum() for i, t in enumerate(tensors))


def backward(*tensors):
    loss(*tensors).backward()
    return tensors


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        return tensors if len(tensors) > 1 else tensors[0]

    @staticmethod
    def backward(ctx, *grads):
        return grads


class Scale(torch.autograd.Function):
    """Saves its inputs."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, (grad * x).sum((0, 1))


class Exp(torch.autograd.Function):
    """Saves its output."""

    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class ExpInPlace(Exp):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.exp_())
        return x


class AddInPlace(torch.autograd.Function):
    """Writes as a kernel would, unseen by the tensor's own ops."""

    @staticmethod
    def forward(ctx, buffer, y):
        ctx.mark_dirty(buffer)
        target, source = (t.to_local() if isinstance(t, DTensor) else t for t in (buffer, y))
        target.add_(source)
        return buffer

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, (x * 3).transpose(0, 1)

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 + second.transpose(0, 1) * 3


@scenario
def in_place_through_a_view(x, w):
    y = x * 2
    y.transpose(0, 2)[1:3].mul_(w[0])
    return backward(y)


@scenario
def in_place_under_a_view(x, w):
    y = x * 2
    views = y.view(-1, D), y[..., :2], y[0]
    y.mul_(w)
    return backward(*views)


@scenario
def in_place_through_a_reshape_only_if_it_is_a_view(x, w):
    y = x.transpose(1, 2) * 2
    y.transpose(1, 2).reshape(B, -1).add_(1)
    y.transpose(1, 2).contiguous().mul_(w)
    return backward(y)


@scenario
def in_place_through_a_detached_alias(x, w):
    y = x + w
    y.detach().mul_(2)
    y.data.add_(1)
    return backward(y)


@scenario
def in_place_beside_a_detached_leaf(x, w):
    y = x + w
    leaf = y.detach().requires_grad_()
    y.add_(w)
    return backward(y), leaf


@scenario
def in_place_beside_unused_pieces(x, w):
    y = x + w
    pieces = y.chunk(2, -1)
    total = pieces[0] + pieces[1]
    y.mul_(2)
    return backward(y, total)


@scenario
def a_buffer_gains_a_history(x, w):
    buffer = torch.zeros_like(x)
    view = buffer[..., 1:]
    buffer[..., :2] = x[..., 2:] * w[0]
    return backward(Exp.apply(buffer), Exp.apply(view))


@scenario
def assignment_between_tokens(x, w):
    y = x * w
    half = x.size(1) // 2
    y[:, : 2 * half : 2] = y[:, 1::2]
    y[:, 0] *= 3
    y[:, ::2] += w
    return backward(y)


@scenario
def identity_function(x, w):
    y = Identity.apply(x * w)
    return backward(y.cos(), Identity.apply(x), *Identity.apply(y, w, x))


@scenario
def identity_function_keeps_the_class(x, w):
    y = Identity.apply(x * w)
    assert type(y) is type(x) and getattr(y, "placements", 0) == getattr(x, "placements", 0)
    return backward(y)


@scenario
def functions_with_several_consumers(x, w):
    y = x * w
    z = Scale.apply(y, w)
    return backward(Exp.apply(y), Exp.apply(z), Scale.apply(z, w), z * y, Scale.apply(x, w))


@scenario
def function_with_an_unused_output(x, w):
    return backward(Pair.apply(x * w)[0], Pair.apply(x)[1])


@scenario
def function_that_marks_dirty(x, w):
    y = x * w
    assert ExpInPlace.apply(y) is y
    return backward(y, Scale.apply(y, w))


@scenario
def function_that_marks_a_view_dirty(x, w):
    return backward(ExpInPlace.apply((x * w).view(-1, D)))


@scenario
def marking_a_view_dirty_gives_its_buffer_a_history(x, w):
    buffer = torch.zeros_like(x)
    other = buffer[..., 1:]
    AddInPlace.apply(buffer[..., :2], (x * w)[..., 2:])
    assert buffer.requires_grad
    AddInPlace.apply(buffer[..., 1:3], x[..., :2])
    return backward(Exp.apply(buffer), other)


@scenario
def marking_a_view_dirty_changes_the_history_of_its_base(x, w):
    y = x * w
    before = y + 1
    view = AddInPlace.apply(y[..., :2], x[..., 2:].sin())
    y.mul_(2)
    last = ExpInPlace.apply(y[1])
    return backward(y, view, before, last)


@scenario
def marking_a_base_dirty_changes_the_history_of_its_views(x, w):
    y = x * w
    views = y.transpose(0, 2), y[0], y.detach()
    ExpInPlace.apply(y)
    return backward(*views[:2]), views[2]


@scenario
def marking_a_view_dirty_without_gradients(x, w):
    y = x * w
    with torch.no_grad():
        AddInPlace.apply(y[..., :2], x[..., 2:])
    buffer = torch.zeros_like(x)
    AddInPlace.apply(buffer[..., :2], x.detach()[..., 2:])
    assert not buffer.requires_grad
    return backward(y), buffer


@scenario
def in_place_then_a_function(x, w):
    y = x * 2
    view = y.transpose(0, 1)
    y.mul_(w)
    return backward(Exp.apply(y), Identity.apply(view))


@scenario
def a_function_then_in_place(x, w):
    y = Scale.apply(x, w)
    y.add_(w)
    y[..., 0].mul_(2)
    return backward(y, Exp.apply(y))


@scenario
def hooks(x, w):
    seen, y = [], x * w
    z = Exp.apply(y)
    for tensor in (x, y, z):
        tensor.register_hook(seen.append)
        tensor.register_hook(lambda grad: grad * randn(*grad.shape))
    y.register_hook(lambda grad: grad * 0).remove()
    backward(z, y, x)
    assert all(isinstance(grad, type(x)) for grad in seen)
    return seen


@scenario
def hook_before_in_place(x, w):
    seen, y = [], x * 2
    y.register_hook(seen.append)
    y.mul_(w)
    y.register_hook(seen.append)
    backward(y)
    return seen


@scenario
def hook_after_accumulation(x, w):
    seen = []
    x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
    backward(x * w, x)
    return seen


@scenario
def retain_grad(x, w):
    y = x * w
    z = Scale.apply(y, w)
    y.retain_grad()
    z.retain_grad()
    assert y.retains_grad and z.retains_grad and y.grad is None
    backward(z, y)
    return y.grad, z.grad


@scenario
def retain_grad_then_in_place(x, w):
    y, z = x * w, Scale.apply(x, w)
    y.retain_grad()
    z.retain_grad()
    backward(y.mul_(2), z.mul_(3))
    return y.grad, z.grad


@scenario
def autograd_grad(x, w):
    y = x * w
    z = Exp.apply(y)
    return torch.autograd.grad(loss(z, y), [x, y, z, w])


@scenario
def autograd_grad_of_a_sharded_output(x, w):
    y, unused = x * w, x * 2
    return torch.autograd.grad(y.exp(), [x, y, w, unused], randn(*x.shape), allow_unused=True)


@scenario
def autograd_grad_of_an_output_by_itself(x, w):
    y = Exp.apply(x)
    return torch.autograd.grad(y, [x, y], torch.ones_like(y))


@scenario
def backward_with_a_gradient(x, w):
    (x * w).backward(randn(*x.shape))
    Scale.apply(x, w).backward(x.detach().flip(1))
    torch.autograd.backward([x * w, w * 2], [torch.ones_like(x), w.detach()])
    x.backward(randn(*x.shape))
    (x * w)[0, :1, 0].backward()


@scenario
def backward_to_some_inputs(x, w):
    loss(x * w).backward(inputs=[x])


@scenario
def backward_to_a_result(x, w):
    y = x * w
    loss(y).backward(inputs=[y])
    return y.grad


@scenario
def backward_under_no_grad(x, w):
    y = x * w
    with torch.no_grad():
        y.backward(torch.ones_like(y))


@scenario
def accumulation(x, w):
    backward(x + x)
    first = x.grad.clone()
    backward(x * w)
    second = x.grad.clone()
    x.grad = None
    backward(x)
    x.grad.zero_()
    backward(x * w)
    x.grad = x.grad * 2
    backward(x)
    return first, second


@scenario
def leaves_do_not_share_a_gradient(x, w):
    y = torch.zeros_like(x, requires_grad=True)
    assert y.is_leaf and y.requires_grad
    for _ in range(2):
        backward(x + y)
    return y.grad


@scenario
def optimizer_steps(x, w):
    parameter = nn.Parameter(x.detach().clone())
    optimizer = torch.optim.AdamW([parameter, w], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        backward(parameter * w)
        optimizer.step()
    return parameter, w


@scenario
def retain_graph(x, w):
    total = loss(Exp.apply(x * w))
    total.backward(retain_graph=True)
    total.backward()
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


@scenario
def create_graph(x, w):
    y = Scale.apply(x, w).softmax(1) + (x * w).mean(1, keepdim=True)
    grads = torch.autograd.grad(loss(y), [x, w], create_graph=True)
    return backward(*grads)


@scenario
def no_grad(x, w):
    with torch.no_grad():
        y = x * w
        x.mul_(2)
    assert not y.requires_grad
    return backward(y * x)


@scenario
def detach_in_place(x, w):
    y = (x * w).detach_()
    assert not y.requires_grad
    return backward(y.requires_grad_() * w), y.grad


@scenario
def inference_mode(x, w):
    with torch.inference_mode():
        y = (x * w).transpose(0, 1).add_(1)
        y[0] += 1
        y[::2] = 2
        results = y, y[-1], y[1:], y.sum(0), x[:, 0], x.view(-1, D)
    assert y.is_inference() and not y.requires_grad
    return results


@scenario
def deepcopy(x, w):
    backward(x)
    y = copy.deepcopy(x)
    assert y.is_leaf and isinstance(copy.deepcopy(nn.Parameter(x.detach())), nn.Parameter)
    with torch.no_grad():
        y.add_(1)
    return backward(y * w), y.grad, x


@scenario
def module_backward_hooks(x, w):
    seen, module = [], nn.Tanh()
    module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
    module.register_full_backward_hook(lambda _, ins, outs: seen.extend([*ins, *outs]))
    backward(module(x * w), module(x))
    return seen


@scenario
def checkpoints(x, w):
    def block(y):
        assert type(y) is type(x)
        return Exp.apply(Scale.apply(y, w).softmax(1)) * w

    return backward(*(checkpoint(block, x * 2, use_reentrant=r) for r in (False, True)))


@ranks(1, 2, 3)
@pytest.mark.parametrize("name", SCENARIOS)
def test_agrees_with_one_device(mesh, name):
    def outcome(x, w):
        return tree_leaves([SCENARIOS[name](x, w), x.grad, w.grad])

    settings = [(1, None), (2, None), (5, Shard(1)), (7, shuffled(1, 7, mesh.size(), 1))]
    for length, placement in settings:
        actual, expected = outcome(*leaves(length, mesh, placement)), outcome(*leaves(length))
        for value, reference in zip(actual, expected, strict=True):
            assert_matches(value, reference)


@refused
def changing_a_leaf(x, w):
    x.add_(1)


@refused
def changing_a_view_of_a_leaf(x, w):
    x[0].transpose(0, 1).add_(1)


@refused
def marking_a_view_of_a_leaf_dirty(x, w):
    ExpInPlace.apply(x[0])


@refused
def changing_what_an_op_saved(x, w):
    backward(x.exp().add_(1))


@refused
def changing_what_a_function_saved(x, w):
    backward(Exp.apply(x).add_(1))


@refused
def changing_what_a_function_saved_through_a_view(x, w):
    y = x * 2
    z = Scale.apply(y, w)
    y[0].detach().add_(1)
    backward(z)


@refused
def changing_the_output_of_an_identity_function(x, w):
    backward(Identity.apply(x * 2).mul_(2))


@refused
def changing_the_input_of_an_identity_function(x, w):
    y = x * 2
    z = Identity.apply(y)
    y.mul_(2)
    backward(z)


@refused
def changing_a_view_made_without_grad(x, w):
    y = x * 2
    with torch.no_grad():
        view = y[0]
    view.mul_(2)


@refused
def backward_without_a_gradient(x, w):
    (x * w).backward()


@refused
def backward_with_a_gradient_of_another_shape(x, w):
    (x * w).backward(randn(B, 1, D))


@refused
def deepcopy_of_a_result(x, w):
    copy.deepcopy(x * w)


@ranks(3)
@pytest.mark.parametrize("name", REFUSED)
def test_raises_as_on_one_device(mesh, name):
    for x, w in (leaves(2), leaves(2, mesh), leaves(7, mesh)):
        with pytest.raises(RuntimeError):
            REFUSED[name](x, w)


# See Note [Views that are copies].
COPIES = {
    "a token": lambda y: y[:, 0],
    "a view of a token": lambda y: y[:, 0].unsqueeze(0),
    "a strided slice": lambda y: y[:, ::2],
    "a view of a strided slice": lambda y: y[:, ::2].transpose(0, 1).detach(),
    "a slice of a slice": lambda y: y[:, ::2][:, ::2],
    "chunks": lambda y: y.view(B, 2, 3, D),
}


@ranks(2, 4)
@pytest.mark.parametrize("name", COPIES)
def test_a_view_that_is_a_copy_never_goes_stale_in_silence(mesh, name):
    y = leaves(6, mesh)[0].detach()
    COPIES[name](y).zero_()
    with pytest.raises(RuntimeError, match="That copy was changed in place"):
        y.sum()

    y = leaves(6, mesh)[0].detach()
    view = COPIES[name](y)
    with pytest.raises(RuntimeError, match="The sequence was changed in place"):
        y.zero_()
        view.sum()

    y = leaves(6, mesh)[0].detach()
    kept = COPIES[name](y).clone()
    assert_matches(y.add_(1), randn(B, 6, D) + 1)
    assert_matches(kept, COPIES[name](randn(B, 6, D)))


@ranks(2)
def test_gradients_are_placed_like_their_tensors(mesh):
    x, w = leaves(7, mesh, shuffled(1, 7, 2))
    backward(x.flip(1) * w)
    assert isinstance(x.grad, DTensor) and x.grad.placements == x.placements


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection():
    def run(mesh):
        x, w = leaves(5, mesh)
        backward(Scale.apply(x, w))
        return x.grad if mesh is None else x.grad.full_tensor()

    with torch.autograd.detect_anomaly():
        for grad in on_threads(2, run):
            assert_matches(grad, run(None))


@pytest.mark.parametrize("run_backward", [False, True])
def test_tensors_are_freed_without_the_cycle_collector(run_backward):
    def run(mesh):
        x, w = leaves(5, mesh)
        y = x * w
        view = y.transpose(0, 1)
        view.add_(1)
        z = Exp.apply(y)
        same = Identity.apply(z)
        y.register_hook(lambda grad: grad)
        y.retain_grad()
        results = [x, y, view, z, same, same[:, ::2], ExpInPlace.apply(same * 2)]
        total = loss(*results)
        if run_backward:
            total.backward()
        memory = [weakref.ref(t.to_local().untyped_storage()) for t in results]
        return memory + [weakref.ref(t) for t in results]

    gc.disable()
    try:
        for references in on_threads(2, run):
            assert [reference() is None for reference in references] == [True] * len(references)
    finally:
        gc.enable()


@ranks(2)
def test_a_custom_function_of_other_code_keeps_its_keywords(mesh):
    class Applying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, function=torch.sin):
            return function(x)

    class Plain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other=None):
            return x

    x = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).full_tensor()  # it patches apply
    try:
        Plain.apply(x, other=None)
    except TypeError:
        pytest.skip("this torch takes no keywords")
    assert torch.equal(Applying.apply(x, function=torch.cos), x.cos())
