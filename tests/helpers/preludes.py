"""Stand-ins for the names that the manual's examples use without defining them.

A page has the class that ``BY_PAGE`` gives it, or else `Prelude`. Each example gets a new instance
on each rank, and takes from it only the names that it reads. `finish` then calls what the example
has only defined.
"""

import copy
import importlib
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_cp
from dtensor_cp import ContextParallel, ShardedKVCache
from tests.helpers.harness import assert_matches, randint, randn
from tests.helpers.models import Attention, causal_mask, dense_attention

# An example may leave out the import of any name in these.
LIBRARIES = (
    "dtensor_cp",
    "dtensor_cp.replay",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.utils.data",
    "transformers",
    "peft",
)
LENGTH = 12


def from_a_library(name):
    modules = map(importlib.import_module, LIBRARIES)
    return next((getattr(m, name) for m in modules if name in getattr(m, "__all__", ())), None)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, num_attention_heads=2, **sizes))


class MyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(100, 16), Attention(), nn.Linear(16, 100))

    def forward(self, ids, labels=None):
        logits = self.layers(ids)
        return logits if labels is None else F.cross_entropy(logits.mT, labels)


class Prelude:
    copy, dist, dtensor_cp, F, nn, torch = copy, torch.distributed, dtensor_cp, F, nn, torch
    MyModel = MyModel
    seq_len = LENGTH

    def __init__(self, world, source):
        self.world, self.source = world, source
        self.ids = self.labels = randint(100, 2, LENGTH)
        self.positions = (torch.arange(LENGTH) % 7).expand(2, -1)
        self.batch = {"input_ids": self.ids, "labels": self.labels}
        if world is not None:
            self.rank, self.world_size = world.get_rank(), world.size()

    def init_device_mesh(self, device, shape, mesh_dim_names=None):
        """All ranks go to the context dimension."""
        names = mesh_dim_names or ["cp"]
        shape = tuple(self.world_size if name == "cp" else 1 for name in names)
        return init_device_mesh(device, shape, mesh_dim_names=mesh_dim_names)

    @cached_property
    def mesh(self):
        if 'mesh["' in self.source:
            return self.init_device_mesh("cpu", None, ("dp", "pp", "cp", "tp"))
        return self.world

    @cached_property
    def model(self):
        """It has the style, unless the example applies or verifies that."""
        if any(word in self.source.lower() for word in ("parallelize_", "verif")):
            return self.new_model()
        return parallelize_module(self.new_model(), self.world, ContextParallel())

    def new_model(self):
        return llama()

    @cached_property
    def name(self):
        llama().save_pretrained("llama")  # only rank 0 writes
        torch.distributed.barrier()
        return "llama"

    def finish(self, names):
        pass


class Masks(Prelude):
    q = k = v = property(lambda self: randn(1, 1, 8192, 4, dtype=torch.float32))


class Training(Prelude):
    device, count, index, is_first, n_microbatches = torch.device("cpu"), 1, 0, True, 2
    tensor_parallel_plan = property(
        lambda self: {
            "model.layers.*.mlp.gate_proj": ColwiseParallel(),
            "model.layers.*.mlp.up_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
        }
    )
    part = cached_property(lambda self: MyModel())
    pp_group = property(lambda self: self.mesh["pp"].get_group())

    def new_model(self):
        model = llama()
        vars(model)["layers"] = model.model.layers  # a second name, not a second submodule
        return model

    def finish(self, names):
        if "fully_shard" in names and "model" in names:
            names["model"](**self.batch).loss.backward()
        if "own_labels" in names and "schedule" in names:
            names["schedule"].step(self.ids, target=names["own_labels"])


