"""Seeded random programs, against eager PyTorch: results, written inputs, state and gradients.

GRAPHOPT_RANDOM_PROGRAMS=500 tries that many, and GRAPHOPT_RANDOM_PROGRAMS=200:300 those seeds.
"""

import contextlib
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from compiling import compiled, fresh_compiler  # noqa: F401
from torch import nn

import graphopt

SEEDS = range(*map(int, os.environ.get("GRAPHOPT_RANDOM_PROGRAMS", "16").split(":")))
STATEMENTS = 12
# The values of the integer argument `n`. Its second value makes torch.compile treat it as a size.
NUMBERS = (2, 3)

# `a` and `b` are tensors, `d` and `e` dims of `a`, and `k` an integer.
VIEWS = (
    "{a}.transpose({d}, {e})",
    "{a}.movedim({d}, {e})",
    "{a}.narrow({d}, 1, {k})",
    "{a}.select({d}, {k} - 1)",
    "{a}[..., 1::2]",
    "{a}[-{k}:]",
    "{a}.unsqueeze({d})",
    "{a}.squeeze()",
    "{a}.flatten()",
    "{a}.reshape(2, -1)",
    "{a}.unflatten({d}, (2, -1))",
    "{a}.diagonal({k} - 2, {d}, {e})",
    "{a}.unfold({d}, 2, {k})",
    "{a}.expand({k}, *{a}.shape)",
    "{a}.chunk(2, {d})[1]",
    "{a}.split({k}, {d})[0]",
    "{a}.unbind({d})[-1]",
    "{a}.contiguous()",
    "{a}.detach()",
)
COMPUTATIONS = (
    "{a} + {b}",
    "{a} * {b}",
    "torch.sub({a}, {b}, alpha={k})",
    "{a} / ({b}.square() + 1)",
    "{a} * {k}",
    "{a}.clone()",
    "{a}.sin()",
    "{a}.relu()",
    "{a}.clamp(-0.5, 0.5)",
    "torch.nn.functional.gelu({a})",
    "torch.maximum({a}, {b})",
    "torch.where({a} > 0.25, {a}, {b})",
    "{a}.masked_fill({b} < -0.25, {k})",
    "{a}.double().to({a}.dtype)",
    "{a} + ({b}.tanh() - {a}).detach()",
    "{a}.sum({d})",
    "{a}.mean({d}, keepdim=True)",
    "{a}.amax({d})",
    "{a}.max({d}).values",
    "{a}.cumsum({d})",
    "{a}.softmax({d})",
    "torch.nn.functional.layer_norm({a}, (6,), self.bias)",
    "torch.nn.functional.linear({a}, self.weight, self.bias)",
    "{a} @ {b}.mT",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "{a}.flip({d})",
    "{a}.roll({k}, {d})",
    "{a}.tril({k} - 2)",
    "{a}.index_select({d}, index)",
    "{a}[index]",
    "torch.nn.functional.pad({a}, ({k}, 0))",
)
# Here `b` shares no memory with `a`.
WRITES = (
    "{a}.add_({b})",
    "{a}.mul_({b})",
    "{a}.copy_({b})",
    "{a}.sub_({k})",
    "{a}.mul_(0.5)",
    "{a}.relu_()",
    "{a}.masked_fill_({b} > 0.25, {k})",
    "{a}[..., {k} - 1] = 1.5",
    "{a}[1:] *= {k}",
    "{a}.select({d}, 0).zero_()",
    "{a}.index_fill_({d}, index, -1)",
    "with torch.no_grad(): {a}.add_(0.5)",
)


class Program(nn.Module):
    def __init__(self, seed: int, lines: list[str], results: str) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(6, 6, dtype=dtype_of(seed)) / 2)
        self.bias = nn.Parameter(torch.randn(6, dtype=dtype_of(seed)))
        self.state = nn.Buffer(torch.randn(4, 6, dtype=dtype_of(seed)))
        body = "".join(f"    {line}\n" for line in (*lines, f"return {results}"))
        self.source = f"def forward(self, x, y, z, index, n):\n{body}"
        scope: dict[str, Any] = {"torch": torch, "__name__": __name__}
        exec(self.source, scope)
        self.__class__ = type("Program", (Program,), {"forward": scope["forward"]})


def dtype_of(seed: int) -> torch.dtype:
    return torch.float64 if seed % 3 == 2 else torch.float32


def inputs_of(seed: int, n: int) -> tuple[Any, ...]:
    """`x` and `y` have gradients, and `z` may be written."""
    choose, numbers = random.Random(seed).choice, torch.Generator().manual_seed(seed + n)

    def tensor() -> torch.Tensor:
        rows, columns = choose([(4, 6), (6, 6)])
        strides = choose([(columns, 1), (1, rows), (columns + 3, 1), (2, 2 * rows + 1)])
        storage = torch.randn(100, generator=numbers, dtype=dtype_of(seed))
        return storage.as_strided((rows, columns), strides, choose([0, 3])).detach()

    return (
        tensor().requires_grad_(),
        tensor().requires_grad_(),
        tensor(),
        torch.tensor([1, 0, 1]),
        n,
    )


