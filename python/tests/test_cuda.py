"""CUDA tensors through the CUDA back end, on a GPU or on the stand-in, against the CPU."""

import contextlib
import copy
import functools
import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torch_on_stand_in as stand_in
from compiling import compiled, computed_by_pytorch, error, fresh_compiler, results_and_gradients  # noqa: F401
from experts import Experts
from llama import Block, batch, make_llama, train
from on_cuda import library_log, neither_waiting_nor_allocating  # noqa: F401
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import graphopt
from graphopt import backend
from graphopt.backend import _transformers
from graphopt.backend._placement import BETTER

# Two roundings of every element, as in `graphopt verify`.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def on_gpu(values):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().cuda().requires_grad_(x.requires_grad), values
    )


def left_to_better_kernels():
    """The ops that PyTorch computes, which must all be of that kind."""
    fallbacks = [f for f in backend.report().fallbacks if "moves no data" not in f.reason]
    assert {fallback.reason for fallback in fallbacks} <= {BETTER}
    return [fallback.op.split(".")[1] for fallback in fallbacks if fallback.op != "getitem"]


def assert_like_cpu(function, *inputs, dtype=torch.float32, dynamic=None, in_pytorch=()):
    """Results, written inputs and gradients."""
    moved = copy.deepcopy(function).cuda() if isinstance(function, nn.Module) else function
    ours = results_and_gradients(compiled(moved, dynamic), on_gpu(inputs))
    theirs = results_and_gradients(function, inputs)
    for got, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        assert got.is_cuda and (got.dtype, got.shape) == (expected.dtype, expected.shape)
        distance = (got.cpu().double() - expected.double()).norm()
        assert distance <= TOLERANCES[dtype] * expected.double().norm()
    assert left_to_better_kernels() == list(in_pytorch)


@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [
        ("float32", "delayed"),
        ("bfloat16", "delayed"),
        ("bfloat16", "current"),
        ("bfloat16", "rowwise"),
        ("bfloat16", "mxfp8"),
        # The stand-in takes long over its kernels, and has them in the C++ tests.
        *[("bfloat16", "blockwise")] * (not stand_in.LOADED),
    ],
)
def test_llama_trains_in_fp8_with_the_losses_of_the_cpu(dtype, recipe):
    def losses(device):
        torch._dynamo.reset()
        backend.clear_report()
        model = make_llama(depth=1).to(device, getattr(torch, dtype))
        batches = [[part.to(device) for part in batch(step)] for step in range(20)]
        return train(compiled(model, fp8=recipe, fp8_skip="head"), batches).cpu().float()

    expected, got = losses("cpu"), losses("cuda")
    # Sums in another order flip a few FP8 roundings, which is a part of what FP8 itself may cost.
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0)
    assert got[-1] < 0.75 * got[0]
    graphs = backend.report().graphs
    assert [graph.kind for graph in graphs] == ["forward", "backward"]
    assert len(graphs[0].fp8_converted) == 21
    assert all("attention" in op for op in left_to_better_kernels())
    # Hopper has no MX product. Every other must be cuBLASLt's, in FP8.
    notes = [note for graph in graphs for note in graph.notes]
    assert [
        note for note in notes if "has no block scales" not in note and "leaves" not in note
    ] == []