class Decoding(Prelude):
    def __init__(self, world, source):
        super().__init__(world, source)
        self.inputs = {"input_ids": self.ids}
        self.document_ids, self.document_and_question_ids = self.ids[:, :8], self.ids
        self.q, self.local_k, self.local_v = randn(1, 2, 1, 4), *randn(2, 1, 2, 5, 4)
        self.out_a, self.out_b = randn(2, 3, 4)
        self.lse_a, self.lse_b = randn(2, 3)

    @torch.no_grad()
    def finish(self, names):
        if "forward" in names:
            layer, x = nn.Module(), randn(1, 2, 5, 4)
            layer.layer, layer.project, layer.out = 0, lambda x: (x, x, x), nn.Identity()
            out = names["forward"](layer, x, ShardedKVCache(self.world))
            assert_matches(out, dense_attention(x, x, x, causal_mask(5))[0])


class FineTuning(Prelude):
    dataset = property(lambda self: [{"input_ids": row, "labels": row} for row in self.ids])
    prompt = property(lambda self: self.ids[:1])

    @property
    def args(self):
        from transformers import TrainingArguments

        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        return TrainingArguments("trained", max_steps=1, use_cpu=True, **quiet)


class Hybrids(Prelude):
    @cached_property
    def name(self):
        from tests.helpers.families import tiny

        tiny("qwen3_5_text", vocab_size=100).save_pretrained("hybrid")
        torch.distributed.barrier()
        return "hybrid"


class Vision(Prelude):
    step = 0
    latents, prompt_embeds = randn(2, 4, 3, 2, 6).float(), randn(2, 5, 32).float()

    @cached_property
    def WanTransformer3DModel(self):
        return type(self.pipeline.transformer)

    @cached_property
    def pipeline(self):
        from tests.helpers.denoisers import wan_pipeline

        return wan_pipeline()[0]

    @cached_property
    def name(self):
        if self.rank == 0:
            self.pipeline.transformer.save_pretrained("wan")
        torch.distributed.barrier()
        return "wan"

    @property
    def prompt(self):
        sizes = {"height": 16, "width": 48, "num_frames": 1, "num_inference_steps": 1}
        return {"prompt_embeds": self.prompt_embeds, "guidance_scale": 1, **sizes}


class Testing(Prelude):
    def new_model(self):
        return MyModel()


class Extending(Prelude):
    class FusedRMSNorm(torch.autograd.Function):
        """It stands for a kernel, which needs a tensor that has memory."""

        @staticmethod
        def forward(ctx, x, weight):
            assert x.data_ptr()
            ctx.save_for_backward(x, weight)
            return F.rms_norm(x, weight.shape, weight)

        @staticmethod
        def backward(ctx, grad):
            def norm(x, weight):
                return F.rms_norm(x, weight.shape, weight)

            return torch.autograd.functional.vjp(norm, ctx.saved_tensors, grad)[1]


class Reference(Prelude):
    def finish(self, names):
        if "zigzag_attention" in names:
            tensors = randn(3, 2, 2, LENGTH, 4)
            own = torch.arange(LENGTH).view(4, -1)[[self.rank, 3 - self.rank]].flatten()
            shards = (t.transpose(1, 2)[:, own] for t in tensors)
            expected = dense_attention(*tensors, causal_mask(LENGTH))[0].transpose(1, 2)
            assert_matches(names["zigzag_attention"](*shards, self.world), expected[:, own])


class Models(Prelude):
    @cached_property
    def multimodal_model(self):
        from tests.helpers.towers import multimodal

        return multimodal("qwen3_vl")

    @cached_property
    def processed(self):
        from tests.helpers.towers import packed_batch

        return {
            name: x for name, x in packed_batch(self.multimodal_model).items() if name != "labels"
        }


BY_PAGE = {
    "api.md": Reference,
    "decoding.md": Decoding,
    "extending.md": Extending,
    "fine-tuning.md": FineTuning,
    "hybrids.md": Hybrids,
    "masks.md": Masks,
    "models.md": Models,
    "testing.md": Testing,
    "training.md": Training,
    "vision.md": Vision,
}
