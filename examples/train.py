"""Trains a causal language model on packed documents, with FSDP2 and context parallelism.

    torchrun --standalone --nproc-per-node 2 examples/train.py

README.md, beside this file, has the lines for a real model, for several nodes and for Slurm.
"""

import argparse
import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, StackDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, get_scheduler

from dtensor_cp import ContextParallel


def parse_flags(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flag = parser.add_argument
    flag("--model", help="a name on the Hub, or a folder (default: a tiny random Llama)")
    flag("--data", nargs="+", type=Path, help="UTF-8 files, each one document")
    flag("--seq-len", type=positive, default=2048, help="tokens in a row")
    flag("--batch-size", type=positive, default=1, help="rows of a context group in a step")
    flag("--cp", type=positive, help="ranks that share a row (default: all)")
    flag("--steps", type=positive, default=20)
    flag("--lr", type=float, help="the peak learning rate (default: 2e-5 with --model, else 3e-3)")
    flag("--recompute", action="store_true", help="checkpoint each layer's activations")
    flag("--output", type=Path, help="a folder that all nodes share; a run resumes from it")
    flag("--save-every", type=positive, default=100, help="steps between checkpoints")
    return parser.parse_args(argv)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def load_model(name):
    torch.manual_seed(0)
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return AutoModelForCausalLM.from_config(config)


def packed_rows(files, tokenizer, seq_len):
    """Documents end to end, cut into rows. Transformers finds their edges in ``position_ids``."""
    if files:
        texts = [file.read_text(encoding="utf-8") for file in files]
    else:
        from pydoc_data.topics import topics  # Python's language reference

        texts = topics.values()
    if tokenizer:  # not verbose: it would warn of documents that are longer than a row may be
        end = tokenizer.eos_token or ""
        documents = [tokenizer.encode(text + end, verbose=False) for text in texts]
    else:
        documents = [list(text.encode()) for text in texts]
    ids = torch.cat([torch.tensor(tokens, dtype=torch.int64) for tokens in documents])
    positions = torch.cat([torch.arange(len(tokens)) for tokens in documents])
    rows = len(ids) // seq_len
    ids, positions = (t[: rows * seq_len].view(rows, seq_len) for t in (ids, positions))
    positions = positions.minimum(torch.arange(seq_len))  # a document that was cut starts anew
    labels = ids.masked_fill(positions == 0, -100)
    return StackDataset(input_ids=ids, position_ids=positions, labels=labels)


def endless_batches(rows, batch_size, dp):
    """Split by the data rank alone, so the ranks of a context group read the same batches."""
    if len(rows) < batch_size * dp.size():
        raise SystemExit(
            f"The data fills {len(rows)} rows, and a step takes {batch_size * dp.size()}. "
            "Give more --data, or a lower --seq-len."
        )
    sampler = DistributedSampler(rows, dp.size(), dp.get_local_rank(), drop_last=True)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from DataLoader(rows, batch_size, sampler=sampler, drop_last=True)


def parallelize(model, mesh):
    # Every rank has loaded the same weights, so none need be broadcast.
    parallelize_module(model, mesh["cp"], ContextParallel(), src_data_rank=None)
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else None
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    all_ranks = init_device_mesh(mesh.device_type, (mesh.size(),))
    layers = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for module in (*layers, model):
        fully_shard(module, mesh=all_ranks, mp_policy=policy)


def train_step(model, optimizer, batch, dp):
    """Returns the mean loss over all groups' labels, and the gradient's norm."""
    labels = (batch["labels"] != -100).sum()
    dist.all_reduce(labels, group=dp.get_group())
    # With a cache, Transformers would let packed documents see each other.
    loss = model(**batch, num_items_in_batch=labels.clamp(min=1), use_cache=False).loss
    (loss * dp.size()).backward()  # FSDP2 takes the mean over the groups
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
    optimizer.step()
    optimizer.zero_grad()
    loss = loss.detach()
    dist.all_reduce(loss, group=dp.get_group())
    return loss.item(), norm.item()


def training_state(model, optimizer, schedule):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "schedule": schedule.state_dict()}


def resume(output, model, optimizer, schedule):
    """Loads the latest checkpoint, if there is one. A finished one has a ``.metadata`` file."""
    if finished := sorted(output.glob("step-*/.metadata")):
        state = training_state(model, optimizer, schedule)
        dcp.load(state, checkpoint_id=finished[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        schedule.load_state_dict(state["schedule"])


def export(folder, model, tokenizer):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)  # a collective
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=weights)
        if tokenizer:
            tokenizer.save_pretrained(folder)


def train(flags, device):
    world_size = dist.get_world_size()
    cp = flags.cp or world_size
    if world_size % cp:
        raise SystemExit(f"--cp {cp} does not divide the job's {world_size} ranks.")
    mesh = init_device_mesh(device, (world_size // cp, cp), mesh_dim_names=("dp", "cp"))

    tokenizer = AutoTokenizer.from_pretrained(flags.model) if flags.model else None
    rows = packed_rows(flags.data, tokenizer, flags.seq_len)
    model = load_model(flags.model)
    if flags.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    parallelize(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), flags.lr or (2e-5 if flags.model else 3e-3))
    schedule = get_scheduler("cosine", optimizer, flags.steps // 10, flags.steps)
    if flags.output:
        resume(flags.output, model, optimizer, schedule)

    done = schedule.last_epoch
    batches = endless_batches(rows, flags.batch_size, mesh["dp"])
    for step, batch in enumerate(itertools.islice(batches, done, flags.steps), done + 1):
        start = time.perf_counter()
        torch.manual_seed(step * world_size + mesh["dp"].get_local_rank())  # dropout resumes too
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        loss, norm = train_step(model, optimizer, batch, mesh["dp"])
        schedule.step()
        if dist.get_rank() == 0:
            tokens = mesh["dp"].size() * flags.batch_size * flags.seq_len
            rate = tokens / (time.perf_counter() - start)
            print(f"step {step}: loss {loss:.6f}, norm {norm:.6f}, {rate:.0f} tokens/s", flush=True)
        if flags.output and step % flags.save_every == 0:
            state = training_state(model, optimizer, schedule)
            dcp.save(state, checkpoint_id=flags.output / f"step-{step:08}")
    if flags.output:
        export(flags.output / "final", model, tokenizer)


def main():
    flags = parse_flags()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this script with torchrun, as examples/README.md shows.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(flags, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
