"""Names the linear layers that a model's first call left out of FP8, unless the user had."""

import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from graphopt import Fp8Product, UnsupportedError

from ._choices import choice_of
from ._options import Options
from ._reports import GraphReport, publish, warn_once
from ._weights import Weight, compiled_model, frames, layer_name, weights_of

_NOT_CAPTURED = (
    "it was in no graph, so it ran in eager PyTorch or not at all (with a library's gradient "
    "checkpointing, compile each block)"
)
# A layer's name, and why it is not in FP8, if it is not and the user did not ask for that.
Fates = Mapping[Weight, tuple[str, str]]

_thread = threading.local()
# By model: whether gradients were on, for each kind of call that has been watched.
_watched = WeakIdKeyDictionary()


def account_for(fates: Fates, options: Options) -> None:
    """Call it when a graph is compiled, and when one runs with weights that are new to it."""
    training = torch.is_grad_enabled()
    for weight in fates:
        weight.accounted.add(training)
    model = compiled_model()
    is_new = model is not None and training not in _watched.setdefault(model, set())
    if model is not None:
        _watched[model].add(training)
    if not is_watching():
        # Dynamo calls these when the compiled call ends. It offers no hook that costs less.
        calls = [frame for frame in frames() if frame.f_code.co_name == "compile_wrapper"]
        if not calls:
            return
        _thread.fates = {}
        end = functools.partial(_end, model if is_new else None, options, sys.exception())
        calls[-1].f_locals["cleanups"].append(end)
    for weight, fate in fates.items():
        if fate[1] or weight not in _thread.fates:
            _thread.fates[weight] = fate


def is_watching() -> bool:
    return hasattr(_thread, "fates")


def _forget(model: nn.Module | None, fates: Fates) -> None:
    """The next call is watched again."""
    if model is not None:
        del _watched[model]
    for weight in fates:
        weight.accounted.clear()


def _end(model: nn.Module | None, options: Options, handled: BaseException | None) -> None:
    fates = vars(_thread).pop("fates")
    if sys.exception() is not handled:
        _forget(model, fates)
        return
    missing = []
    for weight, places in weights_of(model).items() if model is not None else ():
        names = [place.name for place in places]
        linear = [p for p in places if p.may_be_linear and p.name.endswith("weight")]
        if weight in fates:
            fates[weight] = layer_name((linear or places)[0].name), fates[weight][1]
        elif linear and not choice_of(weight, options.layers.choice(names)).objection:
            fates[weight] = layer_name(linear[0].name), _NOT_CAPTURED
            missing.append(Fp8Product("", "", fates[weight][0], "", "", "", False, _NOT_CAPTURED))
    if missing:
        report = GraphReport("other layers", "eager", 0, 0, (), {}, (), tuple(missing), ())
        publish(report, warn=False)
    left_out = defaultdict(list)
    for name, reason in fates.values():
        if reason:
            left_out[reason].append(name)
    lines = [f"{', '.join(names)}: {reason}" for reason, names in left_out.items()]
    text = "\n  ".join(["these layers are not in FP8; fp8_skip accepts that:", *lines])
    if lines and options.fp8_strict:
        _forget(model, fates)
        raise UnsupportedError(text)
    if lines:
        warn_once(text)
