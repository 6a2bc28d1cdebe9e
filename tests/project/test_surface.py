"""What is public must keep working. The snapshot may grow; a line must not go or change.

``EXPECTTEST_ACCEPT=1 pytest tests/project/test_surface.py`` rewrites it.
"""

import argparse
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

import dtensor_cp
from dtensor_cp._cli.main import build_parser

MODULES = ["dtensor_cp", "dtensor_cp.masks", "dtensor_cp.replay", "dtensor_cp.testing"]
PUBLIC = {
    f"{name}.{member}": getattr(module, member)
    for name in MODULES
    for module in [import_module(name)]
    for member in sorted(module.__all__)
    if not inspect.ismodule(getattr(module, member))
}


def signature(function):
    """Without annotations, which may be refined, and without private arguments."""
    found = inspect.signature(function)
    kept = (p for p in found.parameters.values() if p.name != "self" and p.name[0] != "_")
    bare = [parameter.replace(annotation=parameter.empty) for parameter in kept]
    return str(inspect.Signature(bare))


def members_of(cls):
    own = (base for base in cls.__mro__ if base.__module__.startswith("dtensor_cp"))
    members = {name: value for base in reversed(list(own)) for name, value in vars(base).items()}
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted(members.keys() - fields - set(getattr(cls, "_fields", ()))):
        if not name.startswith("_"):
            value = getattr(cls, name)
            yield f"  .{name}{signature(value) if callable(value) else ''}"


def python_surface():
    for name, value in PUBLIC.items():
        is_error = inspect.isclass(value) and issubclass(value, BaseException)
        yield f"{name}{'' if is_error else signature(value)}"
        yield from members_of(value) if inspect.isclass(value) else ()


def command_line_surface():
    actions = build_parser()._actions
    (commands,) = (one.choices for one in actions if isinstance(one, argparse._SubParsersAction))
    for name, parser in commands.items():
        yield name
        for action in parser._actions[1:]:
            choices = f" of {','.join(action.choices)}" if action.choices else ""
            count = "" if action.nargs is None else f" takes {action.nargs}"
            default = "" if action.default in (None, False) else f" = {action.default}"
            yield f"  {' '.join(action.option_strings) or action.dest}{count}{choices}{default}"


def test_names_and_signatures():
    assert_expected_inline(
        "\n".join(python_surface()),
        """\
dtensor_cp.ContextParallel(*, placement=None, strategy='auto', seq_dim=1, input_layouts=None, output_layouts=None, use_local_output=False, profile=None, check_ranks=True, strict=False, recurrence='auto', tile_tokens=None, offload_checkpoints=False)
dtensor_cp.ForwardCall(arguments, mesh, seq_len, document_start)
dtensor_cp.GatherWarning
dtensor_cp.Integration(model)
  .check_trainer(trainer, mesh)
  .continues_cache(arguments)
  .convert_input(argument)
  .forward_context(call)
  .is_grid(name, tensor)
  .is_tower_input(name)
  .keeps_documents_apart(arguments)
  .layer_masks()
  .main_input()
  .model_class(*args, **kwargs)
  .per_token_inputs()
  .prepare(module)
  .prepare_trainer(trainer, mesh)
dtensor_cp.LoadBalancedShard(dim, assignment, block_size=128)
  .assignment
  .block_size
  .dim
  .for_mask(dim, mask, seq_len, world_size)
  .indices(seq_len, world_size, rank)
  .is_replicate()
dtensor_cp.Plan(mask, seq_len, world_size, placement, strategy, work, tokens, keys_received, keys_sent, profile=None)
  .bytes_received(bytes_per_token)
  .chosen
  .estimates
  .reason
dtensor_cp.Profile(*, attention_flops, gemm_flops, call_time, memory_bandwidth, latency, bandwidth, cross_latency, cross_bandwidth, full_duplex=True, score_time=0.0, setup_time=0.0, message_time=0.0, transport_time=0.0, burst=0, cross_burst=0, ranks_per_node=8, workspace=4294967296, device_type='cuda', measured_ranks=0, measured_nodes=0)
  .load(path)
  .save(path)
  .typical(device_type)
dtensor_cp.ShardedKVCache(mesh, *, window=None, symmetric_memory=False)
  .append(k, v, layer=0)
  .attend(q, layer=0, *, scale=None, softcap=None, sinks=None, attention_mask=None)
  .crop(length)
  .length(layer=0)
  .nbytes
  .reorder(rows)
  .tensors(layer=0)
dtensor_cp.Verifier(*, style=None, tolerance=None, loss_fn=None)
dtensor_cp.ZigZagShard(dim)
  .dim
  .indices(seq_len, world_size, rank)
  .is_replicate()
dtensor_cp.all_reduce_state(out, lse, mesh, *, base=2.718281828459045, symmetric_memory=False)
dtensor_cp.attention(q, k, v, mask=None, *, score_mod=None, scale=None, strategy='auto', return_lse=False, sinks=None)
dtensor_cp.distribute_tensor(tensor, device_mesh, placements, *, src_data_rank=0)
dtensor_cp.from_local(local_tensor, device_mesh, placements, *, shape=None)
dtensor_cp.head_wise(fn, *, head_dim, heads=None, in_dims=(), out_dims=None)
dtensor_cp.merge_states(outs, lses, *, base=2.718281828459045)
dtensor_cp.no_context_parallel(module)
dtensor_cp.parallelize_trainer(trainer, mesh)
dtensor_cp.plan(mask, seq_len, world_size, *, placement=None, strategy='auto', profile=None, batch=None, heads=32, kv_heads=None, head_dim=128, dtype=torch.bfloat16)
dtensor_cp.register_integration(library, integration)
dtensor_cp.share_batches(loader, mesh, *, data_mesh=None)
dtensor_cp.state_wise(fn, *, transition='diagonal', state='initial_state', in_dims=())
dtensor_cp.token_wise(fn, *, reduce=None, in_dims=(), out_dims=None)
dtensor_cp.tree_decode(q, k, v, mesh=None, *, scale=None, causal=True, window=None, softcap=None, sinks=None, lengths=None, positions=None, query_start=None, symmetric_memory=False)
dtensor_cp.verify(model, mesh, /, *args, **kwargs)
dtensor_cp.masks.block_causal(size, *, window=None, prefix=0)
dtensor_cp.masks.causal()
dtensor_cp.masks.documents(lengths, causal=True)
dtensor_cp.masks.neighborhood(grid, window, *, prefix=0, suffix=0)
dtensor_cp.masks.prefix_lm(length)
dtensor_cp.masks.sliding_tile(grid, window, tile, *, tile_order=False, prefix=0, suffix=0)
dtensor_cp.masks.sliding_window(size)
dtensor_cp.replay.Measurement(rank, row, iteration, group_size, size, flops, start, seconds, blocked)
dtensor_cp.replay.Recording(end_iteration)
  .end_iteration()
  .workload
dtensor_cp.replay.Result(plan, run)
  .iteration_seconds
  .measurements(rank=None)
  .operations
  .save_csv(path)
  .save_json(path)
  .save_plot(path)
  .save_trace(path)
  .slowest_rank
  .to_dict()
dtensor_cp.replay.Row(operation, group=None, size=0, *, stage='', group_size=None, root=0, direction=None, shapes=None, seconds=None, splits=None, subgroup=None, overlap=False, wait_after=None)
dtensor_cp.replay.Workload(*stages)
  .load(path, *later_stages)
  .save(path)
  .stages
dtensor_cp.replay.calibrate(result=None)
dtensor_cp.replay.record(mesh)
dtensor_cp.replay.replay(workload, *, tp=1, cp=None, ep=1, pp=None, scale=1.0, iterations=None, compute='auto', overlap_backward=False, check=False, dry_run=False, world_size=None)
dtensor_cp.testing.RankError
dtensor_cp.testing.on_processes(world_size, function, *, device='cpu', timeout=datetime.timedelta(seconds=300))
dtensor_cp.testing.on_threads(world_size, function, *, device='cpu', timeout=datetime.timedelta(seconds=300))
dtensor_cp.testing.ranks(*world_sizes, processes=False, device='cpu', timeout=datetime.timedelta(seconds=300))""",
    )


