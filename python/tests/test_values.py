"""Results that are easy to get wrong: ranges, roundings, layouts, defaults and shared memory."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, fresh_compiler  # noqa: F401
from torch import nn
from torch.testing import assert_close

import graphopt

Function = Callable[..., Any]


class Calling(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def exported(function: Function, *inputs: Any) -> torch.export.ExportedProgram:
    return torch.export.export(Calling(function), inputs)


def optimized(function: Function, *inputs: Any) -> graphopt.Graph:
    return graphopt.optimize(graphopt.from_torch(exported(function, *inputs)))


def assert_runs_like_eager(
    function: Function, *inputs: Any, devices: tuple[Any, ...] = ("cpu", "reference"), **bounds: Any
) -> None:
    graph = optimized(function, *inputs)
    for device in devices:
        assert_close(graphopt.run(graph, *inputs, device=device), function(*inputs), **bounds)


FEWER_THREADS = """
import graphopt, numpy
graph = graphopt.parse('''graph(a: f32[300, 400], b: f32[400, 300], x: f32[4, 16, 20, 20]) {
  w = full([16, 16, 1, 1], 1.0)
  dx, dw, db = convolution_backward(x, x, w, [16], [1, 1], [0, 0], [1, 1], False, [0, 0], 1,
                                    [1, 1, 1])
  return mm(a, b), dx, dw }''')
