"""Models with hand-written, latent or top-k attention, and RoBERTa: exact, and with no gather."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import ContextParallel, ShardedKVCache
from tests.helpers import fused_kernels
from tests.helpers.harness import ProcessTest, assert_matches, assert_same_gradients, on_threads
from tests.helpers.traffic import received  # noqa: F401

transformers = pytest.importorskip("transformers")

from tests.helpers.families import batch_for, compare, tiny  # noqa: E402
from tests.integrations.test_generate import cache_of, check, parallel, prompts  # noqa: E402

_INDEXER = {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 16}
OPTIONS = {
    "deepseek_v32": _INDEXER,
    "glm_moe_dsa": {**_INDEXER, "indexer_types": ["full", "shared"]},
    "qwen4_text": {"indexer_budget": 8, "indexer_n_heads": 24, "indexer_head_dim": 16},
    "roberta": {"is_decoder": True},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def model_of(family, attention=None):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of Transformers lacks the family")
    loading = {"attn_implementation": attention}
    return tiny(family, loading=loading, initializer_range=0.1, **OPTIONS.get(family, {}))


def batch_of(model, kind, length=23):
    inputs = batch_for(model, "CausalLM", length, kind if kind in ("left", "right") else None)
    if kind == "packed":
        sizes = torch.tensor([length // 3, 1, length - length // 3 - 1])
        bounds = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).int()
        inputs |= {name: inputs[name][:1] for name in ("input_ids", "labels")}
        inputs["position_ids"] = torch.cat([torch.arange(size) for size in sizes])[None]
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        if model.config.model_type == "qwen4_text":
            inputs["seq_idx"] = torch.repeat_interleave(sizes).int()[None]
    if kind in ("plain", "packed"):
        del inputs["attention_mask"]
    return inputs


def with_kernels_for(kind, model, monkeypatch):
    """Only fused kernels keep the documents of Qwen4's recurrent layers apart."""
    if kind == "packed" and model.config.model_type == "qwen4_text":
        fused_kernels.install(monkeypatch, model)
    return model


def assert_exact(model, inputs, world_size=3):
    compare(model, inputs, world_size, ContextParallel(strict=True))


@pytest.mark.parametrize("kind", [slow("plain"), "left", slow("right"), "packed"])
@pytest.mark.parametrize(
    "family", ["roberta", "deepseek_v32", "qwen4_text", slow("glm_moe_dsa"), slow("mpt")]
)
def test_training(family, kind, monkeypatch):
    model = with_kernels_for(kind, model_of(family), monkeypatch)
    assert_exact(model, batch_of(model, kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "attention"),
    [
        *itertools.product(["roberta", "deepseek_v32", "qwen4_text"], ["eager", "sdpa"]),
        *itertools.product(["bloom", "mpt", "gpt_neo"], ["eager"]),
    ],
)
@pytest.mark.parametrize(("length", "world_size"), [(2, 3), (3, 4), (37, 5)])
def test_few_tokens_or_more_ranks_than_heads(family, attention, length, world_size):
    model = model_of(family, attention)
    assert_exact(model, batch_of(model, "left", length), world_size)


@pytest.mark.parametrize("reentrant", [False, slow(True)])
@pytest.mark.parametrize(
    "family", [slow("roberta"), "deepseek_v32", slow("qwen4_text"), slow("mpt")]
)
def test_checkpointing(family, reentrant):
    model = model_of(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, batch_of(model, "right"), 2)


class SquareTensors(TorchDispatchMode):
    """The ops that make a tensor with two sides of this length or a little more."""

    def __init__(self, length):
        super().__init__()
        self.sides, self.ops = range(length, length + 8), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = type(result) is torch.Tensor and not (result.is_meta or func.is_view)
        if is_new and sum(size in self.sides for size in result.shape) > 1:
            self.ops.add(func)
        return result


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "left") for family in ("bloom", "mpt", "gpt_neo", "deepseek_v32")),
        *(slow(family, "packed") for family in ("gpt_neo", "deepseek_v32", "glm_moe_dsa")),
        *(slow("qwen4_text", kind) for kind in ("left", "packed")),
    ],
)
def test_no_rank_holds_a_tensor_for_all_pairs(family, kind, monkeypatch):
    reference = with_kernels_for(kind, model_of(family), monkeypatch)
    inputs = batch_of(reference, kind, 101)

    def square_tensors(model):
        with SquareTensors(101) as seen:
            loss = model(**inputs).loss
            loss.backward()
        return loss, seen.ops

    results = on_threads(3, lambda mesh: square_tensors(parallel(reference, mesh, strict=True)))
    expected, on_one_device = square_tensors(reference)
    assert on_one_device
    for loss, ops in results:
        assert_matches(loss, expected)
        assert not ops


DECODERS = [
    ("deepseek_v3", "sdpa"),
    ("deepseek_v32", "sdpa"),
    ("qwen4_text", "sdpa"),
    ("gpt_neo", "eager"),
    *(slow(family, "eager") for family in ("deepseek_v3", "deepseek_v32", "mpt", "bloom")),
    *(slow(family, "sdpa") for family in ("glm_moe_dsa", "roberta", "falcon")),
]