def test_commands_and_flags():
    assert_expected_inline(
        "\n".join(command_line_surface()),
        """\
demo
  --model
  --text
  --seq-len
  --steps
  --new-tokens = 16
  --nproc
  --json takes 0
plan
  --mask
  --seq-len
  --ranks = 8
  --kv-bytes
  --plot
  --json takes 0
  --model of llama-3.2-1b,llama-3.2-3b,llama-3-8b,llama-3-70b,mistral-7b,qwen2.5-7b,qwen3-8b,qwen3-32b
  --config
  --layers
  --hidden
  --heads
  --kv-heads
  --head-dim
  --intermediate
  --vocab
  --batch
  --dtype of bfloat16,float16,float32,float64
  --checkpointing takes 0
  --strategy
  --placement of auto,contiguous,zigzag,balanced
  --profile
  --device of cuda,cpu
  --ranks-per-node
  --gpu-memory
  --fsdp takes 0
  --mixed-precision takes 0
  --offload-checkpoints takes 0
  --tile-tokens
bench
  target takes ? of attention,step,decode = attention
  --mask takes +
  --seq-len takes +
  --heads takes +
  --head-dim takes +
  --dtype takes + of float32,bfloat16,float16
  --strategy takes +
  --batch
  --peers takes 0
  --emulate
  --model
  --recurrence takes + of auto,heads,state
  --profile
  --repeats = 5
  --plot
  --nproc
  --json takes 0
replay
  files takes +
  --tp
  --tensor_model_parallel_size --tensor-model-parallel-size
  --cp
  --context_parallel_size --context-parallel-size
  --ep
  --expert_model_parallel_size --expert-model-parallel-size
  --pp
  --pipeline_model_parallel --pipeline-model-parallel --pipeline_model_parallel_size --pipeline-model-parallel-size
  --nproc
  --scale = 1.0
  --iterations
  --compute of auto,gemm,sleep,skip = auto
  --overlap-backward --aiob_enable takes 0
  --check takes 0
  --dry-run takes 0
  --csv
  --report
  --trace
  --plot
  --save-profile
  --json takes 0
trace
  file
  --mask
  --seq-len
  --ranks = 8
  --decode takes 0
  --iterations = 1
  --json takes 0
  --model of llama-3.2-1b,llama-3.2-3b,llama-3-8b,llama-3-70b,mistral-7b,qwen2.5-7b,qwen3-8b,qwen3-32b
  --config
  --layers
  --hidden
  --heads
  --kv-heads
  --head-dim
  --intermediate
  --vocab
  --batch
  --dtype of bfloat16,float16,float32,float64
  --checkpointing takes 0
  --strategy
  --placement of auto,contiguous,zigzag,balanced
  --profile
  --device of cuda,cpu
  --ranks-per-node
calibrate
  file
  --nproc
  --json takes 0""",
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_and_is_in_the_manual(name):
    assert re.search(r"Example::|>>> ", PUBLIC[name].__doc__)
    page = Path(dtensor_cp.__path__[0]).parent / "docs" / "api.md"
    if not page.exists():
        pytest.skip("the package is not in a checkout")
    assert re.search(rf"[`.]{name.rpartition('.')[2]}`", page.read_text(encoding="utf-8"))
