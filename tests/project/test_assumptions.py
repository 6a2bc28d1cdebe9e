"""What docs/internals.md says of torch and Transformers, so that a new release fails here first."""

import ast
import inspect
import math
import pkgutil
import re
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import parallelize_module

import dtensor_cp
from dtensor_cp import ContextParallel, _compat
from tests.helpers.harness import ProcessTest, assert_matches, on_threads, randn
from tests.helpers.models import causal_mask, dense_attention

FSDP = "torch.distributed.fsdp._fully_shard"
TORCH_CP = "torch.distributed.tensor.experimental._context_parallel"
# For each module or class, the names that we use in it. After a name come the first parameters that
# we rely on. `a|b` means either. A field of an instance counts if the class's source assigns it.
PRIVATE = {
    "torch._C": """DisableTorchFunctionSubclass _are_functorch_transforms_active
        _current_autograd_node _current_graph_task_id _disabled_torch_function_impl
        _dispatch_get_all_op_names _dispatch_has_kernel_for_dispatch_key _dispatch_keys
        _is_alias_of _is_any_autocast_enabled _is_fwd_grad_enabled _is_torch_function_enabled
        _is_torch_function_mode_enabled _len_torch_dispatch_stack _storage_Use_Count
        _will_engine_execute_node _get_dispatch_mode _TorchDispatchModeKey""",
    "torch._C._autograd": """_profiler_enabled _pop_saved_tensors_default_hooks
        _push_saved_tensors_default_hooks _top_saved_tensors_default_hooks""",
    "torch._C._distributed_c10d": "_set_thread_isolation_mode",
    "torch._C._distributed_c10d:Logger": "_get_ddp_logging_data",
    "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy",
    "torch._C._nn": "pad_sequence",
    "torch._C:_FunctionBase": "_sequence_nr _set_sequence_nr",
    "torch.autograd:Variable": "_execution_engine",
    "torch.autograd.function": "_SingleLevelFunction",
    "torch.autograd.function:Function._backward_cls": "_forward_cls",
    "torch:Tensor": """_backward_hooks _base _is_view _make_wrapper_subclass
        _post_accumulate_grad_hooks _version""",
    "torch:UntypedStorage": "_cdata",
    "torch._dynamo": "maybe_mark_dynamic(t,index)",
    "torch._dynamo.exc": "SkipFrame",
    "torch._dynamo.guards:GuardBuilder": "CLOSURE_MATCH",
    "torch._dynamo.output_graph:OutputGraph": """call_user_compiler(self,gm,example_inputs)
        compiler_fn fake_mode root_tracer side_effects traced_code""",
    "torch._dynamo.side_effects:SideEffects": """id_to_variable is_modified load_cell
        store_attr_mutations""",
    "torch._dynamo.symbolic_convert:InstructionTranslator": "current_tx",
    "torch._dynamo.variables": """ConstantVariable NestedUserFunctionVariable SkipFunctionVariable
        SymNodeVariable TensorVariable UserDefinedObjectVariable UserMethodVariable""",
    "torch._dynamo.variables:ConstantVariable": "value",
    "torch._dynamo.variables:NestedUserFunctionVariable": """closure defaults f_globals get_code
        kwdefaults""",
    "torch._dynamo.variables:UserMethodVariable": "im_self|obj",
    "torch._dynamo.variables.base:VariableTracker": """as_proxy as_python_constant mutation_type
        python_type realize source""",
    "torch._dynamo.variables.builder": """wrap_fx_proxy(tx,proxy)
        GraphArg(source,_example,pass_arg_as_tensor,fake_tensor,is_tensor)""",
    "torch._dynamo.variables.builder:VariableBuilder": """_id_dispatch install_guards wrap_tensor
        _type_dispatch_impl(trace_numpy)""",
    "torch._dynamo.variables.lazy:LazyVariableTracker": "is_realized peek_type",
    "torch._dynamo._trace_wrapped_higher_order_op": "TransformGetItemToIndex",
    "torch._higher_order_ops.flex_attention": "flex_attention flex_attention_backward",
    "torch": "_assert_async",
    "torch._ops": "HigherOrderOperator",
    "torch._ops:OpOverload": "_schema",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode",
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.distributed._symmetric_memory": "get_symm_mem_workspace(group_name,min_size)",
    "torch.distributed._tools.fake_collectives": "",
    "torch.distributed.distributed_c10d": """_get_process_group_store default_pg_nccl_timeout
        default_pg_timeout""",
    f"{FSDP}._fsdp_param:FSDPParam": "_unsharded_param sharded_param",
    f"{FSDP}._fsdp_param_group:FSDPParamGroup": """_post_forward_indices _reduce_scatter_comm
        _training_state fsdp_params mesh_info""",
    f"{FSDP}._fsdp_state:FSDPState": "_fsdp_param_groups|_fsdp_param_group _state_ctx",
    f"{FSDP}._fsdp_state:FSDPStateContext": "all_states",
    "torch.distributed.tensor:DTensor": "_local_tensor _op_dispatcher",
    "torch.distributed.tensor.experimental._func_map": "_local_map_wrapped",
    "torch.distributed.tensor._api": "_FromTorchTensor _ToTorchTensor",
    "torch.distributed.tensor._api:_FromTorchTensor": "forward(ctx,input,device_mesh,placements)",
    "torch.distributed.tensor._dispatch:OpDispatcher": "_propagate_op_sharding_dispatch_slow_path",
    "torch.distributed.tensor._dtensor_spec": """DTensorSpec(mesh,placements,tensor_meta)
        TensorMeta(shape,stride,dtype)""",
    f"{TORCH_CP}._attention": """_ContextParallel(seq_dim,attention_type)
        _context_parallel_shard(mesh,buffers,seq_dims,load_balancer)
        _enable_context_parallel_dispatcher""",
    f"{TORCH_CP}._load_balancer": "_HeadTailLoadBalancer _PTRRLoadBalancer",
    **{
        f"torch.distributed.tensor.parallel:{style}Parallel": """_prepare_input_fn(input_layouts)
            _prepare_output_fn(output_layouts,use_local_output)"""
        for style in ("Colwise", "Rowwise")
    },
    "torch.library": "_scoped_library",
    "torch.nn:Module": "_buffers _forward_hooks _forward_pre_hooks _modules _parameters",
    "torch.nn.parallel:DistributedDataParallel": "_get_active_ddp_module",
    "torch.distributed:Reducer": "_get_zeros_like_grad_buckets",
    "torch:ops.aten": "_grouped_mm _is_any_true _to_copy _unsafe_view",
    "torch:ops.c10d": "_allgather_base_ _reduce_scatter_base_",
    "torch.testing._internal.distributed.fake_pg": "FakeStore",
    "torch.testing._internal.distributed.multi_threaded_pg": """_install_threaded_pg
        _uninstall_threaded_pg""",
    "torch.utils._python_dispatch": """TorchDispatchMode _disable_current_modes
        _get_current_dispatch_mode_stack""",
    "torch.utils._pytree": "tree_leaves",
    "torch.utils.checkpoint:_CachedTorchDispatchMode": "storage",
    "torch.utils.checkpoint:_CachingTorchDispatchMode": "policy_fn storage",
    "transformers:GenerationMixin": """_get_logits_processor _get_stopping_criteria
        _prepare_cache_for_generation(self,generation_config,model_kwargs)""",
    "transformers:Trainer": """_load_best_model _load_from_checkpoint _load_optimizer_and_scheduler
        _save_optimizer_and_scheduler""",
    "transformers.models.recurrent_gemma.modeling_recurrent_gemma:RecurrentGemmaRglru": "_rnn_scan",
    "accelerate.utils.operations": "_gpu_gather(tensor) _gpu_gather_object(object)",
    "diffusers.models.attention_dispatch": "_AttentionBackendRegistry",
    "diffusers.models.attention_dispatch:_AttentionBackendRegistry": "_backends",
    "diffusers:ModelMixin": "_parallel_config",
    "trl:GRPOTrainer": "_logs",
    "trl:DistillationTrainer": "_forward_redirection _get_last_hidden_state",
    "trl:DPOTrainer": "_precompute_ref_logps",
    "trl:KTOTrainer": "_precompute_ref_logps",
    "trl.kernels.logprob_entropy": "_LogProbEntropyFunction",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS": "get_interface",
    "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS": "get_interface",
}
# Marks that are put on other objects, and a module that must spell each.
MARKS = {
    "_checkpoint_context_fn": "torch._higher_order_ops.wrap",
    "_fsdp_flattened": "torch.distributed.fsdp._common_utils",
    "_is_flat_param": "torch.distributed.fsdp._flat_param",
    "_is_param": "torch.nn.parameter",
    "_is_accelerate_prepared": "accelerate.accelerator",
    "_is_expert_parallel": "transformers.integrations.moe",
}
_SDPA, _LENGTHS = "_scaled_dot_product", "cum_seq_q cum_seq_k max_q max_k"
# The kernels' arguments that we pass by position, and how many results we unpack.
SCHEMAS = {
    f"{_SDPA}_flash_attention_for_cpu": ("query key value dropout_p is_causal", 2),
    f"{_SDPA}_flash_attention_for_cpu_backward": (
        "grad_out query key value out logsumexp dropout_p is_causal",
        3,
    ),
    f"{_SDPA}_flash_attention": ("query key value dropout_p is_causal", 9),
    f"{_SDPA}_flash_attention_backward": (
        f"grad_out query key value out logsumexp {_LENGTHS} dropout_p is_causal philox_seed philox_offset",
        3,
    ),
    f"{_SDPA}_cudnn_attention": (
        "query key value attn_bias compute_log_sumexp dropout_p is_causal",
        9,
    ),
    f"{_SDPA}_cudnn_attention_backward": (
        f"grad_out query key value out logsumexp philox_seed philox_offset attn_bias {_LENGTHS} dropout_p is_causal",
        3,
    ),
    f"{_SDPA}_efficient_attention": (
        "query key value attn_bias compute_log_sumexp dropout_p is_causal",
        4,
    ),
    f"{_SDPA}_efficient_attention_backward": (
        "grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p grad_input_mask is_causal",
        4,
    ),
    "_flash_attention_forward": (
        f"query key value {_LENGTHS} dropout_p is_causal return_debug_mask",
        5,
    ),
    "_flash_attention_backward": (
        f"grad_out query key value out logsumexp {_LENGTHS} dropout_p is_causal rng_state unused",
        3,
    ),
}
OF_PYTHON = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_getframe",
    "_make",
    "_operator",
    "_replace",
}
WORD_PARTS = {
    "_Base",
    "_native_",
    "_runtime",
    "_steps_per_second",
}  # strings that only look like names
OUR_MARKS = {"_enclosing_boundary", "_inside_context_parallel", "_real"}


