"""The back end of `torch.compile(model, backend="graphopt")`. See docs/pytorch.md."""

from ._compiler import compile_graph
from ._delayed import fp8_state_dict, load_fp8_state_dict
from ._reports import Fallback, GraphReport, Report, clear_report, report

__all__ = [
    "Fallback",
    "GraphReport",
    "Report",
    "clear_report",
    "compile_graph",
    "fp8_state_dict",
    "load_fp8_state_dict",
    "report",
]
