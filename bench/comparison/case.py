"""What one row of a comparison runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Outputs = tuple[Tensor, ...]
Call = Callable[[], Outputs]
# Takes a module or a function, and gives what a runner calls in its place.
Compile = Callable[[Any], Any]


@dataclass(frozen=True)
class Sizes:
    """`gpu` makes tensors far larger than a GPU's L2 cache. `small` is for trying a script."""

    gpu: bool = False
    small: bool = False

    def pick(self, usual: int, gpu: int, small: int) -> int:
        return small if self.small else gpu if self.gpu else usual


@dataclass
class Case:
    """One graph: a module and its inputs."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    # The most that an output may differ from eager's, as a share of its norm.
    tolerance: float


@dataclass
class Step:
    """What a job does again and again. It may take several graphs, and Python between them."""

    call: Call
    # As in Case.
    tolerance: float
    # The same for the FP8 runners, whose reference is not in FP8.
    fp8_tolerance: float = 0
    # If memory bounds its speed, all that it reads.
    inputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Job:
    name: str
    # Puts its tensors on PyTorch's default device.
    make: Callable[[Compile, Sizes], Step]
    # The room to leave on a GPU for each runner's process.
    gpu_gib: float = 0
    # Whether the FP8 runners take part.
    fp8: bool = False
    # Whether the compilers may treat the weights as constants.
    frozen: bool = False
    more_runners: tuple[str, ...] = ()
    # If not, it runs only when it is asked for.
    is_usual: bool = True


def needed_bytes(inputs: tuple[Tensor, ...], outputs: Outputs) -> int:
    """The least that any program moves: it reads each input once and writes each output once."""
    return sum(tensor.nbytes for tensor in (*inputs, *outputs))


def gradients(
    run: Callable[[], Tensor], leaves: list[Tensor], tangent: Tensor | None = None
) -> Call:
    """A call of both passes, which gives the result and the leaves' gradients."""

    def call() -> Outputs:
        result = run()
        return result.detach(), *torch.autograd.grad(result, leaves, tangent)

    return call
