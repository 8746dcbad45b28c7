"""The back end of `torch.compile(model, backend="graphopt")`. See docs/pytorch.md."""

from ._checkpoints import fp8_state_dict, load_fp8_state_dict
from ._choices import choose_fp8_layers
from ._compiler import compile_graph
from ._reports import Fallback, GraphReport, Report, clear_report, report

__all__ = [
    "Fallback",
    "GraphReport",
    "Report",
    "choose_fp8_layers",
    "clear_report",
    "compile_graph",
    "fp8_state_dict",
    "load_fp8_state_dict",
    "report",
]
