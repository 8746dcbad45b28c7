"""A written program is the user's program, changed only where a rule improved it."""

import copy
import subprocess
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.export.pt2_archive._package import load_pt2, package_pt2

import graphopt

COMMAND = Path(graphopt.__file__).parents[2] / "bin" / "graphopt"


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(params=["live", "pt2", "pb", "graph"])
def rewritten(request, tmp_path):
    torch.manual_seed(0)

    def rewrite(program, **options):
        if request.param == "live":
            return graphopt.to_torch(graphopt.optimize(graphopt.from_torch(program), **options))
        torch.export.save(program, tmp_path / "in.pt2")
        graph = graphopt.optimize(graphopt.load(tmp_path / "in.pt2"), **options)
        if request.param != "pt2":
            graphopt.save(graph, tmp_path / f"between.{request.param}")
            graph = graphopt.optimize(
                graphopt.load(tmp_path / f"between.{request.param}"), disable="*"
            )
        graphopt.save(graph, tmp_path / "out.pt2")
        return torch.export.load(tmp_path / "out.pt2")

    return rewrite


def calls(program):
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    return [
        n for m in modules for n in m.graph.nodes if isinstance(n.target, torch._ops.OperatorBase)
    ]


def ops(program):
    return Counter(node.target.__name__.partition(".")[0] for node in calls(program))


def seen_by_a_caller(model, x):
    x = x.clone().requires_grad_()
    given = x.clone()
    y = model(given)
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    wanted = [x, *weights.values()]
    tangent = torch.linspace(1, 2, y.numel()).view(y.shape).to(y.dtype)
    gradients = (
        torch.autograd.grad(y, wanted, tangent, allow_unused=True) if y.requires_grad else ()
    )
    layout = y.stride(), y.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
    return y, layout, given, dict(zip(["x", *weights], gradients, strict=False)), model.state_dict()


def assert_same(written, model, x):
    torch.testing.assert_close(seen_by_a_caller(written.module(), x), seen_by_a_caller(model, x))


def without_gradients(_, x):
    with torch.no_grad():
        scale = x.t().t().abs().amax()
    return x / scale


def writes_its_copy(_, x):
    copied = x.clone()
    copied.mul_(2)
    return copied + x


def writes_what_it_copied(_, x):
    copied = x.clone()
    x.mul_(2)
    return copied + x


def copies_without_gradients(_, x):
    with torch.no_grad():
        copied = x.clone()
    return copied * 2