def test_a_blockwise_operand_is_saved_as_the_backward_pass_reads_it():
    model, x = nn.Linear(256, 128, bias=False).bfloat16(), torch.randn(100, 256).bfloat16()
    expected = results_and_gradients(compiled(model, fp8="blockwise"), (x,))
    run, saved = compiled(copy.deepcopy(model).cuda(), dynamic=True, fp8="blockwise"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = results_and_gradients(run, on_gpu((x,)))
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert error(ours.cpu().float(), theirs.float()) < 2**-6
    assert [t.shape[0] for t in saved if t.dtype == torch.float8_e4m3fn] == [256]


@pytest.mark.parametrize("recipe", [None, "rowwise", "blockwise"])
def test_experts_go_to_pytorchs_grouped_kernels_and_their_routing_does_not(recipe):
    model, x = Experts().bfloat16(), torch.randn(70, 128).bfloat16().requires_grad_()
    # The last expert is never chosen.
    x.data[:, 0], model.router.weight.data[-1, 0] = 1, -100
    options = {"fp8": recipe, "fp8_skip": "router"} if recipe else {}
    expected = results_and_gradients(compiled(model, **options), (x,))
    backend.clear_report()
    run = compiled(copy.deepcopy(model).cuda(), **options)
    got = results_and_gradients(run, on_gpu((x,)))
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        # What is rounded otherwise flips a later FP8 rounding now and then.
        assert error(ours.cpu().float(), theirs.float()) < (1 / 16 if recipe else 2**-6)
    assert not got[2][-1][-1].any()
    in_fp8 = recipe == "rowwise" and torch.cuda.get_device_capability()[0] == 9
    assert left_to_better_kernels() == ["_scaled_grouped_mm" if in_fp8 else "_grouped_mm"] * 6
    forward = backend.report().graphs[0]
    assert len(forward.fp8_converted) == (6 if recipe else 0)
    assert any("rounded to bf16" in note for note in forward.notes) == bool(recipe and not in_fp8)


@pytest.mark.parametrize("options", [{}, {"fp8": "rowwise"}])
def test_experts_in_f32(options):
    # What replaces Transformers' op, which need not be installed here.
    by_experts = torch.compiler.allow_in_graph(_transformers._by_experts)

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(3, 35, 35) / 35)

        def forward(self, x, ends):
            return by_experts(x, self.experts.mT, ends)

    model, inputs = Stack(), (torch.randn(20, 35, requires_grad=True), torch.tensor([9, 9, 20]))
    expected = results_and_gradients(compiled(model, **options), inputs)
    backend.clear_report()
    got = results_and_gradients(compiled(copy.deepcopy(model).cuda(), **options), on_gpu(inputs))
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert error(ours.cpu().float(), theirs.float()) < (1 / 16 if options else 1e-5)
    kernel = "_scaled_grouped_mm" if torch.cuda.get_device_capability()[0] == 9 else "_grouped_mm"
    assert left_to_better_kernels() == ([kernel] * 3 if options else [])


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_attention_that_pytorch_traces_for_a_gpu(kernel):
    def attend(query, key, value):
        if not query.is_cuda:
            wide = (part.float() for part in (query, key, value))
            return F.scaled_dot_product_attention(*wide, is_causal=True).bfloat16()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    parts = [torch.randn(2, 24, 2, 16).bfloat16().transpose(1, 2).requires_grad_() for _ in "qkv"]
    op = f"_scaled_dot_product_{kernel.lower()}"
    assert_like_cpu(attend, *parts, dtype=torch.bfloat16, in_pytorch=[op, f"{op}_backward"])


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_convolution_and_batch_norm_train(layout):
    layout = getattr(torch, layout)
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    x = torch.randn(2, 8, 6, 6).to(memory_format=layout).requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ops = ["convolution", "convolution_backward"]
        assert_like_cpu(model.to(memory_format=layout), x, in_pytorch=ops)


def test_norms_of_every_length_through_one_graph():
    model = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 32), nn.LayerNorm(32))
    for rows in (3, 10):
        assert_like_cpu(model, torch.randn(rows, 16, requires_grad=True), dynamic=True)


