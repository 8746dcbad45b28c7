"""FP8 training through torch.compile."""

import copy
import dataclasses
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    compiled,
    computed_by_pytorch,
    error,
    fresh_compiler,  # noqa: F401
    results_and_gradients,
    step,
)
from llama import batch, make_llama, train
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphopt
from graphopt import backend

BATCHES = [batch(step) for step in range(20)]


def converted():
    return [(p.layer, p.role) for graph in backend.report().graphs for p in graph.fp8_converted]


@pytest.mark.parametrize("recipe", ["delayed", "current", "rowwise", "mxfp8"])
def test_each_recipe_trains(recipe):
    expected = train(make_llama(depth=1), BATCHES)
    losses = train(compiled(make_llama(depth=1), fp8=recipe, fp8_skip="head"), BATCHES)
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)
    assert (losses - expected).abs().max() > 1e-4
    layers = ["query", "key", "value", "out", "gate", "up", "down"]
    roles = ["forward", "input_gradient", "weight_gradient"]
    assert sorted(converted()) == sorted((f"blocks.0.{n}", role) for n in layers for role in roles)
    assert {product.layer for product in backend.report().graphs[0].fp8_skipped} == {"head"}
    assert computed_by_pytorch() == []


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_sizes_that_need_padding_may_change(recipe):
    model = nn.Sequential(nn.Linear(20, 27))
    optimized = compiled(model, dynamic=True, fp8=recipe)
    for rows in (5, 37, 64):
        x = torch.randn(3, rows, 20)
        (y, (dw, _)), (expected_y, (expected_dw, _)) = step(optimized, x), step(model, x)
        assert 1e-3 < error(y, expected_y) < 0.06 and 1e-3 < error(dw, expected_dw) < 0.1


def test_inductors_freezing_leaves_the_layers_their_names():
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16))
    x = torch.randn(1, 32)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        y = compiled(model, fp8="rowwise", fp8_skip="2", fp8_strict=True)(x)
    assert converted() == [("0", "forward")]
    assert 1e-3 < (y - model(x)).norm() / y.norm() < 0.1


def test_only_products_with_a_weight_are_converted():
    def function(x, weight):
        y = F.linear(x, weight)
        return y @ y.t().cos()

    inputs = torch.randn(16, 32), torch.randn(48, 32, requires_grad=True)
    results_and_gradients(compiled(function, fp8="current"), inputs)
    assert converted() == [("weight", "forward"), ("weight", "weight_gradient")]
    assert len(backend.report().graphs[0].fp8_skipped) == 3


def test_a_frozen_layer_that_is_traced_as_bmm_is_converted():
    model = nn.Sequential(nn.Linear(32, 16, bias=False)).requires_grad_(False)
    x = torch.randn(5, 3, 32).transpose(0, 1)
    assert 1e-3 < error(compiled(model, fp8="current")(x), model(x)) < 0.06
    assert converted() == [("0", "forward")]


def left_out(caplog):
    """The start of each line below a warning's first."""
    warnings = (record.getMessage() for record in caplog.records if record.name == "graphopt")
    return [line.strip().partition(",")[0] for text in warnings for line in text.splitlines()[1:]]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.router = nn.Linear(32, 32), nn.Linear(32, 16)

    def forward(self, x):
        scores, experts = self.router(x).softmax(-1).topk(2)
        return self.up(x) * scores[:, :1], experts


def test_a_router_picks_as_in_eager_unless_it_is_named(caplog):
    model, x = Routed(), torch.randn(256, 32)
    optimized = compiled(model, fp8="tensorwise")
    for _ in range(2):
        assert torch.equal(optimized(x)[1], model(x)[1])
    assert {layer for layer, _ in converted()} == {"up"}
    assert left_out(caplog) == ["router: its result picks experts or classes"]
    named = compiled(model, fp8="tensorwise", fp8_only=["*", "router"], fp8_strict=True)
    assert not torch.equal(named(x)[1], model(x)[1])


