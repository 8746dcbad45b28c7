"""torch.compile gives what eager PyTorch does, and says what it left there."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, computed_by_pytorch, fresh_compiler  # noqa: F401
from llama import batch, make_llama, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphopt
from graphopt import backend
from graphopt.pattern_matcher import clear_replacements

calls = []


@torch.library.custom_op("backend_test::twice", mutates_args=())
def twice(x: torch.Tensor, label: str) -> torch.Tensor:
    calls.append((label, x.stride()))
    return 2 * x


twice.register_fake(lambda x, label: 2 * x)
twice.register_autograd(lambda _, gradient: (twice(gradient, "backward"), None))


def test_llama_trains_with_the_losses_of_eager():
    batches = [batch(step) for step in range(20)]
    expected = train(make_llama(), batches)
    losses = train(compiled(make_llama()), batches)
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-4)
    assert losses[-1] < 0.75 * losses[0]
    report = backend.report()
    assert [(g.kind, g.segments) for g in report.graphs] == [("forward", 1), ("backward", 1)]
    assert report.share > 0.95
    assert computed_by_pytorch() == []


def test_one_graph_serves_every_shape():
    model = make_llama(depth=1)
    optimized = compiled(model, dynamic=True)
    for rows, length in [(3, 7), (5, 12), (2, 33)]:
        assert_like_eager(model, optimized, *batch(0, rows, length))
    assert len(backend.report().graphs) == 2
    assert backend.report().share > 0.95


def test_inference_follows_a_change_of_shape():
    model = make_llama(depth=1)
    optimized = compiled(model)
    with torch.no_grad():
        for rows, length in [(3, 7), (5, 12), (2, 33)]:
            inputs = batch(0, rows, length)
            torch.testing.assert_close(optimized(*inputs), model(*inputs))
    assert [graph.kind for graph in backend.report().graphs] == ["inference"] * 2
    assert computed_by_pytorch() == []


def test_custom_op_and_graph_break(caplog):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 6), nn.Linear(6, 3)

        def forward(self, x):
            x = twice(self.first(x).tanh(), "forward").sin()
            torch._dynamo.graph_break()
            return self.second(x).relu()

    model = Model()
    with caplog.at_level(logging.WARNING, "graphopt"):
        assert_like_eager(model, compiled(model), torch.randn(5, 8, requires_grad=True))
    report = backend.report()
    assert [graph.segments for graph in report.graphs] == [2, 1, 1, 2]
    assert computed_by_pytorch() == ["backend_test.twice.default"] * 2
    (fallback,) = (f for f in report.graphs[0].fallbacks if "twice" in f.op)
    assert "test_backend.py" in fallback.source
    assert fallback.reason in str(report) and fallback.reason in caplog.text


def test_what_stays_keeps_its_order_and_its_operands_strides():
    def function(x):
        wide = x.exp()
        first = twice(wide.t(), "first")
        second = twice(wide[:, ::2], "second")
        return twice(x.t().cos(), "third") + first, second.sum()

    x = torch.randn(4, 6)
    calls.clear()
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert calls[:3] == calls[3:] == [("first", (1, 6)), ("second", (6, 2)), ("third", (1, 6))]


def test_an_operand_with_gaps_keeps_them():
    def function(x):
        return twice(torch.empty_strided((4, 3), (8, 2)).copy_(x.exp()), "gaps")

    x = torch.randn(4, 3)
    calls.clear()
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert calls == [("gaps", (8, 2))] * 2


def test_sizes_that_depend_on_data_stay_in_pytorch():
    def function(x):
        return x.sin()[x > 0].exp().sum() * x.cos()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        optimized = compiled(function)
        for x in (torch.randn(9), -torch.ones(9)):
            assert_like_eager(function, optimized, x)
    assert "aten.exp.default" in computed_by_pytorch()
    assert "aten.cos.default" not in computed_by_pytorch()


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_and_aliases_of_eager(dynamic):
    def function(x, image):
        y = x * 2
        whole = (x + 1).t()
        return y, y[1:], y.t(), x[0], x.clone(), whole, image.relu(), x.sum(0).expand(3, -1)

    def layout(inputs, results):
        memory = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *results)]
        return [memory.index(m) for m in memory], [
            (r.stride(), r.storage_offset()) for r in results
        ]

    inputs = torch.randn(4, 6), torch.randn(2, 3, 5, 7).to(memory_format=torch.channels_last)
    results, expected = compiled(function, dynamic)(*inputs), function(*inputs)
    torch.testing.assert_close(results, expected)
    assert layout(inputs, results) == layout(inputs, expected)


def test_inputs_are_written_also_when_they_overlap():
    def function(a, b):
        before = a * 1
        a[1:].mul_(2)
        a[::2] = 7
        return before, a + b

    optimized = compiled(function)
    assert_like_eager(function, optimized, torch.randn(6), torch.randn(6))
    assert computed_by_pytorch() == []
    torch._dynamo.reset()
    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    torch.testing.assert_close(optimized(ours[:6], ours[2:]), function(theirs[:6], theirs[2:]))
    torch.testing.assert_close(ours, theirs)


def test_as_strided_sees_the_storage_of_an_input():
    def function(x):
        return x.as_strided((2, 2), (1, 2), 1) * 2

    optimized, whole = compiled(function), torch.randn(20)
    for x in (whole[:6], whole[5:11]):
        torch.testing.assert_close(optimized(x), function(x))


def test_batch_norm_updates_its_statistics():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())

    model, expected, x = make(), make(), torch.randn(2, 3, 6, 6)
    optimized = compiled(model)
    for _ in range(2):
        assert_like_eager(expected, optimized, x, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_later_calls_leave_results_and_saved_tensors_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    inputs = torch.randn(3, 4, 8)

    def run(function):
        results = [function(x) for x in inputs]
        return results, [torch.autograd.grad(y.square().sum(), model.parameters()) for y in results]

    torch.testing.assert_close(run(compiled(model)), run(model))


def test_autocast():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_like_eager(model, compiled(model), torch.randn(4, 16), rtol=1.6e-2, atol=1.6e-2)
    assert computed_by_pytorch() == []


@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True)],
    ids=lambda norm: type(norm).__name__,
)
def test_a_norm_with_f32_weights_trains_under_autocast(norm):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), norm)
    eager = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_like_eager(eager, compiled(model), torch.randn(3, 4, 8), rtol=1.6e-2, atol=1.6e-2)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert computed_by_pytorch() == []


@pytest.mark.parametrize("recomputed", [False, True])
def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(recomputed):
    def drop(x):
        return F.dropout(x, 0.5).square()

    optimized = compiled(
        lambda x: checkpoint(drop, x, use_reentrant=False) if recomputed else drop(x)
    )
    x = torch.ones(4096, requires_grad=True)
    torch.manual_seed(1)
    first, second = optimized(x), optimized(x)
    torch.manual_seed(1)
    assert torch.equal(optimized(x), first) and not torch.equal(first, second)
    assert 0.45 < (first == 0).float().mean() < 0.55
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], 2 * first)
    assert recomputed or computed_by_pytorch() == []


def test_fallback_random_draws_what_eager_does():
    def function(x):
        return F.dropout(x.sin(), 0.3) + torch.rand_like(x)

    optimized, x = compiled(function, fallback_random=True), torch.randn(64)
    torch.manual_seed(1)
    result = optimized(x)
    torch.manual_seed(1)
    torch.testing.assert_close(result, function(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rule_may_put_in_a_custom_op(dynamic, request):
    def search(x):
        return x.sinh() / x.sinh() * x * 2

    def replace(x):
        return twice(x, "rule")

    def function(x, total):
        y = search(x.cos() + 2).t().exp()
        total.add_(y.sum())
        return y

    request.addfinalizer(clear_replacements)
    graphopt.register_replacement(search, replace, [torch.randn(3, 4)])
    optimized = compiled(function, dynamic)
    for rows in (3, 5 if dynamic else 3):
        calls.clear()
        assert_like_eager(function, optimized, torch.randn(rows, 4), torch.ones(()))
        assert calls == [("rule", (4, 1))]
    assert computed_by_pytorch()[0] == "backend_test.twice.default"
    assert not {"aten.cos.default", "aten.exp.default"} & set(computed_by_pytorch())
    assert [graph.segments for graph in backend.report().graphs] == [2]


def test_an_op_of_a_rule_may_leave_out_a_result(request):
    with torch.library._scoped_library("backend_gaps", "DEF") as library:
        library.define("second(Tensor x) -> (Tensor?, Tensor)")
        library.impl("second", lambda x: (None, x * 2), "CompositeExplicitAutograd")

        def search(x):
            return x.sinh() / x.sinh() * x * 2

        def replace(x):
            return torch.ops.backend_gaps.second(x)[1]

        request.addfinalizer(clear_replacements)
        graphopt.register_replacement(search, replace, [torch.randn(3, 4)])
        assert_like_eager(search, compiled(search), torch.randn(3, 4))
        assert computed_by_pytorch() == ["backend_gaps.second.default", "getitem"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp8_histroy": 4}, "no option 'fp8_histroy'; did you mean 'fp8_history'"),
        ({"fp8": "late"}, "late"),
        ({"fp8": "current", "fp8_margin": 1}, "needs 'fp8' to be 'delayed'"),
        ({"fp8": "delayed", "fp8_history": 0}, "history length"),
        ({"fp8": "delayed", "fp8_reduce_amax": 1}, "a bool or a ProcessGroup"),
        ({"fp8": "current", "fp8_skip": ["haed"]}, "no layer matches 'haed'; the module has 0"),
        ({"disable": ["nothing.*"]}, "nothing"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(nn.Sequential(nn.Linear(4, 4)), **options)(torch.randn(2, 4))


def test_the_backward_pass_sees_what_a_written_input_held_before():
    def function(x, count):
        count += 1
        return x.tanh() * count

    assert_like_eager(
        function, compiled(function), torch.randn(8, requires_grad=True), torch.ones(())
    )
