"""What a rule is given, and the checks of that."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import pattern_matcher as inductor
from torch.utils import _pytree as pytree

from graphopt._errors import InvalidError, UnsupportedError
from graphopt._torch.arrays import dtype_name
from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._tracing import Dialect, TensorType

NUMERICS = ("exact", "rounding", "lossy")


@dataclasses.dataclass(frozen=True)
class Definition:
    """What register_replacement was given."""

    search_fn: Callable[..., Any]
    replace_fn: Callable[..., Any]
    extra_check: Callable[[Match], object] | None
    # By parameter, with a TensorType for each tensor.
    examples: Mapping[str, Any]
    device: torch.device
    joint: bool
    scalars: tuple[str, ...]
    exclusive: tuple[str, ...]
    dialects: tuple[Dialect, ...]
    numerics: str
    shared: bool


def _bind_examples(
    search_fn: Callable[..., Any], inputs: Sequence[Any], scalars: Mapping[str, float], joint: bool
) -> dict[str, Any]:
    params = inspect.signature(search_fn).parameters.values()
    # Those that functools.partial has set are keyword-only.
    names = [p.name for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    optional = {p.name for p in params if p.default is not p.empty} - scalars.keys()
    while len({*names} - scalars.keys()) > len(inputs) and names[-1] in optional:
        names.pop()
    for name in scalars.keys() - set(names):
        raise InvalidError(f"scalar_workaround: search_fn has no parameter '{name}'")
    # An example may be given for a number too.
    wanted = names if len(inputs) == len(names) else [n for n in names if n not in scalars]
    if len(inputs) < len(wanted):
        raise InvalidError(f"example_inputs: expected {wanted}, found {len(inputs)} inputs")
    if any(p.kind == p.VAR_POSITIONAL for p in params):
        raise UnsupportedError("search_fn must name each parameter, and cannot take *args")
    given = dict(zip(wanted, inputs, strict=False)) | dict(scalars)

    def type_of(tensor: torch.Tensor) -> TensorType:
        strides = None if tensor.is_contiguous() else tuple(map(int, tensor.stride()))
        shape, needs_grad = tuple(map(int, tensor.shape)), joint and tensor.requires_grad
        return TensorType(dtype_name(tensor.dtype), shape, strides, requires_grad=needs_grad)

    return {name: pytree.tree_map_only(torch.Tensor, type_of, given[name]) for name in names}


def bare(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def fwd_only(fn: Callable[..., Any], args: Sequence[Any], **options: Any) -> torch.fx.GraphModule:
    """The `trace_fn` of a rule for forward and backward graphs alike. Called, it traces `fn`."""
    return inductor.fwd_only(fn, args, **options)


def joint_fwd_bwd(
    fn: Callable[..., Any], args: Sequence[Any], **options: Any
) -> torch.fx.GraphModule:
    """The `trace_fn` of a rule for a function together with its backward pass."""
    return inductor.joint_fwd_bwd(fn, args, **options)


def _is_joint(trace_fn: Any) -> bool:
    """A function of the user's own may only call one of the two, and respell the graph."""
    if bare(trace_fn) in (fwd_only, inductor.fwd_only, joint_fwd_bwd, inductor.joint_fwd_bwd):
        return bool(bare(trace_fn).__name__ == "joint_fwd_bwd")
    with torch._subclasses.FakeTensorMode():
        probe = torch.empty(2, requires_grad=True)
        try:
            inputs = trace_fn(lambda x: x.sin(), [probe]).graph.find_nodes(op="placeholder")
        except Exception as error:
            expected = "expected fwd_only, joint_fwd_bwd or a function that calls one"
            raise UnsupportedError(f"trace_fn: {expected}, found {trace_fn!r}") from error
    return len(inputs) > 1


def define(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Sequence[Any],
    trace_fn: Callable[..., Any] = fwd_only,
    extra_check: Callable[[Match], object] | None = None,
    scalar_workaround: Mapping[str, float] | None = None,
    exclusive_arg_names: Sequence[str] = (),
    get_decomp_fn: Callable[[], Mapping[Any, Any]] | None = None,
    numerics: str = "rounding",
    shared: bool = False,
) -> Definition:
    joint = _is_joint(trace_fn)
    if not isinstance(example_inputs, list | tuple):
        raise TypeError(f"example_inputs: expected a list, found {type(example_inputs).__name__}")
    if extra_check is not None and not callable(extra_check):
        raise TypeError(f"extra_check: expected a function, found {extra_check!r}")
    if numerics not in NUMERICS:
        raise InvalidError(f"numerics: expected one of exact, rounding, lossy, found {numerics!r}")
    examples = _bind_examples(search_fn, example_inputs, scalar_workaround or {}, joint)
    for name in set(exclusive_arg_names) - examples.keys():
        raise InvalidError(f"exclusive_arg_names: search_fn has no parameter '{name}'")
    try:
        inspect.signature(replace_fn).bind(*examples)
    except TypeError as error:
        raise InvalidError(f"replace_fn must take {list(examples)}: {error}") from None

    tensors = [x for x in pytree.tree_leaves(example_inputs) if isinstance(x, torch.Tensor)]
    return Definition(
        search_fn,
        replace_fn,
        extra_check,
        examples,
        tensors[0].device if tensors else torch.device("cpu"),
        joint,
        tuple(scalar_workaround or ()),
        tuple(exclusive_arg_names),
        (Dialect(get_decomp_fn),) if get_decomp_fn else (),
        numerics,
        shared,
    )
