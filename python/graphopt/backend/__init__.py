"""The back end of `torch.compile(model, backend="graphopt")`. See docs/pytorch.md."""

from ._audits import Audit, audit, clear_audit
from ._checkpoints import fp8_state_dict, load_fp8_state_dict
from ._choices import choose_fp8_layers
from ._compiler import compile_graph
from ._fsdp import gather_in_fp8
from ._reports import Fallback, GraphReport, Report, clear_report, report

__all__ = [
    "Audit",
    "audit",
    "clear_audit",
    "gather_in_fp8",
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
