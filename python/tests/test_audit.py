"""The audit, from the back end and by the command."""

import copy
import json
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from compiling import compiled, error, fresh_compiler, step  # noqa: F401
from llama import batch, make_llama
from safetensors.torch import load_file, save_file
from torch import nn

import graphopt
from graphopt import backend

COMMAND = Path(graphopt._core.__file__).parent / "bin" / "graphopt"


@pytest.fixture(autouse=True)
def fresh_audit():
    backend.clear_audit()


class Planted(nn.Module):
    """One channel of the middle layer's input is huge, and its weights are as small."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(64, 64, bias=False) for _ in range(3))
        self.register_buffer("gain", torch.ones(64).index_fill(0, torch.tensor(3), 1e6))
        self.middle.weight.data /= self.gain

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh() * self.gain).tanh())


def outcomes(data, layer, role="forward"):
    products = next(one for one in data["layers"] if one["name"] == layer)["products"]
    return next(one for one in products if one["role"] == role)["recipes"]


def test_it_names_the_outlier_layer_alone_and_its_advice_removes_the_error():
    model, x = Planted(), torch.randn(32, 64)
    step(compiled(model, fp8_audit="current"), x)
    audit = backend.audit(model)
    assert audit.data["advice"]["inaccurate"] == ["middle"]
    assert audit.options == {"fp8": "current", "fp8_skip": ["middle"]}
    assert str(audit).endswith("options={'fp8': 'current', 'fp8_skip': ['middle']}")
    assert outcomes(audit.data, "middle", "weight_gradient")["current"]["error"] > 0.5
    with torch.no_grad():
        assert error(compiled(model, fp8="current")(x), model(x)) > 0.5
        assert error(compiled(model, **audit.options)(x), model(x)) < 0.07


def test_the_command_gives_the_same_advice(tmp_path):
    model, x = Planted(), torch.randn(32, 64)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    save_file({"x": x}, tmp_path / "x.safetensors")

    def command(name, *flags):
        words = [COMMAND, name, "model.pt2", "--inputs", "x.safetensors", "--device", "cpu", *flags]
        return subprocess.run(
            words, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    advice = command("audit", "--fp8", "current").splitlines()[-1]
    assert advice == "--fp8 current --fp8-skip middle"
    command("run", *shlex.split(advice), "--outputs", "y.safetensors")
    assert error(load_file(tmp_path / "y.safetensors")["output_0"], model(x)) < 0.07
    with torch.no_grad():
        compiled(model, fp8_audit=True)(x)
    by_command = outcomes(json.loads(command("audit", "--fp8", "current", "--json")), "middle")
    for recipe, outcome in outcomes(backend.audit(model).data, "middle").items():
        assert outcome["error"] == pytest.approx(by_command[recipe]["error"], rel=0.01)


def test_its_figures_are_those_of_each_recipe():
    layer = nn.Linear(64, 48, bias=False)
    x = torch.randn(32, 64) * torch.logspace(0, -6, 64)
    with torch.no_grad():
        compiled(layer, fp8="mxfp8", fp8_mx_rounding="floor", fp8_audit=True)(x)
        found = outcomes(backend.audit(layer).data, "weight")
        for recipe, outcome in found.items():
            floor = {"fp8_mx_rounding": "floor"} if recipe == "mxfp8" else {}
            torch._dynamo.reset()
            real = error(compiled(layer, fp8=recipe, **floor)(x), layer(x))
            assert outcome["norm_error"] == pytest.approx(real, rel=0.01)
    cast = (x * (448 / x.abs().max())).to(torch.float8_e4m3fn).float()
    assert found["current"]["underflow"]["input"] == (cast == 0).float().mean().item() > 0.1
    assert found["current"]["saturated"] == {"input": 0, "weight": 0}
    blocks = x.view(-1, 32).abs()
    scaled = blocks / (blocks.amax(1, True).log2().floor() - 8).exp2()
    assert found["mxfp8"]["saturated"]["input"] == (scaled > 448).float().mean().item() > 0


def test_one_huge_weight_does_not_hide_that_the_others_are_lost():
    layer = nn.Linear(64, 64, bias=False)
    layer.weight.data[0, 0] = 1e6
    with torch.no_grad():
        compiled(layer, fp8_audit=True)(torch.randn(32, 64))
    found = outcomes(backend.audit().data, "weight")
    assert found["current"]["norm_error"] < 0.05 < 0.9 < found["current"]["error"]
    assert found["rowwise"]["error"] < 0.05


def test_an_offset_that_a_softmax_takes_away_does_not_hide_the_error():
    head, x = nn.Linear(64, 256, bias=False), torch.randn(32, 64)
    head.weight.data[:, 0], x[:, 0] = 1 + 0.01 * torch.randn(256), 30
    head.weight.data[0, 1] = 1.04
    with torch.no_grad():
        compiled(head, fp8_audit=True)(x)
        exact, rounded = head(x).softmax(1), compiled(head, fp8="current")(x).softmax(1)
    found = outcomes(backend.audit().data, "weight")["current"]
    assert found["norm_error"] < 0.05 and error(rounded, exact) > 0.15
    assert backend.audit().inaccurate("current") == ["weight"]


@pytest.mark.parametrize("options", [{}, {"fp8": "delayed"}])
def test_it_changes_no_result(options):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 16))

    def trained(**more):
        torch._dynamo.reset()
        torch.manual_seed(1)
        twin = compiled(copy.deepcopy(model), True, **options, **more)
        steps = [step(twin, torch.randn(rows, 32)) for rows in (20, 24)]
        return steps, twin.state_dict(), backend.fp8_state_dict(twin), torch.get_rng_state()

    torch.testing.assert_close(trained(fp8_audit=True), trained(), rtol=0, atol=0)
    data = backend.audit().data
    assert data["calls"] == 2 and "first_non_finite" not in data
    assert 0.02 < outcomes(data, "3", "input_gradient")["rowwise"]["error"] < 0.06


def test_blocks_that_share_a_graph_have_their_own_figures(tmp_path):
    model = make_llama()
    model.blocks[1].up.weight.data[0, 0] = 1e7
    model.blocks[1].gate.weight.data[0] = 0
    for block in model.blocks:
        block.compile(backend="graphopt", options={"fp8_audit": True})
    with torch.no_grad():
        model(*batch(0))
    audit = backend.audit(model)
    assert len(audit.data["layers"]) == 14
    assert audit.data["advice"]["inaccurate"] == ["blocks.1.up"]
    audit.save_html(tmp_path / "audit.html")
    assert "blocks.1.up" in (tmp_path / "audit.html").read_text()


def test_it_measures_experts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(3, 32, 16, dtype=torch.bfloat16))

        def forward(self, x):
            ends = torch.tensor([24, 24, 64], dtype=torch.int32)
            return torch._grouped_mm(x, self.experts.transpose(1, 2), ends)

    model = Experts()
    step(
        compiled(model, fp8_audit=True), torch.randn(64, 16, dtype=torch.bfloat16).requires_grad_()
    )
    audit = backend.audit(model)
    assert "Note" not in str(audit)
    for role in ("forward", "input_gradient", "weight_gradient"):
        assert all(
            0.02 < one["error"] < 0.06 for one in outcomes(audit.data, "experts", role).values()
        )


def test_it_finds_the_first_tensor_that_is_not_finite():
    def function(x, weight):
        masked = (x @ weight).masked_fill(x > 1, -torch.inf).softmax(-1)
        roots = x.sqrt()
        return masked + roots @ weight

    optimized, weight = compiled(function, fp8_audit=True), torch.randn(16, 16)
    x = torch.rand(16, 16) + torch.eye(16)
    optimized(x, weight)
    assert "first_non_finite" not in backend.audit().data
    optimized(-x, weight)
    audit = backend.audit()
    source = f"test_audit.py:{function.__code__.co_firstlineno + 2}"
    expected = {"tensor": "sqrt", "source": source, "holds": "nan", "call": 2}
    assert audit.data["first_non_finite"] == expected
    assert audit.data["advice"]["inaccurate"] == []

    backend.clear_audit()
    optimized(x.index_fill(1, torch.tensor(0), 0).requires_grad_(), weight).sum().backward()
    assert backend.audit().data["first_non_finite"]["source"] == source


def test_calls_are_counted_across_recompiling():
    layer = nn.Linear(16, 16)
    audited = compiled(layer, fp8_audit=True)
    with torch.no_grad():
        for x in torch.ones(4, 16), torch.ones(4, 16), torch.full((6, 16), torch.nan):
            audited(x)
    data = backend.audit(layer).data
    assert data["calls"] == data["first_non_finite"]["call"] == 3


def test_it_names_the_layers_that_it_could_not_measure(tmp_path):
    class Batched(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(2, 16, 16))
            self.used, self.unused = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.used(torch.bmm(x, self.experts))

    model, x = Batched(), torch.randn(2, 4, 16)
    with torch.no_grad():
        compiled(model, fp8_audit=True)(x)
    left_out = backend.audit(model).data["left_out"]
    assert left_out.keys() == {"experts", "unused"} and "no audited graph" in left_out["unused"]
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    words = [COMMAND, "audit", tmp_path / "model.pt2", "--fp8=current", "--device=cpu", "--json"]
    by_command = json.loads(subprocess.check_output(words))["left_out"]
    assert by_command == {"experts": left_out["experts"]}
    assert "two batches of matrices" in left_out["experts"]


def test_bad_arguments_are_named():
    with pytest.raises(graphopt.InvalidError, match="nothing has been audited"):
        backend.audit()
    with pytest.raises(graphopt.InvalidError, match="tolerance from 0 to 1"):
        backend.audit(tolerance=15)
    with pytest.raises(Exception, match="expected one of delayed"):
        compiled(nn.Linear(4, 4), fp8_audit="fp4")(torch.ones(4))
