"""Liger's own kernels on sharded tokens, against the same kernels or plain torch on one device."""

import copy
import importlib
import importlib.util
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, GatherWarning, distribute_tensor
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randint,
    randn,
)
from tests.helpers.interpreter import interpreted
from tests.helpers.small_heads import small_heads
from tests.helpers.stand_ins import DEVICE, run_in_the_interpreter, runs_kernels

if not all(map(importlib.util.find_spec, ["liger_kernel", "transformers"])):
    pytest.skip("needs Liger and Transformers", allow_module_level=True)

slow = pytest.mark.slow


def test_in_the_interpreter():
    run_in_the_interpreter(__file__)


@slow
def test_the_sweeps_in_the_interpreter():
    run_in_the_interpreter(__file__, "-m", "slow")


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")
    import liger_kernel.transformers

    with interpreted("liger_kernel.ops"):
        yield liger_kernel.ops


def values(*shape, seed=0):
    return randn(*shape, seed=seed, dtype=torch.float32).to(DEVICE)


def learned(*shape, seed=0):
    return values(*shape, seed=seed).requires_grad_()


def check(kernel, arguments, dims, world_size=3, placement="shuffled"):
    """The first ``len(dims)`` arguments are sharded along those, unless None."""

    def run(place):
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in arguments]
        given = [x.clone() for x in leaves]  # kernels write to their arguments
        results = kernel(*map(place, given, [*dims, *[None] * len(given)]))
        results = results if isinstance(results, tuple) else (results,)
        trained = [x for x in results if x is not None and x.requires_grad]
        sum((x * values(*x.shape, 1, seed=9)[..., 0]).sum() for x in trained).backward()
        return [*results, *(x.grad for x in leaves)]

    expected = run(lambda x, dim: x)

    def on_rank(mesh):
        def place(x, dim):
            if dim is None:
                return x
            layout = placement_named(placement, dim, x.size(dim), world_size)
            style = ContextParallel(placement=layout, seq_dim=dim)
            return parallelize_module(nn.Identity(), mesh, style)(x)

        for actual, wanted in zip(run(place), expected, strict=True):
            assert_matches(actual, wanted)

    on_threads(world_size, on_rank, DEVICE)


def kernel_cases(ops, n):
    from liger_kernel.ops.fused_ce_tvd import LigerFusedCETVDFunction

    x, y, weight = learned(2, n, 8), learned(2, n, 8, seed=1), learned(8, seed=2)
    q, k = learned(2, 2, n, 8), learned(2, 1, n, 8, seed=1)
    by_token = learned(2, n, 2, 8), learned(2, n, 1, 8, seed=1)
    cos, sin = values(2, n, 8, seed=3), values(2, n, 8, seed=4)

    def given(function, *options):
        return lambda *tensors: function.apply(*tensors, *options)

    return {
        "rms": (given(ops.LigerRMSNormFunction, 1e-5), [x, weight], [1]),
        "rms with a residual": (given(ops.LigerFusedAddRMSNormFunction, 1e-5), [x, y, weight], [1]),
        "layer": (given(ops.LigerLayerNormFunction, 1e-5), [x, weight, learned(8, seed=5)], [1]),
        "poly": (given(ops.LigerPolyNormFunction), [x, learned(3), learned(1)[0].detach()], [1]),
        "swiglu": (ops.LigerSiLUMulFunction.apply, [x, y], [1, 1]),
        "swiglu of a plain gate": (ops.LigerSiLUMulFunction.apply, [x, y], [None, 1]),
        "gate and up": (ops.LigerFusedGateUpSiLUMulFunction.apply, [learned(n, 8)], [0]),
        "geglu": (ops.LigerGELUMulFunction.apply, [x, y], [1, 1]),
        "relu squared": (ops.LigerReLUSquaredFunction.apply, [x], [1]),
        "cross-entropy and distance": (
            LigerFusedCETVDFunction.apply,
            [learned(n, 8), values(n, 8, seed=1), randint(8, n).to(DEVICE)],
            [0],
        ),
        "softmax": (ops.LigerSoftmaxFunction.apply, [x], [1]),
        "rope": (ops.LigerRopeFunction.apply, [q, k, cos, sin], [2, 2]),
        "rope of sharded angles": (ops.LigerRopeFunction.apply, [q, k, cos, sin], [2, 2, 1, 1]),
        "rope for all rows": (ops.LigerRopeFunction.apply, [q, k, cos[0], sin[0]], [2, 2]),
        "multimodal rope": (
            given(ops.LigerQwen2VLMRopeFunction, [1, 1, 2]),
            [q, k, values(3, 2, n, 8, seed=3), values(3, 2, n, 8, seed=4)],
            [2, 2],
        ),
        "strided rope": (
            given(ops.LigerStridedRopeFunction, None, 1),
            [*by_token, cos[0], sin[0]],
            [1, 1],
        ),
        "complex rope": (
            ops.LigerLlama4RopeFunction.apply,
            [*by_token, torch.complex(cos, sin)[:1, :, :4]],
            [1, 1],
        ),
    }


