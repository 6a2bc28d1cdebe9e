"""Which attention functions of Transformers models we replace, and which run as they are."""

import copy
import types
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.parallel import parallelize_module
from torch.profiler import record_function
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import ContextParallel, GatherWarning, attention
from dtensor_cp._integrations.transformers import recognition
from dtensor_cp._integrations.transformers.recognition import as_plain_attention
from tests.helpers.harness import assert_matches, on_threads, randint, randn

transformers = pytest.importorskip("transformers")

from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402
from transformers.models.llama.modeling_llama import repeat_kv  # noqa: E402

from dtensor_cp._integrations.transformers import hooks  # noqa: E402
from tests.helpers.families import VOCABULARY, batch_for, compare, tiny  # noqa: E402

STOCK = modeling_llama.eager_attention_forward
LENGTH = 40


def llama(implementation="eager"):
    return tiny("llama", loading={"attn_implementation": implementation}, initializer_range=0.2)


def attention_with(change):
    """Eager attention, with ``change(masked scores, module)`` before the softmax."""

    def function(module, q, k, v, mask, scaling, **_):
        k, v = (
            repeat_kv(k, module.num_key_value_groups),
            repeat_kv(v, module.num_key_value_groups),
        )
        scores = q @ k.mT * scaling
        scores = change(scores if mask is None else scores + mask, module)
        return (scores.softmax(-1) @ v).transpose(1, 2), None

    return function


def distance(scores):
    q_len, k_len = scores.shape[2:]
    return torch.arange(k_len - q_len, k_len)[:, None] - torch.arange(k_len)


def window(scores, module):
    return scores.masked_fill(distance(scores) >= 16, -1e30)


def top_16(scores, module):
    least = scores.topk(min(16, scores.size(-1))).values[..., -1:]
    return scores.masked_fill(scores < least, -1e30)


def small_slope(scores, module):
    return scores - 1e-3 * distance(scores)


def sharper_when_long(scores, module):
    return scores * 2 if scores.size(-1) > 32 else scores


def window_in_the_last_layer(scores, module):
    return window(scores, module) if module.layer_idx else scores


def weaker_gradient(scores, module):
    return scores.detach() + (scores - scores.detach()) / 2


CHANGES = [
    window,
    top_16,
    small_slope,
    sharper_when_long,
    window_in_the_last_layer,
    weaker_gradient,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_patched_function_runs_as_it_is(monkeypatch, change):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention_with(change))
    model = llama()
    assert not compare(model, batch_for(model, "CausalLM", LENGTH), 2)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_patch_below_the_stock_function_is_seen_after_a_first_step(monkeypatch, implementation):
    softmax, sdpa = F.softmax, F.scaled_dot_product_attention

    def windowed_sdpa(q, k, v, attn_mask, **options):
        return sdpa(q, k, v, attn_mask & (distance(attn_mask) < 16), **options)

    reference = llama(implementation)
    inputs = batch_for(reference, "CausalLM", LENGTH)

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        before = model(**inputs).logits.full_tensor()
        if mesh.get_local_rank() == 0:
            monkeypatch.setattr(F, "softmax", lambda x, **kw: softmax(window(x, None), **kw))
            monkeypatch.setattr(F, "scaled_dot_product_attention", windowed_sdpa)
        return before, model(**inputs).logits.full_tensor()

    with pytest.warns(GatherWarning) if implementation == "eager" else nullcontext():
        before, after = on_threads(2, run)[0]
    assert_matches(after, reference(**inputs).logits)
    assert (after - before).abs().max() > 0.1


def test_a_patched_function_decodes_as_it_is(monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention_with(window))
    reference, prompt = llama().eval(), randint(VOCABULARY - 3, 1, 14) + 3
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        return torch.stack(model.generate(prompt, **options).logits)

    logits = on_threads(2, run)[0]
    assert_matches(logits, torch.stack(reference.generate(prompt, **options).logits))


def test_a_function_that_records_runs_once_for_each_call(monkeypatch):
    def recording(module, *args, **kwargs):
        out, weights = STOCK(module, *args, **kwargs)
        module.records.append(weights)
        return out, weights

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", recording)
    reference, ids = llama(), randint(VOCABULARY, 1, LENGTH)
    for layer in reference.model.layers:
        layer.self_attn.records = []

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        model(ids)
        (weights,) = model.model.layers[1].self_attn.records
        return weights.full_tensor()

    weights = on_threads(2, run)[0]
    reference(ids)
    assert_matches(weights, reference.model.layers[1].self_attn.records[0])


def sharper(module, q, *args, **kwargs):
    return STOCK(module, 2 * q, *args, **kwargs)


