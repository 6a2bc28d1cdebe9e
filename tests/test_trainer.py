"""Transformers' Trainer on several processes, against the stock Trainer on one."""

import contextlib
import itertools
import os
import random
import shutil
import tempfile
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from harness import ProcessTest, assert_matches, randint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader, IterableDataset

from dtensor_cp import ContextParallel, ZigZagShard, parallelize_trainer, share_batches
from dtensor_cp._tensor.sharded import Sharded

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

from families import VOCABULARY, tiny  # noqa: E402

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


@contextlib.contextmanager
def job(processes):
    """What torchrun tells a job of this many processes."""
    rank = dist.get_rank()
    told = {"WORLD_SIZE": processes, "RANK": rank, "LOCAL_RANK": rank if processes > 1 else -1}
    told |= {"LOCAL_WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in told.items()}):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(True)
            accelerate.state.GradientState._reset_state()


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


def accuracy(prediction):
    hits = prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]
    return {"hits": int(hits.sum()), "rows": len(hits)}


class TrainerChecks:
    """For a `ProcessTest` whose context groups have two ranks."""

    @contextlib.contextmanager
    def folder(self):
        path = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(path)
        yield path[0]
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(path[0])

    def groups(self, data, names=("dp", "cp")):
        shape = [data if name == "dp" else self.world_size // data for name in names]
        return init_device_mesh("cpu", tuple(shape), mesh_dim_names=names)["cp"]

    def trainer(self, model, batch_size=2, parts=None, **settings):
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
        trainer = transformers.Trainer(model, args, **parts or {"train_dataset": rows(36)})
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
        mesh, size, seen = self.groups(groups), 4 // groups, set()
        with job(self.world_size), self.folder() as folder:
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
            model = parallelize_module(llama(), mesh := self.groups(1), style)
            trainer = self.trainer(model, 2, collator(dist.get_rank()), **settings)
            parallelize_trainer(trainer, mesh).train()
            assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
            self.assert_same_run(trainer, reference)

    def test_evaluation_counts_each_row_once(self):
        mesh, items = self.groups(2, ("cp", "dp")), rows(7, equal_labels=True)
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
            parallelize_trainer(trainer, self.groups(2, ("cp", "dp"))).train()
            assert isinstance(trainer.model(rows(1)[0]["input_ids"][None]).logits, Sharded)
            self.assert_same_run(trainer, reference)

    def test_bad_set_ups_are_refused(self):
        mesh = self.groups(2)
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
