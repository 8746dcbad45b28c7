"""Programs that come from PyTorch and go back to it."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import graphopt


@torch.library.custom_op("graphopt_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def module_of(function):
    return type("Module", (nn.Module,), {"forward": function})()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 16))


def test_exported_program_runs_at_other_sizes_and_goes_back(tmp_path):
    model = mlp()
    shapes = ({0: torch.export.Dim("batch", max=64)},)
    exported = torch.export.export(model, (torch.randn(4, 16),), dynamic_shapes=shapes)
    graph = graphopt.optimize(graphopt.from_torch(exported))
    assert graph.inputs == ("input",)
    graphopt.save(graph, tmp_path / "mlp.pt2")
    x = torch.randn(7, 16)
    assert_close(graphopt.run(graph, x), model(x))
    assert_close(graphopt.to_torch(graph).module()(x), model(x))
    assert_close(torch.export.load(tmp_path / "mlp.pt2").module()(x), model(x))
    with pytest.raises(graphopt.InvalidError, match="to 64"):
        graphopt.run(graph, torch.randn(65, 16))


class Blocks(nn.Module):
    """Has tied weights, state, blocks, a guard, and numbers from sizes and from data."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.total = nn.Buffer(torch.zeros(4, 2).t(), persistent=False)

    def forward(self, x, mode="fast"):
        with torch.autocast("cpu"):
            y, rest = self.first(x).chunk(2, 1)
        with torch.no_grad():
            self.total[1].add_(x.sum(0))
        pairs = x.reshape(x.shape[0] // 2, 8)[:, torch.tensor([0, 5])]
        return self.second(x) * (x.amax().item() / x.shape[0]), y, rest, pairs, x[1:]


def test_reads_what_the_file_would_hold(tmp_path):
    shapes = ({0: 2 * torch.export.Dim("half", min=2, max=9)}, None)
    exported = torch.export.export(Blocks(), (torch.randn(6, 4), "fast"), dynamic_shapes=shapes)
    torch.export.save(exported, tmp_path / "blocks.pt2")
    live, stored = graphopt.from_torch(exported), graphopt.load(tmp_path / "blocks.pt2")
    assert str(live) == str(stored)
    assert live._core.metadata() == stored._core.metadata()


def test_a_program_goes_back_with_weights_of_its_own():
    model, x = Blocks(), torch.randn(6, 4)
    graph = graphopt.from_torch(torch.export.export(model, (x, "fast")))
    program = graphopt.to_torch(graph)
    module = program.module()
    results = module(x, "fast")
    assert not model.total.any()
    assert_close(results, model(x))
    assert_close(module.total, model.total)
    assert set(program.state_dict) == set(model.state_dict())
    nn.init.zeros_(module.first.weight)
    assert not module.second.weight.any()
    assert_close(graphopt.run(graph, x), results)


@torch.library.custom_op("graphopt_test::bump", mutates_args=("x",))
def bump(x: torch.Tensor, by: float) -> None:
    x.add_(by)


def loop(x):
    step = lambda i, x: (i + 1, x.sin() * x.shape[0])  # noqa: E731
    return torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]


def unknown_branch(x):
    return torch.cond(x.sum() > 0, lambda x: twice(x.chunk(2, 1)[1]), lambda x: x[:, 1:] + 1, (x,))


def written_by_unknown(x):
    y = x.cos()
    bump(y[1:], float("-inf"))
    return y.exp()


def sized_by_data(x):
    return x[x > 0].sum() + x.nonzero().float().mean(0)


@pytest.mark.parametrize("function", [loop, unknown_branch, written_by_unknown, sized_by_data])
def test_unknown_calls_go_back_to_pytorch_and_to_a_file(function, tmp_path):
    shapes = ({0: torch.export.Dim("rows", min=3)},)
    module = module_of(lambda _, x: function(x))
    exported = torch.export.export(module, (torch.ones(4, 2),), dynamic_shapes=shapes)
    # This makes a write by an unknown op a higher-order op, which has that op for an argument.
    graph = graphopt.optimize(graphopt.from_torch(exported.run_decompositions({})))
    assert graphopt.unsupported(exported)
    graphopt.save(graph, tmp_path / "written.pt2")
    program, x = graphopt.to_torch(graph), torch.rand(5, 2)
    for back in (
        program,
        program.run_decompositions({}),
        torch.export.load(tmp_path / "written.pt2"),
    ):
        assert_close(back.module()(x), function(x))


