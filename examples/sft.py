"""Fine-tunes a Hub model on long packed rows with TRL, FSDP2 and context parallelism.

    torchrun --standalone --nproc-per-node 2 examples/sft.py

README.md, beside this file, lists the flags.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

from dtensor_cp import ContextParallel, parallelize_trainer


def parse_flags(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flag = parser.add_argument
    flag("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name, or a folder")
    flag("--data", nargs="+", type=Path, help="UTF-8 files, each one document")
    flag("--seq-len", type=positive, default=2048, help="tokens in a row")
    flag("--cp", type=positive, help="ranks that share a row (default: all)")
    flag("--tile-tokens", type=positive, help="run each MLP on this many tokens at a time")
    flag("--offload", action="store_true", help="keep the layers' inputs in host memory")
    flag("--steps", type=positive, default=10)
    flag("--lr", type=float, default=2e-5, help="the peak learning rate")
    flag("--output", type=Path, default="sft-run", help="a folder that all nodes share")
    flag("--save-every", type=positive, default=100, help="steps between checkpoints")
    return parser.parse_args(argv)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def documents(files):
    if files:
        return Dataset.from_dict({"text": [file.read_text(encoding="utf-8") for file in files]})
    from pydoc_data.topics import topics  # Python's language reference

    return Dataset.from_dict({"text": list(topics.values())})


def use_fsdp_on_cpus(args):
    """Accelerate would run DDP there in place of FSDP. A job on GPUs does not need this."""
    state = Accelerator(cpu=True).state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def train(flags, device):
    ranks = int(os.environ["WORLD_SIZE"])
    cp = flags.cp or ranks
    if ranks % cp:
        raise SystemExit(f"--cp {cp} does not divide the job's {ranks} ranks.")
    args = SFTConfig(  # it checkpoints each layer by default
        output_dir=str(flags.output),
        model_init_kwargs={"dtype": torch.float32},
        max_length=flags.seq_len,
        packing=True,
        packing_strategy="bfd_split",  # a longer document goes on in another row
        per_device_train_batch_size=1,  # for each context group
        max_steps=flags.steps,
        learning_rate=flags.lr,
        fsdp=ranks > 1,
        fsdp_config={"version": 2, "state_dict_type": "FULL_STATE_DICT"},
        bf16=device == "cuda",
        use_cpu=device == "cpu",
        logging_steps=1,
        save_steps=flags.save_every,
        report_to="none",
    )
    if device == "cpu" and ranks > 1:
        use_fsdp_on_cpus(args)
    trainer = SFTTrainer(flags.model, args, train_dataset=documents(flags.data))
    if ranks > 1:
        mesh = init_device_mesh(device, (ranks // cp, cp), mesh_dim_names=("dp", "cp"))
        style = ContextParallel(tile_tokens=flags.tile_tokens, offload_checkpoints=flags.offload)
        parallelize_module(trainer.model, mesh["cp"], style)  # only to pass these options
        parallelize_trainer(trainer, mesh["cp"])

    trainer.train(get_last_checkpoint(flags.output) if flags.output.is_dir() else None)
    trainer.save_model(str(flags.output / "final"))
    return trainer


def main():
    flags = parse_flags()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this script with torchrun, as examples/README.md shows.")
    train(flags, "cuda" if torch.cuda.is_available() else "cpu")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
