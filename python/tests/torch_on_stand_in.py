"""Lets a CUDA build of PyTorch compute on the stand-in, where its own kernels cannot run.

The stand-in's device memory is the host's, so each op's CPU kernel runs on it in place of the CUDA
one. Tensors, tracing, autograd, streams and the allocator stay PyTorch's CUDA ones.

In a capture an op only allocates its results. Its kernel becomes a host function of the CUDA graph,
which holds addresses and no tensors. Random ops draw from the CPU's generator when they run, so
each replay draws what an eager call would have, as on a GPU.
"""

import ctypes
import functools
import gc
import warnings

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_process = ctypes.CDLL(None)
LOADED = hasattr(_process, "StandInSet")
_aten = torch.ops.aten
_dry = False
_host_functions = []
_replay_errors = []

# They launch nothing.
_KEPT = ("empty", "set_", "resize_", "_reshape_alias", "record_stream", "is_set_to", "_resize_")
# They choose a CUDA kernel or library by themselves.
_ADDED = ("copy_", "convolution", "convolution_backward")


def _on_meta(value):
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _attend(op, *args, **kwargs):
    """Any of the GPU's attention ops. Its results have the layouts that PyTorch traces."""
    given = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    given.update(zip(given, args, strict=False), **kwargs)
    traced = op(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
    results = tree_map_only(torch.Tensor, lambda x: _empty_like(x, "cpu").zero_(), traced)
    parts, length = (given["query"], given["key"], given["value"]), given["query"].shape[2]
    flags = given["dropout_p"], given["is_causal"]
    options = {"attn_mask": given.get("attn_bias"), "scale": given["scale"]}
    if "out" in given:
        sums = given["logsumexp"].flatten(2)[..., :length]
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = backward(args[0], *parts, given["out"], sums, *flags, **options)
        torch._foreach_copy_(results[:3], gradients)
    else:
        output, sums = _aten._scaled_dot_product_flash_attention_for_cpu(*parts, *flags, **options)
        results[0].copy_(output)
        if results[1] is not None and results[1].numel():
            results[1].flatten(2)[..., :length] = sums
    return results


def _scaled_grouped_mm(a, b, scale_a, scale_b, offs=None, *rest):
    """With what its CUDA kernel checks and asserts beyond what tracing does."""
    assert a.shape[-1] % 16 == 0 and b.shape[-1] % 16 == 0 and a.stride(-1) == b.stride(-2) == 1
    if a.dim() == b.dim() == 2:
        assert (offs % 16 == 0).all()
        scales = scale_a.view(len(offs), -1, 1) * scale_b.view(len(offs), 1, -1)
        return (torch._grouped_mm(a.float(), b.float(), offs) * scales).bfloat16()
    wide = a.float() * scale_a.unsqueeze(-1), b.float() * scale_b.unsqueeze(-2)
    return torch._grouped_mm(*wide, offs).bfloat16()


_ATTENTIONS = [
    getattr(_aten, f"_scaled_dot_product_{kernel}_attention{way}").default
    for kernel in ("flash", "efficient", "cudnn")
    for way in ("", "_backward")
]
# For ops that have no CPU kernel.
_DEFINITIONS = {**decomposition_table, **{op: functools.partial(_attend, op) for op in _ATTENTIONS}}
_DEFINITIONS[_aten._scaled_grouped_mm.default] = _scaled_grouped_mm


def set_to(settings):
    global _dry
    _dry = "dry" in settings.split(";")
    _process.StandInSet(settings.encode())


def count(name):
    _process.StandInCount.restype = ctypes.c_int64
    return _process.StandInCount(name.encode())


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    if value.numel() == 0:
        return alias.resize_(value.shape)
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), alias.device, storage.nbytes()
    )
    return alias.set_(memory, value.storage_offset(), value.shape, value.stride())


def _waits(op, args):
    """Whether its CUDA kernel waits for the stream."""
    if op is _aten.copy_.default:
        return args[0].device != args[1].device and not any(args[2:])
    if op is _aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _call(function, lend, args, kwargs):
    """Gives the results on the GPU, and each that is still to be filled beside the function's."""
    given, unfilled = {}, []

    def lent(value):
        alias = lend(value)
        given[id(alias)] = alias, value
        return alias

    def hand_back(index, result):
        if not isinstance(result, torch.Tensor):
            return result
        _, target = given.get(id(result), (None, None))
        if target is None:
            target = _empty_like(result, "cuda")
        elif target.shape == result.shape:
            return target
        else:
            target.resize_(result.shape)
        unfilled.append((index, target))
        return target

    made = function(*tree_map(lent, args), **tree_map(lent, kwargs))
    indices = iter(range(len(tree_leaves(made))))
    return tree_map(lambda result: hand_back(next(indices), result), made), made, unfilled


def _fill(unfilled, made):
    leaves = tree_leaves(made)
    for index, target in unfilled:
        _on_host(target).copy_(leaves[index])


def _frozen(value):
    """A kernel takes a scalar from the CPU as a launch argument."""
    is_scalar = isinstance(value, torch.Tensor) and value.is_cpu and not value.dim()
    return value.clone() if is_scalar else _on_host(value)


def _record(kernel, args, kwargs, unfilled):
    args, kwargs = tree_map(_frozen, (args, kwargs))
    unfilled = tree_map(_on_host, unfilled)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run(_):
        try:
            with torch.no_grad():
                _fill(unfilled, kernel(*args, **kwargs))
        except Exception as error:
            _replay_errors.append(error)

    _host_functions.append(run)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    torch.cuda.check_error(_process.cudaLaunchHostFunc(stream, run, None))


@torch.no_grad()
def _run_on_host(op, kernel, cuda_kernel, keys, *args, **kwargs):
    if _dry and op in _ATTENTIONS:
        return _call(op, _on_meta, args, kwargs)[0]
    if _dry:
        return cuda_kernel.call_boxed(keys, *args, **kwargs)
    stream, capturing = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
    if _waits(op, args) or not (capturing or stream == torch.cuda.default_stream()):
        stream.synchronize()
    if capturing:
        results, _, unfilled = _call(op, _on_meta, args, kwargs)
        _record(kernel, args, kwargs, unfilled)
        return results
    results, made, unfilled = _call(kernel, _on_host, args, kwargs)
    _fill(unfilled, made)
    # Outside a capture, this one's seed and offset are on the CPU, although traced on the GPU.
    if op is _aten._scaled_dot_product_efficient_attention.default:
        return *results[:2], *made[2:]
    return results


def _replay(replay, graph):
    """Host functions must not call CUDA, as the objects that the collector frees might."""
    collects = gc.isenabled()
    gc.disable()
    try:
        replay(graph)
        if (stream := torch.cuda.current_stream()) != torch.cuda.default_stream():
            stream.synchronize()
    finally:
        if collects:
            gc.enable()
    if _replay_errors:
        first = _replay_errors[0]
        _replay_errors.clear()
        raise first


@functools.cache
def install():
    """The kernels stay replaced while the result lives, which the cache sees to."""
    replay = torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: _replay(replay, graph)
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        if space != "aten" or packet.startswith(_KEPT) or not (has("CUDA") or packet in _ADDED):
            continue
        op = getattr(getattr(_aten, packet), overload or "default")
        on_host = op if has("CPU") or has("CompositeExplicitAutograd") else _DEFINITIONS.get(op)
        if on_host and not op.is_view:
            cuda_kernel = torch.library.get_kernel(op, "CUDA")
            kernel = functools.partial(_run_on_host, op, on_host, cuda_kernel)
            with warnings.catch_warnings(action="ignore"):
                library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)
    return library