def resolved(path):
    pytest.importorskip(re.split("[.:]", path)[0])
    return pkgutil.resolve_name(path)


def has(owner, name):
    if hasattr(owner, name):
        return True
    try:
        source = inspect.getsource(owner) if inspect.isclass(owner) else ""
    except (OSError, TypeError):
        return False
    return bool(re.search(rf"^\s+(self\.)?{name}(: .*| = .*)$", source, re.MULTILINE))


@pytest.mark.parametrize("path", PRIVATE)
def test_the_private_names_are_there(path):
    owner = resolved(path)
    for entry in PRIVATE[path].split():
        name, *parameters = re.findall(r"[\w|]+", entry)
        assert any(has(owner, one) for one in name.split("|")), f"{path} has lost {name}"
        if parameters:
            found = list(inspect.signature(getattr(owner, name)).parameters)
            assert found[: len(parameters)] == parameters, f"{name} of {path} now takes {found}"


@pytest.mark.parametrize("mark", MARKS)
def test_the_marks_are_still_read(mark):
    assert mark in inspect.getsource(resolved(MARKS[mark])), f"{MARKS[mark]} has lost {mark}"


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_kernels_take_their_arguments_in_this_order(name):
    (arguments, results), schema = SCHEMAS[name], getattr(torch.ops.aten, name).default._schema
    found = " ".join(argument.name for argument in schema.arguments)
    assert found.startswith(arguments) and len(schema.returns) == results, f"it is now {schema}"


