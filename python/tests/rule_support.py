"""What the tests of Python rules and of Inductor's pass share."""

import functools

import torch
from torch.utils import _pytree as pytree

import graphopt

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
