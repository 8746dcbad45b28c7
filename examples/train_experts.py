#!/usr/bin/env python3
"""Trains small Mixtral and Qwen3-MoE models in bf16 and under FP8 recipes, on the same batches.

Needs torch, transformers and graphopt. The text is a random Markov chain, so nothing is downloaded.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from graphopt import backend

WORDS, LENGTH, BATCH = 128, 64, 8
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "use_cache": False,
}
MODELS = {
    "mixtral": {"intermediate_size": 256, "num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 8, "norm_topk_prob": True},
}


def batches(count: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    following = (3 * torch.randn(WORDS, WORDS, generator=generator)).softmax(-1)
    for _ in range(count):
        words = [torch.randint(WORDS, (BATCH,), generator=generator)]
        while len(words) < LENGTH:
            words.append(torch.multinomial(following[words[-1]], 1, generator=generator)[:, 0])
        yield torch.stack(words, 1)


def final_loss(name: str, recipe: str | None, steps: int) -> float:
    """The mean over the last tenth of the steps. Without a recipe, it is eager PyTorch's."""
    torch.manual_seed(0)
    torch.compiler.reset()
    backend.clear_report()
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    if recipe:
        model = torch.compile(model, backend="graphopt", options={"fp8": recipe})
    losses = []
    for words in batches(steps):
        loss = model(words, labels=words).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return float(torch.tensor(losses[-max(steps // 10, 1) :]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--recipes", nargs="+", default=["rowwise", "blockwise"])
    args = parser.parse_args()
    for name in MODELS:
        plain = final_loss(name, None, args.steps)
        print(f"{name} bf16: loss {plain:.4f}")
        for recipe in args.recipes:
            loss = final_loss(name, recipe, args.steps)
            print(f"{name} {recipe}: loss {loss:.4f} ({loss / plain - 1:+.2%})")
            print(backend.report())


if __name__ == "__main__":
    main()
