"""Whole models, with random weights. One whose package is missing raises ImportError."""

import copy
import importlib
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from .case import Call, Case, Outputs, Sizes


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Outputs:
        return (self.model(x).logits,)


def gpt2(sizes: Sizes) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    # graphopt drops the embeddings of unused positions, which would pass for fewer activations.
    config = GPT2Config(n_layer=sizes.pick(12, 12, 1), n_positions=128, use_cache=False)
    tokens = torch.randint(config.vocab_size, (1, 128))
    return Case(Logits(GPT2LMHeadModel(config)), (tokens,), 1e-4)


def resnet50(sizes: Sizes) -> Case:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[1] * 4 if sizes.small else [3, 4, 6, 3], num_labels=1000)
    images = torch.randn(sizes.pick(8, 8, 1), 3, 224, 224)
    return Case(Logits(ResNetForImageClassification(config)), (images,), 1e-4)


def fp8_mlp(sizes: Sizes) -> Case:
    """The training step of examples/fp8_mlp.py, with delayed scaling."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
    width = sizes.pick(768, 768, 32)
    step = importlib.import_module("fp8_mlp").TrainingStep(width, 4 * width)
    batch = tuple(torch.randn(sizes.pick(512, 8192, 32), width).bfloat16() for _ in range(2))
    # Scales that suit these inputs, as earlier steps would have left them.
    for layer in (step.up, step.down):
        layer.cast_input.scale.fill_(64)
        layer.cast_weight.scale.fill_(256)
        layer.cast_grad.scale.fill_(batch[0].numel())
    # A value that rounds the other way in one e5m2 gradient moves the next ones.
    return Case(step, batch, 5e-2)


class SwiGlu(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden, inner, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(hidden, inner, bias=False, dtype=torch.bfloat16)
        self.down = nn.Linear(inner, hidden, bias=False, dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class SwiGluStep(nn.Module):
    """Both passes in one graph, with the ops that autograd would call.

    The weights are inputs, since training changes them: graphopt would quantize constants once.
    """

    def forward(
        self, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, tangent: Tensor
    ) -> Outputs:
        gated, lifted = x @ gate.t(), x @ up.t()
        activated = nn.functional.silu(gated)
        inner = activated * lifted
        grad_inner = tangent @ down
        grad_gated = torch.ops.aten.silu_backward(grad_inner * lifted, gated)
        grad_lifted = grad_inner * activated
        grad_x = grad_gated @ gate + grad_lifted @ up
        grad_weights = grad_gated.t() @ x, grad_lifted.t() @ x, tangent.t() @ inner
        return inner @ down.t(), grad_x, *grad_weights


def swiglu_peers(_: nn.Module, inputs: tuple[Tensor, ...]) -> dict[str, Call | None]:
    x, gate, up, down, tangent = inputs
    x = x.detach().requires_grad_()
    plain = SwiGlu(x.shape[1], gate.shape[0]).to(x.device)
    plain.load_state_dict({"gate.weight": gate, "up.weight": up, "down.weight": down})

    def training(model: nn.Module) -> Call:
        def step() -> Outputs:
            y = model(x)
            return y, *torch.autograd.grad(y, [x, *model.parameters()], tangent)

        return step

    peers: dict[str, Call | None] = {
        "eager": training(plain),
        "torch.compile": training(torch.compile(plain)),
        "torchao": None,
    }
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        return peers
    config = Float8LinearConfig(emulate=not x.is_cuda)
    converted = convert_to_float8_training(copy.deepcopy(plain), config=config)
    return peers | {"torchao": training(torch.compile(converted))}


def llama_mlp(sizes: Sizes) -> Case:
    """A training step of Llama-3-8B's MLP. graphopt and torchao use FP8, and the others bf16."""
    tokens, hidden, inner = (64, 128, 448) if sizes.small else (8192, 4096, 14336)
    weights = (weight.detach() for weight in SwiGlu(hidden, inner).parameters())
    x, tangent = (torch.randn(tokens, hidden, dtype=torch.bfloat16) for _ in range(2))
    # Against bf16: e5m2 keeps three bits, and a gradient passes through it twice.
    return Case(
        SwiGluStep(),
        (x, *weights, tangent),
        tolerance=0.15,
        flags=("--fp8", "current"),
        peers=swiglu_peers,
        variants={"graphopt bf16": ()},
    )


def small_mlp() -> Case:
    """For the time from the command to the first result."""
    layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    return Case(layers.requires_grad_(False), (torch.randn(32, 256),), 1e-4)


MODELS = {make.__name__: make for make in (gpt2, resnet50, fp8_mlp, llama_mlp)}
