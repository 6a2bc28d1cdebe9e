"""Breaks the library on purpose, one place at a time, and checks that the default suite notices.

    python tests/mutants.py [part of a name ...]

It works on a copy. Each mutant runs against the tests that are likeliest to catch it.
"""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

# Loaded once for all the children, which would otherwise spend most of their time on that.
import pytest
import torch._dynamo
import torch.distributed.tensor.parallel
import torch.testing._internal.distributed.multi_threaded_pg  # noqa: F401

ROOT = Path(__file__).parents[1]
# name: the file, its text, the broken text, and the tests
MUTANTS = {
    "index map: a position's offset": (
        "_core/layout.py",
        "rows.append((start, rank, offset - start))",
        "rows.append((start, rank, -own[0][0]))",
        "ops/test_ops.py -k positions",
    ),
    "index map: a slice's offsets": (
        "_core/layout.py",
        "offset += end - first",
        "offset += max(high - low, 0)",
        "ops/test_ops.py -k slices",
    ),
    "index map: received keys stay unsorted": (
        "_attention/exchange.py",
        "message = route.sort(message, self._fields)",
        "pass",
        "attention/test_properties_attention.py -k test_attention",
    ),
    "index map: gradients return unsorted": (
        "_attention/exchange.py",
        "message = route.unsort(message, self._fields)",
        "pass",
        "attention/test_properties_attention.py -k test_attention",
    ),
    "GPU: a score_mod gets the rank's own head number": (
        "_kernels/flex.py",
        "at[0][h]",
        "h",
        "kernels/test_gpu_backends.py",
    ),
    "GPU: sums are rounded after each part": (
        "_kernels/triton/glue_kernels.py",
        "tl.minimum(parts + 1, 2)",
        "tl.minimum(parts + 1, 1)",
        "kernels/test_gpu_backends.py",
    ),
    "GPU: an lse's gradient meets another dropout mask": (
        "_kernels/request.py",
        "    if request.lse_has_gradient:\n",
        "    if False:\n",
        "kernels/test_gpu_backends.py",
    ),
    "GPU: a window's upper edge is not reversed": (
        "_kernels/spans.py",
        "window, step == (1, 0))",
        "window, False)",
        "kernels/test_stage_forms.py",
    ),
    "GPU: ranks compute on their own values until the verdict": (
        "_checks/rank_check.py",
        "comparison.take_first_ranks_values()",
        "pass",
        "checks/test_late_verdict.py",
    ),
    "merge: two empty states": (
        "_core/states.py",
        ".masked_fill_(other_lse == -math.inf, 0)",
        "",
        "attention/test_properties_attention.py -k test_attention",
    ),
    "merge: a returned state's lse": (
        "_attention/routes.py",
        "put_at(lse, 2, offsets, own_lse)",
        "pass",
        "attention/test_strategies.py -k queries",
    ),
    "merge: partial results in half precision": (
        "_core/states.py",
        "    dtype = acc_dtype(q.dtype)\n",
        "    dtype = q.dtype\n",
        "attention/test_strategies.py -k bf16",
    ),
    "merge: an lse in base 2": (
        "_kernels/merging.py",
        "total.log() / to_natural",
        "total.log()",
        "decode/test_states.py",
    ),
    "gradient scale: a bucket's mean": (
        "_gradients/buckets.py",
        "dist.all_reduce(flat, ",
        "dist.all_reduce(flat.div_(self._ranks.size), ",
        "style/test_reported_cases.py",
    ),
    "gradient scale: a whole tensor's part": (
        "_core/collectives.py",
        "return all_reduce(grad, ctx.ranks), None",
        "return grad * ctx.ranks.size, None",
        "ops/test_ops.py -k arithmetic",
    ),
    "gradient scale: ignored labels count": (
        "_ops/losses.py",
        "counted = target != ignore_index",
        "counted = target == target",
        "style/test_reported_cases.py",
    ),
    "gradient scale: sinks miss that of the lse": (
        "_attention/autograd.py",
        "(0 if grad_lse is None else grad_lse)",
        "0",
        "attention/test_strategies.py -k given_by_head",
    ),
    "tile kind: a cut triangle's corner": (
        "_planning/clipping.py",
        "(left, corner), Kind.FULL, batch=batch), lower]",
        "(left, corner), Kind.CAUSAL, batch=batch), lower]",
        "attention/test_attention.py",
    ),
    "tile kind: the last visible key stays home": (
        "_planning/traffic.py",
        "min(stop, bottom + tile.diagonal)",
        "min(stop, bottom + tile.diagonal - 1)",
        "attention/test_properties_attention.py -k test_plans",
    ),
    "CPU kernel: a causal row misses its own key": (
        "_kernels/native/tiles.h",
        "tile.left + row + 1",
        "tile.left + row",
        "kernels/test_native.py -k masks",
    ),
    "CPU kernel: gradients of unsorted keys": (
        "_kernels/native/backward.h",
        "grads.dv.add(b, kv_h, call.slot(key),",
        "grads.dv.add(b, kv_h, key,",
        "kernels/test_native.py -k out_of_order",
    ),
    "CPU kernel: a row with two runs of keys": (
        "_kernels/native/backend.py",
        "run_counts.max() > 1",
        "False",
        "kernels/test_native.py -k masks",
    ),
    "AMX: the weights lose bits": (
        "_kernels/native/amx_attention.h",
        "PARTS = 3;",
        "PARTS = 2;",
        "kernels/test_native.py -k in_bf16",
    ),
    "AMX: rows of another document take part": (
        "_kernels/native/amx_attention.h",
        "if (rows.start % PANEL || rows.stop % PANEL)",
        "if (false)",
        "kernels/test_native.py -k spares",
    ),
    "head split: a shared KV head is lost": (
        "_planning/ulysses.py",
        "(start // group, -(-stop // group))",
        "(start // group, stop // group)",
        "attention/test_properties_attention.py -k test_plans",
    ),
    "head split: a shared head's gradient is overwritten": (
        "_attention/ulysses.py",
        "add_at if target.overlaps[slab.field] else put_at",
        "put_at",
        "attention/test_strategies.py -k any_heads",
    ),
    "cache slot: a new token's owner": (
        "_decode/layer.py",
        "(ranks.rank - self.length) % ranks.size",
        "ranks.rank",
        "decode/test_tree_decode.py",
    ),
    "cache slot: a window keeps a key too many": (
        "_decode/layer.py",
        "max(position - window + 1, 0)",
        "max(position - window, 0)",
        "decode/test_tree_decode.py",
    ),
    "agreement: values are not compared": (
        "_checks/rank_check.py",
        "{checksums.checksum(tensor)}",
        "",
        "checks/test_agreement.py",
    ),
    "agreement: a difference is not looked into": (
        "_checks/rank_check.py",
        "if any(other != digest for other, *_ in everyone):",
        "if all(other != digest for other, *_ in everyone):",
        "checks/test_agreement.py",
    ),
    "dropout: the same on every rank": (
        "_ops/attention.py",
        "draw_seed(rank)",
        "draw_seed(0)",
        "style/test_reported_cases.py -k drop",
    ),
    "Transformers: sinks are forgotten": (
        "_integrations/transformers/attention_functions.py",
        "sinks=plain.sinks,",
        "",
        "integrations/test_transformers.py -k gpt_oss",
    ),
    "op cache: attention forgets its scale": (
        "_ops/attention.py",
        "settings = scale, strategy, context.strategy",
        "settings = strategy, context.strategy",
        "tensor/test_op_cache.py -k attention",
    ),
    "op cache: a result keeps the first dtype": (
        "_tensor/op_cache.py",
        "if shard.dtype is not meta.dtype:",
        "if False:",
        "tensor/test_op_cache.py -k autocast",
    ),
    "op cache: a stale view is read": (
        "_tensor/sharded.py",
        "aliases.check_before_read()",
        "pass",
        "tensor/test_op_cache.py -k stale",
    ),
    "op cache: a custom function's node is bypassed": (
        "_tensor/sharded.py",
        "if node is x._node and not is_leaf:",
        "if not is_leaf:",
        "tensor/test_op_cache.py -k custom",
    ),
    "messages: memory in use is handed out": (
        "_attention/buffers.py",
        " and _compat.is_unused(one)",
        "",
        "attention/test_buffers.py -k reused",
    ),
    "cache bound: one has none": (
        "_planning/rank_plan.py",
        "@lru_cache(maxsize=64)",
        "@lru_cache(maxsize=None)",
        "project/test_endurance.py -k has_a_bound",
    ),
}


