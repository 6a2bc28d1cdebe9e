"""Each of TRL's trainers gives one process's results, gathers nothing, and divides the work."""

import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from dtensor_cp import ShardedKVCache
from tests.helpers.harness import ProcessTest

pytest.importorskip("trl")

import datasets
from peft import LoraConfig

from tests.helpers.families import tiny
from tests.helpers.stacks.life_cycle import common_folder
from tests.helpers.trainers import fsdp_on_cpus, job
from tests.helpers.trl_trainers import (
    assert_same,
    llama,
    lora,
    outcome,
    pairs,
    strictly,
    tokenizer,
    trainer_named,
)

slow = pytest.mark.slow
LENGTH = 160


def labelled_tokens_only():
    """On a GPU, TRL hands its heads only the tokens that have a label."""
    stack = ExitStack()
    for module in ("utils", "distillation_trainer"):
        stack.enter_context(mock.patch(f"trl.trainer.{module}._use_triton", lambda device: True))
    return stack


def scorer():
    return llama("SequenceClassification", num_labels=1)


def judged():
    return {"reward_funcs": scorer(), "reward_processing_classes": tokenizer()}


class Checks:
    def check(self, name, model=llama, parts=dict, is_styled_first=False, **settings):
        settings = {"max_steps": 2, "eval_steps": 2, "length": LENGTH} | settings

        def run(mesh):
            def made():
                return strictly(model(), mesh) if is_styled_first and mesh else model()

            own = settings if mesh else settings | {"fsdp": None}
            make = made if is_styled_first else model
            return outcome(trainer_named(name, None, make, parts=parts(), **own), mesh, counts=True)

        with job(1):
            expected = run(None)
        with job(self.world_size), fsdp_on_cpus():
            actual = run(self.mesh)
        assert_same(actual, expected)
        shares = [own / whole for own, whole in zip(actual.work, expected.work, strict=True)]
        print(f"{name}: {max(shares) * self.world_size:.3f} / W of the work, with {settings}")
        assert 0 < max(shares) <= 1.1 / self.world_size


class TestTwoRanks(Checks, ProcessTest):
    world_size = 2

    def test_packed_sft_on_the_assistants_tokens(self):
        with labelled_tokens_only():
            self.check("SFT", packing=True, assistant_only_loss=True, max_length=4 * LENGTH)

    def test_dpo_with_fsdp(self):
        with labelled_tokens_only():
            self.check("DPO", fsdp=True)

    def test_distillation(self):
        with labelled_tokens_only():
            self.check("Distillation")

    def test_grpo_with_a_reward_model_and_the_sharded_cache(self):
        stock = ShardedKVCache.__init__
        with mock.patch.object(
            ShardedKVCache, "__init__", autospec=True, side_effect=stock
        ) as made:
            self.check("GRPO", parts=judged, max_steps=1)
        assert made.called

    def test_reference_log_probs_are_precomputed_by_groups(self):
        self.check_precomputation("DPO")

    def check_precomputation(self, name, model=llama, **settings):
        from tests.helpers.trl_trainers import LinearWork

        work = []
        with common_folder() as folder:

            def run(mesh):
                # TRL's ranks share the results through a file beside the data.
                path = f"{folder}/{self.rank if mesh is None else 'all'}"
                if mesh is None or self.rank == 0:
                    pairs(LENGTH).select(range(5)).save_to_disk(path)
                torch.distributed.barrier()
                data = datasets.load_from_disk(path)
                parts = {"train_dataset": data, "eval_dataset": data.select(range(3))}
                styled = (lambda: strictly(model(), mesh)) if mesh else model
                own = settings if mesh else settings | {"fsdp": None}
                with LinearWork() as products:
                    trainer = trainer_named(
                        name, None, styled, parts=parts, precompute_ref_log_probs=True, **own
                    )
                work.append(products.count)
                return outcome(trainer, mesh)

            with job(1):
                expected = run(None)
            with job(2), fsdp_on_cpus():
                assert_same(run(self.mesh), expected)
        assert 0 < work[1] <= 1.1 / 2 * work[0]

    @slow
    def test_precomputation_with_kto_lora_and_fsdp(self):
        self.check_precomputation("KTO")
        self.check_precomputation("DPO", lora)
        self.check_precomputation("DPO", fsdp=True)

    @slow
    def test_sft_with_other_losses_and_metrics_of_the_logits(self):
        def accuracy(prediction):
            return {"accuracy": (prediction.predictions == prediction.label_ids).mean()}

        parts = {
            "compute_metrics": accuracy,
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        }
        warnings.simplefilter("ignore", FutureWarning)
        self.check("SFT", parts=lambda: parts, loss_type="dft")
        self.check("SFT", label_smoothing_factor=0.1, loss_type="nll")
        self.check("SFT", gradient_checkpointing=False, activation_offloading=True)

    @slow
    def test_sft_of_experts_and_of_a_capped_tied_head(self):
        self.check(
            "SFT", lambda: tiny("gemma2", initializer_range=0.2), padding_free=True, max_length=None
        )
        self.check("SFT", lambda: tiny("mixtral", initializer_range=0.2))

    @slow
    def test_a_style_under_the_adapters_that_the_trainer_adds(self):
        def parts():
            return {
                "peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
            }

        for name in ("SFT", "Distillation"):
            self.check(name, parts=parts, is_styled_first=True)

    @slow
    def test_dpo_with_losses_that_read_single_tokens(self):
        self.check("DPO", loss_type=["sigmoid", "sft"], ld_alpha=0.5, use_weighting=True)

    @slow
    def test_grpo_with_a_reference_of_its_own(self):
        with common_folder() as folder:
            path = f"{folder}/{self.rank}"
            llama().save_pretrained(path)
            for fsdp in (None, True):
                self.check("GRPO", lambda: type(llama()).from_pretrained(path), beta=0.1, fsdp=fsdp)


@slow
class TestThreeRanks(Checks, ProcessTest):
    world_size = 3

    def check_all_ways(self, name, adapted=lora, **settings):
        self.check(name, **settings)
        with labelled_tokens_only():
            self.check(name, fsdp=True, **settings)
            self.check(name, adapted, fsdp=True, **settings)

    def test_sft(self):
        self.check_all_ways("SFT")

    def test_packed_sft(self):
        self.check_all_ways("SFT", packing=True, max_length=4 * LENGTH)

    def test_padding_free_sft_on_the_assistants_tokens(self):
        self.check_all_ways("SFT", padding_free=True, max_length=None, assistant_only_loss=True)

    def test_dpo(self):
        self.check_all_ways("DPO")

    def test_kto(self):
        self.check_all_ways("KTO")

    def test_reward_modelling(self):
        self.check_all_ways("Reward", lambda: lora(scorer(), task_type="SEQ_CLS"))

    def test_grpo(self):
        self.check_all_ways("GRPO", parts=judged)

    def test_rloo(self):
        self.check_all_ways("RLOO", parts=judged)

    def test_distillation(self):
        self.check_all_ways("Distillation")
