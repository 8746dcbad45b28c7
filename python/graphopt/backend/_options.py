"""The `options` of torch.compile."""

import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from torch import nn
from torch._inductor import config, list_mode_options

import graphopt
from graphopt import InvalidError
from graphopt._optimize import fp8_options, optimize_by_engine, settings_under

from ._choices import Choice, Filter, globs
from ._delayed import Recipe
from ._gathers import RULE
from ._user_rules import UserRules
from ._weights import Weight, compiled_call, weights_of

_REWRITING = ("rules", "numerics", "only", "disable")
# With the one recipe that each is for.
_FP8 = {
    "fp8_format": None,
    "fp8_only": None,
    "fp8_skip": None,
    "fp8_strict": None,
    "fp8_keep_weight_gradients": None,
    "fp8_margin": "delayed",
    "fp8_history": "delayed",
    "fp8_amax": "delayed",
    "fp8_reduce_amax": "delayed",
    "fp8_mx_rounding": "mxfp8",
}
_SWITCHES = ("fallback_random", "freeze", "cuda_graphs")
_NAMES = ("fp8", *_FP8, "fp8_audit", *_REWRITING, "device", *_SWITCHES)
_DEVICES = ("cpu", "cuda", "cuda-emu", "reference")
DEFAULT_HISTORY = 1024


@dataclass(frozen=True)
class Options:
    rules: UserRules
    fp8: Mapping[str, Any]  # for graphopt.optimize, and empty without a recipe
    audit: Mapping[str, Any]  # likewise, for an audit
    layers: Filter
    fp8_strict: bool
    delayed: Recipe | None
    moves_quantize: bool
    device: str | None
    fallback_random: bool
    freeze: bool
    cuda_graphs: bool


def _globs(given: Mapping[str, Any], name: str) -> tuple[str, ...]:
    return globs(given.get(name, ()), name)


def _amax_group(choice: object) -> Any:
    if isinstance(choice, bool):
        return dist.group.WORLD if choice and dist.is_available() else None
    if dist.is_available() and isinstance(choice, dist.ProcessGroup):
        return choice
    raise InvalidError(
        f"expected a bool or a ProcessGroup for the option 'fp8_reduce_amax', found {choice!r}"
    )


def _audit_settings(choice: object, fp8: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(choice, bool | str):
        raise InvalidError(
            f"expected a bool or a recipe for the option 'fp8_audit', found {choice!r}"
        )
    if choice is False:
        return {}
    settings = settings_under(fp8.get("fp8", "current") if choice is True else choice, fp8)
    fp8_options(settings)
    return settings


def _check_names(given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in _NAMES:
            near = difflib.get_close_matches(str(name), _NAMES, n=1)
            hint = f"did you mean '{near[0]}'?" if near else f"it has {', '.join(_NAMES)}"
            raise InvalidError(f"graphopt has no option '{name}'; {hint}")
        if name in _FP8 and (given.get("fp8") is None or _FP8[name] not in (None, given["fp8"])):
            recipe = f"'{_FP8[name]}'" if _FP8[name] else "a recipe"
            raise InvalidError(f"the option '{name}' needs 'fp8' to be {recipe}")


def given_to(compiler: Any) -> Mapping[str, Any] | None:
    """The options in one of torch.compile's wrappers of a back end, if that is ours."""
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    home = getattr(getattr(compiler, "compiler_fn", None), "__module__", None)
    return compiler.kwargs.get("options", {}) if home == f"{__package__}._compiler" else None


def read_options(given: Mapping[str, Any], mode: str | None) -> Options:
    modes = list_mode_options()
    if mode not in (None, *modes):
        raise InvalidError(f"expected a mode of {', '.join(modes)}, found {mode!r}")
    _check_names(given)
    if given.get("device") not in (None, *_DEVICES):
        raise InvalidError(f"expected a device of {', '.join(_DEVICES)}, found {given['device']!r}")
    for name in (*_SWITCHES, "fp8_strict", "fp8_keep_weight_gradients"):
        if not isinstance(given.get(name, False), bool):
            raise InvalidError(f"expected a bool for the option '{name}'")

    rewriting = {name: given[name] for name in _REWRITING if name in given}
    only, disable = _globs(given, "only"), _globs(given, "disable")
    # The rule engine takes a glob that matches none of its own rules for a mistake.
    topic = RULE.partition(".")[0] + "."
    ours = [
        glob for glob in (*only, *disable) if glob.startswith(topic) and fnmatchcase(RULE, glob)
    ]
    rewriting["only"] = [glob for glob in only if glob not in ours]
    rewriting["disable"] = [glob for glob in disable if glob not in ours]
    if only and not rewriting["only"]:
        rewriting["disable"] = ["*"]

    settings: tuple[str, ...] = (
        "fp8",
        "fp8_format",
        "fp8_margin",
        "fp8_history",
        "fp8_amax",
        "fp8_mx_rounding",
    )
    settings += ("fp8_keep_weight_gradients",)
    fp8 = {name: given[name] for name in settings if given.get(name) is not None}
    rules = UserRules(rewriting)
    # This checks the values, even if no graph turns out to need them.
    optimize_by_engine(graphopt.parse("graph(x: f32[]) { return x }"), **rules.for_plan, **fp8)
    delayed = None
    if fp8.get("fp8") == "delayed":
        delayed = Recipe(
            settings=tuple(fp8.items()),
            history=fp8.get("fp8_history", DEFAULT_HISTORY),
            hybrid=fp8.get("fp8_format") != "e4m3",
            group=_amax_group(given.get("fp8_reduce_amax", False)),
        )
    replays = modes[mode or "default"].get("triton.cudagraphs")
    return Options(
        rules=rules,
        fp8=fp8,
        audit=_audit_settings(given.get("fp8_audit", False), fp8),
        layers=Filter(_globs(given, "fp8_only"), _globs(given, "fp8_skip")),
        fp8_strict=given.get("fp8_strict", False),
        delayed=delayed,
        moves_quantize=(not only or any(fnmatchcase(RULE, glob) for glob in only))
        and not any(fnmatchcase(RULE, glob) for glob in disable),
        device=given.get("device"),
        fallback_random=given.get("fallback_random", False),
        freeze=given.get("freeze", config.freezing),
        # torch.compile takes a mode or options, and not both.
        cuda_graphs=given.get("cuda_graphs", bool(replays)),
    )


def options_by_weight(model: nn.Module) -> dict[Weight, tuple[Options, Choice]]:
    """For the weights in modules that we compile, with what the options say of each."""
    found = {}
    for module in model.modules():
        if (call := compiled_call(module)) is None:
            continue
        # torch.compile keeps its options only in the closure of its wrapper.
        given = given_to(inspect.getclosurevars(call).nonlocals.get("callback"))
        if given is not None:
            options = read_options(given, None)
            for weight, places in weights_of(module).items():
                found[weight] = options, options.layers.choice([place.name for place in places])
    return found
