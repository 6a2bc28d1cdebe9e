"""Transformers' Trainer on several processes, against the stock Trainer on one."""

import copy
import itertools
import math
import os
import random
import tempfile

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from dtensor_cp import ContextParallel, ZigZagShard, parallelize_trainer, share_batches
from dtensor_cp._tensor.sharded import Sharded
from tests.helpers.harness import ProcessTest, assert_matches, randint

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

from tests.helpers.families import VOCABULARY, tiny  # noqa: E402
from tests.helpers.stacks.life_cycle import common_folder  # noqa: E402
from tests.helpers.trainers import context_mesh, fsdp_on_cpus, job, logged  # noqa: E402

LENGTH = 21


def rows(count, seed=0, equal_labels=False):
    """Each row packs two documents, and has a prompt of its own length that is not learnt."""
    made = []
    for i, ids in enumerate(randint(VOCABULARY, count, LENGTH, seed=seed)):
        first = 3 + i % 11
        positions = torch.cat([torch.arange(first), torch.arange(LENGTH - first)])
        labels = ids if equal_labels else ids.where(positions > i % 5, -100)
        made.append({"input_ids": ids, "position_ids": positions, "labels": labels})
    return made


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def llama():
    return tiny("llama", initializer_range=0.2, use_cache=False)


def lora(base=None):
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base or llama(), config)


def accuracy(prediction):
    hits = prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]
    return {"hits": int(hits.sum()), "rows": len(hits)}


