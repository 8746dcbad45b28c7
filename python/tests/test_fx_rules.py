"""Python rules on FX graphs: rules ported from Inductor, and what a rewrite must keep."""

import logging
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, fresh_compiler  # noqa: F401
from rule_support import apply, assert_same, cast_and_amax, cast_and_amax_by_rows, group_of, targets
from torch._inductor import pattern_matcher as inductor
from torch._inductor.fx_passes import fuse_attention
from torch.fx.experimental.proxy_tensor import make_fx

import graphopt
from graphopt import backend
from graphopt.inductor import PostGradPass
from graphopt.pattern_matcher import (
    CallFunction,
    KeywordArg,
    PatternMatcherPass,
    _rewriting,
    clear_replacements,
    joint_fwd_bwd,
    register_graph_pattern,
)

aten = torch.ops.aten
MATRIX = [torch.empty(3, 5)]


@pytest.fixture(autouse=True)
def no_rules():
    yield
    clear_replacements()


def product(x):
    return x.sin() * x.cos()


def half_sine(x):
    return (x + x).sin() / 2


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "model",
    [
        product,
        lambda x: product(x.t()),
        lambda x: product(x).t()[1:],
        lambda x: (product(x), product(x)),
        lambda x: product(x).add_(1),
        lambda x: (product(x), x.add_(1), product(x)),
        lambda x: product(x).as_strided((2, 2), (1, 3), 1) + 1,
    ],
)
@pytest.mark.parametrize("replace", [half_sine, lambda x: half_sine(x.t().contiguous()).t()])
def test_a_rewrite_holds_whatever_becomes_of_its_result(model, replace, mode):
    module, count = apply(group_of(product, replace, MATRIX), model, torch.randn(6, 8), mode=mode)
    assert count and aten.cos.default not in targets(module)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.neg().neg(),
        lambda x: (x.neg().neg()).add_(1) + x,
        lambda x: (y := x.neg().neg(), x.add_(1), y + 0)[2],
    ],
)
def test_a_replacement_that_is_its_argument_is_copied_where_that_shows(model):
    module, count = apply(
        group_of(lambda x: x.neg().neg(), lambda x: x, MATRIX), model, torch.randn(6, 8)
    )
    assert count == 1 and aten.neg.default not in targets(module)


def test_a_view_that_is_written_stays_a_view(caplog):
    group = group_of(lambda x: x.t()[1:], lambda x: x[:, 1:].t().clone(), MATRIX)
    assert apply(group, lambda x: x.t()[1:].add_(1), torch.randn(6, 8))[1] == 0
    assert "must stay a view" in caplog.text


def test_no_match_spans_a_write():
    def model(x):
        sine = x.sin()
        x.add_(1)
        return sine * x.cos()

    assert apply(group_of(product, half_sine, MATRIX), model, torch.randn(6, 8))[1] == 0


def test_a_returned_amax_is_taken_by_rows():
    group = group_of(cast_and_amax, cast_and_amax_by_rows, [*MATRIX, torch.empty(())])
    module, count = apply(
        group, lambda x, s: cast_and_amax(x, s), torch.randn(6, 8), torch.tensor(3.0)
    )
    assert count == 1 and aten.amax.default in targets(module)
    assert targets(module).count(aten.abs.default) == 1 and group.apply(module) == 0


def test_a_replacement_may_write_its_argument_by_an_aten_op():
    group = group_of(lambda x: x * 2 + 1, lambda x: x.mul_(2).add_(1), MATRIX)
    assert apply(group, lambda x: (x * 2 + 1) * x, torch.randn(6, 8))[1] == 1


def test_a_replacement_may_pass_out():
    def replace(x):
        return torch.mm(x, x, out=torch.empty_like(x)).neg()

    assert (
        apply(
            group_of(lambda x: -x @ x, replace, [torch.empty(3, 3)]),
            lambda x: -x @ x,
            torch.randn(4, 4),
        )[1]
        == 1
    )


def test_a_result_may_be_only_a_cast():
    group = group_of(
        lambda x: (x.half(), x.sum()), lambda x: (x.double().half(), x.sum(0).sum()), MATRIX
    )
    assert apply(group, lambda x: ((y := x.exp()).half(), y.sum()), torch.randn(6, 8))[1] == 1


def test_an_argument_that_comes_after_a_result_is_moved_up():
    def model(x, y):
        early = x.sin().exp()
        return early, x.sin() + y.cos()

    group = group_of(
        lambda x, y: (s := x.sin(), s + y),
        lambda x, y: (torch.stack([x, y])[0].sin(), y + x.sin()),
        MATRIX * 2,
    )
    assert apply(group, model, torch.randn(6, 8), torch.randn(6, 8))[1] == 1
    assert apply(group, lambda x: (s := x.sin()) + s.cos(), torch.randn(6, 8))[1] == 0


