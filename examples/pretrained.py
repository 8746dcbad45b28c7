#!/usr/bin/env python3
"""Exports pretrained GPT-2 and ResNet-50, runs them with graphopt, and compares the logits.

Needs torch, transformers and safetensors, and downloads 650 MB from the Hugging Face hub once.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

MAX_RELATIVE_ERROR = 1e-4
PROMPTS = [
    "A compiler reads a program, rewrites it into a faster one, and must never change its meaning.",
    "The second prompt is shorter, so it is padded.",
]


class Logits(nn.Module):
    """Gives a plain tensor, so that the exported file needs no class from transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs).logits


def gpt2(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    return AutoModelForCausalLM.from_pretrained(name, use_cache=False), inputs


def resnet(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    # Normalized photographs have about this mean and spread.
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return AutoModelForImageClassification.from_pretrained(name), {"pixel_values": images}


MODELS = {"openai-community/gpt2": gpt2, "microsoft/resnet-50": resnet}


def relative_error(name: str, graphopt: Path, device: str, folder: Path) -> float:
    model, inputs = MODELS[name](name)
    module = Logits(model).eval()
    with torch.no_grad():
        expected = module(**inputs).double()

    folder.mkdir(parents=True, exist_ok=True)
    program, given, got = (
        folder / file for file in ("model.pt2", "in.safetensors", "out.safetensors")
    )
    torch.export.save(torch.export.export(module, (), inputs), program)
    save_file(inputs, given)
    flags: list[str | Path] = ["--device", device, "--inputs", given, "--outputs", got]
    subprocess.run([graphopt, "run", program, *flags], check=True, stdout=subprocess.DEVNULL)
    logits = load_file(got)["output_0"].double()
    if logits.shape != expected.shape:
        raise SystemExit(f"{name}: the logits are {logits.shape}, expected {expected.shape}")
    return float((logits - expected).norm() / expected.norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphopt", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the files there")
    args = parser.parse_args()
    if not args.graphopt.is_file():
        parser.error(f"{args.graphopt} is not a file")

    failed = 0
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.keep or Path(scratch)) / Path(name).name
            try:
                error = relative_error(name, args.graphopt.resolve(), args.device, folder)
            except subprocess.CalledProcessError as stop:
                print(f"{name}: FAILED, graphopt exited with {stop.returncode}")
                failed += 1
                continue
        passed = error <= MAX_RELATIVE_ERROR  # False for NaN.
        verdict = "" if passed else f", FAILED: {MAX_RELATIVE_ERROR:g} is allowed"
        print(f"{name}: relative error {error:.2g} on {args.device}{verdict}")
        failed += not passed
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
