"""What a traced rule needs to know of the graph that it runs on."""

import torch

from graphopt import _core
from graphopt._fx.fakes import Fakes
from graphopt.pattern_matcher._tracing import ATEN, CORE_ATEN, EXPORT, Dialect


class Host:
    """One of graphopt's own graphs. Inductor's pass overrides this."""

    # Those in which patterns are sought, the likeliest first.
    dialects: tuple[Dialect, ...] = (ATEN, EXPORT, CORE_ATEN)
    # Those for replacements, the best first. Whole ops are the same on every device.
    written: tuple[Dialect, ...] = (EXPORT, ATEN)

    def device(self, view: _core.View) -> torch.device:
        return torch.device(view.device())

    def fakes(self, view: _core.View) -> Fakes:
        return Fakes(self.device(view))

    def fx_node(self, value: int) -> torch.fx.Node | None:
        """The FX node that the value came from."""
        return None
