"""Rules that match and make custom ops: strides, every spelling of a write, and copies."""

import runpy

import pytest
import torch
import torch.distributed as dist
from compiling import compiled, fresh_compiler  # noqa: F401
from conftest import ROOT
from rule_support import apply, assert_same, group_of, targets
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import graphopt
from graphopt import backend
from graphopt.inductor import PostGradPass
from graphopt.pattern_matcher import clear_replacements

aten, ops = torch.ops.aten, torch.ops.rule_kernels
MATRIX = [torch.empty(3, 5)]
addresses = []


@pytest.fixture(autouse=True)
def no_rules():
    yield
    clear_replacements()


@torch.library.custom_op("rule_kernels::swish", mutates_args=())
def swish(x: torch.Tensor, row_stride: int) -> torch.Tensor:
    """It reads memory by a pointer and a stride."""
    raw = x.as_strided(x.shape, (row_stride, 1))
    return (raw.sigmoid() * raw).contiguous()


@torch.library.custom_op("rule_kernels::noise", mutates_args=())
def noise(x: torch.Tensor, kind: str) -> torch.Tensor:
    return x + torch.rand(x.shape)


@torch.library.custom_op("rule_kernels::scale_into", mutates_args=["out"])
def scale_into(out: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    out.copy_(x * factor)


@torch.library.custom_op("rule_kernels::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    addresses.append(x.data_ptr())
    x.mul_(2)


@torch.library.custom_op("rule_kernels::swap_", mutates_args=["a", "b"])
def swap_(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old.sum()


@torch.library.custom_op("rule_kernels::times_", mutates_args=["x"])
def times_(x: torch.Tensor, factor: float) -> None:
    addresses.append(x.data_ptr())
    x.mul_(factor)


swish.register_fake(lambda x, row_stride: x.new_empty(x.shape))
noise.register_fake(lambda x, kind: x.new_empty(x.shape))
swap_.register_fake(lambda a, b: a.new_empty(()))


def by_hand(x):
    return x.sigmoid() * x


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "replace, model",
    [
        (lambda x: swish(x.contiguous(), x.shape[1]), lambda x: by_hand(x[:, 1:4])),
        (lambda x: swish(x.contiguous(), x.shape[1]), lambda x: by_hand(x.t())),
        (lambda x: swish(x, x.stride(0)), lambda x: by_hand(x[1:, 2:])),
        (lambda x: swish(x, x.shape[1]), lambda x: by_hand(x.t().contiguous())),
    ],
)
def test_a_kernel_gets_the_strides_that_it_is_meant_to(replace, model, mode):
    module, count = apply(group_of(by_hand, replace, MATRIX), model, torch.randn(6, 8), mode=mode)
    assert count == 1 and aten.sigmoid.default not in targets(module)


def test_built_in_rules_keep_a_copy_before_a_kernel():
    def model(x):
        return swish(x.t().contiguous(), 6) + swish(x.t().t().clone(), 8).t()

    x = torch.randn(6, 8)
    module = make_fx(model, tracing_mode="fake")(x)
    PostGradPass()(module.graph)
    assert_same(module(x), model(x))
    assert targets(module).count(aten.clone.default) == 1


def test_a_pattern_is_for_the_layout_that_it_gives_a_kernel():
    group = group_of(
        lambda x: swish(x.contiguous(), 4).neg(), lambda x: -by_hand(x), [torch.empty(3, 4)]
    )
    x = torch.randn(6, 8)
    assert apply(group, lambda x: swish(x[:, :4].contiguous(), 4).neg(), x)[1] == 1
    assert apply(group, lambda x: swish(x[:, :4], 4).neg(), x)[1] == 0


def test_two_calls_never_merge_and_an_unused_one_dies():
    group = group_of(
        lambda x, kind: (y := noise(x, kind)) - y,
        lambda x, kind: x * 0.0 * len(kind),
        [*MATRIX, "a"],
    )
    x = torch.rand(6, 8)
    module, count = apply(group, lambda x: (y := noise(x, "other")) - y, x)
    assert count == 1 and ops.noise.default not in targets(module)
    module = make_fx(lambda x: noise(x, "a") - noise(x, "a"), tracing_mode="fake")(x)
    assert group.apply(module) == 0
    PostGradPass()(module.graph)
    assert targets(module).count(ops.noise.default) == 2


def direct(x, factor):
    out = torch.empty_like(x)
    scale_into(out, x, factor)
    return out


def first(x, factor):
    return auto_functionalized(ops.scale_into.default, out=torch.empty_like(x), x=x, factor=factor)[
        1
    ]


def second(x, factor):
    arguments = {"_all_bases": [torch.empty_like(x)], "_out_base_index": 0}
    return auto_functionalized_v2(ops.scale_into.default, x=x, factor=factor, **arguments)[1]


@pytest.mark.parametrize("in_graph", [direct, first, second])
@pytest.mark.parametrize("in_rule", [direct, first, second])
def test_one_pattern_serves_every_spelling(in_rule, in_graph):
    group = group_of(lambda x, k: in_rule(x, k).neg(), lambda x, k: in_rule(x, -k), [*MATRIX, 0.5])
    module, count = apply(
        group, lambda x: in_graph(in_graph(x, 2.0).neg(), 3.0).neg(), torch.randn(6, 8)
    )
    assert count == 2
    assert [t for t in targets(module) if "empty" not in str(t) and "permute" not in str(t)] == [
        ops.scale_into.default
    ] * 2


def doubled_twice(x):
    double_(x)
    double_(x)


def in_a_temporary(x):
    doubled_twice(y := x.sin())
    return y + 1


def in_an_input(x):
    doubled_twice(x)
    return x + 1


def in_a_reshape(x):
    y = x.sin()
    doubled_twice(y.view(-1))
    return y + 1


def in_a_slice(x):
    y = x.sin()
    doubled_twice(y[:, 2:5])
    return y + 1


@pytest.mark.parametrize("model", [in_a_temporary, in_an_input, in_a_reshape, in_a_slice])
def test_writes_stay_in_place(model):
    module, count = apply(
        group_of(doubled_twice, lambda x: times_(x, 4.0), MATRIX), model, torch.randn(6, 8)
    )
    assert count == 1 and targets(module).count(ops.times_.default) == 1
    assert not {aten.clone.default, aten.copy_.default, ops.double_.default} & set(targets(module))


def test_a_read_between_two_writes_keeps_them_apart():
    def model(x):
        y = x.sin()
        view = y[0]
        double_(y)
        seen = view + 0
        double_(y)
        return y, seen

    module, count = apply(
        group_of(doubled_twice, lambda x: times_(x, 4.0), MATRIX), model, torch.randn(6, 8)
    )
    assert count == 0 and not {aten.clone.default, aten.copy_.default} & set(targets(module))


@pytest.mark.parametrize(
    "view", [lambda y: y.view(4, 12), lambda y: y[:, 2:5], lambda y: y.t()[1:3, ::2]]
)
@pytest.mark.parametrize("fires", [False, True])
def test_a_window_of_a_base_is_an_argument(view, fires):
    def model(x):
        y = x.sin()
        double_(view(y))
        return (y + 1,)

    pure = dispatch_functionalize(model, FunctionalTensorMode())
    group = group_of(
        lambda x: double_(x), lambda x: times_(x, 2.0), MATRIX, extra_check=lambda _: fires
    )
    module, count = apply(group, lambda x: pure(x), torch.randn(6, 8))
    assert count == fires and not any("scatter" in str(target) for target in targets(module))
    assert (auto_functionalized_v2 in targets(module)) != fires


def test_two_windows_of_one_base():
    def model(x):
        y = x.sin()
        total = swap_(y[:, :2], y[:, 4:6])
        return (y + total,)

    def replace(a, b):
        total = a.sum()
        swap_(b, a)
        return total

    pure = dispatch_functionalize(model, FunctionalTensorMode())
    group = group_of(lambda a, b: swap_(a, b), replace, MATRIX * 2)
    module, count = apply(group, lambda x: pure(x), torch.randn(6, 8))
    assert count == 1 and not any("scatter" in str(target) for target in targets(module))


@pytest.mark.parametrize(
    "model, copies",
    [(lambda x: x.sin() * 2, 0), (lambda x: x * 2, 1), (lambda x: (y := x.sin()) * 2 + y, 1)],
)
def test_a_replacement_writes_its_argument_only_if_it_is_spent(model, copies):
    def replace(x):
        double_(x)
        return x

    module, count = apply(group_of(lambda x: x * 2, replace, MATRIX), model, torch.randn(6, 8))
    assert count == 1 and targets(module).count(aten.clone.default) == copies


@torch.library.custom_op("rule_kernels::axpy_", mutates_args=["x"])
def axpy_(x: torch.Tensor, y: torch.Tensor) -> None:
    for i in range(len(x)):
        x[i] = x[i] * 2 + y[i]


def axpy(x, y):
    return x * 2 + y


def axpy_in_place(x, y):
    axpy_(x, y)
    return x


def with_overlaps(x):
    a, b, c = x @ x, x @ x.t(), x.t() @ x
    return (
        axpy(a, a.t()),
        axpy(b, b[0].expand(4, 4)),
        axpy(c[1:], c[:3]),
        axpy(x.unsafe_chunk(2)[1], x[:2] + 1),
    )


@pytest.mark.parametrize("compiler", ["inductor", "graphopt", None])
def test_a_kernel_never_writes_what_it_reads_through_another_operand(compiler):
    x = torch.randn(4, 4)
    if compiler is None:
        assert apply(group_of(axpy, axpy_in_place, MATRIX * 2), with_overlaps, x)[1] == 4
        return
    graphopt.register_replacement(axpy, axpy_in_place, MATRIX * 2)
    post_pass = PostGradPass()
    theirs = {"post_grad_custom_pre_pass": post_pass, "fx_graph_cache": False}
    optimized = torch.compile(
        with_overlaps, backend=compiler, options=theirs if compiler == "inductor" else {}
    )
    given = x.clone()
    assert_same((optimized(given), given), (with_overlaps(x), x), exact=False)
    assert {**post_pass.rewrites, **backend.report().rules}["python.axpy"] == 4


def test_a_kernel_is_not_given_a_broadcast_tensor_to_write(caplog):
    def replace(x, y):
        return auto_functionalized(ops.axpy_.default, x=x, y=y)[1]

    assert (
        apply(
            group_of(axpy, replace, MATRIX * 2),
            lambda x: axpy(x[0].expand(4, 4), x),
            torch.randn(4, 4),
        )[1]
        == 0
    )
    assert "refused" in caplog.text


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("is_pure", [False, True])
def test_a_pattern_goes_on_past_a_write_to_slices(is_pure, mode):
    def search(q, k, v):
        swap_(q, k)
        return k * v

    def replace(q, k, v):
        product = q * v
        swap_(k, q)
        return product

    def model(x):
        qkv = x.sin()
        return search(qkv[:, :2], qkv[:, 2:4], qkv[:, 4:6]), qkv + 1

    pure = dispatch_functionalize(model, FunctionalTensorMode())
    function = (lambda x: pure(x)) if is_pure else model
    module, count = apply(
        group_of(search, replace, MATRIX * 3), function, torch.randn(6, 8), mode=mode
    )
    assert count == 1
    assert is_pure or not any(word in str(targets(module)) for word in ("scatter", "clone", "copy"))


def test_a_result_of_a_kernel_may_be_unused():
    def search(a, b):
        swap_(a, b)
        return a.neg(), b

    def model(x):
        return search(x.sin(), x.cos())[0]

    assert (
        apply(
            group_of(search, lambda a, b: (-b, axpy_in_place(b.mul_(0), a)), MATRIX * 2),
            model,
            torch.randn(6, 8),
        )[1]
        == 1
    )


def test_a_parameter_named_out_is_no_write():
    group = group_of(by_hand, lambda x: swish(x, x.shape[1]), MATRIX)
    assert (
        apply(group, lambda x: by_hand(first(by_hand(first(x, 2.0)), 2.0)), torch.randn(6, 8))[1]
        == 2
    )


def test_the_back_end_lets_a_kernel_write_an_input_itself():
    x = torch.randn(6, 8)
    expected = x * 2
    result = compiled(lambda x: (double_(x), x.sin())[1])(x)
    assert addresses[-1] == x.data_ptr()
    assert_same((x, result), (expected, expected.sin()), exact=False)


@pytest.mark.parametrize(
    "twin", [lambda x: x.sin(), lambda x: x.sin().view(8, 6).clone().view(6, 8)]
)
def test_the_back_end_copies_what_its_plan_has_merged(twin):
    def model(x):
        double_(y := twin(x))
        return y + x.sin()

    x = torch.randn(6, 8)
    assert_same(compiled(model)(x), model(x), exact=False)


def test_the_back_end_writes_a_temporary_in_place():
    def model(x):
        double_(y := x.sin())
        times_(y, 3.0)
        return y + 1

    x = torch.randn(6, 8)
    result = compiled(model)(x)
    assert addresses[-1] == addresses[-2]
    assert_same(result, model(x), exact=False)


def test_rules_reach_kernels_in_an_exported_program():
    class Model(torch.nn.Module):
        def forward(self, x):
            return direct(x.sin(), 3.0).neg()

    graphopt.register_replacement(
        lambda x, k: direct(x, k).neg(),
        lambda x, k: direct(x, -k),
        [*MATRIX, 0.5],
        pattern_name="my.sign",
    )
    x = torch.randn(6, 8)
    graph = graphopt.optimize(graphopt.from_torch(torch.export.export(Model(), (x,))))
    assert graph.report.rules["my.sign"] == 1
    assert_same(graphopt.to_torch(graph).module()(x), Model()(x))


RULE_FILE = """
op "rule_kernels::times_(Tensor(a!) x, float factor) -> ()" {}
op "rule_kernels::scale_into(Tensor(a!) out, Tensor x, float factor) -> ()" { means x * factor }
rule my.negated rounding {
  match   neg(rule_kernels.scale_into(_, x, k, strides=_))
  replace rule_kernels.times_(x, -k)
}
"""


@pytest.mark.parametrize("compiler", ["inductor", "graphopt"])
def test_a_rule_file_fuses_into_a_kernel_under_both_compilers(compiler, tmp_path):
    def model(x):
        return direct(x.sin().t(), 3.0).neg() + x.t()

    rules = tmp_path / "my.rules"
    rules.write_text(RULE_FILE)
    post_pass = PostGradPass(rules=rules)
    theirs = {"post_grad_custom_post_pass": post_pass, "fx_graph_cache": False}
    options = theirs if compiler == "inductor" else {"rules": [rules]}
    optimized = torch.compile(model, backend=compiler, options=options, dynamic=True)
    addresses.clear()
    for x in torch.randn(6, 8), torch.randn(9, 4):
        assert_same(optimized(x), model(x), exact=False)
    assert len(addresses) == 2
    assert {**post_pass.rewrites, **backend.report().rules}["my.negated"] == 1


@pytest.fixture
def group_name():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD.group_name
    dist.destroy_process_group()


def test_collectives_keep_their_order(group_name):
    collectives = torch.ops._c10d_functional

    def reduced(x, how="sum"):
        return collectives.wait_tensor(collectives.all_reduce(x, how, group_name))

    def model(x):
        a, b = reduced(x), reduced(x.sin(), "max")
        return a.neg(), b

    module, count = apply(
        group_of(lambda x: reduced(x).neg(), lambda x: reduced(-x), MATRIX),
        model,
        torch.randn(6, 8),
    )
    calls = module.graph.find_nodes(op="call_function", target=collectives.all_reduce.default)
    assert count == 1 and [call.args[1] for call in calls] == ["sum", "max"]


@pytest.fixture(scope="module")
def serving():
    return runpy.run_path(str(ROOT / "examples/fuse_kernels.py"))


@pytest.mark.parametrize("compiler", ["inductor", "graphopt"])
def test_the_example_fuses_all_four(serving, compiler, group_name, caplog):
    serving["register"]()
    fused = ["norm_quantize", "add_norm", "silu_mul_quantize", "all_reduce_norm"]
    with torch._dynamo.config.patch(recompile_limit=1):
        assert serving["run"](compiler, group_name) == dict.fromkeys(fused, 1)
    assert "refused" not in caplog.text
    assert compiler == "inductor" or backend.report().rules["python.add_then_norm"] == 1
