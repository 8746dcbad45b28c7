"""Complex RoPE, and flex_attention."""

import pytest
import torch
from compiling import assert_like_eager, compiled, computed_by_pytorch, fresh_compiler  # noqa: F401
from torch.nn.attention import flex_attention as flex

from graphopt import backend
from graphopt.backend import _flex


def pairs(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))


def unpaired(z, like):
    return torch.view_as_real(z).flatten(3).type_as(like)


def llama(x, table):
    x = x @ x.new_ones(8, 8).tril()
    return unpaired(pairs(x) * table[: x.shape[1]].view(1, x.shape[1], 1, -1), x).sin()


def by_positions(x, table):
    positions = torch.arange(x.shape[1]).flip(0)
    index = positions.view(1, -1, 1, 1).expand(2, -1, 1, 4)
    gathered = table[None, :, None].expand(2, -1, -1, -1).gather(1, index)
    return unpaired(pairs(x) * table[positions].unsqueeze(-2) + 2j * pairs(x) * gathered, x)


def learned_and_transposed(x, _):
    angles = x[0, :, 0, :4]
    turned = pairs(x).transpose(1, 2) * torch.polar(torch.ones_like(angles), angles).conj() * 0.5
    return torch.view_as_real(turned.transpose(1, 2)).view(2, -1), turned.imag + 1


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [(llama, False), (llama, True), (by_positions, False), (learned_and_transposed, False)],
)
def test_complex_rope_is_one_plan(function, dynamic):
    optimized = compiled(function, dynamic)
    table = torch.polar(torch.ones(16, 4), torch.randn(16, 4))
    for length in (5, 7) if dynamic else (5,):
        assert_like_eager(function, optimized, torch.randn(2, length, 3, 8).requires_grad_(), table)
    assert computed_by_pytorch() == []
    assert [graph.segments for graph in backend.report().graphs] == [1, 1]


def test_complex_rope_rounds_to_16_bits_once():
    def function(x, table):
        return unpaired(pairs(x) * table[:, None], x)

    table = torch.polar(torch.ones(5, 4), torch.randn(5, 4))
    x = torch.randn(2, 5, 3, 8, dtype=torch.bfloat16, requires_grad=True)
    assert_like_eager(function, compiled(function), x, table)
    assert computed_by_pytorch() == []


def test_other_complex_ops_stay_in_pytorch():
    def function(x, z):
        product = torch.fft.fft(x) * z
        z.mul_(1j)
        return torch.view_as_real(product * z).sum(-1), product

    x, z = torch.randn(3, 4), torch.randn(4, dtype=torch.complex64)
    assert_like_eager(function, compiled(function), x, z)
    assert any("fft" in op for op in computed_by_pytorch())

    def turned(x, z):
        return torch.view_as_real(x * z)

    assert_like_eager(turned, compiled(turned), x, z.conj())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("trains", [False, True])
def test_flex_attention_takes_a_block_of_queries_at_a_time(monkeypatch, trains):
    monkeypatch.setattr(_flex, "_SCORES_ON_A_CPU", 1)
    # PyTorch has a backward pass for the CPU, but offers it only on a GPU.
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    documents = torch.arange(49) // 20
    mask = flex.create_block_mask(
        lambda b, h, q, k: (documents[q] == documents[k]) & (q >= k), None, None, 49, 49, "cpu"
    )

    def attend(query, key, value, bias):
        def biased(score, b, h, q, k):
            return score.tanh() * (1 + q / 49) + bias[h, q]

        heads = (x.transpose(1, 2) for x in (query, key, value))
        result, aux = flex.flex_attention(
            *heads, biased, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
        )
        return result.transpose(1, 2).view(2, 49, -1) * 2, aux.lse

    shapes = (2, 49, 4, 8), (2, 49, 2, 8), (2, 49, 2, 8), (4, 49)
    inputs = [torch.randn(shape, requires_grad=trains) for shape in shapes]
    assert_like_eager(attend, compiled(attend, False), *inputs)

    rows = []
    eager = _flex.flex_attention
    monkeypatch.setattr(
        _flex, "flex_attention", lambda q, *a: rows.append(q.shape[2]) or eager(q, *a)
    )
    compiled(attend, False)(*inputs)
    assert rows == [16, 16, 16, 1]
    assert "a block of queries" in str(backend.report())