@pytest.mark.parametrize(("family", "attention"), DECODERS)
def test_generate_leaves_the_cache_sharded(family, attention):
    model = model_of(family, attention).eval()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "use_cache": True}
    outputs = check(model, prompts(padded=True), 2, partial(parallel, strict=True), **options)
    layers = [cache_of(output).layers[-1 if family == "qwen4_text" else 0] for output in outputs]
    assert [layer.keys.to_local().size(2) for layer in layers] == [12, 14]
    if family in ("deepseek_v32", "glm_moe_dsa"):
        held = [layer.compressed_states["indexer"].to_local().size(1) for layer in layers]
        assert held == [11, 15]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "qwen4_text"])
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (23, {"num_beams": 3, "num_return_sequences": 2}),
        (83, {"prefill_chunk_size": 5}),
        (150, {"prefill_chunk_size": 70}),
        (1, {"max_new_tokens": 20}),
        (23, {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}),
    ],
    ids=str,
)
def test_ways_to_generate(family, length, options):
    inputs = prompts(length, padded=length > 1)
    if "prompt_lookup_num_tokens" in options:
        inputs = {name: tensor[:1] for name, tensor in inputs.items()}
    check(model_of(family).eval(), inputs, 3, **{"max_new_tokens": 5, **options})


@pytest.mark.parametrize(
    ("family", "bytes_a_key"),
    [
        ("deepseek_v3", 0),
        ("deepseek_v32", 4),
        slow("qwen4_text", 0.5),
        slow("bloom", 0),
        slow("falcon", 0),
    ],
)
def test_what_a_decoding_step_moves_for_each_cached_token(family, bytes_a_key, received):  # noqa: F811
    """Nothing, or the indexer's one score. Qwen4 has one for four keys, in every other layer."""
    reference = model_of(family).eval()

    def run(mesh):
        model = parallel(reference, mesh)

        def step(length):
            out = model.generate(**prompts(length), max_new_tokens=1, return_dict_in_generate=True)
            with torch.no_grad(), received() as count:
                model(out.sequences[:, -1:], past_key_values=cache_of(out))
            return count.bytes

        step(4)  # the first also exchanges what the ranks find out once
        return step(48) - step(16)

    batch, layers, remote_keys = 2, 2, (48 - 16) // 2
    assert on_threads(2, run) == [batch * layers * remote_keys * bytes_a_key] * 2


@pytest.mark.slow
def test_a_latent_cache_is_expanded_by_a_tensor_parallel_layer():
    def prepare(reference, _):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp"))
        plan = {"model.layers.*.self_attn.kv_b_proj": ColwiseParallel(output_layouts=Replicate())}
        model = parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)
        return parallelize_module(model, mesh["cp"], ContextParallel(strict=True))

    check(model_of("deepseek_v3").eval(), prompts(padded=True), 4, prepare, max_new_tokens=3)


def test_a_sharded_kv_cache_has_no_room_for_an_indexers_keys():
    reference = model_of("deepseek_v32").eval()
    with pytest.raises(NotImplementedError, match="caches more than keys and values"):
        on_threads(1, lambda m: parallel(reference, m)(**prompts(), cache=ShardedKVCache(m)))


@pytest.mark.slow
class TestTwoProcesses(ProcessTest):
    world_size = 2

    def test_fsdp_with_checkpointing(self):
        families = "roberta", "deepseek_v32", "qwen4_text"
        for family, kind in itertools.product(families, ("plain", "left", "packed")):
            with pytest.MonkeyPatch.context() as monkeypatch:
                reference = with_kernels_for(kind, model_of(family), monkeypatch)
                model, inputs = copy.deepcopy(reference), batch_of(reference, kind)
                model.gradient_checkpointing_enable()
                parallelize_module(model, self.mesh, ContextParallel(strict=True))
                layers = transformers.GradientCheckpointingLayer
                for part in (*(m for m in model.modules() if isinstance(m, layers)), model):
                    fully_shard(part, mesh=self.mesh)
                loss, expected = model(**inputs).loss, reference(**inputs).loss
                loss.backward()
                expected.backward()
                assert_matches(loss, expected)
                grads = [p.grad for p in reference.parameters() if p.grad is not None]
                largest = max(float(grad.abs().max()) for grad in grads)
                assert_same_gradients(model, reference, 1e-5 * largest)

    def test_compiled_layers(self):
        reference = model_of("deepseek_v32")
        model, inputs = parallel(reference, self.mesh, strict=True), batch_of(reference, "left")
        for layer in model.model.layers:
            layer.compile(backend="aot_eager")
        for each in (model, reference):
            each(**inputs).loss.backward()
        grads = [p.grad for p in reference.parameters() if p.grad is not None]
        assert_same_gradients(model, reference, 1e-5 * max(float(g.abs().max()) for g in grads))