TIES = torch.tensor([[1.0, 3.0, 3.0], [0.0, -2.0, 0.0]])
UNCHANGED = {
    "straight_through": lambda _, x: x + (x.round() - x).detach(),
    "detached_twin": lambda _, x: x * x.detach(),
    "ties": lambda _, x: x.max(dim=1).values + x.amax(1),
    "bounds": lambda _, x: torch.maximum(x, torch.full_like(x, 1.0)) + F.hardtanh(x, -2, 3),
    "cond": lambda _, x: torch.cond(x.min() > 0, lambda x: x.sqrt(), lambda x: x * 2, (x,)),
    "attention": lambda _, x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "returned_copy": lambda _, x: x.clone(),
    "copy_in_another_order": lambda _, x: x.t().contiguous().view(-1),
    "copy_for_any_strides": lambda _, x: (
        x.clone(memory_format=torch.contiguous_format).view(-1) * 2
    ),
    "copies_without_gradients": copies_without_gradients,
    "writes_its_copy": writes_its_copy,
    "writes_what_it_copied": writes_what_it_copied,
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_what_no_rule_improves_comes_back_as_it_was(rewritten, name):
    model = Function(UNCHANGED[name])
    program = torch.export.export(model, (TIES.clone(),))
    written = rewritten(program)
    assert [(n.name, n.target) for n in calls(written)] == [
        (n.name, n.target) for n in calls(program)
    ]
    assert_same(written, model, TIES)


@pytest.mark.parametrize(
    ("function", "gone"),
    [
        (lambda _, x: x.clone().sin().clone().max(dim=1).values, {"clone"}),
        (lambda _, x: x.double().float().detach() * x, {"to"}),
        (
            lambda _, x: x.t().relu().t() + x.transpose(0, 1).permute(1, 0),
            {"t", "transpose", "permute"},
        ),
        (without_gradients, {"t"}),
    ],
    ids=["copies", "casts", "transposes", "in_a_block"],
)
def test_copies_casts_and_transposes_go(rewritten, function, gone):
    model = Function(function)
    program = torch.export.export(model, (TIES,))
    written = rewritten(program)
    assert set(ops(program)) - set(ops(written)) - {"_assert_tensor_metadata"} == gone
    assert set(ops(written)) <= set(ops(program))
    assert_same(written, model, TIES)


def test_a_folded_literal_leaves_the_rest_as_it_was(rewritten):
    model = Function(lambda _, x: x + (x.round() - x).detach() * torch.tensor(4.0).sqrt())
    written = rewritten(torch.export.export(model, (TIES,)))
    assert "sqrt" not in ops(written)
    assert_same(written, model, TIES)


def test_a_folded_weight_stays_if_a_call_still_reads_it(rewritten):
    def function(self, x):
        return x + (x.round() - x).detach() * (self.weight * 2).add_(1).sum().item()

    model = Function(function, weight=nn.Parameter(torch.randn(3), requires_grad=False))
    assert_same(rewritten(torch.export.export(model, (TIES,))), model, TIES)


def test_a_copy_of_a_buffer_outlasts_the_next_call(rewritten):
    model = Function(lambda self, x: x * self.scale.mul_(2).clone(), scale=nn.Buffer(torch.ones(3)))
    module, x = (
        rewritten(torch.export.export(model, (TIES,))).module(),
        torch.ones(2, 3, requires_grad=True),
    )
    start = module.scale[0].item()
    (module(x) + module(x)).sum().backward()
    assert x.grad.unique().tolist() == [6 * start]


def test_statistics_that_are_results_get_no_gradient(rewritten):
    program = torch.export.export(nn.BatchNorm1d(3, affine=False), (TIES,)).run_decompositions()
    module = rewritten(program).module()
    module(TIES.clone().requires_grad_())
    assert not module.running_mean.requires_grad and module.running_mean.tolist() != [0, 0, 0]


def network():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Linear(3, 2)
    )
    model[1].running_var.uniform_(1, 2)
    return model


@pytest.mark.parametrize("training", [False, True])
def test_a_decomposed_batch_norm_keeps_parameters_statistics_and_modules(rewritten, training):
    model, x = network().train(training), torch.randn(3, 3, 5, 5)
    program = torch.export.export(
        copy.deepcopy(model), (x,), dynamic_shapes=None if training else ({0: Dim("n")},)
    )
    written = rewritten(program)
    assert "batch_norm" not in ops(written) and {"conv2d", "relu_", "linear"} <= set(ops(written))
    assert all(node.meta["stack_trace"] for node in calls(written))
    assert_same(written, model, torch.randn(3 if training else 4, 3, 5, 5))
    torch.testing.assert_close(torch.export.unflatten(written)(x), model(x))