def test_rules_that_undo_each_other_end():
    group = group_of(product, half_sine, MATRIX)
    graphopt.register_replacement(half_sine, product, MATRIX, pass_dicts=group)
    assert apply(group, lambda x: product(x), torch.randn(6, 8))[1] == 2


def test_a_miss_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "graphopt"):
        _, count = apply(
            group_of(product, half_sine, MATRIX),
            lambda x: ((s := x.sin()) * x.cos(), s),
            torch.randn(6, 8),
        )
    assert count == 0 and "sin has another user" in caplog.text


def test_a_detach_inside_a_site_is_kept():
    def traced(model):
        return make_fx(model, tracing_mode="fake", pre_dispatch=True)(torch.randn(6, 8))

    group = group_of(product, half_sine, MATRIX)
    assert group.apply(traced(lambda x: x.sin().detach() * x.cos())) == 0
    assert group.apply(traced(lambda x: product(x.detach()))) == 1


def test_a_pattern_may_begin_with_a_residual_that_a_product_has_taken():
    def model(x, w):
        return torch.addmm(x, torch.addmm(x, x, w), w).tanh()

    group = group_of(lambda a, b: (a + b).tanh(), lambda a, b: -(-a - b).tanh(), MATRIX * 2)
    module, count = apply(group, model, torch.randn(6, 8), torch.randn(8, 8))
    assert count == 1 and targets(module).count(aten.addmm.default) == 1


def test_a_pass_copies_no_graph_that_lacks_its_pattern(monkeypatch):
    monkeypatch.setattr(_rewriting, "Mirror", None)
    group = group_of(product, half_sine, MATRIX)
    assert apply(group, lambda x: x.sin().cos() * x, torch.randn(6, 8))[1] == 0


@pytest.mark.parametrize("divisor", [8.0, 3])
def test_a_0d_example_stands_for_a_number_or_a_tensor(divisor):
    group = group_of(
        lambda x, d: (x / d).exp(), lambda x, d: (x * (1 / d)).exp(), [*MATRIX, torch.tensor(2.0)]
    )
    assert (
        apply(group, lambda x: (x / divisor).exp() + (x / x.abs().max()).exp(), torch.randn(6, 8))[
            1
        ]
        == 2
    )


def test_a_number_is_a_variable_only_if_the_replacement_takes_it():
    group = group_of(lambda x, p: x.pow(p), lambda x, p: x * x, [*MATRIX, 2])
    graphopt.register_replacement(
        lambda x, e: (x + e).exp(),
        lambda x, e: x.exp() * 2.718281828**e,
        [*MATRIX, 1.0],
        pass_dicts=group,
    )
    assert apply(group, lambda x: x.pow(2) + x.pow(3) + (x + 0.5).exp(), torch.randn(6, 8))[1] == 2


def test_a_variable_may_be_a_symbolic_size():
    group = group_of(
        lambda x, n: x.sum(0) / n, lambda x, n: (x / n).sum(0), MATRIX, scalar_workaround={"n": 77}
    )
    module, count = apply(
        group, lambda x: x.sum(0) / x.shape[0], torch.randn(6, 8), mode="symbolic"
    )
    x = torch.randn(9, 4)
    assert count == 1
    assert_same(module(x), x.mean(0), exact=False)


def test_a_branch_on_a_size_becomes_a_guard_only_in_a_compilation():
    def replace(x):
        return half_sine(x) if x.shape[0] > 4 else x * 0

    assert (
        apply(
            group_of(product, replace, MATRIX),
            lambda x: product(x),
            torch.randn(6, 8),
            mode="symbolic",
        )[1]
        == 0
    )
    graphopt.register_replacement(product, replace, MATRIX)
    optimized = compiled(product, dynamic=True)
    for x in map(torch.randn, [(6, 8), (9, 8), (3, 8)]):
        assert_same(optimized(x), replace(x), exact=False)
    assert len(backend.report().graphs) == 2


def test_a_check_sees_the_graphs_own_nodes():
    def check(match):
        seen.append((match.kwargs["x"], match.nodes, match.output_node()))
        return False

    seen = []
    group = group_of(
        lambda x: aten.mul.Scalar(x, 3.0).exp(), lambda x: x.exp() ** 3, MATRIX, extra_check=check
    )
    module, _ = apply(group, lambda x: aten.mul.Scalar(x, 3.0).exp(), torch.randn(6, 8))
    x, scaled, result, _ = module.graph.nodes
    assert seen == [(x, [scaled, result], result)]


def test_a_pattern_may_return_its_input():
    group = group_of(lambda x: (product(x), x), lambda x: (half_sine(x), x), MATRIX)
    assert apply(group, lambda x: (product(x), x), torch.randn(6, 8))[1] == 1


