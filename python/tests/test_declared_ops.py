"""A rule file declares a user's kernels, and programs come back with calls of them."""

import os
import random
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch._export.config
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import graphopt

COMMAND = Path(graphopt.__file__).parents[2] / "bin" / "graphopt"
COPIES = ["clone", "copy_", "copy", "full", "slice_scatter", "as_strided_scatter"]

library = torch.library.Library("declared", "DEF")
ops = torch.ops.declared
c10d = torch.ops._c10d_functional
schemas = {}
called = []


def kernel(schema, fake=lambda *args, **kwargs: None):
    def define(function):
        name = library.define(schema)
        schemas[name] = f"declared::{schema}"

        def run(*args, **kwargs):
            called.append((name, [x.stride() for x in args if isinstance(x, torch.Tensor)]))
            with torch.no_grad():
                return function(*args, **kwargs)

        library.impl(name, run, "CPU")
        torch.library.register_fake(f"declared::{name}", fake, lib=library)

    return define


def normed(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@kernel("norm(Tensor(a!) result, Tensor x, Tensor weight, float eps) -> ()")
def _(result, x, weight, eps):
    result.copy_(normed(x, weight, eps))


@kernel("quant(Tensor(a!) out, Tensor x, Tensor? scale=None) -> ()")
def _(out, x, scale=None):
    out.copy_(x if scale is None else x / scale)


@kernel("norm_quant(Tensor(a!) out, Tensor x, Tensor weight, Tensor? scale, float eps) -> ()")
def _(out, x, weight, scale, eps):
    assert out.is_contiguous() and x.is_contiguous()
    out.copy_(normed(x, weight, eps) / (1 if scale is None else scale))


@kernel("add_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps) -> ()")
def _(x, residual, weight, eps):
    assert x.is_contiguous() and residual.is_contiguous()
    residual += x
    x.copy_(normed(residual, weight, eps))


@kernel("accumulate(Tensor(a!) total, Tensor x) -> ()")
def _(total, x):
    total += x.clone()


@kernel("gate(Tensor x, Tensor y) -> Tensor", lambda x, y: x.new_empty(x.shape))
def _(x, y):
    return (F.silu(x) * y).contiguous()


@kernel(
    "many(Tensor(a!)[] xs, float[] steps, bool[] flags, *, str kind='add') -> (Tensor, Tensor)",
    lambda xs, steps, flags, kind="add": (xs[0].new_empty([]), xs[0].new_empty([2])),
)
def _(xs, steps, flags, kind="add"):
    for x, step, flag in zip(xs, steps, flags, strict=True):
        (x.add_ if kind == "add" else x.mul_)(-step if flag else step)
    return xs[0].sum(), torch.ones(2)


@kernel("reduce_relu(Tensor x, str group) -> Tensor", lambda x, group: torch.empty_like(x))
def _(x, group):
    return c10d.wait_tensor(c10d.all_reduce(x, "sum", group)).relu()


@kernel("rope(Tensor(a!) k) -> ()")
def _(k):
    k += k.flip(-1) * 0.5


@kernel("cache(Tensor k, Tensor(a!) keys, Tensor(b!) values) -> ()")
def _(k, keys, values):
    keys += k
    values -= k


@kernel("rope_cache(Tensor(a!) k, Tensor(b!) keys, Tensor(c!) values) -> ()")
def _(k, keys, values):
    k += k.flip(-1) * 0.5
    keys += k
    values -= k


@kernel("peek(Tensor(a) x) -> Tensor(a)", lambda x: x[:])
def _(x):
    return x[:]


DECLARATIONS = """
def normed(x, weight, eps) = x * rsqrt(mean(x * x, [-1], True) + eps) * weight
def scaled(x, scale, out) = convert(x if scale == None else x / scale, dtype(out))
op "{norm}" {{ means normed(x, weight, eps) }}
op "{quant}" {{ means scaled(x, scale, out) }}
op "{norm_quant}" {{ means scaled(normed(x, weight, eps), scale, out) }}
op "{add_norm}" {{
  let   total = x + residual
  means normed(total, weight, eps), total
}}
op "{accumulate}" {{ means total + x }}
op "{gate}" {{
  gives dtype(x), shape(x)
  means silu(x) * y
}}
op "{many}" {{ gives f32, []  gives f32, [2] }}
op "{rope}" {{}}
op "{cache}" {{}}
op "{rope_cache}" {{}}
op "{all_reduce}" {{ gives dtype(input), shape(input) }}
op "{wait_tensor}" {{ gives dtype(tensor), shape(tensor) }}
op "{reduce_relu}" collective {{ gives dtype(x), shape(x) }}
""".format(
    **schemas,
    all_reduce=c10d.all_reduce.default._schema,
    wait_tensor=c10d.wait_tensor.default._schema,
)

RULES = """
rule my.norm_quant rounding {
  match   declared.quant(out, declared.norm(_, x, weight, eps), scale)
  replace declared.norm_quant(graphopt.empty(shape(out), dtype(out)), x, weight, scale, eps)
}
rule my.add_norm rounding {
  match   declared.norm(_, add(x: T[M, N], residual: T[M, N]) as total, weight, eps),
          add(x, residual)
  replace declared.add_norm(x, residual, weight, eps)
}
rule my.accumulate_norm rounding {
  match   declared.norm(_, declared.accumulate(residual, x), weight, eps),
          declared.accumulate(residual, x)
  replace declared.add_norm(x, residual, weight, eps)
}
rule my.rope_cache exact {
  match   declared.rope(k), declared.cache(declared.rope(k), keys, values)
  replace declared.rope_cache(k, keys, values)
}
rule my.gate rounding {
  match   mul(silu(x: T[M, N]), y: T[M, N])
  replace declared.gate(x, y)
}
rule my.reduce_relu rounding {
  match   relu(_c10d_functional.wait_tensor(_c10d_functional.all_reduce(x, "sum", group)))
  replace declared.reduce_relu(x, group)
}
"""


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "kernels.rules"
    path.write_text(DECLARATIONS + RULES)
    return path


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 8))
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, x, y):
        return self.function(self, x, y)


