"""Towers and decoders under DDP, FSDP2, dropout and `torch.compile`, which need real processes."""

import copy
import tempfile

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp import ContextParallel, parallelize_trainer
from tests.helpers.harness import ProcessTest, assert_matches, assert_same_gradients

transformers = pytest.importorskip("transformers")

from transformers.modeling_layers import GradientCheckpointingLayer  # noqa: E402

from tests.helpers import families  # noqa: E402
from tests.helpers.towers import batches_for, multimodal  # noqa: E402
from tests.helpers.trainers import job, logged  # noqa: E402

pytestmark = pytest.mark.slow
TASKS = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq", "wav2vec2": "CTC"}


def case(family, **options):
    if family not in TASKS:
        model = multimodal(family)
        return model, batches_for(model)[-1]
    model = families.tiny(family, TASKS[family], **options)
    return model, families.batch_for(model, TASKS[family])


def blocks(model):
    return [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]


class TestTowers(ProcessTest):
    world_size = 2

    def check(self, family, prepare):
        reference, inputs = case(family)
        model = parallelize_module(
            copy.deepcopy(reference), self.mesh, ContextParallel(strict=True)
        )
        (expected := reference(**inputs)).loss.backward()
        wrapped = prepare(model) or model
        (out := wrapped(**inputs)).loss.backward()
        assert_matches(out.logits, expected.logits)
        largest = max(p.grad.abs().max() for p in reference.parameters() if p.grad is not None)
        assert_same_gradients(model, reference, 1e-5 * float(largest))

    def test_fsdp2_with_checkpoints(self):
        def prepare(model):
            model.gradient_checkpointing_enable({"use_reentrant": False})
            towers = [model.get_encoder("image")] if hasattr(model.config, "vision_config") else []
            for part in [*blocks(model), *towers, model]:
                fully_shard(part, mesh=self.mesh)

        for family in ("qwen3_vl", "gemma3", "t5", "whisper", "wav2vec2"):
            self.check(family, prepare)

    def test_ddp(self):
        for family in ("qwen2_5_vl", "gemma3", "t5"):
            self.check(family, lambda m: DistributedDataParallel(m, find_unused_parameters=True))

    def test_compiled_blocks(self):
        def prepare(model):
            for block in blocks(model):
                block.compile(backend="aot_eager")

        self.check("qwen3_vl", prepare)

    def test_a_compiled_model(self):
        self.check("t5", lambda model: model.compile(backend="aot_eager"))

    def test_trainers_follow_one_process(self):
        def run(family, processes):
            model, batch = case(family)
            args = transformers.Seq2SeqTrainingArguments(
                tempfile.gettempdir(),
                **{"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "optim": "sgd"},
                **{"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"},
                **{"report_to": "none", "remove_unused_columns": False},
                predict_with_generate=family == "t5",
                per_device_train_batch_size=1,
                per_device_eval_batch_size=1,
            )
            trainer = transformers.Seq2SeqTrainer(model, args, lambda _: dict(batch), [0] * 2, [0])
            trainer.remove_callback(transformers.PrinterCallback)
            if processes > 1:
                parallelize_trainer(trainer, self.mesh)
            trainer.train()
            trainer.evaluate()
            return torch.cat([logged(trainer, name) for name in ("loss", "grad_norm", "eval_loss")])

        for family in ("qwen3_vl", "t5"):
            with job(1):
                expected = run(family, 1)
            with job(self.world_size):
                assert_matches(run(family, self.world_size), expected)

    def test_a_checkpoint_drops_what_the_forward_pass_did(self):
        """With SpecAugment and LayerDrop too, whose draws the ranks must share."""
        speech = {"apply_spec_augment": True, "mask_time_length": 2, "attention_dropout": 0.2}
        speech |= {"layerdrop": 0.3}
        for family, options in [("t5", {"dropout_rate": 0.2}), ("wav2vec2", speech)]:
            (plain, inputs), losses = case(family, **options), []
            checkpointed = copy.deepcopy(plain)
            checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
            for model in (plain, checkpointed):
                parallelize_module(model, self.mesh, ContextParallel(strict=True))
                transformers.set_seed(self.rank)
                losses.append(model(**inputs).loss)
                losses[-1].backward()
            assert_matches(*losses)
            assert_same_gradients(checkpointed, plain, 1e-5)
