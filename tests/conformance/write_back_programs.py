"""Programs that a careless writer gets wrong, for check_write_back.py --programs.

Each gives an exported program and the flat inputs of several calls, which share its state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

Program = tuple[Any, list[tuple[Any, ...]]]
PROGRAMS: dict[str, Callable[[], Program]] = {}

library = torch.library.Library("writeback", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    name = library.define(schema)
    library.impl(name, run, "CompositeExplicitAutograd")
    if fake is not None:
        torch.library.register_fake(f"writeback::{name}", fake, lib=library)
    return getattr(torch.ops.writeback, name)


def run_bump(x: Tensor, step: float) -> None:
    x.add_(step)


def run_bump_both(x: Tensor, y: Tensor) -> None:
    x.add_(1)
    y.mul_(3)


def run_expect(x: Tensor, strides: Sequence[int]) -> Tensor:
    if list(x.stride()) != list(strides):
        raise ValueError(f"got strides {x.stride()}, expected {strides}")
    return x * 2


bump = define("bump(Tensor(a!) x, float step) -> ()", run_bump)
bump_both = define("bump_both(Tensor(a!) x, Tensor(b!) y) -> ()", run_bump_both)
expect = define("expect(Tensor x, SymInt[] strides) -> Tensor", run_expect, lambda x, _: x * 2)
same = define("same(Tensor(a) x) -> Tensor(a)", lambda x: x.view(x.shape))
tail = define("tail(Tensor(a) x) -> Tensor(a)", lambda x: x[1:])
latter = define("latter(Tensor x, Tensor(a) y) -> Tensor(a)", lambda _, y: y.view(y.shape))
halves = define("halves(Tensor x) -> Tensor[]", lambda x: [half + 1 for half in x.chunk(2)])


class Holder(nn.Module):
    """State for `body`, which takes the module and then the inputs."""

    def __init__(self, body: Callable[..., Any]) -> None:
        super().__init__()
        self.body = body
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.frozen = nn.Parameter(torch.randn(4, 4).t(), requires_grad=False)
        self.a = nn.Buffer(torch.randn(4, 4))
        self.b = nn.Buffer(torch.randn(4, 4), persistent=False)
        self.constant = torch.randn(4, 4)

    def forward(self, input: Tensor, y: Tensor) -> Any:
        return self.body(self, input, y)


def program(
    functional: bool = False, rows: Any = None, sizes: Sequence[int] = (4, 4)
) -> Callable[[Callable[..., Any]], None]:
    """Registers a body. With `rows`, the inputs' first dim is symbolic and takes the `sizes`."""

    def register(body: Callable[..., Any]) -> None:
        def make(decompose: bool) -> Program:
            torch.manual_seed(0)
            calls = [(torch.randn(size, 4), torch.randn(size, 4)) for size in sizes]
            shapes = None if rows is None else ({0: rows}, {0: rows})
            example = tuple(tensor.clone() for tensor in calls[0])
            exported = torch.export.export(Holder(body), example, dynamic_shapes=shapes)
            return exported.run_decompositions() if decompose else exported, calls

        PROGRAMS[body.__name__] = lambda: make(False)
        if functional:
            PROGRAMS[f"{body.__name__}, decomposed"] = lambda: make(True)

    return register


