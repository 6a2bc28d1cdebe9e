"""A score_mod that calls a custom autograd.Function, against that function on dense scores."""

import pytest
import torch
from torch.autograd import Function
from torch.nn.attention.flex_attention import flex_attention

from dtensor_cp import attention, masks
from dtensor_cp.masks._recorded import record
from tests.attention.test_attention import check, leaves, qkv
from tests.helpers.harness import assert_matches, randn
from tests.helpers.models import dense_attention

LENGTH, OFFSET = 20, torch.tensor(0.5)


class Tanh(Function):
    """Its derivative is not that of its forward, so a backward that is passed over shows."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x, slope=2.0: x.tanh())

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.slope = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2) * ctx.slope, None


class Clipped(Function):
    """It returns its input, and its backward is not linear."""

    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, power, gain):
        ctx.x, ctx.gain, ctx.power = x, gain, power
        return Tanh.apply(x) * gain**power

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * ctx.gain, None, grad * ctx.x * ctx.power if ctx.needs_input_grad[2] else None


class Parts(Function):
    @staticmethod
    def forward(ctx, x):
        whole, rest = x.floor(), x - x.floor()
        ctx.mark_non_differentiable(whole)
        return whole, rest, x > 0, x * x

    backward = staticmethod(lambda ctx, whole, rest, sign, square: 3 * rest + square)


class Doubled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: grad / 3)


def parts(score, gain):
    whole, rest, is_positive, _ = Parts.apply(score)
    return whole + rest * is_positive * gain


def in_place(score, gain):
    score = score * gain
    Doubled.apply(score)
    return score


def closing_over(score, gain):
    class Times(Function):
        forward = staticmethod(lambda ctx, x: x * gain)
        backward = staticmethod(lambda ctx, grad: grad * gain.sin())

    return Times.apply(score) * gain


def without_grad(score, gain):
    with torch.no_grad():
        size = Clipped.apply(Tanh.apply(score)) + Clipped.apply(OFFSET)
    return score * size * gain


MODS = {
    "soft cap": lambda score, gain: gain * Tanh.apply(score / gain),
    "clipped gradient": lambda score, gain: Clipped.apply(score) * gain,
    "nested, with a learned argument": lambda score, gain: Scaled.apply(score, 2, gain),
    "several results": parts,
    "in place": in_place,
    "closing over a learned tensor": closing_over,
    "without grad": without_grad,
}


@pytest.mark.parametrize("name", MODS)
def test_values_and_gradients(name):
    mod, seen = MODS[name], torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()

    def ours(q, k, v, gain):
        return attention(q, k, v, masks.causal(), score_mod=lambda s, b, h, i, j: mod(s, gain[h]))

    def dense(q, k, v, gain):
        def modify(scores):
            return mod(scores, gain[:, None, None].expand_as(scores))

        return dense_attention(q, k, v, seen, modify=modify)[0]

    check(2, [*qkv(LENGTH), randn(4) + 3], ours, dense, "shuffled")
    with torch.no_grad():
        assert_matches(ours(*qkv(LENGTH), randn(4)), dense(*qkv(LENGTH), randn(4)))


def test_a_whole_learned_tensor_inside_and_outside_the_function():
    def mod(score, gain):
        return Scaled.apply(closing_over(score, gain), 1, gain.expand_as(score))

    check(
        2,
        [*qkv(LENGTH), randn(1)[0]],
        lambda q, k, v, gain: flex_attention(q, k, v, lambda s, *_: mod(s, gain)),
        lambda q, k, v, gain: dense_attention(q, k, v, modify=lambda s: mod(s, gain))[0],
    )


def test_programs_are_equal_if_both_passes_are():
    def program(mod, gain=2.0):
        gain = torch.tensor(gain)
        return record(lambda s, *_: mod(s, gain), gain.device, lambda t: t, gain.dtype).program

    for mod in MODS.values():
        assert program(mod) == program(mod, gain=5.0)
        assert program(mod).function is program(mod).function
    assert program(lambda s, _: Tanh.apply(s, 2.0)) != program(lambda s, _: Tanh.apply(s, 3.0))


@pytest.mark.parametrize("grad", [True, False])
def test_a_kernel_outside_torch_is_refused(grad):
    class Kernel(Function):
        forward = staticmethod(lambda ctx, x: x.data_ptr())

    class Extension(Function):
        forward = staticmethod(lambda ctx, x: unseen)

    unseen = torch.zeros(())
    for function in (Kernel, Extension):
        with pytest.raises(NotImplementedError, match="custom_op"), torch.set_grad_enabled(grad):
            attention(*leaves(qkv(LENGTH)), score_mod=lambda s, *_, f=function: f.apply(s))
    assert Tanh.apply(unseen.requires_grad_()).grad_fn.name() == "TanhBackward"


def test_on_sharded_tensors_under_compile():
    def ours(q, k, v):
        return flex_attention(q, k, v, lambda s, *_: Tanh.apply(s))

    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    check(1, qkv(LENGTH), compiled, lambda *t: dense_attention(*t, modify=Tanh.apply)[0])
