"""A small Llama, and a training loop for it."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 64


def rotated(x, angles):
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.head_size = width // heads
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width // 2, bias=False)
        self.value = nn.Linear(width, width // 2, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, 2 * width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x, angles, cache=None):
        """`cache` is a list of the earlier keys and values, to which one token's are added."""
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = rotated(query, angles), rotated(key, angles)
        if cache:
            key, value = cache[:] = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=not cache, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, width=32, heads=4, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.register_buffer("frequencies", 1e4 ** -torch.arange(0, 1, 2 * heads / width))

    def forward(self, tokens, targets):
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())

    def decode(self, token, caches):
        """Gives the likeliest next token."""
        x, angles = self.embedding(token), caches[0][0].shape[2] * self.frequencies
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, angles, cache)
        return self.head(self.norm(x)).argmax(-1)


def make_llama(**sizes):
    torch.manual_seed(0)
    return Llama(**sizes)


def batch(step, rows=4, length=16):
    """Sequences that count in threes, which a model can learn."""
    starts = torch.randint(VOCABULARY, (rows, 1), generator=torch.Generator().manual_seed(step))
    tokens = (starts + 3 * torch.arange(length + 1)) % VOCABULARY
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for inputs in batches:
        optimizer.zero_grad()
        loss = model(*inputs)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)
