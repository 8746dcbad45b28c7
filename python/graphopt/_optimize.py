"""Rewriting a graph."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from graphopt import _core
from graphopt._errors import InvalidError
from graphopt._graph import Graph, checked
from graphopt._registry import FilePath, registry, with_replacements
from graphopt._reports import Explanation, Fp8Product, Report, Site


class Options(TypedDict, total=False):
    """The keywords of `optimize` and `explain`. Each is the command's flag of that name."""

    rules: FilePath | Sequence[FilePath]
    numerics: Literal["exact", "rounding", "lossy"]
    only: str | Sequence[str]
    disable: str | Sequence[str]
    max_rewrites: int | None
    freeze: bool
    fp8: Literal["delayed", "current", "tensorwise", "rowwise", "mxfp8", "blockwise"] | None
    fp8_format: Literal["auto", "e4m3", "hybrid"]
    fp8_only: str | Sequence[str]
    fp8_skip: str | Sequence[str]
    fp8_gradient: str | Sequence[str]
    fp8_keep_weight_gradients: bool
    fp8_margin: int
    fp8_history: int
    fp8_amax: Literal["max", "most_recent"]
    fp8_mx_rounding: Literal["rceil", "floor"]
    fp8_store_weights: bool


_LISTS = {"rules", "only", "disable", "fp8_only", "fp8_skip", "fp8_gradient"}
_RECIPE_OF = {
    "fp8_margin": "delayed",
    "fp8_history": "delayed",
    "fp8_amax": "delayed",
    "fp8_mx_rounding": "mxfp8",
}


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {}
    for name, value in options.items():
        if name not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"there is no option '{name}'; the options are {known}")
        if value is not None:
            single = name in _LISTS and isinstance(value, str | os.PathLike)
            given[name] = [value] if single else value
    return given


def _assign(options: object, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        try:
            setattr(options, name, value)
        except TypeError:
            raise TypeError(f"{name} cannot be {value!r}") from None


def fp8_options(given: Mapping[str, Any]) -> _core.Fp8Options:
    options = _core.Fp8Options()
    _assign(options, {**given, "fp8": "current"} if given.get("fp8") == "tensorwise" else given)
    # An option of another recipe must not pass for one that had an effect.
    for name in given:
        if "fp8" not in given:
            raise InvalidError(f"{name} needs fp8")
        if name in _RECIPE_OF and given["fp8"] != _RECIPE_OF[name]:
            raise InvalidError(f"{name} is only for fp8='{_RECIPE_OF[name]}'")
    return options


def settings_under(recipe: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """With that recipe, and without the options that are only for another."""
    kept = {name: value for name, value in given.items() if _RECIPE_OF.get(name, recipe) == recipe}
    return {**kept, "fp8": recipe}


class _Work:
    """The options in the extension's terms, and the graph as the rules are to find it."""

    def __init__(self, graph: Graph, options: Options, replacements: bool = True) -> None:
        given = _given(options)
        self.rules = registry(given.pop("rules", ()))
        if replacements:
            self.rules = with_replacements(self.rules)
        store_weights = given.pop("fp8_store_weights", False)
        if store_weights:
            given["freeze"] = True
        self.options = _core.OptimizeOptions()
        _assign(self.options, {k: v for k, v in given.items() if not k.startswith("fp8")})
        fp8 = fp8_options({k: v for k, v in given.items() if k.startswith("fp8")})
        if given.get("max_rewrites", 0) < 0:
            raise InvalidError(f"max_rewrites must be 0 or more, found {given['max_rewrites']}")

        self.graph = checked(graph)._core
        self.converted: list[Fp8Product] = []
        self.skipped: list[Fp8Product] = []
        self.weights_stored = 0
        if "fp8" in given:
            self.graph, converted, skipped = _core.convert_to_fp8(self.graph, fp8)
            self.converted = [Fp8Product(*product) for product in converted]
            self.skipped = [Fp8Product(*product) for product in skipped]
        if store_weights:
            self.graph, self.weights_stored = self.rules.store_fp8_weights(self.graph)


def optimize(graph: Graph, **options: Unpack[Options]) -> Graph:
    """A rewritten copy of the graph, which shares its weights. Its `report` says what was done."""
    return _optimized(graph, _Work(graph, options))


def optimize_by_engine(graph: Graph, **options: Unpack[Options]) -> Graph:
    """The same without the rules of register_replacement, which have seen the FX graph."""
    return _optimized(graph, _Work(graph, options, replacements=False))


def _optimized(graph: Graph, work: _Work) -> Graph:
    core, rules, ops, refused = work.rules.optimize(work.graph, work.options)
    report = Report(
        nodes_before=work.graph.num_nodes(),
        nodes_after=core.num_nodes(),
        rules=rules,
        ops=ops,
        refused=refused,
        fp8_converted=work.converted,
        fp8_skipped=work.skipped,
        fp8_weights_stored=work.weights_stored,
    )
    computed = "fold.constants" in rules or work.weights_stored > 0
    core, borrowed = graph._borrowed.read().settle(core, computed)
    return Graph(core, work.rules, report, borrowed, graph._program)


def explain(graph: Graph, rule: str, **options: Unpack[Options]) -> Explanation:
    """Where `optimize` would apply one rule, and where it nearly would."""
    work = _Work(graph, options)
    disabled, fired, misses = work.rules.explain(work.graph, rule, work.options)
    return Explanation(disabled, [Site(*site) for site in fired], [Site(*site) for site in misses])
