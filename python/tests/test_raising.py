"""Layers that are written out become one op, with the same results and gradients."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh_compiler  # noqa: F401
from torch import nn
from torch._inductor.decomposition import select_decomp_table
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import graphopt
from graphopt import backend
from graphopt.inductor import PostGradPass

LEAST = torch.finfo(torch.float32).min


def triangle(q):
    at = torch.arange(q.shape[2])
    return at <= at[:, None]


def seen(q, keep):
    return triangle(q) & keep[:, None, None, :]


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(8)


def causal(q, k, v, keep, mask):
    hidden = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    return scores(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ v


def left_padded(q, k, v, keep, mask):
    least = torch.full((), torch.finfo(q.dtype).min, dtype=q.dtype)
    weights = (scores(q, k) + torch.where(seen(q, keep), 0.0, least)).softmax(-1, torch.float32)
    return weights.to(q.dtype) @ v


def grouped(q, k, v, keep, mask):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return left_padded(q, k, v, keep, mask)


def given_mask(q, k, v, keep, mask):
    return (scores(q, k) + mask).softmax(-1) @ v


def mask_of_keys(q, k, v, keep, mask):
    return (scores(q, k) + mask[:, :, :1]).softmax(-1) @ v


def filled(q, k, v, keep, mask):
    return scores(q, k).masked_fill(~seen(q, keep), -1e9).softmax(-1) @ v


def zeroed(q, k, v, keep, mask):
    hidden = ~seen(q, keep)
    return scores(q, k).masked_fill(hidden, LEAST).softmax(-1).masked_fill(hidden, 0.0) @ v


def in_place(q, k, v, keep, mask):
    q, k = torch.cat([q, k], -1).chunk(2, -1)
    s = (q * 0.5) @ k.mT
    s /= 2
    s += torch.zeros_like(mask).masked_fill(~seen(q, keep), LEAST)
    return F.dropout(s.softmax(-1), 0.1, training=False) @ v


def biased(q, k, v, keep, mask):
    s = scores(q, k) + (v @ k.mT).tanh()
    return (s + torch.where(seen(q, keep), 0.0, LEAST)).softmax(-1) @ v


def by_einsum(q, k, v, keep, mask):
    s = torch.einsum("bhid,bjd->bhij", q, k[:, 0]) * v[0, :, :1, :1].cos()
    e = (s - s.amax(-1, keepdim=True)).exp()
    return torch.einsum("bhij,bjd->bihd", e / e.sum(-1, keepdim=True), v[:, 0])


def by_bmm(q, k, v, keep, mask):
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT * 0.25).unflatten(0, (-1, 4))
    s = s + torch.where(seen(q, keep), 0.0, LEAST)
    return torch.bmm(s.softmax(-1).flatten(0, 1), v.flatten(0, 1))


ATTENTIONS = [
    causal,
    left_padded,
    grouped,
    given_mask,
    mask_of_keys,
    filled,
    zeroed,
    in_place,
    biased,
    by_einsum,
    by_bmm,
]


def inputs(length=6, dtype=torch.float32):
    """The first row of the batch is padded on the left, so that its first queries see no key."""
    q, k, v = (torch.randn(2, 4, length, 8, dtype=dtype, requires_grad=True) for _ in range(3))
    keep = torch.arange(length) >= torch.tensor([[2], [0]])
    # In a hidden row of this one, the keys are not all alike.
    mask = torch.where(seen(q, keep), 0.0, LEAST)
    mask[0, 0, :2, -1] = -math.inf
    return q, k, v, keep, mask


def outcome(function, given):
    result = function(*given)
    weights = torch.arange(result.numel()).cos().reshape(result.shape)
    tracked = [x for x in given if x.requires_grad]
    return result, torch.autograd.grad((result * weights).sum(), tracked, materialize_grads=True)


def assert_same_outcome(actual, expected, given, **tolerances):
    torch.testing.assert_close(outcome(actual, given), outcome(expected, given), **tolerances)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


def written(function, given, core=False, freeze=False, **export):
    module = function if isinstance(function, nn.Module) else Function(function)
    program = torch.export.export(module, given, **export)
    graph = graphopt.from_torch(program.run_decompositions() if core else program)
    return graphopt.to_torch(graphopt.optimize(graph, freeze=freeze))


def calls(program):
    return Counter(
        n.target.__name__.partition(".")[0] for n in program.graph.nodes if n.op == "call_function"
    )


def attention_in(program):
    (node,) = (n for n in program.graph.nodes if "scaled_dot_product" in str(n.target))
    return node.normalized_arguments(program.graph_module, normalize_to_only_use_kwargs=True).kwargs


def rules_of_backend():
    return sum((Counter(graph.rules) for graph in backend.report().graphs), Counter())


@pytest.mark.parametrize("function", ATTENTIONS)
def test_attention_is_written_as_one_op(function):
    given = inputs()
    program = written(function, given, core=function in (grouped, by_bmm))
    assert not calls(program).keys() & {"softmax", "_softmax", "div_"}
    assert attention_in(program)["is_causal"] == (function is causal)
    assert attention_in(program)["enable_gqa"] == (function in (grouped, by_einsum))
    assert_same_outcome(program.module(), function, given)


@pytest.mark.parametrize("function", [causal, grouped, given_mask, filled, zeroed, in_place])
def test_attention_is_raised_before_it_is_differentiated(function):
    assert_same_outcome(compiled(function), function, inputs())
    assert rules_of_backend()["raise.attention"] == 1


@pytest.mark.parametrize("function", [causal, left_padded])
def test_a_symbolic_length(function):
    length = Dim("length", min=3)
    shapes = (({2: length},) * 3 + ({1: length}, {2: length, 3: length}),)
    program = written(function, inputs(), dynamic_shapes=shapes)
    assert attention_in(program)["is_causal"] == (function is causal)
    assert_same_outcome(program.module(), function, inputs(9))
    optimized = compiled(function, dynamic=True)
    for size in (6, 9):
        assert_same_outcome(optimized, function, inputs(size))
    assert rules_of_backend()["raise.attention"] == 1


@pytest.mark.parametrize("function", [left_padded, given_mask, mask_of_keys])
def test_a_written_program_keeps_its_gradients_when_it_is_processed_again(function):
    given = inputs()
    program = written(function, given)
    assert_same_outcome(program.run_decompositions().module(), function, given)
    again = graphopt.to_torch(graphopt.optimize(graphopt.from_torch(program)))
    assert_same_outcome(again.run_decompositions().module(), function, given)


def test_one_tensor_as_key_and_value():
    def function(q, k):
        return scores(q, k).softmax(-1) @ k

    given = inputs()[:2]
    program = written(function, given, core=True)
    assert "_softmax" not in calls(program)
    assert_same_outcome(program.module(), function, given)


def test_a_layer_that_stays_written_out_is_told(caplog):
    def function(x):
        h = x + 1
        return h.mul_(h.sigmoid())

    assert "silu" not in calls(written(function, (torch.randn(3),)))
    assert "1 of the recognized layers stay written out" in caplog.text
    caplog.clear()
    written(lambda x: x * x.sigmoid(), (torch.randn(3),))
    assert "recognized" not in caplog.text


def test_a_mask_of_16_bits_absorbs_its_rows():
    given = inputs(dtype=torch.float16)
    close = {"atol": 1e-2, "rtol": 1e-2}
    assert_same_outcome(written(left_padded, given).module(), left_padded, given, **close)
    with torch.no_grad():
        torch.testing.assert_close(compiled(left_padded)(*given), left_padded(*given), **close)
    assert rules_of_backend()["raise.attention"] == 1


@pytest.mark.parametrize(
    "term",
    [
        lambda flags, given: (1 - flags) * -(10**9),
        lambda flags, given: torch.where(flags == 1, 0, -(2**31)).float(),
        lambda flags, given: (flags.float() - 1) / 1e-9,
        lambda flags, given: given[:, None],
        lambda flags, given: flags * 1e9,
        lambda flags, given: given[:, None].float() @ torch.eye(given.shape[-1]),
        lambda flags, given: torch.einsum(
            "bhqk,kj->bhqj", flags.float() - 1, torch.eye(flags.shape[-1]) * 1e9
        ),
        lambda flags, given: given[:, None] * 0.5,
        lambda flags, given: -torch.exp(30.0 * (flags == 0)),
        lambda flags, given: (flags - 1.0) * 200 * 200 * 200 * 200,
        lambda flags, given: 1 - 1 / ((flags == 1) + 1e-12),
        lambda flags, given: -(10 ** (12.0 * (flags == 0))),
        # The number absorbs the scores, but not the bias.
        lambda flags, given: torch.where(flags == 1, 0.0, -1e9) + 40 * torch.arange(6),
    ],
)
def test_other_masks_that_absorb_whole_rows(term):
    def function(q, k, v, flags, given):
        return (scores(q, k) + term(flags, given)).softmax(-1) @ v

    q, k, v, keep, _ = inputs()
    flags = seen(q, keep).long()
    given = q, k, v, flags, (flags[:, 0] - 1) * 2**31
    program = written(function, given)
    assert "softmax" not in calls(program)
    assert_same_outcome(program.module(), function, given)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_mask_that_is_stored_as_a_parameter(requires_grad):
    given = inputs()
    stored = nn.Parameter(given[-1], requires_grad)
    assert_same_outcome(compiled(given_mask), given_mask, (*given[:-1], stored))
    assert rules_of_backend()["raise.attention"] == 1


class Biased(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.term = term
        self.projection = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.projection.weight)
        self.table = nn.Embedding(2, 1)
        self.stored = nn.Embedding.from_pretrained(torch.tensor([[-1e12], [0.0]]))

    def forward(self, q, k, v, keep, mask):
        return (scores(q, k) + self.term(self, seen(q, keep).long(), mask)).softmax(-1) @ v


def width_of_heads(program):
    return attention_in(program)["query"].meta["val"].shape[-1]


@pytest.mark.parametrize(
    ("term", "width"),
    [
        (lambda self, flags, mask: self.projection(mask.clamp(min=-1e12)[..., None])[..., 0], 16),
        (lambda self, flags, mask: self.stored(flags)[..., 0], 16),
        (lambda self, flags, mask: self.projection(mask.tanh()[..., None])[..., 0], 8),
        (lambda self, flags, mask: self.table(flags)[..., 0] + (flags == 0) * LEAST, 8),
    ],
)
def test_a_mask_that_passes_through_weights(term, width):
    model, given = Biased(term), inputs()
    program = written(model, given)
    assert width_of_heads(program) == width
    assert_same_outcome(program.module(), model, given)
    assert_same_outcome(compiled(model), model, given)
    assert rules_of_backend()["raise.attention"] == 1


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_small_number_absorbs_the_scores_of_16_bits(dtype, is_given):
    def function(q, k, v, keep, mask):
        own = (1 - seen(q, keep).to(dtype)) * -1e4
        return (scores(q, k) + (mask if is_given else own)).softmax(-1) @ v

    q, k, v, keep, _ = inputs(dtype=dtype)
    given = q, k, v, keep, (~seen(q, keep) * -1e4).to(dtype)
    assert scores(q, k)[0, :, :2].abs().max() < 4
    close = {"atol": 5e-2, "rtol": 5e-2}
    program = written(function, given)
    # In f16 it absorbs only small scores, so a mask that is known to hold it is left.
    assert ("softmax" in calls(program)) == (dtype == torch.float16 and not is_given)
    assert_same_outcome(program.module(), function, given, **close)
    assert_same_outcome(compiled(function), function, given, **close)
    with torch.no_grad():
        torch.testing.assert_close(compiled(function)(*given), function(*given), **close)


@pytest.mark.parametrize(
    ("added_in", "mask_dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.int64),
        (torch.bfloat16, torch.float32),
    ],
)
def test_a_mask_absorbs_scores_by_the_dtype_of_their_sum(added_in, mask_dtype):
    def function(q, k, v, mask):
        return (scores(q, k).to(added_in) + mask).to(added_in).softmax(-1).to(v.dtype) @ v

    q, k, v, keep, _ = inputs(dtype=torch.bfloat16)
    given = q, k, v, torch.where(seen(q, keep), 0, -10000).to(mask_dtype)
    close = {"atol": 5e-2, "rtol": 5e-2}
    program = written(function, given)
    assert "softmax" not in calls(program)
    assert_same_outcome(program.module(), function, given, **close)
    with torch.no_grad():
        torch.testing.assert_close(compiled(function)(*given), function(*given), **close)


@pytest.mark.parametrize("dim", [-1, -2])
def test_scores_less_their_maximum(dim):
    def function(q, k, v, keep, mask):
        s = scores(q, k) + mask.clamp(min=-3)
        return (s - s.amax(dim, keepdim=True).detach()).softmax(-1) @ v

    given = inputs()
    program = written(function, given)
    assert ("softmax" in calls(program)) == (dim == -2)
    assert_same_outcome(program.module(), function, given)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_weights_that_nobody_reads_are_not_computed(dropout):
    class Layer(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    model, x = Layer(8, 2, dropout), torch.randn(5, 3, 8, requires_grad=True)
    program = written(model, (x,))
    assert not calls(program).keys() & {"softmax", "bmm", "mean", "dropout"}
    outcomes = []
    for one in (program.module(), model):
        torch.manual_seed(1)
        outcomes.append(outcome(one, (x,)))
    torch.testing.assert_close(*outcomes)


def test_a_row_of_minus_infinity_stays_nan():
    def function(q, k, v, keep, mask):
        return scores(q, k).masked_fill(~seen(q, keep), -math.inf).softmax(-1) @ v

    given = inputs()
    program = written(function, given)
    assert attention_in(program)["attn_mask"] is not None
    assert function(*given).isnan().any()
    torch.testing.assert_close(program.module()(*given), function(*given), equal_nan=True)


def test_dropout_goes_into_the_op():
    def function(q, k, v, keep, mask):
        return F.dropout(scores(q, k).softmax(-1), 0.25) @ v

    given = inputs()
    program = written(function, given)
    assert attention_in(program)["dropout_p"] == 0.25
    assert not calls(program).keys() & {"dropout", "softmax"}
    outcomes = []
    for one in (program.module(), function):
        torch.manual_seed(1)
        outcomes.append(outcome(one, given))
    torch.testing.assert_close(*outcomes)


def test_under_autocast_and_in_a_checkpoint():
    def function(*given):
        with torch.autocast("cpu"):
            return checkpoint(left_padded, *given, use_reentrant=False).float()

    assert_same_outcome(compiled(function), function, inputs(), atol=5e-2, rtol=5e-2)
    assert rules_of_backend()["raise.attention"] == 1


def hooked(q, k, v, keep, mask):
    weights = scores(q, k).softmax(-1)
    weights.register_hook(lambda grad: 2 * grad)
    return weights @ v


def detached(q, k, v, keep, mask):
    return (scores(q, k).detach() + scores(v, k)[:, :, :1]).softmax(-1).detach() @ v


def mask_changes_later(q, k, v, keep, mask):
    bias = mask.clamp(min=-3)
    weights = (scores(q, k) + bias).softmax(-1)
    bias.sort(-1).values.neg_()
    bias.index_fill_(-1, torch.tensor([0]), 5.0)
    return weights @ v + bias[..., :1]


@pytest.mark.parametrize("function", [hooked, detached, mask_changes_later])
def test_the_back_end_keeps_what_autograd_and_writes_would_see(function):
    assert_same_outcome(compiled(function), function, inputs())


def layers(x, w):
    x = w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    x = x.sin() @ x.mT @ x
    x = 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    x = x.cos()
    mean = x.mean(-1, keepdim=True)
    return w * (x - mean) / ((x - mean).pow(2).mean(-1, keepdim=True) + 1e-2).sqrt() + w.flip(0)


def test_norms_and_activations():
    given = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    program = written(layers, given)
    assert calls(program).keys() >= {"rms_norm", "gelu", "native_layer_norm"}
    assert not calls(program).keys() & {"rsqrt", "sqrt", "tanh"}
    assert_same_outcome(program.module(), layers, given, atol=1e-4, rtol=1e-4)
    assert_same_outcome(compiled(layers), layers, given, atol=1e-4, rtol=1e-4)
    assert rules_of_backend().keys() >= {"raise.rms_norm", "raise.gelu_tanh", "raise.layer_norm"}


def cast_twice(x, w):
    return x.double() * torch.rsqrt(x.double().pow(2).mean(-1, keepdim=True) + 1e-6) * w.double()


def over_channels(x, w):
    return (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * w).sin()


@pytest.mark.parametrize("function", [cast_twice, over_channels])
def test_a_norm_that_is_recognized_is_written(function):
    given = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    program = written(function, given)
    assert (calls(program)["rms_norm"], calls(program)["rsqrt"]) == (1, 0)
    assert_same_outcome(program.module(), function, given)


def test_a_constant_that_is_the_root_of_a_tensor():
    def function(x):
        root = torch.sqrt(torch.tensor(2.0 / math.pi))
        return 0.5 * x * (1 + torch.tanh(root * (x + 0.044715 * x**3)))

    assert_same_outcome(compiled(function), function, (torch.randn(3, 8, requires_grad=True),))
    assert rules_of_backend()["raise.gelu_tanh"] == 1


def test_a_root_that_is_a_power():
    def function(x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).pow(-0.5)

    assert_same_outcome(compiled(function), function, (torch.randn(3, 8, requires_grad=True),))
    assert rules_of_backend()["raise.rms_norm"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: F.nll_loss(x.log_softmax(-1).view(-1, 8), t.view(-1)),
        lambda x, t: -x.log_softmax(-1).gather(2, t[..., None])[..., 0],
        lambda x, t: -x.log_softmax(2).gather(-1, t[..., None]).mean(),
        lambda x, t: -x.log_softmax(-1).gather(-1, t[..., None]).squeeze(-1).sum(1),
    ],
)
def test_cross_entropy_of_a_batch_of_sequences(function):
    given = torch.randn(2, 3, 8, requires_grad=True), torch.randint(8, (2, 3))
    program = written(function, given)
    assert (calls(program)["cross_entropy_loss"], calls(program)["log_softmax"]) == (1, 0)
    assert_same_outcome(program.module(), function, given)


def test_cross_entropy_with_a_detached_maximum():
    def function(x, target):
        shifted = x - x.amax(1, keepdim=True).detach()
        return F.nll_loss(shifted - shifted.exp().sum(1, keepdim=True).log(), target)

    given = torch.randn(3, 8, requires_grad=True), torch.tensor([1, -100, 7])
    program = written(function, given)
    assert calls(program).keys() == {"cross_entropy_loss"}
    assert_same_outcome(program.module(), function, given)


@pytest.mark.parametrize("freeze", [False, True])
def test_only_frozen_weights_are_joined(freeze):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, x):
            return F.silu(self.gate(x)) * self.up(x)

    model, x = Gated(), torch.randn(3, 8)
    program = written(model, (x,), freeze=freeze)
    assert (calls(program)["cat"], len(program.constants)) == (0, 2 if freeze else 0)
    assert sum(calls(program)[op] for op in ("linear", "addmm")) == (1 if freeze else 2)
    torch.testing.assert_close(program.module()(x), model(x))


def test_inductors_pass_raises_only_attention():
    def function(q, k, v, keep, mask):
        return layers(left_padded(q, k, v, keep, mask), q[0, 0, 0])

    given = [x.detach() for x in inputs()]
    module, post_pass = (
        make_fx(function, select_decomp_table(), tracing_mode="fake")(*given),
        PostGradPass(),
    )
    post_pass(module.graph)
    assert {rule for rule in post_pass.rewrites if rule.startswith("raise.")} == {
        "raise.softmax",
        "raise.attention",
    }
    assert any("flash_attention" in str(node.target) for node in module.graph.nodes)
    torch.testing.assert_close(module(*given), function(*given), atol=1e-3, rtol=1e-3)