@program(functional=True)
def copies_as_outputs(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    return x.clone(), m.a.clone(), m.weight.t().clone(), z, z.clone(), z[1:].clone(), x + y, z, y


@program(functional=True)
def old_values(m: Holder, x: Tensor, y: Tensor) -> Any:
    a, b, old = m.a.clone(), m.b.clone(), y.clone()
    m.a.copy_(b)
    m.b.copy_(a.t())
    y.copy_(a)
    return a, b[0], old


@program(functional=True)
def new_state_as_output(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x @ m.weight.detach()
    m.a.copy_(z.sin())
    m.b.copy_(z.sin())
    return z.sin(), y.add_(1), m.a.clone()


@program()
def written_parameters(m: Holder, x: Tensor, y: Tensor) -> Any:
    with torch.no_grad():
        old = m.weight.clone()
        m.weight.add_(x @ m.weight)
        m.frozen.mul_(y)
        m.a.add_(m.weight)
    x.mul_(2)
    return old, x @ m.weight


@program(functional=True)
def output_strides(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x * y
    return (
        z.t(),
        z.t().contiguous(),
        (z + 1)[:, ::2],
        z.sum(0).expand(3, 4),
        z.sum(1).expand(3, 4).contiguous(),
        x.t().exp(),
        torch.ones(4).expand(2, 4),
        z.view(1, 2, 2, 4).contiguous(memory_format=torch.channels_last),
        z.t().contiguous().t()[1:].relu()[:, 1:],
    )


@program(functional=True)
def storage_order(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x.t().contiguous()
    w = (x.t() + y.t()).contiguous()
    w.as_strided((2, 2), (4, 2), 1).mul_(5)
    return z.view(16) + 1, z.as_strided((3, 2), (2, 5), 3) + 1, z.view(torch.int32)[1] + 1, w


@program()
def attention_of_transposes(m: Holder, x: Tensor, y: Tensor) -> Any:
    q, k, v = (t.t().contiguous()[None, None] for t in (x, y, m.weight))
    mask = m.weight.detach()
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(q, k, v, attn_mask=mask)[0], F.scaled_dot_product_attention(q, k, v)


@program()
def detached_statistics(m: Holder, x: Tensor, y: Tensor) -> Any:
    weight = m.weight.detach().abs()[0]
    normal = F.batch_norm(x @ m.weight, m.a[0], m.b[0], training=True)
    return normal, F.nll_loss(y, x.argmax(1), weight), F.instance_norm(y[None], weight=weight)


@program()
def copies_detached_in_place(m: Holder, x: Tensor, y: Tensor) -> Any:
    return x * torch.tensor([2.0]), y[1:].double().float().detach_() + 1


@program()
def unknown_op_writes_copies(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    view = z.t()
    copies = [x.clone(), m.a.clone(), m.weight.detach().clone(), z.clone(), torch.ones(4)]
    for copy in copies:
        bump(copy, 1.0)
    first, second = y.exp(), y.exp()
    bump_both(first, second)
    return *copies, view * 1, torch.ones(4), first, second


@program()
def unknown_op_writes_state(m: Holder, x: Tensor, y: Tensor) -> Any:
    old = m.a.clone()
    bump(m.a, 1.0)
    bump(m.b.t(), 2.0)
    bump(x[1], 3.0)
    bump(y, 4.0)
    with torch.no_grad():
        bump(m.weight, 5.0)
    return old, m.a + m.b + x + y + m.weight


@program()
def unknown_op_reads_state(m: Holder, x: Tensor, y: Tensor) -> Any:
    return [expect(t, t.stride()) for t in (m.weight, m.frozen, m.constant, m.weight[1:], x)]


@program()
def unknown_op_checks_strides(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x * y
    layouts = z.t().contiguous(), z.t(), z[:, ::2], z[0].expand(3, 4), z[1].expand(3, 4).clone()
    return [expect(t, t.stride()) for t in layouts], halves(z.t())


@program()
def unknown_op_aliases(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    kept = same(z).clone()
    bump(z, 1.0)
    return same(x).clone(), same(m.a).clone(), kept, z


@program(functional=True, rows=Dim("rows", min=2, max=64), sizes=(6, 2, 64, 13))
def symbolic_views(m: Holder, x: Tensor, y: Tensor) -> Any:
    rows = x.shape[0]
    z = torch.cat([x, y]).t().contiguous()
    m.a.add_(x.sum(0) / rows)
    return z.view(-1), z.t(), z[:, 1:] * 2, torch.arange(rows * 2 + 1), x.t() @ y, rows * 3


@program(rows=2 * Dim("half", min=2, max=20) + 1, sizes=(7, 5, 41))
def symbolic_derived(m: Holder, x: Tensor, y: Tensor) -> Any:
    half = x.shape[0] // 2
    return (x[1:] + y[:-1]).view(half, 8), torch.full((half, 2), half)


@program(rows=Dim.DYNAMIC, sizes=(6, 9, 3))
def symbolic_guards(m: Holder, x: Tensor, y: Tensor) -> Any:
    torch._check(x.shape[0] % 3 == 0)
    z = (x * y).t().contiguous()
    return z.view(3, -1), expect(z, z.stride())


@program()
def unknown_op_writes_through_an_alias(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    alias = same(z)
    before = alias.clone()
    bump(alias, 1.0)
    between = z * 2
    z.mul_(3)
    bump(same(m.a), 1.0)
    return before, between, alias * 1, m.a * 1


@program(functional=True)
def sizes_and_numbers_from_data(m: Holder, x: Tensor, y: Tensor) -> Any:
    picked = x[x > 0]
    count = (y > 0).sum().item()
    return picked * 2, picked.sum(), torch.nonzero(y > 0).t() + 1, count, x.max().item()


@program()
def parts_of_an_alias_are_written(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    alias = same(z)
    alias[0].add_(1)
    bump(alias[1:][:, 2], 2.0)
    z[1:].mul_(3)
    bump(alias.t(), 4.0)
    return alias * 1, z * 1


def write_through_views(whole: Tensor) -> list[Tensor]:
    aliases = [
        tail(whole[1:]),
        same(whole.t()[1]),
        tail(whole.view(-1)[2::3]),
        same(whole.split(2, 1)[1]),
        same(whole.diagonal()),
        same(whole.unsqueeze(0).expand(2, -1, -1))[0],
        same(whole.as_strided((2, 2), (4, 2), 1)),
        same(whole.unfold(1, 2, 2)),
    ]
    seen = []
    for step, alias in enumerate(aliases):
        alias.add_(step + 1)
        seen.append(whole.clone())
        whole.mul_(-0.5)
        bump(alias[0], 1.0)
    return [*seen, *(alias * 1 for alias in aliases)]


@program()
def aliases_of_views(m: Holder, x: Tensor, y: Tensor) -> Any:
    return write_through_views(x + y), write_through_views(m.a), write_through_views(x)


@program(rows=Dim("rows", min=4, max=64), sizes=(6, 4, 13))
def aliases_of_symbolic_views(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    aliases = tail(z[1:]), same(z.t()[1]), tail(z.view(-1)), same(z.as_strided((2,), (3,), 5))
    for alias in aliases:
        alias.mul_(2)
        z.add_(1)
    return z, [alias * 1 for alias in aliases]


@program()
def aliases_of_bits_and_picked_rows(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    row = (y[0, 0] > 0).long().item()
    torch._check(row >= 0)
    torch._check(row < 4)
    same(z.view(torch.int16)[1:]).bitwise_and_(-256)
    same(z[row]).add_(1)
    return z


@program()
def overlapping_views_go_to_one_op(m: Holder, x: Tensor, y: Tensor) -> Any:
    z = x + y
    bump_both(z[:3], z.t()[1:])
    bump_both(x, x.add_(1))
    return z


@program()
def clones_of_aliases_stay_apart(m: Holder, x: Tensor, y: Tensor) -> Any:
    results = []
    for step, (clone_alias, clone_base) in enumerate([(1, 0), (0, 1), (1, 1), (0, 0)]):
        z = x + y * step
        alias = same(z)
        pair = alias.clone() if clone_alias else alias, z.clone() if clone_base else z
        bump_both(*pair)
        results += [tensor * 1 for tensor in pair]
    return results


@program()
def an_alias_outlives_a_write_to_the_other_operand(m: Holder, x: Tensor, y: Tensor) -> Any:
    p, q = x + y, x - y
    alias = latter(p, q)
    copy = alias.clone()
    bump(p, 1.0)
    q.mul_(3)
    seen = alias * 1
    last = alias.clone()
    bump(p, 1.0)
    bump(last, 2.0)
    bump(q, 4.0)
    return p, q, copy, seen, last
