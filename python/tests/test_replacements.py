"""register_replacement: what matches, what must not, what a check sees, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from rule_support import DELAYED, assert_same, cast_and_amax, quantize, register_delayed
from torch.export import Dim

import graphopt
from graphopt import backend
from graphopt.pattern_matcher import clear_replacements, fwd_only, joint_fwd_bwd

aten = torch.ops.aten
MATRIX = [torch.empty(4, 8)]


@pytest.fixture(autouse=True)
def no_rules():
    torch.manual_seed(0)
    yield
    clear_replacements()


def exported(function, *inputs, dims=None, core=False):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    program = torch.export.export(Module(), inputs, dynamic_shapes=dims and (dims,))
    return graphopt.from_torch(program.run_decompositions() if core else program)


def fired(function, *inputs, also=(), **options):
    """How often Python's rules fire. The results are checked, also on the inputs of `also`."""
    graph = graphopt.optimize(exported(function, *inputs, **options))
    for args in (inputs, *also):
        assert_same(graphopt.run(graph, *args, device="cpu"), function(*args), exact=False)
    return sum(n for rule, n in graph.report.rules.items() if rule.startswith("python."))


def by_hand(x):
    return x.sum(-1) * (1 / x.shape[-1])


def register_mean():
    graphopt.register_replacement(by_hand, lambda x: x.mean(-1), MATRIX)


@pytest.mark.parametrize("shape", [(4, 8), (3, 5), (7,), (2, 3, 6)])
def test_a_constant_that_comes_from_a_size_follows_it(shape):
    register_mean()
    x = torch.randn(shape)
    assert fired(lambda x: (1 / shape[-1]) * x.sum(len(shape) - 1), x) == 1
    assert fired(lambda x: x.sum(-1) * (1 / 8), x) == (shape[-1] == 8)


