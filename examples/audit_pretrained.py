#!/usr/bin/env python3
"""Audits a pretrained language model on a text, and gives its perplexity under each FP8 recipe.

Needs graphopt, torch and transformers. The default model is a download of 350 MB.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphopt import backend


def perplexity(model: nn.Module, tokens: Tensor, options: dict[str, Any]) -> float:
    torch.compiler.reset()
    compiled = torch.compile(model, backend="graphopt", options={**options, "freeze": True})
    with torch.no_grad():
        return math.exp(compiled(input_ids=tokens, labels=tokens).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--fp8", default="current", metavar="RECIPE")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--html", type=Path, metavar="FILE")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.rows < 1 or args.length < 2:
        parser.error("expected at least one row of two tokens")

    text, wanted = " ".join(args.text.read_text(encoding="utf-8").split()), args.rows * args.length
    ids = AutoTokenizer.from_pretrained(args.model)(
        text, truncation=True, max_length=wanted
    ).input_ids
    if len(ids) < wanted:
        parser.error(f"expected a text of {wanted} tokens, found {len(ids)}")
    tokens = torch.tensor(ids).view(args.rows, args.length)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, use_cache=False)

    plain = perplexity(model, tokens, {"fp8_audit": args.fp8})
    audit = backend.audit(model)
    print(audit)
    if args.html:
        audit.save_html(args.html)

    print(f"\nPerplexity without FP8: {plain:.2f}")
    for recipe in audit.data["recipes"]:
        inaccurate = audit.inaccurate(recipe)
        line = f"{recipe}: {perplexity(model, tokens, {'fp8': recipe}):.2f}"
        if inaccurate:
            spared = perplexity(model, tokens, {"fp8": recipe, "fp8_skip": inaccurate})
            line += f", and {spared:.2f} without {', '.join(inaccurate)}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
