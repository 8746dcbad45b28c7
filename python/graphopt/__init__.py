"""Rewrites PyTorch graphs by checked rules, and runs them on fused kernels.

Importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

from graphopt import _libraries  # noqa: F401
from graphopt._core import version as __version__
from graphopt._errors import Error, InvalidError, UnsupportedError
from graphopt._executable import Executable, run
from graphopt._graph import Graph, from_torch, load, parse, save, to_torch, unsupported
from graphopt._optimize import Options, explain, optimize
from graphopt._proofs import RuleProof, prove_rules
from graphopt._registry import load_rules
from graphopt._reports import Explanation, Fp8Product, Plan, Report, Site, Step

# These need torch, so they load on first use, and `import *` leaves them out.
if TYPE_CHECKING:
    from graphopt.pattern_matcher import Match as Match
    from graphopt.pattern_matcher import PatternMatcherPass as PatternMatcherPass
    from graphopt.pattern_matcher import check_rule as check_rule
    from graphopt.pattern_matcher import fwd_only as fwd_only
    from graphopt.pattern_matcher import register_replacement as register_replacement
else:

    def __getattr__(name: str) -> object:
        if name not in (
            "Match",
            "PatternMatcherPass",
            "check_rule",
            "fwd_only",
            "register_replacement",
        ):
            raise AttributeError(f"module 'graphopt' has no attribute '{name}'")
        return getattr(importlib.import_module("graphopt.pattern_matcher"), name)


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
    "RuleProof",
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
    "prove_rules",
    "run",
    "save",
    "to_torch",
    "unsupported",
]