def outcome(module: Any, inputs: tuple[Any, ...]) -> dict[str, Any]:
    results = module(*inputs)
    found = {"results": results, "z": inputs[2], "state": module.state}
    found = torch.utils._pytree.tree_map(lambda x: x.detach().clone(), found)
    ends = [(y + i).sin().sum() for i, y in enumerate(results) if y.requires_grad]
    leaves = (*inputs[:2], module.weight, module.bias)
    # A gradient that is absent and one that is zero train alike.
    found["gradients"] = torch.autograd.grad(sum(ends) + 0 * sum(x.sum() for x in leaves), leaves)
    return found


def overlaps_itself(tensor: torch.Tensor) -> bool:
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(
        tensor.shape, tensor.stride()
    )
    return places.unique().numel() < tensor.numel()


def statements(choose: random.Random, values: dict[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """Candidates without end, each with the name that it defines, if any."""
    while True:
        # Later values are likelier, so that chains form.
        a, b = choose.choices(list(values), weights=range(2, len(values) + 2), k=2)
        d, e = (choose.randrange(-1, max(values[a].ndim, 1)) for _ in range(2))
        forms = choose.choices([VIEWS, COMPUTATIONS, WRITES], weights=[3, 5, 4])[0]
        if forms is WRITES and overlaps_itself(values[a]):
            continue
        if forms is WRITES and torch._C._is_alias_of(values[a], values[b]):
            b += ".clone()"
        text = choose.choice(forms).format(a=a, b=b, d=d, e=e, k=choose.choice("123nn"))
        name = "" if forms is WRITES else f"v{len(values)}"
        yield name, f"{name} = {text}" if name else text


def random_program(seed: int) -> Callable[[], Program]:
    """Keeps each statement that eager PyTorch runs and differentiates, with moderate values."""
    choose, names, lines = random.Random(seed), ["x", "y", "z", "self.state"], []

    def values_of(names: list[str], lines: list[str]) -> dict[str, torch.Tensor]:
        for n in reversed(NUMBERS):
            found = outcome(Program(seed, lines, ", ".join(names)), inputs_of(seed, n))
            for tensor in (*found["results"], *found["gradients"]):
                if not 0 < tensor.numel() < 1000 or not tensor.abs().max() < 100:
                    raise ValueError
        return dict(
            zip(names, Program(seed, lines, ", ".join(names))(*inputs_of(seed, n)), strict=True)
        )

    values = values_of(names, lines)
    while len(lines) < STATEMENTS:
        name, line = next(statements(choose, values))
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            values = values_of([*values, name] if name else [*values], [*lines, line])
            lines.append(line)
    results = "".join(f"{name}, " for name in list(values)[4:] if choose.random() < 0.5)
    return lambda: Program(seed, lines, f"{results}{list(values)[-1]} * 2,")


def assert_like_eager(
    seed: int,
    numbers: tuple[int, ...],
    ours: Callable[[Program], Any],
    pytorchs: Callable[[Program], Any],
) -> None:
    make = random_program(seed)
    # In f32, a dozen ops on values up to 100 round more than the one that the defaults allow for.
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype_of(seed) == torch.float32 else {}

    def compare(prepare: Callable[[Program], Any]) -> None:
        eager, module = make(), prepare(make())
        for n in numbers:
            torch.testing.assert_close(
                outcome(module, inputs_of(seed, n)),
                outcome(eager, inputs_of(seed, n)),
                **tolerance,
            )

    try:
        compare(ours)
    except Exception as error:
        error.add_note(make().source)
        torch._dynamo.reset()
        try:
            compare(pytorchs)
        except Exception:
            pytest.skip("PyTorch's own capture of this program fails, or differs from eager")
        raise


@pytest.mark.parametrize("seed", SEEDS)
def test_the_back_end(seed: int) -> None:
    numbers = NUMBERS if seed % 2 else NUMBERS[:1]
    assert_like_eager(seed, numbers, compiled, lambda p: torch.compile(p, backend="aot_eager"))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_written_program(seed: int, tmp_path: Path) -> None:
    given, made = tmp_path / "in.pt2", tmp_path / "out.pt2"

    def exported(program: Program) -> Any:
        torch.export.save(torch.export.export(program, inputs_of(seed, NUMBERS[0])), given)
        return torch.export.load(given).module()

    def written(program: Program) -> Any:
        torch.export.save(torch.export.export(program, inputs_of(seed, NUMBERS[0])), given)
        graphopt.save(graphopt.optimize(graphopt.load(given)), made)
        return torch.export.load(made).module()

    assert_like_eager(seed, NUMBERS[:1], written, exported)