def test_sizes_in_views_follow_the_input_on_both_sides():
    def pairs(x):
        return x.view(x.shape[0], x.shape[1] // 2, 2).sum(2)

    graphopt.register_replacement(pairs, lambda x: x[:, ::2] + x[:, 1 : x.shape[1] : 2], MATRIX)
    x = torch.randn(5, 12)
    assert fired(lambda x: x.unflatten(1, (6, 2)).sum(2), x) == 1
    assert fired(lambda x: x.unflatten(1, (4, 3)).sum(2), x) == 0


def test_a_branch_on_the_dtype_is_taken_again():
    def floor(x):
        return x.clamp(min=torch.finfo(x.dtype).eps)

    def by_where(x):
        return torch.where(x < torch.finfo(x.dtype).eps, torch.finfo(x.dtype).eps, x)

    graphopt.register_replacement(
        lambda x: floor(x).log(), lambda x: by_where(x).log2() * 0.6931472, MATRIX
    )
    x = torch.randn(9, dtype=torch.float64)
    assert fired(lambda x: floor(x).log(), x) == 1
    assert fired(lambda x: x.clamp(min=torch.finfo(torch.float32).eps).log(), x) == 0


@pytest.mark.parametrize("core", [False, True])
@pytest.mark.parametrize("shape", [(6, 8), (2, 3, 8)])
def test_meets_an_op_whole_and_decomposed(shape, core):
    graphopt.register_replacement(
        lambda x, w: F.silu(F.linear(x, w)),
        lambda x, w: (y := x @ w.t()) / (1 + (-y).exp()),
        [torch.empty(4, 8), torch.empty(3, 8)],
    )
    inputs = torch.randn(shape), torch.randn(5, 8)
    assert fired(lambda x, w: F.silu(F.linear(x, w)), *inputs, core=core) == 1


def test_a_replacement_may_be_one_of_pytorchs_composite_ops():
    def norm(x, weight):
        y = x.float()
        return (y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight

    graphopt.register_replacement(
        norm, lambda x, w: F.rms_norm(x, x.shape[-1:], eps=1e-6) * w, [*MATRIX, torch.empty(8)]
    )
    assert fired(norm, torch.randn(2, 3, 16).bfloat16(), torch.randn(16).bfloat16()) == 1
    dims = ({0: Dim("batch"), 1: Dim("length")}, None)
    assert fired(norm, torch.randn(2, 3, 16), torch.randn(16), dims=dims) == 1


@pytest.mark.parametrize("core", [False, True])
def test_fuses_attention(core):
    def attend(q, k, v, root):
        return (q @ k.transpose(-2, -1)).div(root).softmax(-1) @ v

    graphopt.register_replacement(
        attend,
        lambda q, k, v, root: F.scaled_dot_product_attention(q, k, v, scale=1 / root),
        [torch.empty(2, 4, 8, 16)] * 3,
        scalar_workaround={"root": 0.66},
    )
    inputs = [torch.randn(3, 2, 5, 8) for _ in range(3)]
    assert fired(lambda *qkv: attend(*qkv, 3.0), *inputs, core=core) == 1


def test_functions_may_write_their_own_tensors_and_make_constants():
    graphopt.register_replacement(
        lambda x: (x * torch.tensor(2.0)).add_(1), lambda x: 2 * (x + 0.5), MATRIX
    )
    assert fired(lambda x: x * torch.full((), 2.0) + 1, torch.randn(5)) == 1


def test_fires_on_symbolic_sizes():
    graphopt.register_replacement(
        lambda x: x.sum(0) / x.shape[0], lambda x: x.reshape(1, x.shape[0], -1).mean((0, 1)), MATRIX
    )
    others = [(torch.randn(1, 8),), (torch.randn(9, 8),)]
    dims = ({0: Dim("n", min=1)},)
    assert fired(lambda x: x.sum(0) / x.shape[0], torch.randn(4, 8), dims=dims, also=others) == 1
    assert fired(lambda x: x.sum(0) / 4, torch.randn(4, 8), dims=dims, also=others) == 0


@pytest.mark.parametrize("least, sites", [(1, 0), (2, 0), (3, 1)])
def test_a_branch_on_a_symbolic_size_must_go_one_way(least, sites):
    graphopt.register_replacement(
        lambda x: x.exp() if x.shape[0] > 2 else x.sin(), lambda x: 2.718281828**x, MATRIX
    )
    assert fired(torch.exp, torch.randn(4, 8), dims=({0: Dim("n", min=least)},)) == sites


@pytest.mark.parametrize("least, sites", [(1, 0), (3, 1)])
def test_a_size_of_one_is_traced_by_itself(least, sites):
    def replace(x):
        return x * x if x.shape[0] != 1 else x

    graphopt.register_replacement(lambda x: x.pow(2), replace, MATRIX)
    assert fired(lambda x: x.pow(2), torch.randn(4, 8), dims=({0: Dim("n", min=least)},)) == sites


@pytest.mark.parametrize("bound, sites", [(0, 1), (1, 0), (3, 0)])
def test_a_check_on_a_symbolic_size_must_hold_at_every_size(bound, sites):
    register_delayed(lambda match: match.kwargs["x"].meta["val"].shape[0] > bound)
    dims = ({0: Dim("n", min=1)}, None)
    assert fired(cast_and_amax, torch.randn(4, 8), torch.tensor(3.0), dims=dims) == sites


def test_a_check_reads_nodes_as_in_fx():
    seen = []

    def check(match):
        x, scale = match.kwargs["x"], match.kwargs["scale"]
        assert (x.meta["val"].shape, x.meta["val"].dtype) == ((3, 5), torch.bfloat16)
        assert (x.op, scale.op, scale.target) == ("placeholder", "call_function", aten.add.Tensor)
        assert isinstance(scale.args[0], torch.fx.Node) and scale.args[1] == 2
        assert scale.all_input_nodes == [scale.args[0]] and scale in scale.args[0].users
        assert {user.target for user in x.users} == {aten.abs.default, aten._to_copy.default}
        assert [user.op for user in match.output_node().users] == ["output"]
        assert set(match.output_nodes()) < set(match.nodes)
        seen.append(x)
        return True

    register_delayed(check)
    inputs = torch.randn(3, 5).bfloat16(), torch.tensor(3.0)
    assert fired(lambda x, s: cast_and_amax(x, s + 2), *inputs) == 1
    with pytest.raises(graphopt.InvalidError, match="only during its check"):
        _ = seen[0].users


def test_a_search_by_hand_finds_a_dynamic_scale():
    def check(match):
        pending = [match.kwargs["scale"]]
        while pending and pending[-1] != match.kwargs["x"]:
            pending += pending.pop().all_input_nodes
        return not pending

    register_delayed(check)
    x = torch.randn(3, 5)
    assert fired(cast_and_amax, x, torch.tensor(3.0)) == 1
    assert fired(lambda x: cast_and_amax(x, x.sum().abs()), x) == 0
    # Canonicalizing takes this maximum of x itself, and not of the view.
    assert fired(lambda x: cast_and_amax(y := x.t(), 448 / y.abs().max()), x) == 0
    assert fired(lambda x, s: cast_and_amax(x.t(), s), x, torch.tensor(3.0)) == 1


def test_an_exception_in_a_check_reaches_the_caller():
    register_delayed(lambda match: match.kwargs["misspelt"])
    graph = exported(cast_and_amax, torch.randn(3, 5), torch.tensor(3.0))
    with pytest.raises(KeyError, match="misspelt"):
        graphopt.optimize(graph)
    with pytest.raises(KeyError, match="misspelt"):
        graphopt.explain(graph, DELAYED)


def test_registering_twice_changes_nothing():
    assert register_delayed() == [True]
    assert register_delayed() == [False]
    assert fired(cast_and_amax, torch.randn(3, 5), torch.tensor(3.0)) == 1


def test_a_replacement_that_holds_its_pattern_fires_once():
    graphopt.register_replacement(lambda x: x.relu(), lambda x: (x + x).relu() / 2, MATRIX)
    assert fired(lambda x: x.relu().relu(), torch.randn(5)) == 2


def test_an_inner_value_with_another_user_needs_shared():
    def model(x):
        return (total := x.sum(-1)) * (1 / 8), total

    register_mean()
    assert fired(model, torch.randn(4, 8)) == 0
    graphopt.register_replacement(by_hand, lambda x: x.mean(-1), MATRIX, shared=True)
    assert fired(model, torch.randn(4, 8)) == 1


def test_an_inner_value_that_the_replacement_needs_may_have_other_users():
    register_delayed()
    inputs = torch.randn(3, 5), torch.tensor(3.0)
    assert fired(lambda x, s: (*cast_and_amax(x, s), x.abs().sum()), *inputs) == 1


def test_takes_inductors_arguments():
    from torch._inductor import pattern_matcher as theirs

    seen = []
    graphopt.register_replacement(
        lambda x, divisor, y: x / divisor + y,
        lambda x, divisor, y: torch.add(y, x, alpha=1 / divisor),
        MATRIX * 2,
        theirs.fwd_only,
        [graphopt.PatternMatcherPass(), theirs.PatternMatcherPass()],
        lambda match: seen.append(match.kwargs["divisor"]) is None,
        {"divisor": 0.113},
        exclusive_arg_names=["y"],
        skip_duplicates=True,
        pattern_name="python.axpy",
    )
    inputs = torch.randn(5), torch.randn(5)
    assert fired(lambda x, y: y + x / 4.0, *inputs) == 1
    assert seen == [4.0]
    assert fired(lambda x, y: (y + x / 4.0, y.sin()), *inputs) == 0


def test_a_replacement_may_call_an_op_that_graphopt_does_not_know():
    graphopt.register_replacement(
        lambda x: x.abs().log(),
        lambda x: torch.special.entr(x.abs()) / -x.abs() + 0 * x.i0(),
        MATRIX,
    )
    x = torch.rand(3, 5) + 0.1
    graph = graphopt.optimize(exported(lambda x: x.abs().log() + x, x))
    assert "aten.i0.default" in graph.report.ops
    assert_same(graphopt.to_torch(graph).module()(x), x.log() + x, exact=False)


def test_a_replacement_that_fails_at_other_types_is_a_refusal():
    graphopt.register_replacement(lambda x: x.sum(), lambda x: x.sum(1).sum(0), MATRIX)
    report = graphopt.optimize(exported(torch.sum, torch.randn(5))).report
    assert "replace_fn fails" in report.refused["python.lambda"]


def test_a_replacement_of_another_type_is_a_refusal():
    graphopt.register_replacement(lambda x: x.sin(), lambda x: x.sum(), MATRIX)
    report = graphopt.optimize(exported(torch.sin, torch.randn(5))).report
    assert "gives (f32[]) in place of (f32[5])" in report.refused["python.lambda"]


def test_applies_in_the_back_end():
    register_delayed()
    inputs = torch.randn(3, 5), torch.tensor(3.0)
    torch.compiler.reset()
    backend.clear_report()
    assert_same(torch.compile(cast_and_amax, backend="graphopt")(*inputs), cast_and_amax(*inputs))
    assert backend.report().rules[DELAYED] == 1


@pytest.mark.parametrize(
    "search, replace, options, message",
    [
        (lambda x: x.clone(), lambda x: x, {}, "just an argument"),
        (
            lambda x: x.as_strided((2,), (3,)).sin(),
            lambda x: x[0, :2],
            {},
            "cannot match aten.as_strided",
        ),
        (lambda x: x * x.sum().item(), lambda x: x, {}, "Python number"),
        (lambda x: x.sin(), lambda x, y: x, {}, "replace_fn must take"),
        (lambda x, y: x + y, lambda x, y: x, {}, "found 1 inputs"),
        (
            lambda x, k: x.sin(),
            lambda x, k: x,
            {"scalar_workaround": {"k": 3.5}},
            "no op takes 'k'",
        ),
        (lambda x: x.sin(), lambda x: x, {"trace_fn": joint_fwd_bwd}, "requires a gradient"),
        (lambda x: x.sin(), lambda x: x, {"trace_fn": print}, "expected fwd_only"),
        (lambda x: x.sin(), lambda x: x, {"search_fn_pattern": 1}, "search_fn_pattern"),
    ],
)
def test_refuses_what_it_cannot_honour(search, replace, options, message):
    with pytest.raises(graphopt.Error, match=message):
        graphopt.register_replacement(search, replace, MATRIX, **{"trace_fn": fwd_only} | options)
    assert fired(lambda x: quantize(x.sin(), 2.0), torch.randn(4, 8)) == 0
