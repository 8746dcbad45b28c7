"""Tests a rule by running both of its sides in PyTorch."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import InvalidError
from graphopt.pattern_matcher._definition import define
from graphopt.pattern_matcher._instances import draw, instances
from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._registration import registered
from graphopt.pattern_matcher._rule import Leaves, Rule, Side
from graphopt.pattern_matcher._tracing import TensorType

# A few roundings. That of f32 leaves room for long sums in another order.
_TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2**-8,
    torch.bfloat16: 2**-5,
}
_MAGNITUDES = (1.0, 1e-4, 30.0)
_FEWEST_INSTANCES = 3


@dataclasses.dataclass(frozen=True)
class RuleCheck:
    """It is true if the rule passed. Else `reason` says why, and `inputs` may show it."""

    passed: bool
    instances: int  # the sets of types on which both sides ran
    reason: str = ""
    inputs: dict[str, Any] | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return f"ok on {self.instances} instances" if self.passed else self.reason


def _fires(rule: Rule, leaves: Leaves) -> bool:
    """Whether a graph that computes search_fn at these types would be rewritten."""
    try:
        searched = rule.traced("search_fn", leaves, rule.dialect, rule.definition.device)
    except Exception:
        return False
    nodes = iter(searched.inputs)
    arguments = [next(nodes) if isinstance(leaf, TensorType) else leaf for leaf in leaves]
    check = rule.definition.extra_check
    if check and not check(Match(rule.arguments(arguments), searched.nodes, searched.outputs)):
        return False
    try:
        rule.replacement(leaves, rule.dialect, searched)
    except Exception:
        # It is refused there, but on its example that is a mistake, which running it will show.
        return leaves is rule.example
    return True


def _run(rule: Rule, side: Side, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """The roots, on copies of the inputs. Raises if it changes one that its trace does not."""
    args = pytree.tree_map_only(torch.Tensor, torch._prims_common.clone_preserve_strides, [*inputs])
    function = getattr(rule.definition, side)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    types = [leaf for leaf in rule.example if isinstance(leaf, TensorType)]
    starts = [x.requires_grad_() for x, t in zip(tensors, types, strict=False) if t.requires_grad]
    with torch.random.fork_rng([]), torch.set_grad_enabled(rule.definition.joint):
        torch.manual_seed(0)
        results = [
            x for x in pytree.tree_leaves(function(*rule.arguments(args).values())) if x is not None
        ]
        if rule.definition.joint:
            ends = [result for result in results if result.requires_grad]
            tangents = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in ends]
            results += torch.autograd.grad(ends, starts, tangents, allow_unused=True)
    given = [(i, x) for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    for (i, before), after, written in zip(given, tensors, rule.written(side), strict=False):
        if not written and _wrong_bits(before, after.detach()).any():
            raise InvalidError(f"an op writes {rule.labels[i]}, which its schema does not say")
    return [[*results, *tensors][i].detach() for i in rule.picks]


def _nudged(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if tensor.dtype not in _TOLERANCES:
        return tensor
    signs = torch.randint(2, tensor.shape, generator=generator).to(tensor.device) * 2 - 1
    copy = torch._prims_common.clone_preserve_strides(tensor)
    return copy.copy_(tensor.double() * (1 + signs * _TOLERANCES[tensor.dtype]))


def _wrong_bits(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if not old.is_floating_point():
        return old != new
    a, b = old.double(), new.double()
    return ((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())


def _wrong_values(
    old: torch.Tensor, new: torch.Tensor, moved: torch.Tensor, tolerance: float
) -> torch.Tensor:
    """`moved` is the result for nudged inputs, which tells how much a rounding may matter."""
    a, b = old.double(), new.double()
    if tolerance == 0 or old.dtype == torch.bool or not a.numel():
        return (a != b) & (a == moved.double())
    finite = a.nan_to_num(0, 0, 0).abs()
    if old.dtype in _TOLERANCES:
        drift = (a - moved.double()).nan_to_num(0, 0, 0).abs().max()
        allowed = max(tolerance, _TOLERANCES[old.dtype]) * finite.max() + drift
    elif old.is_floating_point():  # An FP8 result may round to its neighbour.
        info = torch.finfo(old.dtype)
        allowed = info.eps * finite.clamp(min=info.tiny) + tolerance * finite.max()
    else:
        allowed = 1 + tolerance * finite.max()
    # An intermediate's overflow may vanish.
    return a.isfinite() & ~((a - b).abs() <= allowed)


def _differences(rule: Rule, inputs: Sequence[Any], generator: torch.Generator) -> Iterator[str]:
    definition = rule.definition
    try:
        olds = _run(rule, "search_fn", inputs)
        moved = _run(
            rule,
            "search_fn",
            pytree.tree_map_only(torch.Tensor, lambda x: _nudged(x, generator), [*inputs]),
        )
    except Exception:  # No model runs on these inputs.
        return
    try:
        news = _run(rule, "replace_fn", inputs)
    except Exception as error:
        yield f"replace_fn raises {type(error).__name__}: {error}"
        return
    dtypes = [x.dtype for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point()]
    tolerance = max((_TOLERANCES.get(dtype, 1e-12) for dtype in dtypes), default=0)
    for i, (old, new) in enumerate(zip(olds, news, strict=True)):
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            yield f"result {i} is {new.dtype}{list(new.shape)}, not {old.dtype}{list(old.shape)}"
        elif definition.numerics != "lossy":
            exact = definition.numerics == "exact"
            wrong = _wrong_bits(old, new) if exact else _wrong_values(old, new, moved[i], tolerance)
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                found, wanted = new[at].item(), old[at].item()
                yield f"result {i} has {found!r} in place of {wanted!r} at {list(at)}"
    yield ""


def _describe(rule: Rule, inputs: Sequence[Any]) -> str:
    def one(arg: Any) -> str:
        if not isinstance(arg, torch.Tensor):
            return repr(arg)
        layout = "" if arg.is_contiguous() else f" with strides {list(arg.stride())}"
        return f"{str(arg.dtype).removeprefix('torch.')}{list(arg.shape)}{layout}"

    return ", ".join(f"{rule.labels[i]}: {one(arg)}" for i, arg in enumerate(inputs))


def _check(rule: Rule, seed: int) -> RuleCheck:
    generator, count = torch.Generator().manual_seed(seed), 0
    magnitudes = (*_MAGNITUDES, *([math.inf] * (rule.definition.numerics == "exact")))
    for leaves in instances(rule.example, rule.variables, generator):
        if not _fires(rule, leaves):
            continue
        ran = False
        for magnitude in magnitudes:
            for positive in False, True:
                inputs = draw(leaves, magnitude, positive, rule.definition.device, generator)
                if (reason := next(_differences(rule, inputs, generator), None)) is not None:
                    ran = True
                if reason:
                    text = f"{rule.name}: {reason}, for {_describe(rule, inputs)}"
                    return RuleCheck(False, count + 1, text, rule.arguments(inputs))
        count += ran
    if count < _FEWEST_INSTANCES:
        return RuleCheck(False, count, f"{rule.name}: it fired and ran on only {count} instances")
    return RuleCheck(True, count)


def check_rule(
    rule: str | Callable[..., Any], /, *args: Any, seed: int = 0, **options: Any
) -> RuleCheck:
    """Runs both sides of a rule on many sizes, dtypes, strides and values, and compares them.

    Give it the name of a registered rule, or the arguments of `register_replacement`.
    """
    if isinstance(rule, str):
        rules = [one for one in registered() if one.name == rule]
        if not rules:
            names = ", ".join(sorted({one.name for one in registered()})) or "none"
            raise InvalidError(f"no registered rule is named '{rule}'; there are {names}")
    else:
        name = options.pop("pattern_name", None) or getattr(rule, "__name__", "the rule")
        options.pop("pass_dicts", None)
        # The fifth is pass_dicts.
        rules = [Rule(name, define(rule, *args[:3], *args[4:], **options))]
        rules[0].validate(_core.Registry.builtin())
    checks = [_check(one, seed) for one in rules]
    return next((c for c in checks if not c), RuleCheck(True, sum(c.instances for c in checks)))
