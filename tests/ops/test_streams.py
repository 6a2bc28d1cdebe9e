"""How models join a long sequence with a short one: packing, padding masks and cross-attention."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, GatherWarning
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn, whole

WIDTH, TEXT = 4, 3


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def attend(x, keys, mask=None):
    out = F.scaled_dot_product_attention(heads(x), heads(keys), heads(keys.sin()), mask)
    return out.transpose(1, 2).flatten(2)


def by_index_copy(x, text):
    order = torch.arange(TEXT + x.size(1)).roll(2)
    joint = text.new_zeros(2, len(order), WIDTH).index_copy(1, order[:TEXT], text)
    return joint.index_copy(1, order[TEXT:], x)


def by_pad_sequence(x, text):
    return pad_sequence([torch.cat([x[0], text[0]]), x[1], text[1]], True, 0.5)


def padded_on_the_left(x, text):
    return pad_sequence([x[0], x[1, 1:]], padding_side="left").transpose(0, 1)


def equal_sequences(x, text):
    return pad_sequence(list(x), batch_first=True)


def added_at_places(x, text):
    places = (torch.arange(TEXT) % x.size(1))[:, None].expand(-1, WIDTH)
    return x[0].scatter_add(0, places, text[0])[None]


def cross_attention(x, text):
    return attend(x, text)


def learned_bias_on_the_text(x, text):
    return attend(x, text, text[:, None, None, :, 0])


def all_text_hidden(x, text):
    return attend(x, text, torch.tensor([[True, False, True], [False] * 3])[:, None, None])


def padding_that_changes(x, text):
    joint = torch.cat([text, x], 1)
    real = torch.ones(2, 1, 1, joint.size(1), dtype=torch.bool)
    joint = attend(joint, joint, real)
    real[1, ..., 1:TEXT] = False
    joint = attend(joint, joint, real)
    return attend(joint, joint, real[1:])


def by_assignment(x, text):
    joint = text.new_zeros(2, TEXT + x.size(1), WIDTH)
    joint[:, :TEXT], joint[:, TEXT:] = text, x
    return joint


def assigned_in_a_checkpoint(x, text):
    def block(x, text):
        return F.layer_norm(by_assignment(x, text), [WIDTH]).sin()

    return checkpoint(block, x, text, use_reentrant=False)


class Streams(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.text, self.out = join, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, text):
        return self.out(self.join(x, self.text(text)))


def check(join, length, strict):
    reference = Streams(join).double()
    models = [copy.deepcopy(reference) for _ in range(3)]

    def step(model):
        x = randn(2, length, WIDTH).requires_grad_()
        out = model(x, randn(2, TEXT, WIDTH, seed=1))
        (whole(out) * randn(*out.shape)).sum().backward()
        return out, x.grad

    expected = step(reference)

    def run(mesh):
        style = ContextParallel(strict=strict)
        model = parallelize_module(models[mesh.get_local_rank()], mesh, style)
        out, gradient = step(model)
        assert isinstance(out, DTensor)
        assert_matches(out, expected[0])
        assert_matches(gradient, expected[1])
        assert_same_gradients(model, reference)

    on_threads(3, run)


JOINS = [by_index_copy, by_pad_sequence, padded_on_the_left, equal_sequences, added_at_places]
JOINS += [cross_attention, learned_bias_on_the_text, all_text_hidden, padding_that_changes]


@pytest.mark.parametrize("length", [2, 11])
@pytest.mark.parametrize("join", JOINS)
def test_joining_gathers_nothing(join, length):
    check(join, length, strict=True)


@pytest.mark.parametrize("join", [by_assignment, assigned_in_a_checkpoint])
def test_sharding_starts_again_after_a_buffer_is_filled(join):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        check(join, 11, strict=False)
    assert {str(one.message).split()[0] for one in caught} == {"__setitem__"}
