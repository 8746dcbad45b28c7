"""What the tests of Python rules and of Inductor's pass share."""

import functools

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import graphopt
from graphopt.pattern_matcher import PatternMatcherPass

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
DELAYED = "python.cast_and_amax"


def quantize(x, scale, dtype=torch.float8_e4m3fn):
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype)


def cast_and_amax(x, scale, dtype=torch.float8_e4m3fn):
    return quantize(x, scale, dtype), x.abs().max()


def cast_and_amax_by_rows(x, scale, dtype=torch.float8_e4m3fn):
    return quantize(x, scale, dtype), x.abs().amax(-1).max()


def is_delayed(match):
    return not match.depends_on(match.kwargs["scale"], match.kwargs["x"])


def register_delayed(check=is_delayed, dtypes=FP8[:1], **options):
    return [
        graphopt.register_replacement(
            functools.partial(cast_and_amax, dtype=dtype),
            functools.partial(cast_and_amax_by_rows, dtype=dtype),
            [torch.empty(4, 8), torch.empty(())],
            extra_check=check,
            **options,
        )
        for dtype in dtypes
    ]


def assert_same(got, expected, exact=True):
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor) and b.dtype in FP8:
            assert a.dtype == b.dtype
            a, b = a.float(), b.float()
        torch.testing.assert_close(a, b, equal_nan=True, **tolerance)


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


def assert_behaves_alike(module, function, inputs, exact=True):
    """Checks values, strides, writes, and which results share memory."""
    sides = []
    for run in (module, function):
        copies = [x.clone() for x in inputs]
        tensors = [*pytree.tree_leaves(run(*copies)), *copies]
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        sides.append((tensors, [x.stride() for x in tensors], list(map(memory.index, memory))))
    assert_same(sides[0][0], sides[1][0], exact)
    assert sides[0][1:] == sides[1][1:]


def group_of(search, replace, examples, **options):
    group = PatternMatcherPass()
    graphopt.register_replacement(search, replace, examples, pass_dicts=group, **options)
    return group


def apply(group, function, *inputs, mode="fake"):
    """Gives the rewritten module, which it has checked, and the count."""
    module = make_fx(function, tracing_mode=mode)(*(x.clone() for x in inputs))
    count = group.apply(module)
    module.graph.lint()
    assert_behaves_alike(module, function, inputs, exact=False)
    return module, count