def test_a_rule_of_a_pass_fires_only_there():
    def own_trace(*args, **options):
        return inductor.fwd_only(*args, **options)

    group = group_of(product, half_sine, MATRIX, trace_fn=own_trace)
    x = torch.randn(6, 8)
    compiled(product)(x)
    assert "python.product" not in backend.report().rules
    assert apply(group, lambda x: product(x), x)[1] == 1


def test_a_handler_replaces_by_example():
    group = PatternMatcherPass()
    pattern = CallFunction(aten.add.Tensor, KeywordArg("x"), KeywordArg("x"))

    @register_graph_pattern(pattern, pass_dict=group)
    def handler(match, x):
        match.replace_by_example(lambda x: x * 2, [x])

    module, count = apply(group, lambda x: torch.add(y := x + x, y, alpha=3), torch.randn(6, 8))
    assert count == 1 and targets(module) == [aten.mul.Tensor, aten.add.Tensor]


def attend(q, k, v, root):
    return (q @ k.transpose(-2, -1)).div(root).softmax(-1) @ v


def fused(q, k, v, root):
    return F.scaled_dot_product_attention(q, k, v, scale=1 / root)


@pytest.mark.parametrize("compiler", ["graphopt", "inductor"])
def test_a_joint_rule_replaces_both_passes(compiler):
    def model(q, k, v):
        return attend(q * 2, k, v, 3.0).tanh()

    def count(graph):
        counts.append(group.apply(graph))
        seen.extend(str(node.target) for node in graph.nodes)

    examples = [torch.empty(2, 4, 8, 16, requires_grad=True) for _ in range(3)]
    group, counts, seen = PatternMatcherPass(), [], []
    passes = [group] if compiler == "inductor" else []
    graphopt.register_replacement(
        attend, fused, [*examples, torch.tensor(2.0)], joint_fwd_bwd, passes
    )
    inputs = [torch.randn(3, 2, 5, 8, requires_grad=True) for _ in range(3)]
    options = {"joint_custom_pre_pass": count, "fx_graph_cache": False} if passes else {}
    assert_like_eager(model, torch.compile(model, backend=compiler, options=options), *inputs)
    if passes:
        assert counts == [1] and sum("flash_attention" in name for name in seen) == 2
    else:
        assert backend.report().rules["python.attend"] == 1


def test_a_result_that_is_saved_for_backward_is_rewritten():
    def watched(graph):
        post_pass(graph)
        seen.extend(node.target for node in graph.nodes)

    graphopt.register_replacement(product, half_sine, MATRIX)
    post_pass, seen, weight = PostGradPass(), [], torch.randn(8, 8, requires_grad=True)
    options = {"post_grad_custom_post_pass": watched, "fx_graph_cache": False}
    x = torch.randn(6, 8)
    assert_same(
        torch.compile(lambda x: product(x) @ weight, options=options)(x),
        product(x) @ weight,
        exact=False,
    )
    assert post_pass.rewrites["python.product"] == 1 and aten.cos.default not in seen


@pytest.mark.parametrize("number", [1, 5, 11, 22])
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_inductors_attention_patterns_fire_unchanged(number, mode):
    specs = dict(fuse_attention._get_sfdp_patterns(torch.device("cpu")))
    spec, group = specs[f"_sfdp_pattern_{number}_inference"], PatternMatcherPass()
    examples = spec["example_inputs"]
    graphopt.register_replacement(**spec | {"pass_dicts": group})
    inputs = [torch.randn(x[:4].shape) for x in examples if x.dim()]
    numbers = [4.0] * (len(examples) - len(inputs) + len(spec["scalar_workaround"]))
    module, count = apply(group, lambda *xs: spec["search_fn"](*xs, *numbers), *inputs, mode=mode)
    assert count == 1 and any("scaled_dot_product" in str(target) for target in targets(module))


STEPS = [
    lambda a, b: product(a),
    lambda a, b: a.neg().neg(),
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: a.t().contiguous(),
    lambda a, b: a.clone(),
    lambda a, b: a.double().float(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[1:].add_(1).sum() * b,
    lambda a, b: (a + b).tanh(),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_with_views_and_writes(seed):
    def model(*tensors):
        choose, tensors = random.Random(seed).choice, list(tensors)
        for _ in range(12):
            tensors.append(choose(STEPS)(choose(tensors), choose(tensors)))
        return tuple(choose(tensors) for _ in range(3))

    class Both:
        def apply(self, module):
            PostGradPass()(module.graph)

    graphopt.register_replacement(product, lambda x: half_sine(x.t().contiguous()).t(), MATRIX)
    graphopt.register_replacement(lambda x: x.neg().neg(), lambda x: x, MATRIX)
    graphopt.register_replacement(
        lambda a, b: (s := a + b, s.tanh()),
        lambda a, b: (b - -a, 2 * (2 * (b + a)).sigmoid() - 1),
        MATRIX * 2,
    )
    apply(Both(), model, torch.randn(4, 4), torch.randn(4, 4))
