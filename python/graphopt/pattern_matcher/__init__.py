"""Rules written as PyTorch functions, under the names of torch._inductor.pattern_matcher."""

from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._registration import (
    PatternMatcherPass,
    clear_replacements,
    fwd_only,
    joint_fwd_bwd,
    register_replacement,
)

__all__ = [
    "Match",
    "PatternMatcherPass",
    "clear_replacements",
    "fwd_only",
    "joint_fwd_bwd",
    "register_replacement",
]
