"""check_rule passes right rules, and finds each kind of wrong one."""

import pytest
import torch
import torch.nn.functional as F
from rule_support import cast_and_amax, cast_and_amax_by_rows

import graphopt
from graphopt.pattern_matcher import clear_replacements, joint_fwd_bwd

X, SCALE = torch.empty(4, 8), torch.empty(())


@torch.library.custom_op("check_rule::negate_into", mutates_args=["out"])
def negate_into(out: torch.Tensor, x: torch.Tensor) -> None:
    """It takes its operand for row-major."""
    out.copy_(-x.as_strided(x.shape, x.contiguous().stride()))


@torch.library.custom_op("check_rule::negate", mutates_args=())
def negate_secretly_in_place(x: torch.Tensor) -> torch.Tensor:
    return x.neg_().clone()


negate_secretly_in_place.register_fake(torch.empty_like)


def negated(x):
    negate_into(out := x.new_empty(x.shape), x)
    return out


def norm(x, eps):
    return x * (x.double().pow(2).mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype)


@pytest.mark.parametrize(
    "search, replace, examples, options",
    [
        (cast_and_amax, cast_and_amax_by_rows, [X, SCALE], {"numerics": "exact"}),
        (lambda x: x.sin() * x.cos(), lambda x: (x + x).sin() / 2, [X], {}),
        (lambda x: x.sum(), lambda x: x.flip(0).sum(-1).sum(), [X], {}),
        (norm, lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps), [X, 1e-6], {}),
        (lambda x: -x, lambda x: negated(x.contiguous()), [X], {"numerics": "exact"}),
        (
            lambda x: -x,
            negated,
            [X],
            {"extra_check": lambda m: m.kwargs["x"].meta["val"].is_contiguous()},
        ),
        (lambda x: x.tanh(), lambda x: x, [X], {"numerics": "lossy"}),
    ],
)
def test_passes(search, replace, examples, options):
    check = graphopt.check_rule(search, replace, examples, **options)
    assert check and check.instances >= 10, check


@pytest.mark.parametrize(
    "search, replace, examples, options, shown",
    [
        (norm, lambda x, eps: norm(x, 0), [X, 1e-6], {}, "float32"),
        (lambda x: -x, negated, [X], {}, "with strides"),
        (lambda x: -x, negate_secretly_in_place, [X], {}, "schema does not say"),
        (lambda x: x + 0.0, lambda x: x * 1, [X], {"numerics": "exact"}, "-0.0"),
        (lambda x: x.sum(-1) / 8, lambda x: x.mean(-1), [X], {}, "in place of"),
        (lambda x: x.softmax(-1), lambda x: x.softmax(1), [X], {}, r"[3, 4, 8]"),
        (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh"), [X], {}, "in place of"),
        (lambda x, p: x * p * p, lambda x, p: x * (p + p), [X, 2.0], {}, "p: 4.0"),
        (
            lambda x: x * x,
            lambda x: x * x.detach(),
            [X.clone().requires_grad_()],
            {"trace_fn": joint_fwd_bwd},
            "result 1",
        ),
        (lambda x: -x, lambda x: 0 - x, [X], {"extra_check": lambda _: False}, "only 0 instances"),
    ],
)
def test_fails(search, replace, examples, options, shown):
    check = graphopt.check_rule(search, replace, examples, **options)
    assert not check and shown in str(check)


def test_takes_the_name_of_a_registered_rule(request):
    request.addfinalizer(clear_replacements)
    graphopt.register_replacement(lambda x: x.abs(), lambda x: x.relu(), [X], pattern_name="my.abs")
    check = graphopt.check_rule("my.abs")
    assert not check and (check.inputs["x"] < 0).any()
    with pytest.raises(graphopt.InvalidError, match=r"there are my\.abs"):
        graphopt.check_rule("my.other")
