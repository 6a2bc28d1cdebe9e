"""Each of TRL's trainers gives one process's results, gathers nothing, and divides the work."""

import operator
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ShardedKVCache
from dtensor_cp._style.boundary import Boundary
from tests.helpers.harness import ProcessTest

pytest.importorskip("trl")

import datasets
from peft import LoraConfig

from tests.helpers.families import tiny
from tests.helpers.stacks.life_cycle import common_folder
from tests.helpers.trainers import fsdp_on_cpus, job
from tests.helpers.trl_trainers import (
    LinearWork,
    assert_same,
    llama,
    lora,
    outcome,
    pairs,
    prompts,
    strictly,
    tokenizer,
    trainer_named,
)

slow = pytest.mark.slow
LENGTH = 160
ONE_STEP = {"max_steps": 1, "eval_strategy": "no"}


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
    def outcomes(self, name, model=llama, parts=dict, is_styled_first=False, **settings):
        """That of the context group, and that of one process."""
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
            return run(self.mesh), expected

    def check(self, name, *args, counts_rollouts=True, **settings):
        actual, expected = self.outcomes(name, *args, **settings)
        assert_same(actual, expected)

        def share(count):
            steps = zip(actual.work, expected.work, strict=True)
            return self.world_size * max(count(*own) / count(*whole) for own, whole in steps)

        in_all, in_training = share(lambda step, _: step), share(operator.sub)
        print(f"{name}: {in_all:.3f}/W of the work, and {in_training:.3f}/W without rollouts")
        assert 0 < in_training <= 1.1 and (in_all <= 1.1 or not counts_rollouts)


class TestTwoRanks(Checks, ProcessTest):
    world_size = 2

    def test_packed_sft_on_the_assistants_tokens(self):
        with labelled_tokens_only():
            self.check("SFT", packing=True, assistant_only_loss=True, max_length=4 * LENGTH)

    def test_dpo_with_fsdp(self):
        with labelled_tokens_only():
            self.check("DPO", fsdp=True, **ONE_STEP)

    def test_distillation(self):
        with labelled_tokens_only():
            self.check("Distillation", **ONE_STEP)

    def test_grpo_with_a_reward_model_and_the_sharded_cache(self):
        stock = ShardedKVCache.__init__
        with mock.patch.object(
            ShardedKVCache, "__init__", autospec=True, side_effect=stock
        ) as made:
            self.check("GRPO", parts=judged, gradient_accumulation_steps=1, **ONE_STEP)
        assert made.called

    def test_reference_log_probs_are_precomputed_by_groups(self):
        self.check_precomputation("DPO", **ONE_STEP)

    def check_precomputation(self, name, model=llama, **settings):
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

    @slow
    def test_offloading_by_trl_and_by_transformers(self):
        from trl.models.activation_offloading import get_act_offloading_ctx_manager

        def on_cpus(model):
            with mock.patch("torch.accelerator.current_accelerator", lambda: torch.device("cpu")):
                return get_act_offloading_ctx_manager(
                    model, use_pin_memory=False, use_streams=False
                )

        with mock.patch("trl.trainer.sft_trainer.get_act_offloading_ctx_manager", on_cpus):
            for checkpoints in (True, False):
                self.check("SFT", activation_offloading=True, activation_checkpointing=checkpoints)
        # With no GPU to pin memory for, it copies to an ordinary buffer.
        unpinned = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="cuda")
        with mock.patch("transformers.modeling_utils.save_on_cpu", lambda **_: unpinned):
            self.check(
                "SFT", activation_checkpointing_kwargs={"offload": True, "use_reentrant": False}
            )

    @slow
    def test_a_reference_that_follows_the_model(self):
        self.check("DPO", sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.5)

    @slow
    def test_two_teachers(self):
        def parts():
            data = prompts(16, LENGTH).add_column("teacher_id", ["a", "b", "b", "a"] * 4)
            teachers = {"a": llama(initializer_range=0.1), "b": llama(initializer_range=0.3)}
            return {"train_dataset": data, "eval_dataset": data, "teacher_model": teachers}

        with labelled_tokens_only():
            self.check("Distillation", parts=parts, eval_strategy="no")

    @slow
    def test_mixed_precision(self):
        for name in ("SFT", "DPO", "Reward"):
            with labelled_tokens_only():
                actual, expected = self.outcomes(name, bf16=True, fsdp=True, max_steps=1)
            assert (actual.update - expected.update).norm() < 0.1 * expected.update.norm()

    @slow
    def test_the_options_that_save_memory(self):
        def tiled(model, mesh):
            style = ContextParallel(strict=True, tile_tokens=64, offload_checkpoints=True)
            return model if Boundary.within(model) else parallelize_module(model, mesh, style)

        with mock.patch("tests.helpers.trl_trainers.strictly", tiled), labelled_tokens_only():
            for name in ("DPO", "Distillation"):
                assert_same(*self.outcomes(name, fsdp=True))

    @slow
    def test_a_batch_without_a_label(self):
        def parts():
            rows = [{"input_ids": list(range(3, 40)), "labels": [-100] * 37}] * 2
            rows += [{"input_ids": list(range(5, 45)), "labels": [-100] * 39 + [7]}] * 2
            data = datasets.Dataset.from_list(rows)
            return {"train_dataset": data, "eval_dataset": data}

        settings = {"per_device_train_batch_size": 1, "max_steps": 4}
        settings["dataset_kwargs"] = {"skip_prepare_dataset": True}
        with labelled_tokens_only():
            assert_same(*self.outcomes("SFT", parts=parts, **settings))

    @slow
    def test_long_completions(self):
        """Every rank decodes every new token, so the share of the work is that of the rest."""
        settings = {"length": 8, "max_completion_length": 48, **ONE_STEP}
        settings["generation_kwargs"] = {"min_new_tokens": 48}
        for name in ("GRPO", "RLOO", "Distillation"):
            with labelled_tokens_only():
                self.check(name, counts_rollouts=False, **settings)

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
            llama().save_pretrained(folder)  # only rank 0 writes
            torch.distributed.barrier()
            for fsdp in (None, True):
                self.check(
                    "GRPO", lambda: type(llama()).from_pretrained(folder), beta=0.1, fsdp=fsdp
                )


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
