"""What the tests of the torch.compile back end share."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from graphopt import backend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    backend.clear_report()
    torch.manual_seed(0)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="graphopt", dynamic=dynamic, options=options)


def step(model, x):
    model.zero_grad()
    y = model(x)
    y.square().sum().backward()
    return y.detach(), [weight.grad for weight in model.parameters()]


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def computed_by_pytorch():
    return [f.op for f in backend.report().fallbacks if "moves no data" not in f.reason]


def results_and_gradients(function, inputs):
    """Also the inputs after the call, which gets copies of them."""
    inputs = copy.deepcopy(inputs)
    results = function(*inputs)
    weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    leaves = [x for x in (*inputs, *weights) if getattr(x, "requires_grad", False)]
    ends = [y.float().sin().sum() for y in tree_leaves(results) if getattr(y, "grad_fn", None)]
    return results, inputs, torch.autograd.grad(ends, leaves, allow_unused=True) if ends else ()


def assert_like_eager(function, optimized, *inputs, **tolerances):
    torch.testing.assert_close(
        results_and_gradients(optimized, inputs),
        results_and_gradients(function, inputs),
        **tolerances,
    )
