"""Rules written as PyTorch functions, under the names of torch._inductor.pattern_matcher."""

from torch._inductor.pattern_matcher import (
    MULTIPLE,
    Arg,
    CallFunction,
    CallFunctionVarArgs,
    CallMethod,
    CallMethodVarArgs,
    CallModule,
    CallModuleVarArgs,
    ExclusiveKeywordArg,
    Ignored,
    KeywordArg,
    ListOf,
    MultiOutputPattern,
    RepeatedExpr,
    filter_nodes,
    get_arg_value,
)

from graphopt.pattern_matcher._checking import RuleCheck, check_rule
from graphopt.pattern_matcher._definition import fwd_only, joint_fwd_bwd
from graphopt.pattern_matcher._handlers import register_graph_pattern
from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._registration import (
    PatternMatcherPass,
    clear_replacements,
    register_replacement,
)

__all__ = [
    "MULTIPLE",
    "Arg",
    "CallFunction",
    "CallFunctionVarArgs",
    "CallMethod",
    "CallMethodVarArgs",
    "CallModule",
    "CallModuleVarArgs",
    "ExclusiveKeywordArg",
    "Ignored",
    "KeywordArg",
    "ListOf",
    "Match",
    "MultiOutputPattern",
    "PatternMatcherPass",
    "RepeatedExpr",
    "RuleCheck",
    "check_rule",
    "clear_replacements",
    "filter_nodes",
    "fwd_only",
    "get_arg_value",
    "joint_fwd_bwd",
    "register_graph_pattern",
    "register_replacement",
]