def inputs(rows=4):
    generator = torch.Generator().manual_seed(rows)
    return tuple(torch.randn(rows, 8, generator=generator) for _ in range(2))


def export(function, spelling="direct", dynamic=False):
    rows = {0: Dim("rows", min=2, max=64)}
    program = torch.export.export(
        Model(function), inputs(), dynamic_shapes=(rows, rows) if dynamic else None
    )
    return spelled(program, spelling)


def spelled(program, spelling):
    if spelling == "direct":
        return program
    with torch._export.config.patch(enable_auto_functionalized_v2_for_export=spelling == "v2"):
        return program.run_decompositions({})


def counts(program):
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    targets = (node.target for module in modules for node in module.graph.nodes)
    return Counter(
        target.__name__.partition(".")[0]
        for target in targets
        if isinstance(target, torch._ops.OperatorBase)
    )


def check(function, program, rows=4):
    """Gives the kernels that the program calls, each with its operands' strides."""
    ours, theirs = inputs(rows), inputs(rows)
    with torch.no_grad():
        expected = Model(function)(*theirs)
        called.clear()
        torch.testing.assert_close((program.module()(*ours), ours), (expected, theirs))
    return list(called)


def command(*args, status=0):
    done = subprocess.run([COMMAND, *map(str, args)], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(params=["direct", "v1", "v2"])
def spelling(request):
    return request.param


@pytest.fixture(params=["live", "command", "stored_before", "stored_after", "anew"])
def rewritten(request, rules, tmp_path, caplog):
    def rewrite(program):
        if request.param == "live":
            return graphopt.to_torch(graphopt.optimize(graphopt.from_torch(program), rules=rules))
        first, last = tmp_path / "in.pt2", tmp_path / "out.pt2"
        torch.export.save(program, first)
        if request.param == "command":
            assert command("opt", first, "--rules", rules, "-o", last).stderr == ""
        elif request.param == "stored_before":
            graphopt.save(graphopt.optimize(graphopt.load(first)), tmp_path / "between.graph")
            graph = graphopt.load(tmp_path / "between.graph")
            graphopt.save(graphopt.optimize(graph, rules=rules), last)
        elif request.param == "stored_after":
            graph = graphopt.optimize(graphopt.load(first), rules=rules)
            graphopt.save(graph, tmp_path / "between.pb")
            graphopt.save(graphopt.load(tmp_path / "between.pb"), last)
        else:
            # Without the original to hand back, every node is written as the graph has it.
            command("opt", first, "--rules", rules, "-o", tmp_path / "whole.graph")
            lines = (tmp_path / "whole.graph").read_text().splitlines(keepends=True)
            (tmp_path / "bare.graph").write_text(
                "".join(line for line in lines if not line.startswith("data graphopt_origin"))
            )
            command("opt", tmp_path / "bare.graph", "-o", last)
        return torch.export.load(last)

    yield rewrite
    assert [r.getMessage() for r in caplog.get_records("call") if r.name == "graphopt"] == []


def norm(self, x, eps=1e-5):
    result = torch.empty_like(x)
    ops.norm(result, x, self.weight, eps)
    return result


def quant(self, x):
    out = torch.empty_like(x, dtype=torch.bfloat16)
    ops.quant(out, x, self.scale)
    return out


def norms_and_quants(self, x, y):
    return quant(self, norm(self, x.sin())), quant(self, norm(self, y, 0.25)).float() + 1


def added_and_normed(self, x, y):
    total = x.sin() + y.cos()
    return norm(self, total) * 2, total


def accumulated_and_normed(self, x, y):
    total = y.cos()
    ops.accumulate(total, x.sin())
    return norm(self, total) * 2, total


def test_the_spellings_have_one_form(rules):
    texts = set()
    calls = {"direct": "norm", "v1": "auto_functionalized", "v2": "auto_functionalized_v2"}
    for spelling, call in calls.items():
        program = export(norms_and_quants, spelling)
        assert counts(program)[call] > 0
        graph = graphopt.optimize(graphopt.from_torch(program), rules=rules, disable="my.*")
        texts.add(tuple(sorted(graph.report.ops.items())))
        assert "write" not in str(graph)
    (only,) = texts
    assert dict(only)["graphopt.empty.default"] == 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_rule_fuses_every_spelling_and_epsilon_without_a_copy(spelling, rewritten, dynamic):
    program = rewritten(export(norms_and_quants, spelling, dynamic))
    kernels = check(norms_and_quants, program, 7 if dynamic else 4)
    assert [name for name, _ in kernels] == ["norm_quant", "norm_quant"]
    assert not any(counts(program)[op] for op in COPIES)


@pytest.mark.parametrize("function", [added_and_normed, accumulated_and_normed])
def test_a_kernel_with_two_results_writes_what_is_no_longer_needed(function, spelling, rewritten):
    program = rewritten(export(function, spelling))
    assert [name for name, _ in check(function, program)] == ["add_norm"]
    assert not any(counts(program)[op] for op in COPIES)


def test_inputs_and_tensors_that_are_read_later_are_not_overwritten(spelling, rewritten):
    def function(self, x, y):
        kept = y.cos()
        total = x + kept
        return norm(self, total), total, kept * 2

    program = rewritten(export(function, spelling))
    assert [name for name, _ in check(function, program)] == ["add_norm"]


def test_a_written_input_is_written_in_place(spelling, rewritten):
    def function(self, x, y):
        ops.accumulate(x, y)
        return x * 2

    program = rewritten(export(function, spelling))
    assert [name for name, _ in check(function, program)] == ["accumulate"]
    assert counts(program)["accumulate"] == 1
    assert not any(counts(program)[op] for op in COPIES)


def cached_in_inputs(self, x, y):
    k = x.sin()
    ops.rope(k)
    ops.cache(k, x, y)
    return k * 2, x + y


def cached_in_temporaries(self, x, y):
    k, keys = x.sin(), y.cos()
    ops.rope(k)
    values = x * y
    ops.cache(k, keys, values)
    return k * 2, keys, values + 1


@pytest.mark.parametrize("function", [cached_in_inputs, cached_in_temporaries])
def test_a_fused_call_writes_in_place_what_a_later_call_wrote(function, spelling, rewritten):
    program = rewritten(export(function, spelling))
    assert [name for name, _ in check(function, program)] == ["rope_cache"]
    assert not any(counts(program)[op] for op in COPIES)


def test_a_fused_call_writes_a_buffer_in_place(spelling, rules):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.ones(4, 8))

        def forward(self, x, y):
            k = x.sin()
            ops.rope(k)
            ops.cache(k, self.keys, y)
            return k + self.keys

    graph = graphopt.from_torch(spelled(torch.export.export(Cached(), inputs()), spelling))
    program = graphopt.to_torch(graphopt.optimize(graph, rules=rules))
    assert counts(program)["rope_cache"] == 1
    assert not any(counts(program)[op] for op in COPIES)
    written, model, ours, theirs = program.module(), Cached(), inputs(), inputs()
    for _ in range(2):
        torch.testing.assert_close(
            (written(*ours), ours, written.keys), (model(*theirs), theirs, model.keys)
        )


