"""The _foreach ops, and the optimizers that are made of them."""

import copy

import pytest
import torch
from compiling import compiled, computed_by_pytorch, fresh_compiler  # noqa: F401

import graphopt

SHAPES = [(3, 4), (), (5,)]


def calls_of_every_overload():
    """Each as the op and a function from three lists and a 0-D tensor to its arguments."""
    makers = {"List[number]": lambda _: [0.5, 2.0, -1.5], "number": lambda _: 1.5}
    for schema in torch._C._jit_get_all_schemas():
        name = schema.name.removeprefix("aten::")
        if not name.startswith("_foreach_") or "out" in schema.overload_name or "_mm" in name:
            continue
        # PyTorch cannot trace a tensor of factors.
        if name.startswith("_foreach_addc") and schema.overload_name == "Tensor":
            continue
        given = [a for a in schema.arguments if str(a.type) in (*makers, "List[Tensor]", "Tensor")]

        def call(lists, number, schema=schema, name=name, given=given):
            lists = iter([[x.clone() for x in lists[0]], *lists[1:]])
            args = {}
            for argument in given:
                kind = str(argument.type)
                if kind == "Tensor":
                    args[argument] = number
                else:
                    args[argument] = next(lists) if kind == "List[Tensor]" else makers[kind](0)
            positional = [value for argument, value in args.items() if not argument.kwarg_only]
            named = {
                argument.name: value for argument, value in args.items() if argument.kwarg_only
            }
            op = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            return op(*positional, **named) or positional[0]

        yield f"{name}.{schema.overload_name}", call


def test_every_overload_in_a_pt2_matches_eager(tmp_path):
    calls = dict(calls_of_every_overload())
    assert len(calls) > 100

    class All(torch.nn.Module):
        def forward(self, lists, number):
            return [x for call in calls.values() for x in call(lists, number)]

    lists = [[torch.rand(shape) * 0.8 + 0.1 for shape in SHAPES] for _ in range(3)]
    number = torch.tensor(0.25)
    torch.export.save(torch.export.export(All(), (lists, number)), tmp_path / "all.pt2")
    executable = graphopt.Executable(graphopt.load(tmp_path / "all.pt2"), device="cpu")
    results = executable(lists, number)
    names = [name for name in calls for _ in SHAPES]
    for name, result, expected in zip(names, results, All()(lists, number), strict=True):
        torch.testing.assert_close(result, expected, msg=lambda text, name=name: f"{name}: {text}")


def test_lists_of_mixed_types_match_eager():
    def update(a, b, flags):
        torch._foreach_copy_(b, a)
        torch._foreach_mul_(a, [2, 3])
        norms = torch._foreach_norm(a, float("inf"), dtype=torch.float64)
        return norms, torch._foreach_add(flags, [True, False]), torch._foreach_div(b, [0.5, 4.0])

    inputs = (
        [torch.randn(4, 3).T, torch.randn(5).bfloat16()],
        [torch.zeros(3, 4).half(), torch.zeros(2, 5)],
        [torch.tensor([True, False])] * 2,
    )
    eager = copy.deepcopy(inputs)
    torch.testing.assert_close((compiled(update)(*inputs), inputs), (update(*eager), eager))
    assert not computed_by_pytorch()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.Adam, {"foreach": False, "weight_decay": 0.1, "amsgrad": True}),
        (torch.optim.SGD, {"foreach": True, "weight_decay": 0.1, "momentum": 0.9}),
    ],
)
def test_an_optimizer_with_clipping_matches_eager(kind, options):
    def trained(wrap):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(shape)) for shape in [(70, 70), (9,), ()]]
        optimizer = kind(weights, lr=0.1, **options)
        clip = wrap(lambda: torch.nn.utils.clip_grad_norm_(weights, 1, foreach=options["foreach"]))
        step = wrap(optimizer.step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            norm = clip()
            step()
        return norm, weights, list(optimizer.state.values())

    torch.testing.assert_close(trained(compiled), trained(lambda function: function))
    assert not computed_by_pytorch()