def test_parameters_are_folded_only_if_they_are_frozen(rewritten):
    model, x = network().eval(), torch.randn(2, 3, 5, 5)
    for written in (
        rewritten(torch.export.export(model, (x,)), freeze=True),
        rewritten(torch.export.export(model.requires_grad_(False), (x,))),
    ):
        assert list(ops(written)) == ["convolution", "relu_", "linear"]
        assert set(dict(written.named_parameters())) == {"3.weight", "3.bias"}
        torch.testing.assert_close(torch.export.unflatten(written)(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_preserved_signatures_stay(tmp_path, freeze):
    model, x = (
        network().append(Function(lambda _, x: x.clone())).append(nn.Tanh()).eval(),
        torch.randn(2, 3, 5, 5),
    )
    program = torch.export.export(model, (x,), preserve_module_call_signature=("0", "1", "4"))
    torch.export.save(program, tmp_path / "in.pt2")
    written = graphopt.to_torch(
        graphopt.optimize(graphopt.load(tmp_path / "in.pt2"), freeze=freeze)
    )
    torch.testing.assert_close(torch.export.unflatten(written)(x), model(x))


def test_a_block_takes_the_constants_that_were_folded_in_it(rewritten):
    def function(self, x):
        with torch.autocast("cpu", enabled=False):
            return x @ self.weight.exp()

    model, x = Function(function, weight=nn.Parameter(torch.randn(3, 3))), torch.randn(2, 3)
    written = rewritten(torch.export.export(model, (x,)), freeze=True)
    assert "exp" not in ops(written) and not written.state_dict
    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(written.module()(x), model(x))


def test_a_rule_is_written_only_if_the_gradient_survives(rewritten, tmp_path, caplog):
    (tmp_path / "my.rules").write_text("""
        rule my.relu exact { match maximum(x, zero) where splat(zero) == 0 replace relu(x) }
        rule my.twice rounding { match add(x, x) replace mul(x, 2) }""")

    def function(_, x):
        corner = torch.maximum(x, torch.zeros_like(x))
        return torch.cat(
            [
                corner,
                torch.maximum(-x, torch.zeros_like(x)).detach(),
                x + x,
                x.sin() + x.sin().detach(),
            ]
        )

    model = Function(function)
    written = rewritten(torch.export.export(model, (TIES,)), rules=tmp_path / "my.rules")
    assert [ops(written)[op] for op in ("maximum", "relu", "mul", "add")] == [1, 1, 1, 1]
    assert "2 of the rewritten calls are written as they came" in caplog.text
    assert_same(written, model, TIES)


def test_fp8_changes_only_the_layers(rewritten):
    model = nn.Sequential(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 16))
    x = 1e3 * torch.randn(16, 32)
    written = rewritten(
        torch.export.export(model, (x,)), fp8="delayed", fp8_skip="2", fp8_history=2
    )
    assert [ops(written)[op] for op in ("_scaled_mm", "gelu", "linear")] == [1, 1, 1]
    module = written.module()
    assert 1e-3 < (module(x) - model(x)).norm() / model(x).norm() < 0.06
    assert module.get_buffer("fp8.0.input_amax_history").tolist() == [x.abs().max(), 0]


def opt(*arguments):
    return subprocess.run([COMMAND, "opt", *arguments], capture_output=True, text=True, check=True)


@pytest.mark.parametrize("between", ["all.pt2", "between.pb"])
def test_an_archive_keeps_its_other_programs_and_files(tmp_path, between):
    x, path = torch.randn(2, 3, 5, 5), tmp_path / "all.pt2"
    models = {"decoder": nn.Linear(5, 2), "model": network().eval()}
    programs = {name: torch.export.export(model, (x,)) for name, model in models.items()}
    package_pt2(
        str(path), exported_programs=programs, extra_files={"labels.txt": "cat", "none": ""}
    )
    assert "--freeze makes" in opt(path, "-o", tmp_path / "trainable.pt2").stderr
    assert "4 of the parameters" in opt(path, "--freeze", "-o", tmp_path / between).stderr
    opt(tmp_path / between, "-o", path)
    left = load_pt2(str(path))
    assert left.extra_files == {"labels.txt": "cat", "none": ""}
    for name, model in models.items():
        torch.testing.assert_close(left.exported_programs[name].module()(x), model(x))
    with zipfile.ZipFile(path) as archive:
        assert len(set(archive.namelist())) == len(archive.namelist())


def test_an_edit_of_the_text_is_not_lost(tmp_path):
    torch.export.save(torch.export.export(nn.Tanh(), (TIES,)), tmp_path / "in.pt2")
    text = tmp_path / "between.graph"
    opt(tmp_path / "in.pt2", "-o", text)
    text.write_text(text.read_text().replace("tanh(", "sin("))
    assert "the graph was edited" in opt(text, "-o", tmp_path / "out.pt2").stderr
    torch.testing.assert_close(torch.export.load(tmp_path / "out.pt2").module()(TIES), TIES.sin())


def test_a_buffer_may_take_a_value_that_has_a_gradient(rewritten):
    model = Function(lambda self, x: self.total.add_(x) * 2, total=nn.Buffer(torch.ones(2)))
    x = torch.ones(2, requires_grad=True)
    y = rewritten(torch.export.export(model, (x,))).module()(x)
    assert y.tolist() == [4, 4]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]