def scaled_by_layer(module, q, k, v, mask, scaling, **kwargs):
    return STOCK(module, q, k, v, mask, scaling * getattr(module, "layer_idx", 0) + 0.1)


def heated(module, q, *args, heat, **kwargs):
    return STOCK(module, q / heat, *args, **kwargs)


def with_einsum(module, q, k, v, mask, scaling, **_):
    k, v = repeat_kv(k, module.num_key_value_groups), repeat_kv(v, module.num_key_value_groups)
    scores = torch.einsum("bhqd, bhkd -> bhqk", q, k) * scaling + mask[..., : k.shape[2]]
    return torch.einsum("bhqk,bhkd->bqhd", scores.softmax(-1), v), None


def with_ellipses(module, q, k, v, mask, scaling, **_):
    k, v = repeat_kv(k, module.num_key_value_groups), repeat_kv(v, module.num_key_value_groups)
    weights = (torch.einsum("...id,...jd->...ij", q, k) * scaling + mask).softmax(-1)
    return torch.einsum("...ij,...jd->...id", weights, v).permute(0, 2, 1, 3), None


def in_a_range(*args, **kwargs):
    with torch.profiler.record_function("my attention"):
        return STOCK(*args, **kwargs)


def in_an_imported_range(*args, **kwargs):
    with record_function("my attention"):
        return STOCK(*args, **kwargs)


IN_RANGES = [in_a_range, in_an_imported_range, record_function("my attention")(STOCK)]


@pytest.mark.parametrize("function", IN_RANGES)
def test_a_profile_shows_the_users_range_around_our_attention(monkeypatch, function):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "eager", function)
    reference, ids = llama(), randint(VOCABULARY, 1, LENGTH)

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
        with nullcontext() if mesh.get_local_rank() else torch.profiler.profile() as profile:
            return profile, model(ids).logits.full_tensor()

    profile, logits = on_threads(2, run)[0]
    assert_matches(logits, reference(ids).logits)
    ranges = [event for event in profile.events() if event.name == "my attention"]
    assert len(ranges) == len(reference.model.layers) and all(one.cpu_children for one in ranges)


def test_an_nvtx_range_is_allowed(monkeypatch):
    def function(*args, **kwargs):
        with torch.cuda.nvtx.range("my attention"):
            return STOCK(*args, **kwargs)

    monkeypatch.setattr(torch.cuda.nvtx, "range", nullcontext)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    model = llama()
    assert compare(model, batch_for(model, "CausalLM", LENGTH), 2) == []


@pytest.mark.parametrize(
    "function",
    [
        attention_with(lambda x, _: x),
        sharper,
        scaled_by_layer,
        partial(heated, heat=0.5),
        with_einsum,
        with_ellipses,
    ],
)
def test_plain_attention_of_the_users_is_split_with_its_own_settings(monkeypatch, function):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    model = llama()
    assert compare(model, batch_for(model, "CausalLM", LENGTH), 2) == []


def test_an_unused_keyword_may_differ_between_ranks():
    reference, ids = llama(), randint(VOCABULARY, 1, LENGTH)

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
        return model(input_ids=ids, worker=mesh.get_local_rank()).logits.full_tensor()

    for logits in on_threads(2, run):
        assert_matches(logits, reference(input_ids=ids).logits)


def test_layers_share_a_trace_but_not_their_sinks(monkeypatch):
    traces, trace = [], recognition.trace
    monkeypatch.setattr(recognition, "trace", lambda *args: traces.append(1) or trace(*args))
    model = tiny("gpt_oss", layer_types=["full_attention"] * 2, initializer_range=0.2)
    assert compare(model, batch_for(model, "CausalLM"), 2) == []
    assert len(traces) == 2  # one on each rank


def test_attention_stays_split_when_two_threads_install_the_hooks():
    for _ in range(2):
        hooks.install.__wrapped__()
    model = llama()
    assert compare(model, batch_for(model, "CausalLM"), 2) == []


def layer(**fields):
    defaults = {"num_key_value_groups": 2, "training": False, "head_dim": 8, "is_causal": True}
    return types.SimpleNamespace(sinks=randn(4, seed=3), **defaults | fields)


def eager_function(family):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    return module.eager_attention_forward


