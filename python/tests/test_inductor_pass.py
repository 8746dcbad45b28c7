"""PostGradPass. Most tests give it graphs as Inductor would, without compiling them."""

import pickle

import pytest
import torch
from rule_support import (
    DELAYED,
    assert_behaves_alike,
    assert_same,
    cast_and_amax,
    register_delayed,
    targets,
)
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import graphopt
from graphopt.inductor import PostGradPass
from graphopt.pattern_matcher import PatternMatcherPass, clear_replacements

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def no_rules():
    torch.manual_seed(0)
    yield
    clear_replacements()


def traced(function, *inputs, mode="fake"):
    return make_fx(function, select_decomp_table(), tracing_mode=mode)(*inputs)


def rewritten(function, *inputs, mode="fake", also=(), **options):
    module = traced(function, *(x.clone() for x in inputs), mode=mode)
    post_pass = PostGradPass(**options)
    post_pass(module.graph)
    module.graph.lint()
    assert all("val" in n.meta for n in module.graph.nodes if n.op == "call_function")
    assert not set(targets(module)) & {aten._to_copy.default, aten.clamp.default, aten.t.default}
    for args in (inputs, *also):
        assert_behaves_alike(module, function, args)
    return module, post_pass.rewrites


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("rule", ["fp8.delayed_amax", DELAYED])
def test_takes_a_delayed_amax_by_rows(rule, mode):
    def step(x, scale, amax):
        data, top = cast_and_amax(x.flatten(0, 1), scale)
        amax.copy_(top)
        return (data.t(),)

    if rule == DELAYED:
        register_delayed()
    state = torch.tensor(3.0), torch.tensor(0.0)
    others = [(torch.randn(3, 6, 7).bfloat16(), *state)] if mode == "symbolic" else []
    module, rewrites = rewritten(
        step, torch.randn(2, 4, 8).bfloat16(), *state, mode=mode, also=others
    )
    assert rewrites[rule] == 1
    assert module.graph.find_nodes(op="call_function", target=aten.amax.default)[0].args[1] == [-1]


def test_a_new_node_takes_a_symbol_from_its_multiple():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    def in_fours(x):
        return x.view(x.shape[0] // 4, -1).sin().view(x.shape)

    graphopt.register_replacement(lambda x: x.sin(), in_fours, [torch.empty(4, 3)])
    shapes = [{0: 4 * torch.export.Dim("rows", min=2)}]
    program = torch.export.export(Model(), (torch.randn(8, 6),), dynamic_shapes=shapes)
    module = program.graph_module
    before = set(module.graph.nodes)
    PostGradPass()(module.graph)
    assert aten.sym_size.int in {node.target for node in set(module.graph.nodes) - before}
    x = torch.randn(12, 6)
    assert_same(module(x)[0], Model()(x))


def test_sees_a_dependence_through_an_unknown_op():
    register_delayed()
    _, rewrites = rewritten(lambda x: cast_and_amax(x, x.i0().sum()), torch.randn(4, 8))
    assert DELAYED not in rewrites and "fp8.delayed_amax" not in rewrites


def test_results_keep_their_strides_and_their_own_memory():
    def copies(x, y):
        twice = x.t().t()
        return twice, twice.clone(), x.t().contiguous(), x.sin(), x.sin(), y.t().exp().t().clone()

    _, rewrites = rewritten(copies, torch.randn(4, 8), torch.randn(8, 4).t())
    assert rewrites["transpose.compose"] >= 2


def test_nothing_reads_across_a_write():
    def writes(x):
        before = x.double().float()
        first = x.sin()
        x.add_(1)
        return before, first, x.sin()

    _, rewrites = rewritten(writes, torch.randn(4, 8))
    assert rewrites["cast.round_trip"] == 1


def test_keeps_other_nodes_as_they_are():
    def mixed(x, w):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.double().float(),))
        return torch.addmm(w[0], y, w).relu(), y.as_strided((2, 2), (1, 3)), torch.arange(3)

    module = traced(mixed, torch.randn(4, 8), torch.randn(8, 8))
    casts = torch.ops.prims.convert_element_type.default
    others = [n for n in module.graph.nodes if n.target is not casts]
    for node in others:
        node.meta["mine"] = node.name
    PostGradPass()(module.graph)
    assert [n for n in module.graph.nodes if n.meta.get("mine") == n.name] == others
    assert casts not in targets(module)
    inputs = torch.randn(4, 8), torch.randn(8, 8)
    assert_same(module(*inputs), mixed(*inputs))


