"""Rewrites PyTorch graphs by checked rules, and runs them on fused kernels.

Importing this package does not import torch.
"""

from graphopt._core import version as __version__
from graphopt._errors import Error, InvalidError, UnsupportedError
from graphopt._executable import Executable, run
from graphopt._graph import Graph, from_torch, load, parse, save, to_torch, unsupported
from graphopt._optimize import Options, explain, optimize
from graphopt._registry import load_rules
from graphopt._reports import Explanation, Fp8Product, Plan, Report, Site, Step

__all__ = [
    "Error",
    "Executable",
    "Explanation",
    "Fp8Product",
    "Graph",
    "InvalidError",
    "Options",
    "Plan",
    "Report",
    "Site",
    "Step",
    "UnsupportedError",
    "__version__",
    "explain",
    "from_torch",
    "load",
    "load_rules",
    "optimize",
    "parse",
    "run",
    "save",
    "to_torch",
    "unsupported",
]