def private_names(path):
    """Those that a module defines, those that it uses, and those that are plainly torch's."""
    defined, used, of_torch = set(), set(), set()
    reads_strings = {"_compat", "_integrations"} & set(path.parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(ast.unparse(node).rpartition(".")[2])
        elif isinstance(node, ast.Attribute):
            used.add(node.attr)
            if re.fullmatch(
                r"(torch|dist|nn|F|Tensor|DTensor|aten)(\.\w+)*", ast.unparse(node.value)
            ):
                of_torch.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = re.findall(r"\w+", ast.unparse(node))
            (of_torch if words[1] == "torch" else used).update(words * (words[1] != "dtensor_cp"))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            used.add(ast.unparse(node.args[1]).strip("'"))
        elif isinstance(node, ast.Constant) and reads_strings:
            used.add(str(node.value))
    sets = defined, used | of_torch, of_torch
    return [{name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} for names in sets]


def test_each_private_name_is_in_a_table_and_those_of_torch_are_used_in_one_package():
    root = Path(dtensor_cp.__path__[0])
    files = {path: private_names(path) for path in root.rglob("*.py")}
    own = reduce(
        set.union, (defined for defined, _, _ in files.values()), OUR_MARKS | OF_PYTHON | WORD_PARTS
    )
    listed = set(re.findall(r"\w+", str([PRIVATE, MARKS, SCHEMAS])))
    for path, (_, used, of_torch) in files.items():
        foreign = {name for name in used - own | of_torch if not name.startswith("_dtensor_cp")}
        assert not foreign - listed, f"Add these to PRIVATE: {foreign - listed}, of {path}"
        assert "_compat" in path.parts or not of_torch, f"Move these from {path} to _compat/."


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_kernel_gives_a_natural_lse_and_aligns_causal_at_the_top(dtype):
    q, k, v = (randn(1, *size, 4, seed=i) for i, size in enumerate([(4, 3), (2, 5), (2, 5)]))
    state = _compat.cpu_flash(*(t.to(dtype) for t in (q, k, v)), 0.0, True, scale=0.3)
    for got, wanted in zip(state, dense_attention(q, k, v, causal_mask(3, 5), 0.3), strict=True):
        assert_matches(got, wanted.to(dtype))


def test_the_cpu_kernels_backward_gives_a_tiles_share_from_the_merged_state():
    q, k, v = inputs = [randn(1, 2, 6, 4, seed=i).requires_grad_() for i in range(3)]
    (out, lse), upstream = dense_attention(*inputs), randn(1, 2, 6, 4, seed=3)
    expected = torch.autograd.grad(out, inputs, upstream)
    with torch.no_grad():
        tiles = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        parts = [_compat.cpu_flash_backward(upstream, q, *kv, out, lse, 0.0, False) for kv in tiles]
    dq, dk, dv = zip(*parts, strict=True)
    for got, wanted in zip([sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)], expected, strict=True):
        assert_matches(got, wanted)