def test_autocast():
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8))
    x, optimized = torch.randn(4, 16), compiled(copy.deepcopy(model).cuda())
    with torch.autocast("cuda", torch.bfloat16):
        y = optimized(x.cuda())
    y.float().sum().backward()
    model(x).sum().backward()
    assert y.dtype == torch.bfloat16 and computed_by_pytorch() == []
    for ours, theirs in zip(optimized.parameters(), model.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() <= 2**-6 * theirs.grad.norm()


def test_inputs_that_are_written_strided_or_at_an_odd_address():
    def function(cache, row, position):
        cache.index_copy_(0, position, row.tanh())
        return cache.sum(0)

    assert_like_cpu(function, torch.randn(6, 5), torch.randn(1, 5), torch.tensor([4]))
    whole = torch.randn(9, 5)
    view = compiled(torch.sin)(whole.cuda()[1::2, 1:])
    torch.testing.assert_close(view.cpu(), whole[1::2, 1:].sin())


def test_a_written_input_and_an_operand_of_a_product_at_odd_addresses():
    def function(x, total):
        return total.add_(x @ x).sum()

    whole = torch.randn(35)
    ours = whole.cuda()
    got, expected = (
        call(memory[1:17].view(4, 4), memory[19:].view(4, 4))
        for call, memory in [(compiled(function), ours), (function, whole)]
    )
    torch.testing.assert_close((got.cpu(), ours.cpu()), (expected, whole))


def test_attention_reads_a_cache_that_is_written_in_place():
    def decode(keys, values, query, row, position):
        keys.index_copy_(2, position, row * 2)
        values.index_copy_(2, position, -row)
        seen = torch.arange(keys.shape[2], device=row.device) <= position
        return F.scaled_dot_product_attention(query, keys, values, seen[None]) * 2

    optimized, caches = compiled(decode), [torch.randn(1, 2, 2048, 32) for _ in "kv"]
    ours = on_gpu(caches)
    for position in (3, 2047, 0):
        step = torch.randn(1, 2, 1, 32), torch.randn(1, 2, 1, 32), torch.tensor([position])
        moved = on_gpu(step)
        torch.cuda.reset_peak_memory_stats()
        got = optimized(*ours, *moved)
        assert (
            torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < ours[0].nbytes / 4
        )
        torch.testing.assert_close(got.cpu(), decode(*caches, *step), rtol=1e-4, atol=1e-4)
        assert all(torch.equal(a.cpu(), b) for a, b in zip(ours, caches, strict=True))
    assert left_to_better_kernels() == ["_scaled_dot_product_efficient_attention"]


def test_a_compiled_adamw():
    theirs = [nn.Parameter(torch.randn(shape)) for shape in [(5, 3), (7,), (4, 8)]]
    ours = [nn.Parameter(weight.detach().cuda()) for weight in theirs]
    step, expected_step = compiled(torch.optim.AdamW(ours).step), torch.optim.AdamW(theirs).step
    for index in range(3):
        for weight, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            weight.grad = other.grad.cuda()
        with neither_waiting_nor_allocating() if index else contextlib.nullcontext():
            step()
        expected_step()
        torch.testing.assert_close(ours, theirs, check_device=False)
    assert computed_by_pytorch() == []


def test_products_follow_pytorchs_precision(library_log, request):  # noqa: F811
    optimized, x = compiled(lambda x: x @ x), torch.randn(16, 16)
    choose = functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    request.addfinalizer(functools.partial(choose, torch.backends.cuda.matmul.fp32_precision))
    for precision in ("ieee", "tf32"):
        choose(precision)
        error = (optimized(x.cuda()).cpu() - x @ x).norm() / (x @ x).norm()
        assert ("TF32" in library_log.read_text().splitlines()[-1]) == (precision == "tf32")
        assert error < (2**-9 if precision == "tf32" else 1e-6)


def test_a_scalar_on_the_host_beside_tensors_on_the_gpu():
    x, factor = torch.randn(8), torch.tensor(3.0)
    result = compiled(lambda x, factor: (x.sin() * factor).cos())(x.cuda(), factor)
    torch.testing.assert_close(result.cpu(), (x.sin() * factor).cos())
    assert computed_by_pytorch() == []


def test_dropout_follows_the_seed():
    optimized = compiled(lambda x: F.dropout(x, 0.5).square())
    x = torch.ones(4096, device="cuda", requires_grad=True)
    torch.manual_seed(1)
    first, second = optimized(x), optimized(x)
    torch.manual_seed(1)
    assert torch.equal(optimized(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], 2 * first)
    assert computed_by_pytorch() == []


BAD_INDEX = """
import torch
from graphopt.backend import compile_graph

embed = torch.compile(torch.nn.functional.embedding, backend=compile_graph)
weight = torch.ones(4, 8).cuda()
for last in (3, 4):
    print("index", last, "gives", embed(torch.tensor([1, last]).cuda(), weight).cpu().sum().item())
"""


def test_a_bad_index_is_a_device_assert():
    """That ends the CUDA context, so it gets a process of its own."""
    done = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True)
    assert "index 3 gives 16" in done.stdout and "index 4" not in done.stdout
    assert done.returncode != 0 and "out of" in done.stdout + done.stderr


def test_side_streams_see_results_in_their_order():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    optimized = compiled(copy.deepcopy(model).cuda())
    streams, inputs = [torch.cuda.Stream() for _ in range(2)], torch.randn(6, 32, 64)
    torch.cuda.synchronize()
    results = []
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            y = optimized(x.to("cuda", non_blocking=True))
            results.append([y, *torch.autograd.grad(y.square().sum(), optimized.parameters())])
    for index, (x, ours) in enumerate(zip(inputs, results, strict=True)):
        with torch.cuda.stream(streams[index % 2]):
            ours = [part.cpu() for part in ours]
        y = model(x)
        theirs = [y, *torch.autograd.grad(y.square().sum(), model.parameters())]
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_an_exported_program_runs_where_it_was_recorded():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.GELU()), torch.randn(3, 8)
    program = torch.export.export(copy.deepcopy(model).cuda(), (x.cuda(),))
    executable = graphopt.Executable(graphopt.optimize(graphopt.from_torch(program)))
    assert executable.plan.device == "cuda"
    torch.testing.assert_close(executable(x.cuda()).cpu(), model(x))
    torch.testing.assert_close(executable(x), model(x))