def test_a_view_in_between_and_an_unknown_op_afterwards_cost_no_copy(rules):
    def function(self, x, y):
        k, values = x.sin(), x.clone()
        ops.rope(k)
        row = y[0]
        ops.cache(k, y, values)
        return k + row, ops.peek(y) * 2, values

    program = graphopt.to_torch(
        graphopt.optimize(graphopt.from_torch(export(function)), rules=rules)
    )
    assert [name for name, _ in check(function, program)] == ["rope_cache", "peek"]
    assert (counts(program)["clone"], counts(program)["copy_"]) == (1, 0)


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("between", ["read", "view", "clone", "write", "block"])
def test_a_fused_call_does_not_write_ahead_of_another_use(between, is_input, spelling, rules):
    def function(self, x, y):
        k, keys = x.sin(), y if is_input else y.cos()
        seen = keys[1:]
        ops.rope(k)
        with torch.set_grad_enabled(between != "block"):
            old = {
                "view": lambda: seen * 2,
                "clone": keys.clone,
                "write": lambda: keys.mul_(2) + 1,
            }.get(between, keys.exp)()
        ops.cache(k, keys, x)
        return k, old, keys * 2

    graph = graphopt.optimize(graphopt.from_torch(export(function, spelling)), rules=rules)
    assert [name for name, _ in check(function, graphopt.to_torch(graph))] == ["rope_cache"]