def test_weights_are_borrowed_and_kept_alive():
    model = nn.Linear(4, 4, bias=False)
    graph = graphopt.from_torch(torch.export.export(model, (torch.eye(4),)))
    nn.init.constant_(model.weight, 3)
    del model
    assert_close(graphopt.run(graph, torch.eye(4)), torch.full((4, 4), 3.0))


@pytest.mark.parametrize("read_by", ["copy", "optimize", "run"])
def test_a_weight_that_was_written_after_it_was_read_is_refused(read_by):
    model, x = nn.Linear(4, 4), torch.eye(4)
    if read_by == "copy":
        model.weight = nn.Parameter(torch.randn(4, 4).t())
    graph = graphopt.from_torch(torch.export.export(model, (x,)))
    if read_by == "optimize":
        graph = graphopt.optimize(graph)
    run = graphopt.Executable(graph) if read_by == "run" else None
    model.load_state_dict(nn.Linear(4, 4).state_dict())
    with pytest.raises(graphopt.InvalidError, match="'weight' was written"):
        (run or graphopt.Executable(graph))(x)
    assert_close(graphopt.run(graphopt.from_torch(torch.export.export(model, (x,))), x), model(x))


Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="graphopt_test.Pair")


@dataclasses.dataclass
class Box:
    item: torch.Tensor


torch.export.register_dataclass(Box, serialized_type_name="graphopt_test.Box")


def test_arguments_and_results_nest_as_in_the_module():
    def forward(self, batch, box, times, *, shift):
        total = batch["a"] * times + batch["b"][1] - batch["b"][0] + shift * box.item
        return {"pair": Pair(total.amin(), total.amax()), "rest": [Box(total), None, 3]}

    a, b, c, d, e = torch.randn(5, 3).unbind()
    model = module_of(forward)
    exported = torch.export.export(model, ({"a": a, "b": [b, c]}, Box(d), 2), {"shift": e})
    run = graphopt.Executable(graphopt.from_torch(exported))
    expected = model({"a": a, "b": [b, c]}, Box(d), 2, shift=e)
    result = run({"b": [b, c], "a": a}, shift=e, box=Box(d))
    assert isinstance(result["pair"], Pair)
    assert_close(result["pair"], expected["pair"])
    assert_close(result["rest"][0].item, expected["rest"][0].item)
    assert result["rest"][1:] == [None, 3]
    with pytest.raises(graphopt.InvalidError, match="'times' is fixed at 2, found 3"):
        run({"a": a, "b": [b, c]}, Box(d), 3, shift=e)
    with pytest.raises(TypeError, match="input 'batch': expected a list of 2 items"):
        run({"a": a, "b": [b]}, Box(d), shift=e)
    with pytest.raises(TypeError, match="'shift' is missing"):
        run({"a": a, "b": [b, c]}, Box(d))


def test_buffers_are_the_executables_own_state():
    model = nn.BatchNorm1d(3)
    x = torch.randn(8, 3)
    run = graphopt.Executable(graphopt.from_torch(torch.export.export(model, (x,))))
    start = run.state
    run(x), run(x)
    assert model.num_batches_tracked == 0
    model(x), model(x)
    assert_close(run.state["state.running_var"], model.running_var)
    run.state = start
    assert run.state["state.num_batches_tracked"] == 0
    assert_close(run(x), model(x))


def test_control_flow_and_numbers_from_tensors():
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x.max().item()

    run = graphopt.Executable(
        graphopt.from_torch(torch.export.export(module_of(forward), (torch.ones(3),)))
    )
    assert_close(run(torch.ones(3)), (torch.ones(3).sin(), 1.0))
    assert_close(run(-torch.ones(3)), (torch.ones(3).cos(), -1.0))


def test_a_module_without_values_is_traced():
    model, x = mlp(), torch.randn(4, 16)
    traced = torch.fx.symbolic_trace(model)
    with pytest.raises(graphopt.InvalidError, match="example_inputs are needed"):
        graphopt.from_torch(traced)
    assert_close(graphopt.run(graphopt.from_torch(traced, [x]), x), model(x))
    with pytest.raises(TypeError, match="found Sequential"):
        graphopt.from_torch(model)