@pytest.mark.parametrize("q_len", [1, 9])
@pytest.mark.parametrize(
    "family", ["sdpa", "llama", "gemma2", "gpt_oss", "granite_swa", "mimo_v2_flash", "flint"]
)
def test_the_settings_that_are_found_give_the_functions_result(family, q_len):
    function = sdpa_attention_forward if family == "sdpa" else eager_function(family)
    q, k, v = 3 * randn(2, 4, q_len, 8), randn(2, 2, 9, 8, seed=1), randn(2, 2, 9, 6, seed=2)
    q, k, v, mask = (x.float() for x in (q, k, v, randn(2, 4, q_len, 9, seed=4)))
    module, options = layer(), {"scaling": 0.3} | ({} if family == "sdpa" else {"softcap": 2.0})
    module.sinks = module.sinks.float()
    plain = as_plain_attention(function, module, (q, k, v, mask), options)
    assert plain.softcap == (2.0 if family == "gemma2" else None)
    capped = plain.softcap and (lambda score, *_: (score / 2).tanh() * 2)
    out = attention(q, k, v, mask, scale=plain.scale, score_mod=capped, sinks=plain.sinks)
    assert_matches(out.transpose(1, 2), function(module, q, k, v, mask, **options)[0])


NEAR_MISSES = {
    "no mask": lambda q, k, v, m: (q @ k.mT).softmax(-1) @ v,
    "mask twice": lambda q, k, v, m: (q @ k.mT + m + m).softmax(-1) @ v,
    "scaled mask": lambda q, k, v, m: ((q @ k.mT + m) * 2).softmax(-1) @ v,
    "capped mask": lambda q, k, v, m: (q @ k.mT + m).tanh().softmax(-1) @ v,
    "capped twice": lambda q, k, v, m: ((q @ k.mT).tanh().tanh() + m).softmax(-1) @ v,
    "over queries": lambda q, k, v, m: (q @ k.mT + m).softmax(-2) @ v,
    "no softmax": lambda q, k, v, m: (q @ k.mT + m).sigmoid() @ v,
    "keys as values": lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ k,
    "swapped": lambda q, k, v, m: (k @ q.mT + m).softmax(-1) @ v,
    "untransposed": lambda q, k, v, m: (q @ k + m).softmax(-1) @ v,
    "rounded": lambda q, k, v, m: (q.to(torch.bfloat16).float() @ k.mT + m).softmax(-1) @ v,
    "scaled result": lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v * 1.001,
    "einsum, transposed": lambda q, k, v, m: (
        (torch.einsum("bhqd,bhkd->bhkq", q, k) + m).softmax(-1) @ v
    ),
    "einsum, across heads": lambda q, k, v, m: (
        (torch.einsum("bhqd,hbkd->bhqk", q, k) + m).softmax(-1) @ v
    ),
    "einsum, over queries": lambda q, k, v, m: torch.einsum(
        "bhqk,bhqd->bhkd", (q @ k.mT + m).softmax(-1), v
    ),
    "permuted": lambda q, k, v, m: (q @ k.permute(1, 0, 3, 2) + m).softmax(-1) @ v,
    "causal too": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m, is_causal=True),
}


@pytest.mark.parametrize("name", [*NEAR_MISSES, "plain"])
def test_a_near_miss_is_not_taken_for_plain_attention(name):
    body = NEAR_MISSES.get(name, lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v)

    def function(module, q, k, v, mask):
        return body(q, k, v, mask).transpose(1, 2), None

    plain = as_plain_attention(function, layer(), (torch.zeros(8, 8, 8, 8),) * 4, {})
    assert (plain is not None) == (name == "plain")


@pytest.mark.parametrize("training", [True, False])
def test_dropout_counts_only_in_training(training):
    tensors = (*[torch.zeros(1, 4, 9, 8)] * 3, torch.zeros(1, 1, 9, 9))
    module = layer(training=training, num_key_value_groups=1)
    plain = as_plain_attention(STOCK, module, tensors, {"scaling": 1.0, "dropout": 0.25})
    assert plain.dropout_p == 0.25 * training


class SeenOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["sdpa", "llama", "gemma2", "gpt_oss", "patched"])
def test_recognition_runs_no_op_on_any_device_and_compiles_nothing(monkeypatch, family):
    """The tensors say that they are on a GPU, and have no memory to compute on or to read."""
    known = {"sdpa": sdpa_attention_forward, "patched": attention_with(sharper_when_long)}
    function = known.get(family) or eager_function(family)
    with torch._subclasses.FakeTensorMode():
        q, k, mask, sinks = (
            torch.empty(shape, device="cuda")
            for shape in [(1, 4, 2**20, 8), (1, 2, 2**20, 8), (1, 1, 2**20, 2**20), (4,)]
        )
    module, options = layer(), {"scaling": 0.3} | ({} if family == "sdpa" else {"softcap": 2.0})
    module.sinks = sinks
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
    with (
        SeenOps() as ops,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        plain = as_plain_attention(function, module, (q, k, k, mask), options)
    assert (plain is None) == (family == "patched")
    # The profiler also sees what runs with dispatch modes switched off.
    assert not ops.seen and not [e.name for e in profile.events() if e.name.startswith("aten::")]
