"""Grouped products and the routing around them, through torch.compile."""

import pytest
import torch
from compiling import (  # noqa: F401
    compiled,
    computed_by_pytorch,
    error,
    fresh_compiler,
    results_and_gradients,
    step,
)
from experts import FORMS, Experts, by_definition
from torch import nn
from torch.utils._pytree import tree_leaves

import graphopt
from graphopt import backend


def offsets(ends):
    return None if ends is None else torch.tensor(ends, dtype=torch.int32)


class Grouped(nn.Module):
    """The stack of matrices is the weight, or else the right operand."""

    def __init__(self, a, b):
        super().__init__()
        self.on_left = a.dim() > b.dim()
        self.weight = nn.Parameter(a if self.on_left else b)

    def forward(self, x, ends):
        operands = (self.weight, x) if self.on_left else (x, self.weight)
        return torch._grouped_mm(*operands, ends)


@pytest.mark.parametrize(
    ("form", "recipe"),
    [
        *((form, recipe) for form in FORMS for recipe in (None, "blockwise")),
        ("rows", "rowwise"),
        ("rows", "mxfp8"),
        ("columns", "delayed"),
    ],
)
def test_each_form_and_its_gradients(form, recipe):
    *shapes, ends = FORMS[form]
    # PyTorch wants rows of a multiple of 16 bytes.
    shapes = [[-(-size // 8) * 8 if size > 4 else size for size in shape] for shape in shapes]
    a, b = (torch.randn(shape).bfloat16() for shape in shapes)
    model = Grouped(a.clone(), b.clone())
    x = (b if model.on_left else a).clone()
    # What no group holds must reach no scale.
    if form == "rows":
        x[ends[-1] :] = torch.nan
    y = compiled(model, **({"fp8": recipe} if recipe else {}))(x.requires_grad_(), offsets(ends))
    tangent = torch.randn_like(y)
    leaves = (model.weight, x) if model.on_left else (x, model.weight)
    got = y, *torch.autograd.grad(y, leaves, tangent)

    wide = [operand.double().requires_grad_() for operand in (a, b)]
    exact = by_definition(*wide, ends)
    expected = exact, *torch.autograd.grad(exact, wide, tangent.double())
    for ours, theirs in zip(got, expected, strict=True):
        assert (1 / 64 < error(ours, theirs) < 1 / 16) if recipe else error(ours, theirs) < 2**-8
    assert computed_by_pytorch() == []
    graph = backend.report().graphs[0]
    assert len(graph.fp8_converted) == (3 if recipe else 0)
    assert any("rowwise scales" in note for note in graph.notes) == (recipe == "delayed")


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_an_experts_gradient_has_scales_of_its_own(recipe):
    model = Grouped(torch.empty(0, 0), torch.randn(3, 32, 32).bfloat16())
    x, tangent = torch.randn(2, 40, 32).bfloat16()
    tangent[:13] *= 2**30
    y = compiled(model, fp8=recipe)(x, offsets([13, 13, 40]))
    (gradient,) = torch.autograd.grad(y, model.weight, tangent)
    assert error(gradient[2].float(), x[13:].float().T @ tangent[13:].float()) < 1 / 16
    assert not gradient[1].any()


def test_bad_offsets_are_an_error():
    run = compiled(Grouped(torch.empty(0, 0), torch.randn(2, 8, 8).bfloat16()))
    for ends in [5, 3], [-1, 3], [4, 9]:
        with pytest.raises(graphopt.Error, match="offsets of a grouped product"):
            run(torch.randn(8, 8).bfloat16(), offsets(ends))


def test_histc_counts_as_pytorch_does():
    def histograms(x, ids):
        ranges = (x, 5, 0, 0), (x, 2000, -2, 2.5), (x[:1], 4, 0, 0), (ids, 8, 0, 7)
        return [torch.histc(*arguments) for arguments in ranges]

    x, ids = torch.randn(500), torch.randint(-1, 10, (200,)).float()
    ids[0] = torch.nan
    torch.testing.assert_close(compiled(histograms)(x, ids), histograms(x, ids), rtol=0, atol=0)
    assert computed_by_pytorch() == []


def test_converted_experts_are_written_as_a_program(tmp_path):
    model, x = Experts(width=256).bfloat16(), torch.randn(40, 256).bfloat16()
    graph = graphopt.optimize(
        graphopt.from_torch(torch.export.export(model, (x,))), fp8="blockwise"
    )
    graphopt.save(graph, tmp_path / "experts.pt2")
    written = torch.export.load(tmp_path / "experts.pt2").module()(x)
    assert 1 / 64 < error(written.float(), model(x).float()) < 1 / 8


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_experts_are_converted_and_their_router_is_not(recipe):
    model = Experts().bfloat16()
    run = compiled(model, dynamic=True, fp8=recipe)
    for tokens in (70, 33):
        x = torch.randn(tokens, 128).bfloat16()
        (y, gradients), (exact, exact_gradients) = step(run, x), step(model, x)
        for ours, theirs in zip((y, *gradients), (exact, *exact_gradients), strict=True):
            assert error(ours.float(), theirs.float()) < 1 / 8
    assert computed_by_pytorch() == []
    forward, backward = backend.report().graphs
    assert sorted((p.layer, p.role) for p in forward.fp8_converted) == [
        ("down", "forward"),
        ("down", "input_gradient"),
        ("down", "weight_gradient"),
        ("up", "forward"),
        ("up", "weight_gradient"),
    ]
    assert {product.layer for product in forward.fp8_skipped} == {"router"}
    assert forward.notes == backward.notes == ()


class OfTransformers(nn.Module):
    """Its models call this op while they are compiled, unless their weights are bf16."""

    def __init__(self, transposed=True):
        super().__init__()
        pytest.importorskip("transformers.integrations.moe")
        self.experts, self.transposed = nn.Parameter(torch.randn(3, 35, 35)), transposed

    def forward(self, x):
        ends = torch.tensor([9, 9, 20], device=x.device)
        weight = self.experts.mT if self.transposed else self.experts
        return torch.ops.transformers.grouped_mm_fallback(x.to(weight.dtype), weight, offs=ends)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_transformers_experts_of_any_dtype_stay_in_one_graph(dtype):
    model = OfTransformers(transposed=dtype == torch.float32).to(dtype)
    run = torch.compile(model, backend="graphopt", fullgraph=True)
    x = torch.randn(23, 35, dtype=dtype, requires_grad=True)
    got, expected = (tree_leaves(results_and_gradients(one, (x,))) for one in (run, model))
    for ours, theirs in zip(got, expected, strict=True):
        assert error(ours.double(), theirs.double()) < 64 * torch.finfo(dtype).eps
    assert computed_by_pytorch() == []


@pytest.mark.parametrize("autocast", [False, True])
def test_transformers_experts_in_f32_are_converted_and_audited(autocast):
    model, x = OfTransformers(), torch.randn(23, 35)
    with torch.autocast("cpu", enabled=autocast):
        y, (gradient,) = step(compiled(model, fp8="rowwise", fp8_strict=True, fp8_audit=True), x)
    exact, (exact_gradient,) = step(model, x)
    assert 1 / 64 < error(y, exact) < 1 / 16 and 1 / 64 < error(gradient, exact_gradient) < 1 / 8
    (layer,) = backend.audit(model).data["layers"]
    forward = layer["products"][0]["recipes"]["rowwise"]
    assert forward["norm_error"] == pytest.approx(error(y, exact), rel=0.01)


def test_experts_in_bf16_do_not_make_a_model_one_of_16_bits():
    class Shared(Grouped):
        def forward(self, x):
            operands = x.bfloat16(), self.weight.bfloat16()
            return self.shared(x) + torch._grouped_mm(*operands, offsets([4, 16]))

    model = Shared(torch.empty(0, 0), torch.randn(2, 16, 16))
    model.shared = nn.Linear(16, 16)
    compiled(model, fp8="rowwise", fp8_strict=True)(torch.randn(16, 16))
    assert {p.layer for p in backend.report().graphs[0].fp8_converted} == {"weight", "shared"}


def test_an_expert_without_tokens_is_not_left_out():
    expert = compiled(nn.Linear(16, 16), fp8="rowwise", fp8_strict=True)
    for tokens in (0, 5, 0):
        assert step(expert, torch.randn(tokens, 16))[0].shape == (tokens, 16)


def test_an_empty_batch_does_not_hide_a_router():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(2).values

    router = compiled(Router(16, 4), fp8="rowwise", fp8_strict=True)
    router(torch.randn(0, 16))
    with pytest.raises(graphopt.UnsupportedError, match="picks experts"):
        router(torch.randn(5, 16))


def test_weight_gradients_can_keep_their_precision():
    model = nn.Sequential(nn.Linear(128, 128, bias=False))
    x, tangent = torch.randn(2, 16, 128)
    run = compiled(model, fp8="blockwise", fp8_keep_weight_gradients=True, fp8_strict=True)
    y = run(x.requires_grad_())
    of_x, of_weight = torch.autograd.grad(y, (x, model[0].weight), tangent)
    torch.testing.assert_close(of_weight, tangent.T @ x)
    assert 1 / 64 < error(of_x, tangent @ model[0].weight) < 1 / 16
    graph = backend.report().graphs[0]
    assert [product.role for product in graph.fp8_skipped] == ["weight_gradient"]
    assert "layers out of FP8" not in str(backend.report())