def test_the_cpu_kernel_makes_no_nan_of_an_empty_row():
    q, bias = randn(1, 1, 2, 4), torch.tensor([[-math.inf] * 2, [0, 0]], dtype=torch.float64)
    out, _ = _compat.cpu_flash(q, q, q, attn_mask=bias)
    grads = _compat.cpu_flash_backward(q, q, q, q, out, 0 * q[..., 0], 0.0, False, attn_mask=bias)
    assert all(grad.isfinite().all() for grad in grads) and not grads[0][0, 0, 0].any()


def test_autograd_runs_the_youngest_node_that_is_ready():
    x, order = torch.ones((), requires_grad=True), []
    branches = [x * 2 for _ in range(3)]
    for i, branch in enumerate(branches):
        branch.grad_fn.register_prehook(lambda _, i=i: order.append(i))
    torch.stack([branches[1], branches[2], branches[0]]).sum().backward()
    assert order == [2, 1, 0]


class TestCollectives(ProcessTest):
    world_size = 3

    def test_uneven_and_empty_exchanges_match_in_the_order_that_they_start(self):
        sizes = torch.tensor([[0, 2, 0], [3, 0, 0], [0, 0, 0]])  # by sender and receiver
        send, receive = sizes[self.rank].tolist(), sizes[:, self.rank].tolist()
        received = [torch.empty(sum(receive)) for _ in range(2)]
        sent = [torch.full((sum(send),), 10.0 * i + self.rank) for i in range(2)]
        pairs = zip(received, sent, strict=True)
        works = [dist.all_to_all_single(*pair, receive, send, async_op=True) for pair in pairs]
        for work in reversed(works):
            work.wait()
        expected = [[[1] * 3, [11] * 3], [[0] * 2, [10] * 2], [[], []]][self.rank]
        assert [tensor.tolist() for tensor in received] == expected

    def test_a_sum_has_the_same_bits_on_every_rank(self):
        total = randn(1001, seed=self.rank, dtype=torch.float32)
        dist.all_reduce(total)
        first = total.clone()
        dist.broadcast(first, 0)
        assert torch.equal(total, first)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "vocab_size": 5}
    return transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def test_transformers_asks_for_a_mask_by_these_keywords(monkeypatch):
    model, requests = llama(), []
    registry = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS
    monkeypatch.setitem(registry._global_mapping, "sdpa", lambda **asked: requests.append(asked))
    model(torch.zeros(1, 3, dtype=torch.int64))
    (asked,) = requests
    sizes = {"batch_size": 1, "q_length": 3, "kv_length": 3, "q_offset": 0, "kv_offset": 0}
    assert {name: asked.get(name) for name in sizes} == sizes
    assert {"mask_function", "attention_mask", "device", "allow_is_causal_skip"} <= set(asked)


@pytest.mark.parametrize("part", ["", "layers.0"])
def test_an_old_transformers_is_refused(monkeypatch, part):
    module = llama().get_submodule(part)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"needs Transformers 5\.4 or later, not 5\.3"):
        on_threads(1, lambda mesh: parallelize_module(module, mesh, ContextParallel()))
