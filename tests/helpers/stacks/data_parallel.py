"""The style under DDP and FSDP2 on four ranks, against one process."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dtensor_cp import ContextParallel, ZigZagShard
from dtensor_cp._compat.data_parallel import FsdpGroup
from tests.helpers.harness import assert_matches, assert_same_gradients, randint, randn, whole
from tests.helpers.models import Block, LanguageModel, initialized
from tests.helpers.stacks import (
    IDS,
    gradient_sums,
    grid,
    own_rows,
    sharded,
    styled,
    tensor_parallel,
    train_step,
    trained,
)

BLOCK = sum(p.numel() for p in Block().parameters())
EMBEDDING = 23 * 16  # the positions are looked up whole, so they need no sum


def fresh(**options):
    return initialized(LanguageModel(**options))


class DataParallelCases:
    """Context ranks {0, 2} and {1, 3}, or {0, 1} and {2, 3}."""

    def wrappers(self, mesh):
        """Each with whether it reduces over the context ranks too."""
        return [
            (lambda model: DDP(model, process_group=mesh["dp"].get_group()), False),
            (DDP, True),
            (lambda model: sharded(model, mesh["dp"]), False),
            (lambda model: sharded(model, grid("cp", "dp")), True),  # HSDP
            (lambda model: sharded(model, self.mesh), True),
        ]

    def test_each_gradient_travels_once_in_either_order_of_application(self):
        reference = trained(IDS, IDS)
        for reentrant in (None, True, False):
            mesh = grid("dp", "cp") if reentrant is None else grid("cp", "dp")
            for wrap, covers in self.wrappers(mesh):
                model = fresh(reentrant=reentrant)
                model = styled(wrap(model), mesh) if reentrant else wrap(styled(model, mesh))
                for _ in range(2):
                    with gradient_sums(mesh) as sizes:
                        train_step(model, own_rows(IDS, mesh))
                    assert sum(sizes) == (0 if covers else 2 * BLOCK + EMBEDDING)
                    assert len(sizes) <= 3  # one for each block, and one for the rest
                assert_same_gradients(model, reference)

    @pytest.mark.slow
    def test_the_style_inside_a_wrapper_that_is_there_already(self):
        mesh, reference = grid("cp", "dp"), trained()
        for wrap, covers in self.wrappers(mesh):
            inner = fresh()
            model = wrap(inner)
            parallelize_module(inner, mesh["cp"], {"blocks.*": ContextParallel()})
            with gradient_sums(mesh) as sizes:
                train_step(model, own_rows(IDS, mesh))
            assert sum(sizes) == (0 if covers else 2 * BLOCK + EMBEDDING)
            assert_same_gradients(model, reference)

    def test_accumulation_without_sync_and_then_clipping(self):
        mesh, batches = grid("cp", "dp"), [randint(23, 4, n, seed=n) for n in (13, 1, 20)]
        reference = trained(*batches)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        assert norm > 0.1
        for wrap, covers in self.wrappers(mesh):
            model = wrap(styled(fresh(), mesh))
            for ids in batches:
                is_ddp, is_last = isinstance(model, DDP), ids is batches[-1]
                if not is_ddp:
                    model.set_requires_gradient_sync(is_last)
                pause = model.no_sync() if is_ddp and not is_last else nullcontext()
                with pause, gradient_sums(mesh) as sizes:
                    train_step(model, own_rows(ids, mesh))
                assert bool(sizes) != covers
            assert_matches(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1), norm)
            assert_same_gradients(model, reference)

    def test_under_ddp_hooks_and_autograd_grad_see_true_gradients(self):
        mesh = grid("cp", "dp")
        ids = own_rows(IDS, mesh)
        own, model = trained(ids), DDP(styled(fresh(), mesh))
        grads = torch.autograd.grad(model(ids, ids)[0], list(model.parameters()))
        for grad, expected in zip(grads, own.parameters(), strict=True):
            assert_matches(grad, expected.grad)

        for register in ("register_hook", "register_post_accumulate_grad_hook"):
            model, seen = DDP(styled(fresh(), mesh)), []
            weight = model.module.blocks[0].up.weight

            def note(x, seen=seen):
                seen.append((x.grad if x.requires_grad else x).clone())

            loss, _ = model(ids, ids)
            if self.rank == 0:  # late, and on one rank alone
                getattr(weight, register)(note)
            loss.backward()
            model.zero_grad()
            with gradient_sums(mesh) as sizes:
                train_step(model, ids)
            assert len(sizes) == (self.rank % 2 == 0) and len(seen) == 2 * (self.rank == 0)
            for grad in seen:
                assert_matches(grad, own.blocks[0].up.weight.grad)
            assert_same_gradients(model, trained())

    def test_what_ddp_does_not_reduce_is_summed_all_the_same(self):
        mesh, reference = grid("cp", "dp"), trained()

        def wrap(model):
            return DDP(styled(model, mesh), process_group=mesh["cp"].get_group())

        model = fresh()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["blocks.0.up.weight"])
        thawed = model.blocks[1].down.weight.requires_grad_(False)
        ddp = wrap(model)
        thawed.requires_grad_(True)
        with gradient_sums(mesh) as sizes:
            train_step(ddp, IDS)
        assert sizes == [model.blocks[0].up.weight.numel() + thawed.numel()]
        assert_same_gradients(model, reference)

        ddp = wrap(fresh())  # it misses a second backward, and a call that goes around it
        for loss in [ddp(IDS, IDS)[0] for _ in range(2)]:
            loss.backward()
        train_step(ddp.module, IDS)
        assert_same_gradients(ddp, trained(IDS, IDS, IDS))

        def keep(state, bucket):
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        for hook in (keep, allreduce_hook):
            ddp = wrap(fresh())
            ddp.register_comm_hook(mesh["cp"].get_group(), hook)
            train_step(ddp, IDS)
            assert_same_gradients(ddp, reference)

    @pytest.mark.slow
    def test_ddp_options(self):
        mesh, reference = grid("cp", "dp"), trained(IDS, IDS)
        for option in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view"):
            model = DDP(styled(fresh(), mesh), **{option: True})
            with gradient_sums(mesh) as sizes:
                for _ in range(2):
                    train_step(model, own_rows(IDS, mesh))
            assert not sizes
            assert_same_gradients(model, reference)

    def test_fsdp_with_a_divide_factor_and_an_ignored_parameter(self):
        mesh, reference = grid("cp", "dp"), trained()
        model = styled(fresh(), mesh)
        ignored = model.blocks[0].up.weight
        sharded(model, self.mesh, ignored_params={ignored})
        for module in (*model.blocks, model):
            module.set_gradient_divide_factor(2)
            module.set_force_sum_reduction_for_comms(True)
        with gradient_sums(mesh) as sizes:
            train_step(model, own_rows(IDS, mesh))
        assert sum(sizes) == ignored.numel()
        own = trained(own_rows(IDS, mesh)).blocks[0].up.weight
        for p, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert_matches(p.grad, own.grad if p is ignored else 2 * expected.grad)

    def test_fsdp_around_a_block_that_runs_twice(self):
        mesh, reference = grid("cp", "dp"), fresh()
        reference.blocks[1] = reference.blocks[0]
        model = styled(copy.deepcopy(reference), mesh)
        train_step(reference, IDS)
        for module in (model.blocks[0], model):
            fully_shard(module, mesh=mesh["dp"])
        train_step(model, own_rows(IDS, mesh))
        assert_same_gradients(model, reference)

    def test_local_outputs_under_wrappers(self):
        mesh, reference, x = grid("cp", "dp"), initialized(Block()), randn(4, 12, 16)
        reference(x).square().mean().backward()
        for wrap in (DDP, lambda block: fully_shard(block, mesh=self.mesh)):
            model = wrap(styled(initialized(Block()), mesh, use_local_output=True))
            with gradient_sums(mesh) as sizes:
                model(own_rows(x, mesh)).square().mean().backward()
            assert not sizes
            assert_same_gradients(model, reference)

    def test_mixed_precision_policies(self):
        mesh, ids = grid("cp", "dp"), randint(23, 4, 64)
        exact = trained(ids, rotary=False)

        def error(model):
            train_step(model, own_rows(ids, mesh))
            assert all(p.grad.dtype == torch.float32 for p in model.parameters())
            pairs = zip(model.parameters(), exact.parameters(), strict=True)
            return sum((whole(p.grad) - q.grad).square().sum() for p, q in pairs).sqrt()

        for dtypes in [(torch.bfloat16, torch.float32), (torch.bfloat16,), (torch.float16,)]:
            policy = MixedPrecisionPolicy(*dtypes)
            usual = error(sharded(fresh(rotary=False).float(), mesh["dp"], mp_policy=policy))
            for over in (mesh["dp"], self.mesh):
                model = styled(fresh(rotary=False).float(), mesh)
                assert error(sharded(model, over, mp_policy=policy)) <= 2 * usual

    def test_a_discarded_model_may_be_collected_while_we_look_for_fsdp(self):
        models = [sharded(fresh(), self.mesh) for _ in range(2)]
        groups = FsdpGroup.all()
        next(groups)
        del models
        gc.collect()
        assert [group.parameters() for group in groups]

    def test_tensor_parallel_gradients_share_buckets(self):
        mesh, reference = grid("cp", "tp"), trained()
        for reentrant, buckets in ((None, 1), (False, 1), (True, 3)):
            model = styled(tensor_parallel(fresh(reentrant=reentrant), mesh), mesh)
            with gradient_sums(mesh) as sizes:
                train_step(model, IDS)
            assert len(sizes) == buckets
            assert_same_gradients(model, reference)

    def test_selective_checkpoints_with_dropout(self):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

        def attend(q, k, v):
            return F.scaled_dot_product_attention(q, k, v, None, 0.3, True, enable_gqa=True)

        for mesh, wrap in (
            (grid("cp", "tp"), tensor_parallel),
            (grid("cp", "dp"), lambda model, mesh: sharded(model, mesh["dp"])),
        ):
            grads = []
            for is_selective in (False, True):
                model = wrap(styled(fresh(dropout=0.3, attend=attend), mesh), mesh)
                for block in model.blocks if is_selective else ():
                    options = {"use_reentrant": False, "context_fn": contexts}
                    block.forward = partial(checkpoint, block.forward, **options)
                torch.manual_seed(0)
                train_step(model, IDS)
                grads.append([whole(p.grad) for p in model.parameters()])
            for pair in zip(*grads, strict=True):
                assert_matches(*pair)

    def test_ddp_around_tensor_parallel_layers(self):
        reference = trained()
        mesh = init_device_mesh("cpu", (1, 2, 2), mesh_dim_names=("dp", "cp", "tp"))
        for over in ("dp", "cp"):
            model = styled(tensor_parallel(fresh(), mesh), mesh)
            ddp = DDP(model, device_mesh=mesh[over])
            up, wanted = model.blocks[0].up.weight, reference.blocks[0].up.weight
            train_step(ddp, IDS)
            assert_matches(up.grad, wanted.grad.chunk(2)[mesh["tp"].get_local_rank()])
            assert_matches(model.embedding.weight.grad, reference.embedding.weight.grad)

    @pytest.mark.slow
    def test_a_wrapped_model_can_be_freed(self):
        mesh = grid("cp", "dp")
        for wrap, _ in self.wrappers(mesh):
            model = wrap(styled(fresh(), mesh, placement=ZigZagShard(1)))
            train_step(model, IDS)
            weight = weakref.ref(next(model.parameters()))
            del model
            gc.collect()
            assert weight() is None