def test_leaves_a_graph_that_it_cannot_take(caplog, tmp_path):
    bare = torch.fx.symbolic_trace(lambda x: x.t().t())
    PostGradPass()(bare.graph)
    assert "no meta['val']" in caplog.text and len(bare.graph.nodes) == 4

    rules = tmp_path / "my.rules"
    rules.write_text("rule my.gemm exact { match mm(a, b) replace graphopt.gemm(a, b, f32) }")
    module = traced(lambda x: (x.sin() @ x).cos(), torch.randn(4, 4))
    before = str(module.graph)
    PostGradPass(rules=[rules])(module.graph)
    assert "PyTorch has no graphopt.gemm" in caplog.text and str(module.graph) == before


def test_uuid_changes_with_the_rules(tmp_path):
    rules = tmp_path / "my.rules"
    rules.write_text("rule my.even exact { match cos(neg(x)) replace cos(x) }")
    post_pass = PostGradPass(rules=[rules])
    ids = [PostGradPass().uuid(), PostGradPass(disable=["cast.*"]).uuid(), post_pass.uuid()]
    rules.write_text("rule my.even exact { match cos(abs(x)) replace cos(x) }")
    ids.append(post_pass.uuid())
    limits = {"rank": 2}
    register_delayed(lambda match: match.kwargs["x"].meta["val"].dim() == limits["rank"])
    ids.append(post_pass.uuid())
    limits["rank"] = 3
    ids.append(post_pass.uuid())
    assert len(set(ids) - {None}) == 6
    assert pickle.loads(pickle.dumps(post_pass)).uuid() == ids[-1]
    limits["unreadable"] = object()
    assert post_pass.uuid() is None


def test_a_pattern_matcher_pass_applies_only_its_rules():
    mine = PatternMatcherPass()
    register_delayed()
    graphopt.register_replacement(
        lambda x: x.neg().cos(), lambda x: x.cos(), [torch.empty(3)], graphopt.fwd_only, mine
    )
    inputs = torch.randn(4, 8), torch.tensor(3.0)
    module = traced(lambda x, s: cast_and_amax((-x).cos(), s), *inputs)
    assert mine.apply(module) == 1
    assert aten.neg.default not in targets(module) and aten.amax.default not in targets(module)
    assert_same(module(*inputs), cast_and_amax(inputs[0].cos(), inputs[1]))
    assert mine.apply(module) == 0


@torch.library.custom_op("graphopt_tests::scaled_tanh", mutates_args=())
def scaled_tanh(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x.tanh() * factor


@scaled_tanh.register_fake
def _(x, factor):
    return torch.empty_like(x)


def test_compiles_with_inductor(caplog):
    def step(x, w, scale, amax):
        data, top = cast_and_amax(x, scale)
        amax.copy_(top)
        return data, (x.tanh() * 3.0).t().t() @ w

    register_delayed()
    graphopt.register_replacement(
        lambda x, k: x.tanh() * k,
        lambda x, k: scaled_tanh(x, k),
        [torch.empty(3)],
        scalar_workaround={"k": 0.77},
        pattern_name="my.tanh",
    )
    post_pass = PostGradPass()
    options = {"post_grad_custom_post_pass": post_pass, "fx_graph_cache": False}
    compiled = torch.compile(step, dynamic=True, options=options)
    for rows in (4, 7):
        inputs = torch.randn(rows, 16), torch.randn(16, 3), torch.tensor(3.0)
        states = torch.tensor(0.0), torch.tensor(0.0)
        assert_same(compiled(*inputs, states[0]), step(*inputs, states[1]), exact=False)
        assert states[0] == states[1]
    assert (post_pass.rewrites[DELAYED], post_pass.rewrites["my.tanh"]) == (1, 1)
    assert "graphopt" not in caplog.text
