"""Sizes that change from call to call, on a GPU or on the stand-in."""

import torch
import torch.nn.functional as F
import torch_on_stand_in as stand_in
from compiling import compiled, fresh_compiler  # noqa: F401
from on_cuda import library_log  # noqa: F401


def decode(x, keys, values, weight, angles):
    """One token of two heads, at the position after those in the cache."""
    position = keys.shape[1]
    q, k, v = (F.rms_norm(x, [32]) @ weight).view(3, 2, 1, 16)
    turn = angles[position : position + 1].cos()
    keys = torch.cat([keys, k * turn], 1)
    values = torch.cat([values, v], 1)
    distances = position - torch.arange(position + 1, device=x.device)
    scores = ((q * turn) @ keys.mT / 4 - 0.1 * distances).softmax(-1)
    return (scores @ values).view(1, 32) + keys.mean(1).view(1, 32), keys, values


def test_decoding_gives_pytorchs_values_as_the_cache_grows():
    optimized = compiled(decode, dynamic=True)
    weight, angles = torch.randn(32, 96) / 6, torch.randn(256, 16)
    cache = torch.randn(2, 115, 16), torch.randn(2, 115, 16)
    compiling = []
    for step in range(24):
        inputs = torch.randn(1, 32), *cache, weight, angles
        before = stand_in.count("compilations") if stand_in.LOADED else 0
        got = optimized(*(x.cuda() for x in inputs))
        expected = decode(*inputs)
        torch.testing.assert_close([x.cpu() for x in got], list(expected))
        cache = expected[1:]
        if stand_in.LOADED and stand_in.count("compilations") > before:
            compiling.append(step)
    # The fuser groups small tensors in a way of its own, which the cache outgrows once.
    assert not stand_in.LOADED or (compiling[:2] == [0, 1] and len(compiling) <= 3), compiling
