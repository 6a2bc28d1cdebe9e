"""A training run on four ranks: initialisation, steps, and distributed checkpoints."""

import copy
import shutil
import tempfile
import unittest
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from tests.helpers.harness import assert_matches, assert_same_gradients, randint
from tests.helpers.models import LanguageModel, initialized
from tests.helpers.stacks import IDS, grid, own_rows, sharded, styled, tensor_parallel, train_step


def needs(package):
    return unittest.skipUnless(find_spec(package), f"needs {package}")


def llama():
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=24,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def packed(step, length=40):
    """Two rows of documents, with ever more labels hidden towards the start of each."""
    ids = (torch.arange(length) * 3 + randint(4, 2, length, seed=step)) % 50
    cuts = [(3 + step % 7, 11), (9, 2 + step % 5)]
    positions = torch.stack(
        [torch.cat([torch.arange(n) for n in (*cut, length - sum(cut))]) for cut in cuts]
    )
    hidden = (positions == 0) | (torch.arange(length) < torch.tensor([[5], [length // 2]]))
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(hidden, -100)}


def own_loss(model, batch, mesh=None):
    """This data rank's share of the mean over all labels, times the number of data ranks."""
    count = (batch["labels"][:, 1:] != -100).sum()
    if mesh is None:
        return model(**batch, num_items_in_batch=count).loss
    rows = {name: own_rows(value, mesh) for name, value in batch.items()}
    return model(**rows, num_items_in_batch=count).loss * mesh["dp"].size()


@contextmanager
def common_folder():
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    yield folder[0]
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


class LifeCycleCases:
    @needs("transformers")
    def test_twenty_steps_of_a_packed_llama_under_fsdp(self):
        mesh, curves = grid("cp", "dp"), []
        for over in (None, self.mesh):
            model, curve = llama(), []
            model.gradient_checkpointing_enable()
            if over is not None:
                styled(model, mesh)
                for module in (*model.model.layers, model):
                    fully_shard(module, mesh=over)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
            for step in range(20):
                loss = own_loss(model, packed(step), None if over is None else mesh)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                curve.append(loss.detach())
            curves.append(torch.stack(curve))
        expected, own = curves
        assert expected[-1] < 0.8 * expected[0]
        dist.all_reduce(own)
        assert_matches(own / self.world_size, expected, 1e-4)

    @needs("peft")
    @pytest.mark.slow
    def test_lora_is_recomputed_under_fsdp_with_two_forwards_outstanding(self):
        import peft

        mesh, batches = grid("cp", "dp"), [packed(0, 40), packed(1, 23)]
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        for reentrant in (False, True):
            base = llama()
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
            base.enable_input_require_grads()
            base = peft.get_peft_model(base, copy.deepcopy(config)).double()
            reference = copy.deepcopy(base)
            sum(own_loss(reference, batch) for batch in batches).backward()
            for over, together in ((mesh["dp"], reentrant), (self.mesh, not reentrant)):
                model = styled(copy.deepcopy(base), mesh)
                for module in (*model.base_model.model.model.layers, model):
                    fully_shard(module, mesh=over)
                losses = [own_loss(model, batch, mesh) for batch in batches]
                for loss in [sum(losses)] if together else losses:
                    loss.backward()
                # The model's norms and loss are in fp32, whatever its own dtype.
                assert_same_gradients(model, reference, 1e-6)

    def test_initialisation_on_the_meta_device(self):
        def untied():  # `to_empty` would untie them
            model = LanguageModel()
            model.head = torch.nn.Linear(16, 23)
            return model.double()

        mesh, reference = grid("cp", "dp"), initialized(untied())
        expected = train_step(reference, IDS)
        with common_folder() as folder:
            dcp.save(reference.state_dict(), checkpoint_id=folder)
            for over in (None, mesh["dp"], self.mesh):
                with torch.device("meta"):
                    model = untied()
                styled(model, mesh)
                (model if over is None else sharded(model, over)).to_empty(device="cpu")
                dcp.load(model.state_dict(), checkpoint_id=folder)
                assert_matches(train_step(model, IDS), expected)
                assert_same_gradients(model, reference)

    def test_a_checkpoint_loads_on_another_mesh_or_on_none(self):
        def with_optimizer(model):
            return model, torch.optim.Adam(model.parameters(), lr=1e-2, foreach=False)

        def step(model, optimizer, ids=IDS):
            train_step(model, ids)
            optimizer.step()
            optimizer.zero_grad()

        def state(model, optimizer):
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        def made(seed):
            return initialized(LanguageModel(), seed=seed)

        mesh, other = grid("cp", "dp"), grid("tp", "cp")
        saved = with_optimizer(sharded(styled(made(0), mesh), self.mesh))
        reference = with_optimizer(made(0))
        step(*saved, own_rows(IDS, mesh))
        step(*reference), step(*reference)
        with common_folder() as folder:
            dcp.save(state(*saved), checkpoint_id=folder)
            for model, alone in (
                (styled(tensor_parallel(made(1), other), other), False),
                (styled(made(2), {"cp": self.mesh}), False),
                (made(3), True),
            ):
                loaded = with_optimizer(model)
                dcp.load(found := state(*loaded), checkpoint_id=folder, no_dist=alone)
                set_state_dict(
                    *loaded, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
                )
                step(*loaded)
                for p, expected in zip(model.parameters(), reference[0].parameters(), strict=True):
                    assert_matches(p.detach(), expected.detach())