class Using(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.router = nn.Linear(32, 32), nn.Linear(32, 16)
        self.function = function

    def forward(self, *args):
        return self.function(self, *args)


def layers():
    return {layer for layer, _ in converted()}


@pytest.mark.parametrize("in_module", [True, False])
def test_positions_and_activations_are_no_weights(in_module):
    def function(self, x, positions, weight):
        angles = self.turns[:, None] @ positions.float()
        a = self.up(x)
        b = a.tanh()
        torch._dynamo.graph_break()
        return angles.cos(), a, b, a @ b.T, x.T @ self.up(x), x @ weight

    model = Using(function)
    model.register_buffer("turns", torch.logspace(0, -4, 16))
    inputs = torch.randn(16, 32), torch.arange(100)[None], torch.randn(32, 32)
    target = model if in_module else lambda *args: function(model, *args)
    with torch.no_grad():
        optimized = compiled(target, fp8="current", fp8_strict=True, fp8_skip="router")
        cosines, a, b, product, gram, _ = optimized(*inputs)
    torch.testing.assert_close(cosines, model(*inputs)[0])
    torch.testing.assert_close((product, gram), (a @ b.T, inputs[0].T @ a))
    assert layers() == ({"up"} if in_module else {"up", "weight"})


def pick(scores):
    return scores.topk(2).indices


def pick_after_a_break(self, x):
    scores, hidden = self.router(x).softmax(-1), self.up(x)
    torch._dynamo.graph_break()
    return hidden, pick(scores)


def score(self, x):
    torch._dynamo.graph_break()
    return self.up(x), self.router(x)


def pick_in_the_caller(self, x):
    hidden, scores = score(self, x)
    return hidden, scores.argmax(-1)


def pick_by_comparing(self, x):
    scores = self.router(x)
    return self.up(x).amax(-1), scores == scores.amax(-1, keepdim=True)


def pick_at_random(self, x):
    return self.up(x), self.router(x).softmax(-1).multinomial(1)


@pytest.mark.parametrize(
    "function", [pick_after_a_break, pick_in_the_caller, pick_by_comparing, pick_at_random]
)
def test_a_router_is_known_however_it_picks(function, caplog):
    model, x = Using(function), torch.randn(256, 32)
    picked = []
    for one in (compiled(model, fp8="current", fallback_random=True), model):
        one(x)
        torch.manual_seed(0)
        picked.append(one(x)[1])
    assert torch.equal(*picked) and layers() == {"up"}
    assert "router: its result picks experts or classes" in left_out(caplog)


def test_a_layer_in_f32_is_known_in_a_graph_of_its_own(caplog):
    def function(self, x):
        with torch.autocast("cpu", enabled=False):
            scores = self.router(x)
        torch._dynamo.graph_break()
        return scores, self.up(x)

    model, x = Using(function), torch.randn(16, 32)
    with torch.autocast("cpu"), torch.no_grad():
        torch.testing.assert_close(compiled(model, fp8="current")(x)[0], model(x)[0])
    assert layers() == {"up"} and left_out(caplog) == ["router: a 16-bit model computes it in f32"]


def test_experts_and_layers_in_other_ops_are_named(caplog):
    def function(self, x, chosen):
        x = torch.cond(x.sum() > 0, lambda x: self.up(x), lambda x: x * 2, (x + self.places[1],))
        return self.router(torch.bmm(x[:, None], self.experts[chosen]))

    model = Using(function)
    for name in ("experts", "unseen", "places"):
        model.register_parameter(name, nn.Parameter(torch.randn(4, 32, 32)))
    with torch.no_grad():
        compiled(model, fp8="current")(torch.randn(32, 32), torch.arange(32) % 4)
    assert set(left_out(caplog)) >= {
        "up: it goes into cond",
        "experts: it multiplies two batches of matrices",
        "unseen: it was in no graph",
    }
    assert "places" not in caplog.text


def test_a_call_without_any_graph_is_an_error():
    model, x = PartlyEager(), torch.arange(8)
    model.forward = torch.compiler.disable(model.forward)
    with pytest.raises(graphopt.UnsupportedError, match="first, hidden, last: it was in no graph"):
        compiled(model, fp8="current", fp8_strict=True)(x)
    with pytest.raises(graphopt.UnsupportedError, match="ran no graph"):
        compiled(lambda x: model.forward(x), fp8="current", fp8_strict=True)(x)


def test_blocks_that_differ_do_not_share_the_limit_on_recompiling():
    class Numbered(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.linear, self.name = nn.Linear(16, 16), name

        def forward(self, x):
            return {self.name: self.linear(x)}

    blocks = [compiled(Numbered(name), fp8="current", fp8_strict=True) for name in "abc"]
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=3):
        for block in blocks:
            block(torch.randn(4, 16))
        assert len(backend.report().graphs) == 3 and torch._dynamo.config.recompile_limit == 1
        with pytest.raises(graphopt.UnsupportedError, match="linear: it was in no graph"):
            blocks[0](torch.randn(2, 4, 16))


def test_a_copy_of_a_model_has_its_choices():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(4, 16)
    backend.choose_fp8_layers(model, skip="0")
    twin, stored = copy.deepcopy(model), pickle.dumps(model)
    assert b"graphopt.backend" not in stored
    whole = copy.deepcopy(compiled(model, fp8="current"))
    with torch.no_grad():
        compiled(lambda x: twin(x), fp8="current")(x)
        compiled(pickle.loads(stored), fp8="current")(x)
        whole(x)
    assert layers() == {"1"}


def test_a_filter_may_expect_linear_modules():
    model = nn.ModuleList([nn.MultiheadAttention(8, 2), nn.MultiheadAttention(16, 2)])
    backend.choose_fp8_layers(model, lambda module, _: module.out_features % 16 == 0)
    assert {name.split(".")[1] for name in backend.fp8_state_dict(model)} == {"1"}


class PartlyEager(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 16)
        self.first, self.hidden, self.last = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.first(self.embedding(x))
        return self.last(
            torch.compiler.disable(self.hidden)(x) if self.training else self.hidden(x)
        )


def test_a_layer_that_dynamo_misses_is_named_once_or_is_an_error(caplog):
    model, x = PartlyEager(), torch.arange(8)
    optimized = compiled(model, fp8="rowwise")
    with torch.no_grad():
        optimized.eval()(x)
    assert left_out(caplog) == []
    for _ in range(2):
        optimized.train()(x)
        assert left_out(caplog) == ["hidden: it was in no graph"]
    assert "leaves 1 layers out of FP8" in str(backend.report())
    strict = compiled(PartlyEager(), fp8="rowwise", fp8_strict=True)
    for _ in range(2):
        with pytest.raises(graphopt.UnsupportedError, match="hidden: it was in no graph"):
            strict(x)
    compiled(PartlyEager(), fp8="rowwise", fp8_strict=True, fp8_skip="hidden")(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.up(x), self.down(x)


@pytest.mark.parametrize(
    "choice",
    [{"skip": ["0.*", "11.up"]}, {"module_filter_fn": lambda _, n: n[:2] not in ("0.", "11")}],
    ids=["globs", "function"],
)
def test_blocks_that_are_chosen_alike_share_a_graph(choice):
    blocks, x = nn.ModuleList(Block() for _ in range(12)), torch.randn(16, 16)
    backend.choose_fp8_layers(blocks, **choice)
    optimized = [compiled(block, fp8="current", fp8_skip="down") for block in blocks]
    for _ in range(2):
        in_fp8 = [
            [error(*pair) > 1e-3 for pair in zip(one(x), block(x), strict=True)]
            for one, block in zip(optimized, blocks, strict=True)
        ]
        assert in_fp8 == [[i not in (0, 11), False] for i in range(12)]
    assert len(backend.report().graphs) == 2
    with pytest.raises(graphopt.InvalidError, match=r"no layer matches '12\.up'"):
        backend.choose_fp8_layers(blocks, skip="12.up")


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_selective_checkpointing_saves_no_more_than_in_bf16(recipe):
    model = nn.Sequential(
        nn.LayerNorm(64), nn.Linear(64, 128, False), nn.GELU(), nn.Linear(128, 64)
    )
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model, x = model.bfloat16(), torch.randn(256, 64, dtype=torch.bfloat16, requires_grad=True)

    def saved_bytes(**options):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        function = functools.partial(checkpoint, model, use_reentrant=False, context_fn=policy)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = compiled(lambda x: function(x), **options)(x)
        return sum(sizes.values()), torch.autograd.grad(result.square().sum(), x)[0]

    (in_bf16, expected), (in_fp8, gradient) = saved_bytes(), saved_bytes(fp8=recipe)
    # The hints and scales take a few bytes.
    assert in_fp8 <= in_bf16 + 256 and 1e-2 < error(gradient, expected) < 0.125


def test_a_product_that_stays_in_pytorch_has_the_same_value():
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in [(8, 64), (64, 16)])
    blocks = [(2 ** torch.randint(4, s)).to(torch.float8_e8m0fnu) for s in [(8, 2), (2, 16)]]

    def function(scale_a, scale_b, bias):
        return torch.ops.graphopt.gemm(a, b, torch.float32, scale_a, scale_b, alpha=2, bias=bias)

    for scales in (blocks, [torch.rand(8, 1), torch.rand(1, 16)]):
        inputs = *scales, torch.randn(16)
        torch.testing.assert_close(compiled(function, False)(*inputs), function(*inputs))
    assert computed_by_pytorch() == []


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_model_that_torchao_converted_trains(recipe):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    model = float8.convert_to_float8_training(make_llama(depth=1), config=config)
    expected = train(make_llama(depth=1), BATCHES)
    losses = train(compiled(model), BATCHES)
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)
    # On the CPU, PyTorch 2.11's own _scaled_mm takes only one scale for a whole tensor.
    emulated = dataclasses.replace(config, emulate=True)
    eager = float8.convert_to_float8_training(make_llama(depth=1), config=emulated)
    torch.testing.assert_close(losses[0], eager(*BATCHES[0]).detach(), rtol=1e-3, atol=0)
    assert computed_by_pytorch() == []
    assert backend.report().share > 0.95
