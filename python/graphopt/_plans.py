"""A graph's plans, which follow PyTorch's settings."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from graphopt import _core
from graphopt._graph import Graph
from graphopt._libraries import prefer_pytorchs_cuda


class Settings(NamedTuple):
    device: str
    threads: int = 0  # 0 for PyTorch's number, or else OpenMP's
    sm: int = 90
    seed: int = 0
    tf32_products: bool = False
    tf32_convolutions: bool = False
    borrows_weights: bool = False  # whether PyTorch may write them between runs


class Hooks(NamedTuple):
    """What the extension tells of."""

    # Gets the warnings so far, after each new plan.
    planned: Callable[[list[str]], None] = lambda warnings: None
    # Gets the arguments of a call, if one that is written may share memory with another.
    may_overlap: Callable[[list[Any]], None] = lambda arguments: None
    # Gets a call's arguments, and may give a quick test of whether others differ only in data.
    recognizer: Callable[[list[Any]], Callable[..., bool] | None] = lambda arguments: None


def _precisions() -> tuple[str, str]:
    get = sys.modules["torch"]._C._get_fp32_precision_getter
    return get("cuda", "matmul"), get("cuda", "conv")


class Plans:
    """`recorded` is the graph's device. With `keeping_calls`, the caller takes host steps."""

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        recorded: str,
        hooks: Hooks,
        keeping_calls: Sequence[bool] | None = None,
    ) -> None:
        torch: Any = sys.modules.get("torch")
        # The GPU that it runs on, if PyTorch is there to say which.
        self.gpu: int | None = None
        if settings.device in ("cuda", "auto"):
            prefer_pytorchs_cuda()
            if torch and torch.cuda.is_available():
                index = recorded.partition("cuda:")[2]
                self.gpu = int(index) if index else torch.cuda.current_device()
        # The context in which to use the plans.
        self.on_gpu: Callable[[], AbstractContextManager[Any]] = nullcontext
        if self.gpu is not None and torch.cuda.device_count() > 1:
            self.on_gpu = partial(torch.cuda.device, self.gpu)

        self._wanted: Callable[[], Any] = tuple
        if self.gpu is not None:
            self._wanted = _precisions
        elif torch and not settings.threads and settings.device in ("cpu", "auto"):
            self._wanted = torch.get_num_threads
        self._settings = settings
        self._compile = partial(
            _core.compile, graph._core, graph._rules, hooks=hooks, keeping_calls=keeping_calls
        )
        self._followed: Any = self._wanted()
        self.latest = self._compile_for(self._followed)

    def current(self) -> _core.Function:
        """A plan is made for one number of threads, or one choice of precisions."""
        if (wanted := self._wanted()) != self._followed:
            function = self._compile_for(wanted)
            with self.on_gpu():
                function.set_state(self.latest.get_state())
            self.latest, self._followed = function, wanted
        return self.latest

    def _compile_for(self, wanted: Any) -> _core.Function:
        settings = self._settings
        if isinstance(wanted, int):
            settings = settings._replace(threads=wanted)
        elif wanted:
            products, convolutions = (precision == "tf32" for precision in wanted)
            settings = settings._replace(tf32_products=products, tf32_convolutions=convolutions)
        with self.on_gpu():
            return self._compile(settings)
