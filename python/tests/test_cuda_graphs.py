"""Compiled calls in CUDA graphs, on a GPU or on the stand-in, against the same calls uncaptured."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh_compiler  # noqa: F401
from llama import batch, make_llama
from on_cuda import library_log, neither_waiting_nor_allocating  # noqa: F401
from torch import nn

import graphopt
from graphopt import backend


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def warm_up(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay():
        graph.replay()
        return result.clone()

    return replay


@pytest.mark.parametrize("options", [{}, {"fp8": "delayed"}], ids=["bfloat16", "delayed"])
def test_a_caller_captures_a_llamas_training_step(options):
    model = make_llama(depth=1)
    model.embedding = nn.Sequential(model.embedding, nn.Dropout(0.25))
    optimized = compiled(model.to("cuda", torch.bfloat16), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    batches = [[part.cuda() for part in batch(index, rows=2)] for index in range(3)]
    inputs, weights = copy.deepcopy((batches[0], model.state_dict()))

    def step():
        optimizer.zero_grad()
        loss = optimized(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def train(step, scales, seed=None):
        model.load_state_dict(weights)
        backend.load_fp8_state_dict(model, scales)
        if seed is not None:
            torch.manual_seed(seed)
        losses = []
        with neither_waiting_nor_allocating():
            for parts in batches:
                torch._foreach_copy_(inputs, parts)
                losses.append(step())
        return torch.stack(losses), copy.deepcopy(model.state_dict()), backend.fp8_state_dict(model)

    warm_up(step)
    scales = backend.fp8_state_dict(optimized)
    assert bool(scales) == bool(options)
    expected = [train(step, scales, seed=1), train(step, {}, seed=2)]
    backend.load_fp8_state_dict(model, {name: x.cpu() for name, x in scales.items()})
    replay = captured(step)
    assert_equal([train(replay, scales, seed=1), train(replay, {}, seed=2)], expected)
    assert not torch.equal(train(replay, {})[0], expected[1][0])
    assert any("attention" in fallback.op for fallback in backend.report().fallbacks)


def test_delayed_scaling_of_a_layer_that_runs_twice_is_replayed():
    layer = nn.Linear(16, 16, bias=False).cuda()
    optimized = compiled(layer, fp8="delayed", fp8_history=4)
    x = torch.ones(16, 16, device="cuda")

    def step():
        return torch.autograd.grad([optimized(x), optimized(2 * x)], layer.weight, [x, x])[0]

    warm_up(step)
    replay = captured(step)
    for size in (3, 2):
        x.fill_(size)
        replay()
    state = backend.fp8_state_dict(layer)
    assert state["fp8.weight.input_amax_history"].tolist() == [4, 6, 2, 0]

    # A replay would make the state anew each time.
    other = compiled(copy.deepcopy(layer), fp8="delayed", fp8_history=4)
    with pytest.raises(graphopt.InvalidError, match="one whole step before"):
        captured(lambda: other(x + 1))


@pytest.fixture
def replays(monkeypatch):
    """Gets an item for each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


def notes():
    return [note for graph in backend.report().graphs for note in graph.notes]


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh() * self.calls


def test_reduce_overhead_replays_training_for_each_size(replays):
    model = Counting()
    ours = copy.deepcopy(model).cuda()
    optimized = torch.compile(ours, backend="graphopt", mode="reduce-overhead", dynamic=True)

    def step(model, x):
        model.zero_grad()
        y = model(x)
        y.backward(x)
        with torch.no_grad():
            model.weight -= 0.1 * model.weight.grad
        return [part.detach().cpu() for part in (y, model.bias.grad, model.calls)]

    for rows in (5, 5, 5, 7, 7, 5, 7):
        x = torch.randn(rows, 16)
        replays.clear()
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(optimized, x.cuda()), step(model, x), rtol=1e-4, atol=1e-4)
    assert len(replays) == 2 and notes() == []


def test_max_autotune_replays_new_draws_and_leaves_the_capture_to_a_caller(replays):
    optimized = torch.compile(lambda x: F.dropout(x, 0.5), backend="graphopt", mode="max-autotune")
    x = torch.ones(256, device="cuda")
    results = [optimized(x).clone() for _ in range(4)]
    assert len(replays) == 3
    replay = captured(lambda: optimized(x))
    results += [replay(), replay()]
    assert len({tuple(result.tolist()) for result in results}) == 6


def test_frozen_weights_that_change_reach_the_replays(replays):
    model = nn.Sequential(nn.Linear(16, 16)).cuda()
    function = lambda x: x @ model[0].weight.exp()  # noqa: E731
    optimized, x = compiled(function, freeze=True, cuda_graphs=True), torch.randn(4, 16).cuda()
    with torch.no_grad():
        for _ in range(2):
            model[0].weight.neg_()
            for _ in range(3):
                torch.testing.assert_close(optimized(x), function(x), rtol=1e-4, atol=1e-4)
    assert len(replays) == 4


@torch.library.custom_op("graphopt_tests::peak", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def peak(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, x.max().item())


peak.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: peak(x), "cannot capture graphopt_tests.peak"),
        (lambda x, _: x.cpu(), "is on cpu"),
        (lambda x, _: x.nonzero(), "depends on a tensor's values"),
        (lambda x, n: x + n, "an integer that varies"),
        (lambda x, _: x.neg_(), "writes an input that may move"),
    ],
    ids=["wait", "cpu", "size", "number", "write"],
)
def test_what_cannot_be_replayed_runs_and_says_why(function, reason, replays):
    optimized = compiled(function, dynamic=True, cuda_graphs=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for number in (5, 6, 6, 6):
            x = torch.randn(8).relu()
            assert_equal(optimized(x.cuda(), number).cpu(), function(x, number))
    assert replays == [] and [reason in note for note in notes()] == [True]


def test_delayed_scaling_is_not_replayed_by_the_mode(replays):
    layer = nn.Linear(16, 16, bias=False).cuda()
    optimized = compiled(layer, fp8="delayed", fp8_history=4, cuda_graphs=True)
    for size in (1.0, 2.0, 3.0):
        x = torch.full((16, 16), size, device="cuda")
        optimized(x).backward(x)
    assert backend.fp8_state_dict(layer)["fp8.weight.input_amax_history"].tolist() == [3, 2, 1, 0]
    forward, backward = (note for note in notes() if "CUDA graph" in note)
    assert replays == [] and "delayed scaling" in forward and "its forward graph" in backward


def test_replays_go_on_beside_a_backward_graph_that_is_not_replayed(replays):
    class Peaked(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.neg()

        @staticmethod
        def backward(_, gradient):
            return peak(gradient)

    optimized, kept = compiled(lambda x: Peaked.apply(x), cuda_graphs=True), []
    for _ in range(4):
        x = torch.randn(8, device="cuda", requires_grad=True)
        kept.append(optimized(x))
        assert_equal((kept[-1], *torch.autograd.grad(kept[-1], x, x)), (-x, peak(x.detach())))
    assert len(replays) == 3 and ["cannot capture" in note for note in notes()] == [True]