@runs_kernels
@pytest.mark.parametrize(
    "length, placement",
    [
        (2, "zigzag"),
        *(pytest.param(*case, marks=slow) for case in [(1, "zigzag"), (8, "shuffled"), (7, "")]),
    ],
)
def test_kernels_that_treat_each_token_alone(ops, length, placement, subtests):
    for name, case in kernel_cases(ops, length).items():
        with subtests.test(name):
            check(*case, placement=placement)


def labels_of(length, ignored):
    labels = randint(11, length).to(DEVICE)
    labels[:ignored] = -100  # so that some rank has none
    return labels


EVERYTHING = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
EVERYTHING |= {"lse_square_scale": 0.1, "label_smoothing": 0.2, "softcap": 3.0}


@runs_kernels
@pytest.mark.parametrize(
    "length, ignored, reduction, is_weighted",
    [
        (7, 3, "mean", True),
        *(
            pytest.param(length, ignored, reduction, is_weighted, marks=slow)
            for length, ignored in [(7, 3), (2, 0), (4, 4)]
            for reduction in ("mean", "sum", "none")
            for is_weighted in (False, True)
        ),
    ],
)
def test_losses_divide_by_the_labels_of_all_ranks(ops, length, ignored, reduction, is_weighted):
    from liger_kernel.transformers import functional

    options = EVERYTHING | {"reduction": reduction}
    weights = values(11, seed=5).abs() if is_weighted else None

    def listed(out):
        # Liger drops the gradients of all but the loss.
        return out.loss, out.z_loss.detach(), out.token_accuracy.detach(), out.predicted_tokens

    def fused(x, labels, head, bias):
        loss = functional.liger_fused_linear_cross_entropy
        return listed(loss(x, head, labels, bias, weights, **options))

    def plain(logits, labels):
        return listed(functional.liger_cross_entropy(logits, labels, weights, **options))

    labels = labels_of(length, ignored)
    head = learned(11, 7, seed=1), learned(11, seed=2)
    check(fused, [learned(length, 7), labels, *head], [0], placement="")
    check(plain, [learned(length, 11), labels], [0, 0], placement="")


@runs_kernels
@slow
def test_divergences(ops):
    labels, x, y = labels_of(7, 3), learned(7, 8), values(7, 8, seed=1)
    heads = learned(11, 8, seed=2), values(11, 8, seed=3)
    for rest in ([], [labels]):
        jsd = lambda x, y, *rest: ops.LigerJSDFunction.apply(  # noqa: E731
            F.log_softmax(x, -1), F.log_softmax(y, -1), *rest
        )
        check(jsd, [x, y, *rest], [0], placement="")
        arguments = [x, heads[0], y, heads[1], *rest]
        check(ops.LigerFusedLinearJSDFunction.apply, arguments, [0, None, 0], placement="")


@runs_kernels
@slow
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
def test_divergences_with_a_reduction(ops, reduction):
    from liger_kernel.ops.fused_linear_kl_div import LigerFusedLinearKLDivFunction

    labels, x, wanted = labels_of(7, 3), learned(7, 8), values(7, 8, seed=1).softmax(-1)

    def divergences(x, labels, head):
        found = [ops.LigerKLDivLossFunction.apply(x.log_softmax(-1), wanted, reduction)]
        for given in (None, labels):
            found.append(ops.LigerTVDLossFunction.apply(x.softmax(-1), wanted, given, reduction))
            if reduction != "none":
                found.append(LigerFusedLinearKLDivFunction.apply(x, head, wanted, given, reduction))
        return tuple(found)

    for dims in ([0], [0, 0]):
        check(divergences, [x, labels, learned(8, 8, seed=2)], dims, placement="")


@runs_kernels
def test_what_does_not_treat_each_token_alone_is_gathered(ops):
    with pytest.warns(GatherWarning, match="LigerSoftmaxFunction"):
        check(ops.LigerSoftmaxFunction.apply, [learned(2, 5)], [1])


@runs_kernels
@slow
def test_a_chunked_loss_with_the_name_of_a_kernel_is_gathered(ops):
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    student, teacher = (learned(7, 8), learned(11, 8, seed=1)), (values(7, 4), values(11, 4))
    with pytest.warns(GatherWarning, match="LigerFusedLinearJSDFunction"):
        loss = LigerFusedLinearJSDLoss(compiled=False)
        check(loss, [*student, *teacher, labels_of(7, 3)], [0], placement="")