class TrainerChecks:
    """For a `ProcessTest` whose context groups have two ranks."""

    def trainer(self, model, batch_size=2, parts=None, kind=transformers.Trainer, **settings):
        defaults = {
            "output_dir": tempfile.gettempdir(),
            "save_strategy": "no",
            "per_device_train_batch_size": batch_size,
            "per_device_eval_batch_size": batch_size,
            "learning_rate": 1e-2,
            "logging_steps": 1,
            "include_num_input_tokens_seen": "all",
            "remove_unused_columns": False,
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": "none",
        }
        args = transformers.TrainingArguments(**defaults | settings)
        trainer = kind(model, args, **parts or {"train_dataset": rows(36)})
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def assert_same_run(self, trainer, reference):
        for name in ("loss", "grad_norm", "epoch", "num_input_tokens_seen", "total_flos"):
            actual, expected = logged(trainer, name), logged(reference, name)
            assert len(expected)
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, msg=name)
        for p, expected in zip(
            trainer.model.parameters(), reference.model.parameters(), strict=True
        ):
            assert_matches(p, expected, 1e-4)

    def test_twenty_steps_with_lora_follow_one_process_and_resume(self):
        # An epoch has nine batches, so its last step accumulates only one.
        settings = {"num_train_epochs": 4, "gradient_accumulation_steps": 2}
        settings["gradient_checkpointing"] = True
        with job(1):
            reference = self.trainer(lora(), 4, **settings)
            reference.train()
        assert len(logged(reference, "loss")) == 20
        assert logged(reference, "loss")[-4:].mean() < logged(reference, "loss")[:4].mean() - 0.1

        groups = self.world_size // 2
        mesh, size, seen = context_mesh(groups), 4 // groups, set()
        with job(self.world_size), common_folder() as folder:
            settings |= {"output_dir": folder, "save_strategy": "steps", "save_steps": 17}
            trainer = parallelize_trainer(self.trainer(lora(), size, **settings), mesh)
            head = trainer.model.get_output_embeddings()
            head.register_forward_hook(lambda _, args, out: seen.add((type(out), len(out))))
            trainer.train()
            assert all(issubclass(kind, Sharded) and n == size for kind, n in seen) and seen
            assert trainer.get_total_train_batch_size(trainer.args) == 8
            self.assert_same_run(trainer, reference)

            dist.barrier()
            resumed = parallelize_trainer(self.trainer(lora(), size, **settings), mesh)
            resumed.train(os.path.join(folder, "checkpoint-17"))
            self.assert_same_run(resumed, reference)
            dist.barrier()
            saved = os.path.join(folder, "checkpoint-20")
            loaded = peft.PeftModel.from_pretrained(llama(), saved)
            for p, expected in zip(loaded.parameters(), resumed.model.parameters(), strict=True):
                assert torch.equal(p, expected)

    def check_fsdp_checkpoints(self, make, state_dict_type):
        class Keeper(transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, model, metrics, **_):
                weights[metrics["eval_loss"]] = copy.deepcopy(model.state_dict())

        settings = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "adam_epsilon": 1e-4}
        parts, weights = {"train_dataset": rows(8), "eval_dataset": rows(4, equal_labels=True)}, {}
        with job(1):
            reference = self.trainer(make(), 4, {**parts, "callbacks": [Keeper]}, **settings)
            reference.train()
        # The highest loss counts as the best, so that it is not the last.
        assert max(weights) == next(iter(weights))
        reference.model.load_state_dict(weights[max(weights)])
        settings |= {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
        settings |= {"metric_for_best_model": "loss", "greater_is_better": True}

        groups = self.world_size // 2
        mesh, config = context_mesh(groups), {"version": 2, "state_dict_type": state_dict_type}
        with fsdp_on_cpus(), common_folder() as folder:
            settings |= {"output_dir": folder, "fsdp": True}
            for checkpoint in (None, os.path.join(folder, "checkpoint-2")):
                with job(self.world_size):
                    trainer = self.trainer(
                        make(), 4 // groups, parts, fsdp_config=dict(config), **settings
                    )
                    parallelize_trainer(trainer, mesh).train(checkpoint)
                    assert isinstance(trainer.model, FSDPModule)
                    assert (
                        trainer.accelerator.state.fsdp_plugin.state_dict_type.name
                        == state_dict_type
                    )
                    self.assert_same_run(trainer, reference)

    def test_fsdp_resumes_and_loads_the_best_model(self):
        self.check_fsdp_checkpoints(llama, "FULL_STATE_DICT")

    def test_fsdp_with_lora_resumes_and_loads_the_best_model(self):
        self.check_fsdp_checkpoints(lora, "FULL_STATE_DICT")

    def test_fsdp_with_sharded_checkpoints(self):
        self.check_fsdp_checkpoints(llama, "SHARDED_STATE_DICT")

    def test_logits_stay_sharded_until_they_are_preprocessed(self):
        seen = []

        def preprocess(logits, labels):
            seen.append((isinstance(logits, Sharded), logits.shape[:2] == labels.shape))
            return logits.argmax(-1), logits.logsumexp(-1)

        def predicted(mesh=None, **settings):
            # Each row has another length, so groups pad their logits to that of the others.
            items = [
                {k: x[: LENGTH - 3 * i] for k, x in row.items()} for i, row in enumerate(rows(4))
            ]
            parts = {"preprocess_logits_for_metrics": preprocess, "eval_dataset": items}
            trainer = self.trainer(llama(), 1, parts, **settings)
            if mesh is not None:
                parallelize_module(trainer.model, mesh, ContextParallel(strict=True))
                parallelize_trainer(trainer, mesh)
            found = trainer.predict(items)
            is_real = [torch.arange(LENGTH) < len(item["labels"]) for item in items]
            return [torch.tensor(x)[torch.stack(is_real)] for x in found.predictions]

        with job(1):
            expected = predicted()
        seen.clear()
        with job(self.world_size):
            actual = predicted(context_mesh(self.world_size // 2))
        assert set(seen) == {(True, True)}
        torch.testing.assert_close(actual, expected)

    def test_evaluation_reports_the_steps_that_it_took(self):
        class Watcher(transformers.TrainerCallback):
            def on_predict(self, args, state, control, metrics, **_):
                reports.append(("test", dict(metrics)))

        groups, reports = self.world_size // 2, []
        parts = {"eval_dataset": {"a": rows(7)}, "callbacks": [Watcher]}
        with job(self.world_size):
            trainer = parallelize_trainer(self.trainer(llama(), 1, parts), context_mesh(groups))
            reports += [("eval_a", trainer.evaluate()), ("eval_a", trainer.state.log_history[-1])]
            reports.append(("test", trainer.predict(rows(7)).metrics))
        steps = [m[f"{name}_steps_per_second"] * m[f"{name}_runtime"] for name, m in reports]
        assert [round(count) for count in steps] == [math.ceil(7 / groups)] * 4

    def test_a_split_between_processes_is_one_between_groups(self):
        groups = self.world_size // 2
        with job(self.world_size):
            trainer = parallelize_trainer(self.trainer(llama()), context_mesh(groups))
            with trainer.accelerator.split_between_processes(list("abcd")) as part:
                assert len(part) == 4 // groups
                assert accelerate.utils.gather_object(part) == list("abcd")

    def test_a_subclass_that_deals_and_gathers_rows_counts_groups(self):
        class Subclass(transformers.Trainer):
            def get_train_dataloader(self):
                size, index = self.args.world_size, self.args.process_index
                sampler = DistributedSampler(self.train_dataset, size, index, shuffle=False)
                return DataLoader(self.train_dataset, 4 // size, sampler=sampler)

            def compute_loss(self, model, inputs, **options):
                firsts, index = inputs["input_ids"][:, 0], self.accelerator.process_index
                everyones = accelerate.utils.gather(firsts)
                assert everyones.tolist() == accelerate.utils.gather_object(firsts.tolist())
                assert torch.equal(everyones.view(-1, len(firsts))[index], firsts)
                seen.append(sorted(everyones.tolist()))
                return super().compute_loss(model, inputs, **options)

        mesh, runs = context_mesh(self.world_size // 2), []
        for processes in (1, self.world_size):
            with job(processes):
                seen, trainer = [], self.trainer(llama(), kind=Subclass, max_steps=2, optim="sgd")
                (trainer if processes == 1 else parallelize_trainer(trainer, mesh)).train()
                runs.append((seen, logged(trainer, "loss")))
                # Elsewhere ranks are counted, as without us.
                assert len(accelerate.utils.gather(torch.ones(1))) == processes
        assert runs[1][0] == runs[0][0]
        assert_matches(runs[1][1], runs[0][1], 1e-4)

    def test_each_trial_of_a_search_counts_groups(self):
        def trial(trainer):
            trainer.hp_search_backend = transformers.trainer_utils.HPSearchBackend.WANDB
            trainer._hp_search_setup({"learning_rate": 0.05})  # as each search's `train` begins
            trainer.train()
            return trainer

        groups, parts = self.world_size // 2, {"train_dataset": rows(8), "model_init": llama}
        with job(1):
            reference = trial(self.trainer(None, 4, parts, max_steps=2, optim="sgd"))
        with job(self.world_size):
            trainer = self.trainer(None, 4 // groups, parts, max_steps=2, optim="sgd")
            self.assert_same_run(
                trial(parallelize_trainer(trainer, context_mesh(groups))), reference
            )

    def test_a_sampler_that_splits_a_group_is_refused(self):
        class Subclass(transformers.Trainer):
            def _get_train_sampler(self, dataset):
                return DistributedSampler(dataset)

        mesh = context_mesh(self.world_size // 2)
        with job(self.world_size), pytest.raises(ValueError, match="DistributedSampler splits"):
            parallelize_trainer(self.trainer(llama(), kind=Subclass), mesh).train()


class TestOneGroup(TrainerChecks, ProcessTest):
    world_size = 2

    def test_loading_leaves_the_ranks_generators_in_step(self):
        def run(seed, wrap):
            torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
            loader = wrap(DataLoader(range(5), 2, shuffle=True))
            draws = [
                (item if item is None else item.tolist(), float(torch.rand(())), random.random())
                for item in itertools.chain(loader, [None], loader)
            ]
            return draws, numpy.random.rand()

        assert run(self.rank, lambda loader: share_batches(loader, self.mesh)) == run(
            0, lambda x: x
        )


@pytest.mark.slow
class TestFourRanks(TrainerChecks, ProcessTest):
    world_size = 4

    def test_one_group_with_a_style_of_its_own_and_a_collator_that_draws(self):
        def collator(seed):
            generator = torch.Generator().manual_seed(seed)

            def collate(items):
                batch = transformers.default_data_collator(items)
                hidden = torch.rand(batch["labels"].shape, generator=generator) < 0.3
                return {**batch, "labels": batch["labels"].masked_fill(hidden, -100)}

            return {"train_dataset": rows(8), "eval_dataset": rows(3), "data_collator": collate}

        settings = {"max_steps": 3, "label_smoothing_factor": 0.1, "optim": "sgd"}
        with job(1):
            reference = self.trainer(llama(), 2, collator(0), **settings)
            reference.train()
            expected = reference.evaluate()
        with job(4):
            style = ContextParallel(placement=ZigZagShard(1))
            model = parallelize_module(llama(), mesh := context_mesh(1), style)
            trainer = self.trainer(model, 2, collator(dist.get_rank()), **settings)
            parallelize_trainer(trainer, mesh).train()
            assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
            self.assert_same_run(trainer, reference)

    def test_evaluation_counts_each_row_once(self):
        mesh, items = context_mesh(2, ("cp", "dp")), rows(7, equal_labels=True)
        for dataset in (items, Stream(items)):
            parts = {"eval_dataset": dataset, "compute_metrics": accuracy}
            with job(1):
                reference = self.trainer(lora(), 1, parts)
                expected, predicted = reference.evaluate(), reference.predict(dataset)
            with job(4):
                trainer = parallelize_trainer(self.trainer(lora(), 1, parts), mesh)
                metrics, prediction = trainer.evaluate(), trainer.predict(dataset)
            assert (metrics["eval_rows"], metrics["eval_hits"]) == (7, expected["eval_hits"])
            assert metrics["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
            assert_matches(
                torch.tensor(prediction.predictions), torch.tensor(predicted.predictions)
            )
            assert (prediction.label_ids == predicted.label_ids).all()

    def test_a_stream_and_model_init_on_groups_that_are_not_neighbours(self):
        parts = {"train_dataset": Stream(rows(12)), "model_init": llama}
        settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
        with job(1):
            reference = self.trainer(None, 4, parts, **settings)
            reference.train()
        with job(4):
            trainer = self.trainer(None, 2, parts, **settings)
            parallelize_trainer(trainer, context_mesh(2, ("cp", "dp"))).train()
            assert isinstance(trainer.model(rows(1)[0]["input_ids"][None]).logits, Sharded)
            self.assert_same_run(trainer, reference)

    def test_bad_set_ups_are_refused(self):
        mesh = context_mesh(2)
        with pytest.raises(TypeError, match="Expected a Transformers Trainer"):
            parallelize_trainer(lora(), mesh)
        with job(1), pytest.raises(ValueError, match="sees 1 of the job's 4 ranks"):
            parallelize_trainer(self.trainer(lora()), mesh)
        with job(4):
            with pytest.raises(ValueError, match="already"):
                parallelize_trainer(parallelize_trainer(self.trainer(lora()), mesh), mesh)
            with pytest.raises(NotImplementedError, match="dispatch_batches"):
                config = {"dispatch_batches": True}
                parallelize_trainer(self.trainer(lora(), accelerator_config=config), mesh)
            with pytest.raises(ValueError, match="Pass that mesh"):
                model = parallelize_module(lora(), self.mesh, ContextParallel())
                parallelize_trainer(self.trainer(model), mesh)
            with pytest.raises(ValueError, match="use_local_output"):
                model = parallelize_module(lora(), mesh, ContextParallel(use_local_output=True))
                parallelize_trainer(self.trainer(model), mesh)
