"""TRL's trainers on context groups, against the same trainers without them."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dtensor_cp import parallelize_trainer
from dtensor_cp.testing import on_processes
from tests.helpers.harness import ProcessTest, assert_matches

pytest.importorskip("trl")

from trl import GRPOTrainer, RLOOTrainer

from tests.helpers.families import VOCABULARY
from tests.helpers.stacks.life_cycle import common_folder
from tests.helpers.trainers import context_mesh, fsdp_on_cpus, job
from tests.helpers.trl_trainers import (
    assert_same,
    lora,
    on_policy,
    outcome,
    prompts,
    tokenizer,
    trainer_named,
    with_a_seed_for_each_row,
)


class TestOneGroup(ProcessTest):
    world_size = 2

    def check(self, make):
        with job(1):
            expected = outcome(make())
        with job(2):
            assert_same(outcome(make(), self.mesh), expected)

    def test_grpo(self):
        self.check(lambda: on_policy(GRPOTrainer, 2))

    def test_rloo(self):
        self.check(lambda: on_policy(RLOOTrainer, 2))

    def test_one_row_a_device(self):
        for kind in (GRPOTrainer, RLOOTrainer):
            self.check(lambda kind=kind: on_policy(kind, 1))

    def test_lora_with_a_reference_reused_rollouts_and_evaluation(self):
        settings = {"beta": 0.1, "num_iterations": 2, "eval_strategy": "steps", "eval_steps": 2}
        settings |= {"per_device_eval_batch_size": 2, "parts": {"eval_dataset": prompts(3)}}
        for kind in (GRPOTrainer, RLOOTrainer):
            self.check(lambda kind=kind: on_policy(kind, 2, lora, **settings))

    def test_rewards_and_rollouts_that_differ_between_ranks_are_the_first_ranks(self):
        def make():
            own = random.Random(dist.get_rank() if is_parallel else 0)

            def rollout(prompts, trainer):
                ids = [
                    [own.randrange(3, VOCABULARY) for _ in range(own.randint(1, 5))]
                    for _ in prompts
                ]
                return {
                    "prompt_ids": tokenizer()(prompts).input_ids,
                    "completion_ids": ids,
                    "logprobs": None,
                }

            def judge(completions, **_):
                return [own.random() for _ in completions]

            return on_policy(GRPOTrainer, 2, parts={"reward_funcs": judge, "rollout_func": rollout})

        with job(1):
            is_parallel = False
            expected = outcome(make())
        with job(2):
            is_parallel = True
            assert_same(outcome(make(), self.mesh), expected)

    def test_grpo_resumes_under_fsdp(self):
        settings = {"optim": "adamw_torch", "adam_epsilon": 0.1}  # FSDP needs a state to load
        with job(1):
            expected = outcome(on_policy(GRPOTrainer, 2, **settings))
        with fsdp_on_cpus(), common_folder() as folder:
            settings |= {"folder": folder, "save_strategy": "steps", "save_steps": 2, "fsdp": True}
            for checkpoint in (None, f"{folder}/checkpoint-2"):
                with job(2):
                    trainer = on_policy(GRPOTrainer, 2, fsdp_config={"version": 2}, **settings)
                    rollouts, _, update, _ = outcome(trainer, self.mesh, checkpoint)
                assert rollouts[-1][:2] == expected[0][-1][:2]
                assert_matches(update, expected[2], 1e-4 * float(expected[2].abs().max()))

    def test_a_generation_batch_of_the_users_must_be_settled(self):
        for given, cure, value in [
            ({"steps_per_generation": 4}, "generation_batch_size", 8),
            ({"generation_batch_size": 4}, "steps_per_generation", 2),
        ]:
            with job(1):
                expected = outcome(on_policy(GRPOTrainer, 2, **given))
            with job(2):
                trainer = on_policy(GRPOTrainer, 2, **given)
                with pytest.raises(ValueError, match=f"trainer.args.{cure} = {value} to keep"):
                    parallelize_trainer(trainer, self.mesh)
                setattr(trainer.args, cure, value)
                assert_same(outcome(trainer, self.mesh), expected)

    def test_what_cannot_be_exact_is_refused_by_name(self):
        with job(2):
            trainer = on_policy(GRPOTrainer, 1, gradient_accumulation_steps=1)
            with pytest.raises(ValueError, match=r"generation batch has 1 row.*raise gradient_acc"):
                parallelize_trainer(trainer, self.mesh)
            settings = {"eval_strategy": "steps", "per_device_eval_batch_size": 1}
            trainer = on_policy(RLOOTrainer, 2, parts={"eval_dataset": prompts(2)}, **settings)
            with pytest.raises(ValueError, match="evaluation batch has 1 row"):
                parallelize_trainer(trainer, self.mesh)

            trainer = on_policy(GRPOTrainer, 2)
            for field, name in [
                ("use_vllm", "use_vllm"),
                ("use_transformers_continuous_batching", "continuous batching"),
                ("tools", "tools"),
                ("environment_factories", "an environment_factory"),
            ]:
                refused = pytest.raises(NotImplementedError, match=f"not work with {name}")
                with mock.patch.object(trainer, field, True), refused:
                    parallelize_trainer(trainer, self.mesh)
            from trl.experimental.gold import GOLDTrainer

            trainer.__class__ = type("Mine", (GOLDTrainer,), {})
            with pytest.raises(NotImplementedError, match="TRL's GOLDTrainer"):
                parallelize_trainer(trainer, self.mesh)


class TestTwoGroups(ProcessTest):
    world_size = 4

    def check(self, kind, rows, names=("dp", "cp"), **settings):
        with job(1):
            expected = outcome(with_a_seed_for_each_row(on_policy(kind, 2 * rows, **settings)))
        with job(4):
            trainer = with_a_seed_for_each_row(on_policy(kind, rows, **settings))
            assert_same(outcome(trainer, context_mesh(2, names)), expected, logs=False)

    def test_grpo_with_a_prompts_generations_in_both_groups(self):
        self.check(GRPOTrainer, 2, num_generations=8, max_steps=2)

    def test_rloo_on_groups_that_are_not_neighbours(self):
        self.check(RLOOTrainer, 2, ("cp", "dp"), max_steps=2)

    def test_one_row_a_device(self):
        for kind in (GRPOTrainer, RLOOTrainer):
            self.check(kind, 1, gradient_accumulation_steps=1)


def variant(name, folder):
    """The trainers that sample do so with their own seeds."""
    if name == "GRPO stream":
        parts = {
            "train_dataset": prompts().to_iterable_dataset(),
            "eval_dataset": prompts(3).to_iterable_dataset(),
        }
        return trainer_named("GRPO", folder, parts=parts, num_generations=4)
    if name == "GRPO fsdp":
        return on_policy(GRPOTrainer, 2, fsdp=True, fsdp_config={"version": 2})
    if name == "GRPO entropy":
        return on_policy(GRPOTrainer, 2, top_entropy_quantile=0.5, scale_rewards="batch")
    if name in ("GRPO", "RLOO", "GMPO"):
        return trainer_named(name, folder, lora, beta=0.1)
    return trainer_named(name, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "GRPO",
        "GRPO stream",
        "GRPO fsdp",
        "GRPO entropy",
        "RLOO",
        "GMPO",
        "SFT",
        "DPO",
        "KTO",
        "Reward",
        "Distillation",
        "CPO",
        "ORPO",
        "GKD",
    ],
)
def test_two_groups_train_as_two_processes(name):
    def run(mesh):
        torch.set_num_threads(1)
        with fsdp_on_cpus(), job(mesh.size()), common_folder() as folder:
            return outcome(variant(name, folder), context_mesh(2) if mesh.size() == 4 else None)

    expected = on_processes(2, run)[0]
    for actual in on_processes(4, run):
        assert_same(actual, expected)