@pytest.mark.skipif(not stand_in.LOADED, reason="the stand-in is not loaded")
class TestStandIn:
    @pytest.mark.parametrize("call", ["cublasLtMatmulAlgoGetHeuristic", "cudaLibraryLoadData"])
    def test_a_library_that_fails_is_an_error(self, call):
        x = torch.randn(8, 8).cuda()
        stand_in.set_to(f"fail={call}")
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=call):
            compiled(lambda x: (x @ x).sin())(x)

    def test_running_out_of_memory_is_pytorchs_error_and_writes_nothing(self):
        x = torch.ones(2**16).cuda()
        stand_in.set_to("memory=1000000")
        with pytest.raises(torch.OutOfMemoryError):
            compiled(lambda x: x.neg_()[:, None] + x)(x)
        assert x.cpu().eq(1).all()

    def test_a_refusal_is_a_warning_also_when_it_comes_with_a_later_shape(
        self, caplog, monkeypatch
    ):
        monkeypatch.delenv("GRAPHOPT_LIBRARY_LOG")
        optimized = compiled(lambda x, w: x @ w, dynamic=True)
        w = torch.randn(8, 4)
        stand_in.set_to("refuse=* 7]*")
        for rows, warnings in [(5, 0), (7, 1), (7, 1)]:
            x = torch.randn(rows, 8)
            with caplog.at_level(logging.WARNING, "graphopt"):
                torch.testing.assert_close(optimized(x.cuda(), w.cuda()).cpu(), x @ w)
            assert len([r for r in caplog.records if "slower fallback" in r.message]) == warnings

    @pytest.fixture
    def dry(self):
        """PyTorch keeps memory by stream, so no other test gets addresses that have none behind."""
        stand_in.set_to("dry")
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield
            torch.cuda.synchronize()

    def test_a_dry_run_of_a_full_size_mlp_is_counted(self, dry):
        with torch.device("cuda"):
            block = Block(8192, 64).bfloat16()
            x = torch.empty(16384, 8192, dtype=torch.bfloat16, requires_grad=True)
        optimized = compiled(
            lambda x: block.down(F.silu(block.gate(x)) * block.up(x)), fp8="current"
        )
        for step in range(3):
            torch.cuda.synchronize()
            stand_in.set_to("dry")
            torch.autograd.grad(optimized(x), [x, block.up.weight], x)
            assert stand_in.count("compilations") == (2 if step == 0 else 0)
        assert stand_in.count("allocations") == stand_in.count("waits") == 0
        torch.cuda.synchronize()
        assert 9 < stand_in.count("launches") < 40
        assert stand_in.count("bytes") > 2**30

    def test_decoding_compiles_kernels_only_for_the_first_lengths(self, dry):
        with torch.device("meta"):
            model = make_llama(width=2048, heads=16, depth=1).bfloat16().to_empty(device="cuda")
        with torch.device("cuda"):
            token = torch.empty(1, 1, dtype=torch.int64)
            keys, values = (torch.empty(1, 8, 5, 128, dtype=torch.bfloat16) for _ in "kv")
        optimized, caches = compiled(model.decode), [[keys, values]]
        with torch.no_grad():
            for _ in range(3):
                token = optimized(token, caches)
            stand_in.set_to("dry")
            with neither_waiting_nor_allocating():
                for _ in range(197):
                    token = optimized(token, caches)
        assert caches[0][0].shape[2] == 205 and stand_in.count("compilations") == 0
        assert all("attention" in op for op in left_to_better_kernels())


def test_an_audit_has_the_figures_of_the_cpu():
    def errors(device):
        backend.clear_audit()
        torch.manual_seed(0)
        layer, x = nn.Linear(32, 16, bias=False), torch.randn(16, 32)
        with torch.no_grad():
            compiled(layer.to(device), fp8_audit=True)(x.to(device))
        (product,) = backend.audit().data["layers"][0]["products"]
        return [outcome["error"] for outcome in product["recipes"].values()]

    assert errors("cuda") == pytest.approx(errors("cpu"), rel=0.02)


def test_complex_rope_stays_in_the_plan():
    def rope(x, table):
        pairs = torch.view_as_complex(x.view(5, 4, 2)) * torch.view_as_complex(table)
        return torch.view_as_real(pairs).flatten(1).sin()

    assert_like_cpu(rope, torch.randn(5, 8, requires_grad=True), torch.randn(5, 4, 2))