def test_a_module_keeps_its_constants_mutations_and_nesting():
    table = torch.arange(6.0).view(3, 2).t()

    def function(x, state):
        state["total"].add_(x * table + torch.tensor([1.0, 2.0, 3.0]))
        return [x + table, None], state["total"].sum()

    x = torch.randn(2, 3)
    graph = graphopt.from_torch(make_fx(function)(x, {"total": torch.zeros(2, 3)}))
    ours, theirs = {"total": torch.ones(2, 3)}, {"total": torch.ones(2, 3)}
    assert_close(graphopt.run(graph, x, ours), function(x, theirs))
    assert_close(ours, theirs)


def test_aot_autograd_with_symbolic_sizes():
    graphs = []

    def compiler(module, example_inputs):
        assert graphopt.unsupported(module) == {}
        graphs.append(graphopt.optimize(graphopt.from_torch(module, example_inputs)))
        return make_boxed_func(graphopt.Executable(graphs[-1]))

    def backend(module, example_inputs):
        return aot_module_simplified(module, example_inputs, fw_compiler=compiler)

    model = mlp()

    def loss(x):
        return model(x.transpose(0, 1)).flatten(0, 1).square().mean() * x.shape[0]

    compiled = torch.compile(loss, backend=backend, dynamic=True)
    for shape in (3, 5, 16), (6, 2, 16):
        x = torch.randn(shape)
        gradients = [torch.autograd.grad(f(x), list(model.parameters())) for f in (compiled, loss)]
        assert_close(*gradients)
    assert len(graphs) == 2


def test_numbers_that_vary(tmp_path):
    def function(x, rows):
        return x.new_ones(rows, 2).sum(0) + x.sum(), rows * x.shape[0]

    x = torch.randn(5)
    graph = graphopt.from_torch(make_fx(function, tracing_mode="symbolic")(x, 3))
    graphopt.save(graph, tmp_path / "graph.pb")
    x = torch.randn(7)
    assert_close(graphopt.run(graphopt.load(tmp_path / "graph.pb"), x, 4), function(x, 4))
    assert_close(graphopt.to_torch(graph).module()(x, 4), function(x, 4))
    with pytest.raises(graphopt.InvalidError, match="expected a size, found -1"):
        graphopt.run(graph, x, -1)
    with pytest.raises(graphopt.UnsupportedError, match="only .pb and .graph"):
        graphopt.save(graph, tmp_path / "graph.pt2")


def test_an_integer_that_is_no_size_may_be_negative():
    module = make_fx(lambda x, n: x * (n + 1), tracing_mode="symbolic")(torch.ones(3), 5)
    graph = graphopt.from_torch(module)
    assert_close(graphopt.run(graph, torch.ones(3), -4), torch.full((3,), -3.0))
    assert_close(graphopt.to_torch(graph).module()(torch.ones(3), -4), torch.full((3,), -3.0))


def test_unsupported_nodes_are_named_and_survive_a_round_trip():
    def function(x):
        return twice(x.relu()).sum(), torch.linalg.qr(x)[1]

    x = torch.randn(3, 3)
    module = make_fx(function)(x)
    reasons = graphopt.unsupported(module)
    assert set(reasons) == {"twice", "linalg_qr", "getitem", "getitem_1"}
    assert "graphopt_test.twice" in reasons["twice"]
    graph = graphopt.optimize(graphopt.from_torch(module))
    assert_close(graphopt.to_torch(graph).module()(x), function(x))
    with pytest.raises(graphopt.UnsupportedError, match="graphopt_test.twice"):
        graphopt.run(graph, x)


def test_sizes_from_data_and_complex_numbers_are_unsupported():
    def function(x):
        return x.nonzero() + 1, torch.fft.fft(x).real

    reasons = graphopt.unsupported(
        torch.export.export(module_of(lambda _, x: function(x)), (torch.ones(4),))
    )
    assert {"nonzero", "fft_fft"} <= set(reasons)
    assert "add" not in reasons


def test_the_casts_that_aot_autograd_adds():
    x = torch.randn(3)
    module = make_fx(lambda x: torch.ops.prims.convert_element_type(x, torch.float16))(x)
    assert "prims.convert_element_type" in module.code
    assert_close(graphopt.run(graphopt.from_torch(module), x), x.half())


def test_the_manuals_example(request):
    manual = (request.config.rootpath / "docs" / "python.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], {})