def test_a_result_is_not_left_in_a_tensor_that_gets_another(spelling, tmp_path):
    def function(self, x, y):
        return accumulated_and_normed(self, x, y)[0]

    swapped = RULES.replace("declared.add_norm(x, residual,", "declared.add_norm(residual, x,")
    (tmp_path / "swapped.rules").write_text(DECLARATIONS + swapped)
    graph = graphopt.from_torch(export(function, spelling))
    program = graphopt.to_torch(graphopt.optimize(graph, rules=tmp_path / "swapped.rules"))
    assert [name for name, _ in check(function, program)] == ["add_norm"]


def test_kernels_keep_their_layouts_and_new_calls_get_row_major_ones(spelling, rewritten):
    def function(self, x, y):
        across = x.t().contiguous().t()
        total = y.sin()
        ops.accumulate(total[:, 2:4], across[:, :2].contiguous())
        ops.accumulate(total.t(), across.t())
        ops.accumulate(total.view(-1), x.view(-1))
        return norm(self, across), F.silu(across) * y, total

    program = export(function, spelling)
    before = check(function, program)
    assert check(function, rewritten(program)) == [*before, ("gate", [(8, 1), (8, 1)])]


def test_lists_and_other_arguments_come_back(spelling, rewritten):
    def function(self, x, y):
        xs = [x.sin(), y.cos()]
        return *ops.many(xs, [0.5, 2.0], [True, False], kind="mul"), *xs

    program = rewritten(export(function, spelling))
    assert len(check(function, program)) == counts(program)["many"] == 1


def test_unused_calls_go_and_equal_ones_stay(rewritten):
    def function(self, x, y):
        norm(self, x)
        zeros = torch.zeros_like(ops.gate(x, x))
        return ops.gate(x, y).add_(1) + ops.gate(x, y) + zeros

    assert [name for name, _ in check(function, rewritten(export(function)))] == ["gate", "gate"]


def test_a_written_program_can_be_functionalized_again(spelling, rules):
    def function(self, x, y):
        ops.accumulate(x, y)
        return added_and_normed(self, x, y), norms_and_quants(self, x, y)

    graph = graphopt.optimize(graphopt.from_torch(export(function, spelling)), rules=rules)
    assert len(check(function, graphopt.to_torch(graph).run_decompositions())) == 4


def test_a_graph_runs_by_what_its_kernels_mean(spelling, rules):
    graph = graphopt.from_torch(export(accumulated_and_normed, spelling))
    executable = graphopt.Executable(graphopt.optimize(graph, rules=rules), device="cpu")
    with torch.no_grad():
        torch.testing.assert_close(executable(*inputs()), Model(accumulated_and_normed)(*inputs()))


def test_the_program_keeps_its_blocks_and_modules(rules):
    def function(self, x, y):
        with torch.no_grad():
            fixed = quant(self, norm(self, x))
        return fixed * self.weight * y.detach()

    graph = graphopt.optimize(graphopt.from_torch(export(function)), rules=rules)
    program = graphopt.to_torch(graph)
    assert [name for name, _ in check(function, program)] == ["norm_quant"]
    assert counts(program)["wrap_with_set_grad_enabled"] == counts(program)["detach"] == 1