def run_tests(copy, tests, log):
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    os.chdir(copy / "tests")
    os.environ["PYTHONPATH"] = str(copy)
    sys.path[:1] = [str(copy)]
    sys.exit(pytest.main(["-xq", "--tb=no", *tests.split()]))


def first_failure(copy, tests):
    """None if the tests pass."""
    with tempfile.TemporaryFile("w+") as log:
        child = multiprocessing.get_context("fork").Process(
            target=run_tests, args=(copy, tests, log)
        )
        child.start()
        child.join()
        log.seek(0)
        output = log.read()
    failed = re.search(r"^FAILED (.*?)( - .*)?$", output, re.MULTILINE)
    if child.exitcode and not failed:
        raise RuntimeError(f"The tests did not run:\n{output}")
    return failed and failed[1]


def main(parts):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("dtensor_cp", "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name, (file, right, wrong, tests) in MUTANTS.items():
            if parts and not any(part in name for part in parts):
                continue
            path = copy / "dtensor_cp" / file
            source = path.read_text(encoding="utf-8")
            if source.count(right) != 1:
                raise RuntimeError(f"{file} has changed. Update the mutant {name!r}.")
            path.write_text(source.replace(right, wrong), encoding="utf-8")
            failure = first_failure(copy, tests)
            path.write_text(source, encoding="utf-8")
            print(f"{name}: {f'caught by {failure}' if failure else 'SURVIVED'}", flush=True)
            survivors += failure is None
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