inputs = [numpy.ones(shape, "float32") for shape in ((300, 400), (400, 300), (4, 16, 20, 20))]
results = graphopt.Executable(graph, threads=8)(*inputs)
assert [set(result.flat) for result in results] == [{400}, {16}, {1600}]
"""


@pytest.mark.parametrize(
    "setting",
    ["OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=3", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0"],
)
def test_openmp_may_grant_fewer_threads(setting: str) -> None:
    name, value = setting.split("=")
    environment = {**os.environ, name: value}
    subprocess.run([sys.executable, "-c", FEWER_THREADS], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_convolution_adds_its_bias_before_it_rounds(dtype: torch.dtype) -> None:
    def convolutions(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
        functions = (F.conv1d, F.conv2d, F.conv3d)
        functions += (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
        ends = [(1,) * (1 + i % 3) for i in range(6)]
        return [
            f(x.view(1, 2, *end), w.view(2, 2, *end), b).flatten()
            for f, end in zip(functions, ends, strict=True)
        ]

    # 4096 + 1 is no number of 16 bits.
    inputs = [torch.tensor(v, dtype=dtype) for v in ([4096, 1], [1, 1, 1, 1], [-4096, -4096])]
    graph = optimized(convolutions, *inputs)
    for device in ("cpu", "reference"):
        assert [y.tolist() for y in graphopt.run(graph, *inputs, device=device)] == [[1, 1]] * 6


TAKING_A_SCALAR: dict[str, Function] = {
    "clamp": lambda x, v: x.clamp(max=v),
    "hardtanh": lambda x, v: F.hardtanh(x, 0, v),
    "where": lambda x, v: torch.where(x > 0, x, v),
    "masked_fill": lambda x, v: x.masked_fill(x > 0, v),
    "fill": lambda x, v: x.clone().fill_(v),
    "full": lambda x, v: torch.full_like(x, v),
    "pad": lambda x, v: F.pad(x, (1, 0), value=v),
    "alpha": lambda x, v: torch.add(x, x, alpha=v),
    "index_fill": lambda x, v: x.index_fill(0, torch.arange(1), v),
}


@pytest.mark.parametrize("name", TAKING_A_SCALAR)
def test_a_scalar_that_the_dtype_cannot_hold_is_an_error(name: str) -> None:
    function, x = TAKING_A_SCALAR[name], torch.tensor([-128, 0, 127], dtype=torch.int8)
    assert_runs_like_eager(lambda x: function(x, 127), x)
    graph = graphopt.from_torch(exported(lambda x: function(x, 128), x))
    for use in (graphopt.optimize, graphopt.Executable):
        with pytest.raises(graphopt.InvalidError, match="128.*which i8 cannot hold"):
            use(graph)


def test_a_scalar_that_varies_is_checked_in_each_call() -> None:
    def function(x: torch.Tensor, n: int) -> torch.Tensor:
        return x.clamp(max=n) + n * 100

    x = torch.tensor([-128, 0, 127], dtype=torch.int8)
    for dynamic in (True, False):
        torch._dynamo.reset()
        assert_close(compiled(function, dynamic)(x, 5), function(x, 5))
        with pytest.raises((RuntimeError, ValueError), match="cannot hold|without overflow"):
            compiled(function, dynamic)(x, 1000)


def test_operands_and_casts_wrap_around_as_in_pytorch() -> None:
    def function(x: torch.Tensor) -> Any:
        wide = torch.full((3,), 1000)
        fills = torch.where(x > 0, x, torch.tensor(1000)), x.to(torch.uint8).masked_fill(x > 0, -3)
        return x + 1000, x < 1000, wide.to(torch.int8) + x, x.clone().copy_(wide), *fills

    assert_runs_like_eager(function, torch.tensor([-128, 0, 127], dtype=torch.int8))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_deviation_whose_square_is_out_of_range(scale: float) -> None:
    def function(x: torch.Tensor) -> Any:
        return x.std(1), x.std(), torch.std_mean(x, 0)[0]

    assert_runs_like_eager(function, torch.randn(4, 50) * scale, rtol=1e-5, atol=0)


def test_a_scale_stays_where_it_keeps_a_product_in_range() -> None:
    a, b = torch.rand(8, 64), torch.rand(64, 8)
    assert_runs_like_eager(lambda a, b: (a * 0.01) @ b, a * 1e19, b * 1e19, rtol=1e-5, atol=0)
    a, b = torch.rand(1, 600), torch.rand(600, 300)
    assert_runs_like_eager(lambda a, b: (a @ b) * 1e8, a * 1e35, b * 1e-30, rtol=1e-5, atol=0)


def test_a_long_row_keeps_its_accuracy() -> None:
    def function(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Any:
        return torch.addmm(c, a, b, alpha=2), b.t() @ a.t(), a @ a.t()

    inputs = torch.rand(1, 2**20 + 5), torch.rand(2**20 + 5, 3), torch.full((3,), 1e5)
    exact = [y.float() for y in function(*(x.double() for x in inputs))]
    assert_close(graphopt.run(optimized(function, *inputs), *inputs), exact, rtol=2e-6, atol=0)


def test_any_byte_but_zero_is_true() -> None:
    def function(p: torch.Tensor, q: torch.Tensor) -> Any:
        picked, order = torch.where(q, p, q), torch.arange(7, -1, -1)
        logic = p & q, p ^ q, ~p, p == q, p < q, p * q, picked ^ p, p[order] & q, p.all(), p.any()
        counts = p.sum(), p.float(), p.cumsum(0), p.argsort(stable=True), picked.sum(), p * 2.5
        merged = p.scatter_reduce(0, order // 2, q, "prod"), p.scatter_add(0, order // 2, q)
        return [y.long() for y in (*logic, *counts, *merged, p.cummax(0)[1], p.sort()[0])]

    p = torch.tensor([0, 255, 2, 1, 128, 0, 4, 128], dtype=torch.uint8)
    q = torch.tensor([0, 1, 1, 2, 128, 7, 0, 64], dtype=torch.uint8)
    graph = optimized(function, p != 0, q != 0)
    for device in ("cpu", "reference", "cuda-emu"):
        got = graphopt.run(graph, p.view(torch.bool), q.view(torch.bool), device=device)
        assert_close(got, function(p != 0, q != 0))


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget_repeats_the_draws_of_the_forward_pass(budget: float) -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        return F.dropout(x * 2, 0.5) * torch.rand_like(x) * torch.randn(64)

    x = torch.ones(64, 64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compiled(function)(x)
        y.sum().backward()
    assert_close(x.grad, y.detach())


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_lie_in_memory_as_in_eager_pytorch(dynamic: bool) -> None:
    def function(x: torch.Tensor) -> Any:
        rolled, shuffled = x.roll(1, 1), F.channel_shuffle(x, 2)
        seen = (rolled + 1).as_strided((4, 6), (5, 2), 3)
        rolled.reshape(-1).mul_(2)
        return seen, rolled, shuffled, F.logsigmoid(x)

    x = torch.randn(2, 6, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_like_eager(function, compiled(function, dynamic), x)
    assert_close(compiled(function, dynamic)(x)[1:], function(x)[1:], check_stride=True)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_integers_meet_floats_in_the_default_dtype(dtype: torch.dtype, tmp_path: Any) -> None:
    def function(i: torch.Tensor) -> Any:
        made = torch.linspace(0, 1, 3), torch.eye(2), torch.where(i > 5, 0.1, 0.7)
        mixed = i / 3, i * 0.1, i.sqrt(), torch.where(i > 5, i, 0.1), (i > 5) + 0.1, 0.99 ** (i % 7)
        return *made, *mixed, i.clamp(max=3.3), i > 16777216.5, i == 16777217.0

    i = torch.tensor([16777216, 16777217, 3])
    with default_dtype(dtype):
        expected = function(i)
        torch.export.save(exported(function, i), tmp_path / "model.pt2")
        bounds = {"rtol": 1e-14, "atol": 0} if dtype == torch.float64 else {}
        assert_close(compiled(function)(i), expected, **bounds)
        assert not graphopt.backend.report().fallbacks
        assert_runs_like_eager(lambda i: i > 16777216.5, i)
    assert_close(graphopt.run(graphopt.load(tmp_path / "model.pt2"), i), expected, **bounds)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_logspace_rounds_its_start_unless_it_has_one_step(dtype, steps):
    def function(x):
        return x + torch.logspace(4.3, 1, steps, dtype=dtype)

    assert_runs_like_eager(function, torch.zeros(steps, dtype=dtype))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "plain": lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
    "normed": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)),
    "convolving": lambda: nn.Sequential(nn.Conv1d(4, 16, 3), nn.Linear(2, 4)),
}


@pytest.mark.parametrize("optimizes", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_write_through_data_never_gives_a_mixture(name: str, optimizes: bool) -> None:
    model, x = MODELS[name]().eval(), torch.randn(2, 4, 4)
    graph = graphopt.from_torch(torch.export.export(model, (x,)))
    run = graphopt.Executable(graphopt.optimize(graph) if optimizes else graph)
    old = model(x)
    assert_close(run(x), old)
    for weight in model.parameters():
        weight.data.mul_(2)
    assert_close(run(x), model(x) if name == "plain" else old)


def test_an_input_may_not_overlap_a_weight_if_either_is_written() -> None:
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight, self.total = nn.Buffer(torch.ones(3)), nn.Buffer(torch.ones(3))

        def forward(self, written: torch.Tensor, read: torch.Tensor) -> torch.Tensor:
            return written.add_(1) * self.weight + self.total.add_(1) * read

    model, x, y = Model(), torch.ones(3), torch.ones(3)
    run = graphopt.Executable(graphopt.from_torch(torch.export.export(model, (x, y))))
    for inputs, weight in (((model.weight.data, y), "weight"), ((x, model.total), "total")):
        with pytest.raises(graphopt.UnsupportedError, match=f"overlaps the weight '{weight}'"):
            run(*inputs)
    assert run(x, model.weight).tolist() == [4, 4, 4]