@runs_kernels
def test_a_label_out_of_range_raises_on_every_rank(ops):
    def run(mesh):
        parallelize_module(nn.Identity(), mesh, ContextParallel())
        logits = distribute_tensor(values(4, 5), mesh, [placement_named("zigzag", 0, 4, 2)])
        with pytest.raises(IndexError, match="out of range"):
            ops.LigerCrossEntropyFunction.apply(logits, torch.tensor([0, 1, 2, 5]), None)

    on_threads(2, run, DEVICE)


@contextmanager
def restored(family):
    """Liger patches the family's module, its classes and torch's loss for good."""
    family = family.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    models = [kind for name, kind in vars(module).items() if name.endswith("ForCausalLM")]
    with (
        mock.patch.dict(vars(module)),
        mock.patch.object(models[0], "forward", models[0].forward),
        mock.patch.object(F, "cross_entropy", F.cross_entropy),
    ):
        yield


UNFUSED = {"cross_entropy": True, "fused_linear_cross_entropy": False}
FAMILIES = [
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "phi3",
    "olmo2",
    "olmo3",
    "granite",
    "glm4",
    "smollm3",
    "nemotron",
    "exaone4",
    "hunyuan_v1_dense",
    "mixtral",
    "qwen3_moe",
    "gpt_oss",
    "hunyuan_v1_moe",
    "deepseek_v2",
    "deepseek_v3",
    "qwen3_next",
    "falcon_h1",
]


@runs_kernels
@pytest.mark.parametrize(
    "family, options, checkpoints, style",
    [
        ("llama", {}, True, {}),
        pytest.param("llama", UNFUSED, False, {}, marks=slow),
        pytest.param(
            "llama", {}, True, {"tile_tokens": 3, "offload_checkpoints": True}, marks=slow
        ),
        *(pytest.param(family, {}, False, {}, marks=slow) for family in FAMILIES),
    ],
)
def test_a_patched_model_matches_the_plain_one(ops, family, options, checkpoints, style):
    from liger_kernel import transformers as liger

    from tests.helpers.families import batch_for, tiny

    reference = tiny(family).to(DEVICE)
    inputs = {
        name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x
        for name, x in batch_for(reference, "CausalLM", 7).items()
    }
    if family == "qwen3_next":  # Liger's forward for it never imports the balancing loss
        inputs["output_router_logits"] = False
    models = [copy.deepcopy(reference) for _ in range(2)]
    expected = reference(**inputs).loss
    expected.backward()
    largest = max(float(p.grad.abs().max()) for p in reference.parameters())

    def run(mesh):
        model, kinds = models[mesh.get_local_rank()], set()
        model.model.layers[0].register_forward_pre_hook(lambda _, x: kinds.add(type(x[0])))
        parallelize_module(model, mesh, ContextParallel(strict=True, **style))
        if checkpoints:
            model.gradient_checkpointing_enable()
        loss = model(**inputs).loss
        loss.backward()
        assert kinds and all(issubclass(kind, DTensor) for kind in kinds)
        assert_matches(loss, expected)
        assert_same_gradients(model, reference, 1e-5 * largest)

    with restored(family), small_heads():  # so that the unfused loss gets deferred logits
        for model in models:
            getattr(liger, f"apply_liger_kernel_to_{family}")(model=model, **options)
        assert "Liger" in repr(models[0])
        on_threads(2, run, DEVICE)


@runs_kernels
@slow
class TestTrainers(ProcessTest):
    world_size = 2

    def check(self, kind, **settings):
        import liger_kernel.transformers  # noqa: F401

        from tests.helpers.trainers import fsdp_on_cpus, job
        from tests.helpers.trl_trainers import assert_same, outcome, trainer_named

        settings |= {"max_steps": 2, "per_device_train_batch_size": 1}
        with job(1):
            expected = outcome(trainer_named(kind, **settings | {"fsdp": None}))
        with job(2), fsdp_on_cpus(), restored("llama"), interpreted("liger_kernel.ops"):
            trainer = trainer_named(kind, use_liger_kernel=True, **settings)
            assert_same(outcome(trainer, self.mesh), expected)
            assert "LigerRMSNorm" in repr(trainer.model)

    def test_the_trainer_of_transformers(self):
        self.check("Plain")

    def test_sft_with_fsdp(self):
        self.check("SFT", fsdp=True)

    def test_dpo_and_grpo(self):
        for kind in ("DPO", "GRPO"):
            self.check(kind, eval_strategy="no")