def test_collectives_keep_their_order(rules):
    def function(self, x, y):
        first, second = c10d.all_reduce(x, "sum", "0"), c10d.all_reduce(y, "max", "0")
        return c10d.wait_tensor(first).relu(), c10d.wait_tensor(second)

    graph = graphopt.optimize(graphopt.from_torch(export(function)), rules=rules)
    nodes = [node for node in graphopt.to_torch(graph).graph.nodes if "reduce" in str(node.target)]
    assert [(node.target.__name__, node.args[1:]) for node in nodes] == [
        ("reduce_relu.default", ("0",)),
        ("all_reduce.default", ("max", "0")),
    ]


def test_a_write_that_an_unknown_op_may_alias_stays_unknown(rules):
    def function(self, x, y):
        total = x.sin()
        alias = ops.peek(total)
        ops.accumulate(total, y)
        return alias + norm(self, y)

    graph = graphopt.optimize(graphopt.from_torch(export(function)), rules=rules)
    assert "may have made an alias" in graph.report.refused["op declared.accumulate.default"]
    assert "declared.norm(" in str(graph)
    check(function, graphopt.to_torch(graph))


def test_the_command_runs_and_verifies_kernels_by_what_they_mean(spelling, rules, tmp_path):
    torch.export.save(export(accumulated_and_normed, spelling), tmp_path / "in.pt2")
    assert "verified" in command("verify", tmp_path / "in.pt2", "--rules", rules).stdout
    assert "no lowering rule" in command("run", tmp_path / "in.pt2", status=1).stderr


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ('"declared::gate(Tensor x) -> Tensor" { gives f32, [] }', "passes 'y', which the schema"),
        (f'"{schemas["gate"]}" {{ gives f16, shape(x) }}', "but the call gives f32[4, 8]"),
        ('"declared::gate(Tensor(a!) x, Tensor y) -> ()" {}', "other results than the schema"),
    ],
)
def test_a_declaration_that_contradicts_a_call_is_an_error(declaration, cause, tmp_path):
    (tmp_path / "wrong.rules").write_text(f"op {declaration}")
    graph = graphopt.from_torch(export(lambda self, x, y: ops.gate(x, y)))
    with pytest.raises(graphopt.InvalidError, match="does not fit the declaration") as error:
        graphopt.optimize(graph, rules=tmp_path / "wrong.rules")
    assert cause in str(error.value)


def random_function(seed, has_aliases):
    def function(self, x, y):
        choose = random.Random(seed)
        made = [x.sin(), y.cos()]

        def read():
            return choose.choice([x, y, *made, *made[-2:], made[-1]])

        def written():
            return choose.choice([x, *made, *made[-2:]])

        steps = [
            lambda: made.append(norm(self, read(), choose.choice([0.5, 0.25]))),
            lambda: made.append(norm(self, made[-1])),
            lambda: made.append(quant(self, made[-1]).float()),
            lambda: made.append(read() + read()),
            lambda: made.append(F.silu(read()) * read()),
            lambda: made.append(read().clone()),
            lambda: made.append(read().view(-1).view(-1, 8)),
            lambda: made.append(torch.zeros_like(read())),
            lambda: made.append(ops.peek(made[-1]) if has_aliases else read().neg()),
            lambda: ops.accumulate(written(), read()),
            lambda: ops.accumulate(made[-1], read() * 2),
            lambda: ops.accumulate(written()[:, :4], read()[:, 4:] * 2),
            lambda: written().mul_(0.5),
        ]
        for _ in range(choose.randint(3, 9)):
            choose.choice(steps)()
        return made[-1], choose.choice(made) * 2

    return function


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHOPT_RANDOM_PROGRAMS", "30"))))
def test_random_programs_with_kernels_keep_their_results(seed, rules):
    spelling = ["direct", "v1", "v2"][seed % 3]
    function = random_function(seed, has_aliases=spelling == "direct")
    program = export(function, spelling)
    before = check(function, program)
    graph = graphopt.optimize(graphopt.from_torch(program), rules=rules)
    # Without the program that it came from, it is written anew.
    anew = graphopt.Graph(graph._core)
    for written in graph, anew:
        after = check(function, graphopt.to_torch(written))
        assert len(after) <= len(before) + graph.report.rules.get("my.gate", 0)
