"""Names the linear layers that a compiled call left out of FP8, unless the user had."""

import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo import config, eval_frame
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch.utils.weak import WeakIdKeyDictionary

from graphopt import Fp8Product, UnsupportedError

from ._choices import choice_of
from ._options import Options, given_to, read_options
from ._reports import GraphReport, publish, warn_once
from ._weights import Weight, compile_wrapper, compiled_model, layer_name, weights_of

_NOT_CAPTURED = (
    "it was in no graph, so it ran in eager PyTorch or not at all (TORCH_LOGS=graph_breaks,"
    "recompiles says why; after a break in a loop over blocks, compile each block)"
)


class Fate(NamedTuple):
    """Of a weight in a graph."""

    name: str
    reason: str  # why it is not in FP8, if it is not and the user did not ask for that
    # If not, the weight may be no linear layer's, and its fate in another graph counts for more.
    is_multiplied: bool = True
    # If not, its batch was empty, and a later call tells its fate.
    is_settled: bool = True


class Region:
    """What one torch.compile has made. Dynamo calls it for a context around each call of that."""

    def __init__(self, read: Callable[[], Options]) -> None:
        self.read = read
        # For each kind of call that has been checked: whether it had gradients, and ran a graph.
        self.checked: set[tuple[bool, bool]] = set()
        _regions.add(self)

    def __call__(self) -> "Call":
        return Call(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self.read,)


_regions = weakref.WeakSet[Region]()
_by_model = WeakIdKeyDictionary()
_thread = threading.local()


class Call:
    """Of compiled calls within each other, only the outermost counts."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._training = torch.is_grad_enabled()
        self._handled = sys.exception()
        self._fates: dict[Weight, Fate] = {}
        self._options: Options | None = None
        self._limit: int | None = None
        # The devices for which autocast is known to have been on.
        self.autocast = autocast_devices()
        self.ran_graph = False
        self.is_watched = (self._training, True) not in region.checked

    def __enter__(self) -> None:
        if hasattr(_thread, "call"):
            return
        _thread.call = self
        # Dynamo counts recompilations by code, which blocks share, and then runs them in eager.
        # Each of them gets the allowance that it would have alone.
        if len(_regions) > 1 and not config.fail_on_recompile_limit_hit:
            self._limit = config.recompile_limit
            most = max(config.accumulated_recompile_limit, self._limit)
            config.recompile_limit = min(self._limit * len(_regions), most)

    def __exit__(self, *_: object) -> None:
        if _thread.call is not self:
            return
        del _thread.call
        if self._limit is not None:
            config.recompile_limit = self._limit
        kind = self._training, self.ran_graph
        is_new = kind not in self._region.checked
        if not (is_new or self._fates) or sys.exception() is not self._handled:
            return
        if self.ran_graph or eval_frame._stance.stance == "default":
            self._check(is_new)
            self._region.checked.add(kind)
            for weight, fate in self._fates.items():
                if fate.is_settled:
                    weight.accounted.add(self._training)

    def is_new(self, weight: Weight) -> bool:
        return self._training not in weight.accounted

    def account_for(self, fates: Mapping[Weight, Fate], options: Options) -> None:
        self.is_watched, self._options = True, self._options or options
        for weight, fate in fates.items():
            both = self._fates.get(weight, fate), fate
            self._fates[weight] = max(
                both, key=lambda one: (one.is_multiplied, one.is_settled, bool(one.reason))
            )

    def _check(self, whole_model: bool) -> None:
        options, model = self._options or self._region.read(), compiled_model()
        fates = {weight: fate for weight, fate in self._fates.items() if fate.is_multiplied}
        if model is not None:
            fates |= self._in_model(model, options, whole_model)
        left_out = defaultdict(list)
        for weight, (name, reason, *_) in fates.items():
            if reason and weight.travels:
                raise cannot_travel(name, reason)
            if reason:
                left_out[reason].append(name)
        lines = [f"{', '.join(names)}: {reason}" for reason, names in left_out.items()]
        if lines:
            text = "\n  ".join(["these layers are not in FP8; fp8_skip accepts that:", *lines])
        elif model is None and not self.ran_graph:
            text = "a compiled function ran no graph, so nothing of it is in FP8"
        else:
            return
        if options.fp8_strict:
            raise UnsupportedError(text)
        warn_once(text)

    def _in_model(self, model: nn.Module, options: Options, whole: bool) -> dict[Weight, Fate]:
        """Under the model's own names, and with the layers that no product was found for."""
        fates, missing = {}, []
        for weight, places in weights_of(model).items():
            linear = [p for p in places if p.may_be_linear and p.name.endswith("weight")]
            name, fate = layer_name((linear or places)[0].name), self._fates.get(weight)
            if fate and fate.is_multiplied:
                fates[weight] = Fate(name, fate.reason)
                continue
            is_layer = linear or (fate is None and any(p.may_be_experts for p in places))
            own = options.layers.choice([place.name for place in places])
            if whole and is_layer and not choice_of(weight, own).objection:
                fates[weight] = Fate(name, fate.reason if fate else _NOT_CAPTURED)
                missing.append(Fp8Product("", "", name, "", "", "", False, fates[weight].reason))
        if missing:
            report = GraphReport("other layers", "eager", 0, 0, (), {}, (), tuple(missing), ())
            publish(report, warn=False)
        return fates


def cannot_travel(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"FSDP gathers {name} in FP8, but {reason}; leave it out with fp8_skip or "
        "choose_fp8_layers, before gather_in_fp8"
    )


def autocast_devices() -> set[str]:
    return {device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}


def current_call(options: Options) -> Call:
    if call := getattr(_thread, "call", None):
        return call
    # A back end of the user's has called ours, so the call is joined only now.
    model = compiled_model()
    region = _by_model.get(model) if model is not None else None
    call = Call(region := region or Region(lambda: options))
    if model is not None:
        _by_model[model] = region
    if wrapper := compile_wrapper():
        call.__enter__()
        wrapper["cleanups"].append(call.__exit__)
    return call


def _context_of(backend: WrapBackendDebug) -> Region:
    given = given_to(backend)
    if not isinstance(given, Mapping) or not given.get("fp8"):
        raise AttributeError("backend_ctx_ctor")
    return Region(functools.partial(read_options, given, None))


# Dynamo takes a back end's context from this attribute, which torch.compile does not pass on.
# Nothing else tells of a call in which no graph is captured. Other back ends see no change.
_context: Any = functools.cached_property(_context_of)
_context.__set_name__(WrapBackendDebug, "backend_ctx_ctor")
WrapBackendDebug.backend_ctx_ctor = _context
