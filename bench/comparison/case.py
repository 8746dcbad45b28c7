"""What one row of the comparison runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

Outputs = tuple[Tensor, ...]
Call = Callable[[], Outputs]


@dataclass(frozen=True)
class Sizes:
    """`gpu` makes tensors far larger than a GPU's L2 cache. `small` is for trying the script."""

    gpu: bool
    small: bool

    def pick(self, usual: int, gpu: int, small: int) -> int:
        return small if self.small else gpu if self.gpu else usual


@dataclass
class Case:
    """A module and its inputs, on the CPU, where it is exported."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    # The most that an output may differ from eager's, as a share of its norm.
    tolerance: float
    flags: tuple[str, ...] = ()
    # Given the module and inputs on the device, makes the calls to time, "eager" first. A peer
    # that is not installed is None. By default they are the module and its torch.compile.
    peers: Callable[[nn.Module, tuple[Tensor, ...]], dict[str, Call | None]] | None = None
    # Further ways for graphopt to run it: their flags, by name.
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)
