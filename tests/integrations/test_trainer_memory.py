"""Deferred logits and both options for memory, in the trainers, against one process."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel
from dtensor_cp.testing import on_processes

pytest.importorskip("trl")

import peft

from tests.helpers import towers
from tests.helpers.families import batch_for, tiny
from tests.helpers.harness import ProcessTest
from tests.helpers.small_heads import is_deferred, small_heads
from tests.helpers.trainers import context_mesh, fsdp_on_cpus, job
from tests.helpers.trl_trainers import assert_same, llama, lora, outcome, trainer_named

pytestmark = pytest.mark.slow
BOTH = ContextParallel(strict=True, tile_tokens=3, offload_checkpoints=True)


def head_lora(dropout=0.0):
    targets = ["lm_head", "up_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout
    )
    return peft.get_peft_model(llama(), config)


def metrics(given):
    values = given.predictions[0] if isinstance(given.predictions, tuple) else given.predictions
    values = torch.as_tensor(values).double()
    ramp = torch.arange(values.numel()).view_as(values).cos()
    return {
        "mix": float((values * ramp).mean()),
        "labels": float(np.sum(np.array(given.label_ids))),
    }


def by_batch(given, compute_result):
    return metrics(given)


def argmax(logits, labels):
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


def with_images(**settings):
    model = towers.multimodal("qwen2_5_vl")
    batch = towers.packed_batch(model)
    parts = {"data_collator": lambda rows: dict(batch), "compute_metrics": metrics}
    return named("SFT", model=lambda: model, parts=parts, **settings)


def named(name, **settings):
    defaults = {"max_steps": 2, "eval_steps": 2, "gradient_accumulation_steps": 2}
    return trainer_named(name, **defaults | {"gradient_checkpointing": True} | settings)


WHOLE = {"compute_metrics": metrics}
REDUCED = WHOLE | {"preprocess_logits_for_metrics": argmax}
HYBRID = partial(tiny, "qwen3_5_text", layer_types=["linear_attention", "full_attention"])
CASES = {
    "Trainer": partial(named, "Plain", parts=WHOLE, label_smoothing_factor=0.1),
    "Trainer by batch": partial(
        named, "Plain", parts={"compute_metrics": by_batch}, batch_eval_metrics=True
    ),
    "Trainer with LoRA on the head": partial(named, "Plain", model=head_lora, parts=REDUCED),
    "SFT": partial(named, "SFT", parts=WHOLE),
    "SFT hybrid": partial(named, "SFT", model=HYBRID, parts=REDUCED),
    "SFT experts": partial(
        named, "SFT", model=partial(tiny, "qwen3_moe", output_router_logits=True)
    ),
    "SFT images": with_images,
    "SFT reentrant": partial(named, "SFT", gradient_checkpointing_kwargs={"use_reentrant": True}),
    "DPO": partial(named, "DPO", model=lora),
    "KTO": partial(named, "KTO"),
    "Reward": partial(named, "Reward", parts=WHOLE),
    "GRPO": partial(named, "GRPO", model=lora, beta=0.1),
    "Distillation": partial(named, "Distillation"),
}


def run(make, processes, mesh=None):
    """What training gives, and then the predictions."""
    with fsdp_on_cpus(), job(processes), small_heads():
        trainer = make()
        if mesh is not None:
            parallelize_module(trainer.model, mesh, BOTH)
        trained = outcome(trainer, mesh)
        predicted = trainer.compute_metrics and trainer.predict(trainer.eval_dataset).predictions
    return trained, predicted


def assert_same_run(actual, expected):
    assert_same(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=1e-4)


class TestOneGroup(ProcessTest):
    world_size = 2

    def test_each_trainer(self):
        for make in CASES.values():
            assert_same_run(run(make, 2, self.mesh), run(make, 1))

    def test_bf16_autocast_adds_no_more_than_its_own_error(self):
        for make in (CASES["SFT"], CASES["Trainer with LoRA on the head"]):
            halved = partial(make, bf16=True)
            exact, one, ours = (
                run(*given)[0].update for given in ((make, 1), (halved, 1), (halved, 2, self.mesh))
            )
            assert (ours - exact).norm() < 1.5 * (one - exact).norm()

    def test_dropout_in_tiles_and_on_the_head_has_the_gradient_of_the_loss_that_was_drawn(self):
        model = head_lora(dropout=0.3).double()
        model.gradient_checkpointing_enable()
        parallelize_module(model, self.mesh, BOTH)
        inputs = batch_for(model, "CausalLM")
        trained = [p for p in model.parameters() if p.requires_grad]

        def loss(step, seed=0):
            with torch.no_grad():
                for p, direction in zip(trained, directions, strict=True):
                    p.add_(direction, alpha=step)
            torch.manual_seed(seed)
            out = model(**inputs)
            assert is_deferred(out.logits)
            return out.loss

        directions = [torch.zeros_like(p) for p in trained]
        with small_heads():
            first = loss(0)
            first.backward()
            assert abs(float(loss(0, seed=1)) - float(first)) > 1e-3
            directions = [p.grad.clone() for p in trained]
            slope = (float(loss(1e-3)) - float(loss(-2e-3))) / 2e-3
        assert slope == pytest.approx(sum(float(d.square().sum()) for d in directions), rel=2e-3)


def test_two_groups_evaluate_rows_of_unlike_lengths():
    cases = [
        partial(named, "Plain", parts=REDUCED, fsdp=True, eval_accumulation_steps=1),
        partial(named, "SFT", parts=REDUCED),
        partial(named, "SFT", parts=WHOLE, include_for_metrics=["inputs", "loss"]),
    ]

    def each(mesh):
        group = context_mesh(2) if mesh.size() == 4 else None
        return [run(make, mesh.size(), group) for make in cases]

    for actual, expected in zip(on_processes(4, each)[-1], on_processes(2, each)[0], strict=True):
        assert_same_run(actual, expected)
