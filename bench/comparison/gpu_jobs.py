"""The jobs for a GPU, the most important first."""

import functools

import torch
from torch import Tensor, nn

from . import llama
from .accuracy import after_roundings, through_relu
from .case import Compile, Job, Outputs, Sizes, Step, gradients
from .workloads import WORKLOADS

BF16 = torch.bfloat16


def _shape(sizes: Sizes) -> llama.Shape:
    return llama.SMALL if sizes.small else llama.LLAMA_3_8B


def llama_layer(compile: Compile, sizes: Sizes) -> Step:
    """Both passes of one layer."""
    shape = _shape(sizes)
    layer = llama.Layer(shape).to(BF16)
    x = torch.randn(1, shape.tokens, shape.hidden, dtype=BF16, requires_grad=True)
    run = functools.partial(compile(layer), x, llama.rotations(shape))
    return Step(
        gradients(run, [x, *layer.parameters()], torch.randn_like(x)),
        # The longest path rounds about 20 times forward and 20 times back, in each result.
        tolerance=after_roundings({BF16: 80}),
        # The gradient of the query's weight comes through four products, which each cast a
        # gradient and one other operand, and depends on both operands of six forward products.
        fp8_tolerance=after_roundings({BF16: 80, torch.float8_e5m2: 4, torch.float8_e4m3fn: 16}),
    )


class _Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, 2 * hidden, width, dtype=BF16) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, hidden, dtype=BF16) / hidden**0.5)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        gate, up = torch._grouped_mm(x, self.up.mT, ends).chunk(2, -1)
        return torch._grouped_mm(nn.functional.silu(gate) * up, self.down.mT, ends)


def experts(compile: Compile, sizes: Sizes) -> Step:
    """Both passes of Qwen3-30B-A3B's experts, on tokens that are sorted into uneven groups."""
    count, width, hidden, rows = (4, 128, 128, 200) if sizes.small else (128, 2048, 768, 65536)
    layer = _Experts(count, width, hidden)
    x = torch.randn(rows, width, dtype=BF16, requires_grad=True)
    ends = torch.randint(rows, (count,), dtype=torch.int32).sort().values
    ends[-1] = rows
    run = functools.partial(compile(layer), x, ends)
    return Step(
        gradients(run, [x, *layer.parameters()], torch.randn_like(x)),
        # The longest path rounds about 8 times, in each result, and casts 6 operands.
        tolerance=after_roundings({BF16: 16}),
        fp8_tolerance=after_roundings({BF16: 16, torch.float8_e4m3fn: 6}),
    )


class _Head(nn.Module):
    def __init__(self, shape: llama.Shape) -> None:
        super().__init__()
        self.project = nn.Linear(shape.hidden, shape.vocabulary, bias=False, dtype=BF16)
        # With flatter logits, the softmax would be too small a part of the gradients to check.
        nn.init.normal_(self.project.weight, std=3 / shape.hidden**0.5)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.project(x).float(), labels)


def lm_head(compile: Compile, sizes: Sizes) -> Step:
    """Both passes of the last projection and the loss."""
    shape = _shape(sizes)
    head = _Head(shape)
    x = torch.randn(shape.tokens, shape.hidden, dtype=BF16, requires_grad=True)
    run = functools.partial(compile(head), x, torch.randint(shape.vocabulary, (shape.tokens,)))
    # Each result rounds the logits, their gradient and its product. The largest logits are near
    # 8, and exp multiplies their relative error by that, which counts as 64 roundings.
    return Step(gradients(run, [x, head.project.weight]), after_roundings({BF16: 2 * (64 + 2)}))


def decode(compile: Compile, sizes: Sizes) -> Step:
    """One token through four layers, whose caches are three quarters full."""
    shape, layers = _shape(sizes), 1 if sizes.small else 4
    decoder = llama.Decoder(shape, layers)
    filled = shape.tokens * 3 // 4
    x, position = torch.randn(1, 1, shape.hidden, dtype=BF16), torch.tensor([filled])
    written = [cache[:, :, filled] for layer in decoder.layers for cache in layer.buffers()]
    run = compile(decoder)

    def call() -> Outputs:
        with torch.no_grad():
            return run(x, position), *written

    # A layer rounds about 20 times, in each result.
    return Step(call, after_roundings({BF16: 40 * layers}))


class _Bottleneck(nn.Module):
    """A block of ResNet-50's second stage."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow = channels // 4
        stages = []
        for before, after, window in (
            (channels, narrow, 1),
            (narrow, narrow, 3),
            (narrow, channels, 1),
        ):
            convolution = nn.Conv2d(before, after, window, padding=window // 2, bias=False)
            # This keeps the branch as large as the input that it is added to.
            nn.init.kaiming_normal_(convolution.weight)
            stages += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
        self.branch = nn.Sequential(*stages[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.branch(x))


def _resnet_block(compile: Compile, sizes: Sizes, training: bool) -> Step:
    # With fewer values, the few that change sign at a ReLU put even eager 0.2 from exact.
    batch, channels, side = (4, 128, 14) if sizes.small else (256, 512, 28)
    block = _Bottleneck(channels).train(training).to(BF16, memory_format=torch.channels_last)
    x = torch.randn(batch, side, side, channels, dtype=BF16).permute(0, 3, 1, 2)
    run = functools.partial(compile(block), x)
    # Each result rounds after three convolutions, three norms and a sum. Folding a norm into its
    # convolution would round the weights again.
    tolerance = after_roundings({BF16: 2 * 10})
    if not training:
        return Step(torch.no_grad()(lambda: (run(),)), tolerance)
    leaves = [x.requires_grad_(), *block.parameters()]
    # The first convolution's gradient passes three ReLUs.
    return Step(gradients(run, leaves, torch.randn_like(x)), through_relu(3 * tolerance))


def _workload(name: str, compile: Compile, sizes: Sizes) -> Step:
    case = WORKLOADS[name](sizes)
    call = functools.partial(compile(case.module), *case.inputs)
    return Step(call, case.tolerance, inputs=case.inputs)


# The room for a process is an estimate: its tensors, and 0.6 GiB for CUDA's context.
GPU_JOBS = [
    Job("llama_layer", llama_layer, gpu_gib=6, fp8=True),
    Job("lm_head", lm_head, gpu_gib=20),
    Job("experts", experts, gpu_gib=10, more_runners=("graphopt-rowwise", "graphopt-blockwise")),
    Job("decode", decode, gpu_gib=3.5),
    Job("resnet_block", functools.partial(_resnet_block, training=False), gpu_gib=2),
    *(Job(name, functools.partial(_workload, name), gpu_gib=3) for name in WORKLOADS),
    Job("resnet_block_train", functools.partial(_resnet_block, training=True), gpu_gib=3.5),
]
