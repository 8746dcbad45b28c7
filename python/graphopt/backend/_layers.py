"""The linear layers of one captured graph, from choosing them to finding them in each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from graphopt._optimize import fp8_options

from . import _coverage, _fp8
from ._choices import choice_of, guard_choice
from ._coverage import Fate
from ._options import Options
from ._surroundings import picks_later
from ._training import DelayedLink
from ._weights import (
    compiled_model,
    describe_arguments,
    held_weights,
    layer_name,
    weight_of,
    weights_of,
)


class Layers:
    """Make it while Dynamo compiles."""

    def __init__(self, captured: GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._options = options
        model = compiled_model()
        self._in_model = model is not None
        weights = {} if model is None else weights_of(model)
        if self._in_model:
            options.layers.check(weights)
            options.layers.apply(weights)
        described = describe_arguments(captured, weights)
        self._held = tuple(held_weights(captured).values())
        self._arguments = [argument for argument, _ in described]
        self._choices = [
            choice_of(weight, options.layers.choice(argument.names))
            for argument, weight in described
        ]
        call = _coverage.current_call(options)
        call.account_for({}, options)
        call.autocast |= _coverage.autocast_devices()
        dtypes = {p.tensor.dtype for places in weights.values() for p in places if p.may_be_linear}
        devices = {x.device.type for x in examples if isinstance(x, torch.Tensor)}
        self._is_16_bit = bool(dtypes & {torch.bfloat16, torch.float16} or devices & call.autocast)
        self._picks_later = picks_later()
        self.conversion = _fp8.Conversion()
        self.link: DelayedLink | None = None

    def convert(self, module: GraphModule, hinted: bool) -> None:
        options = fp8_options(self._options.fp8)
        host = _fp8.Host(self._choices, hinted, self._is_16_bit, self._picks_later)
        self.conversion = _fp8.convert(module.graph, self._arguments, options, host)
        if self._options.delayed and self.conversion.casts:
            self.link = DelayedLink(self.conversion, self._options.delayed)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Only here, outside AOTAutograd, are the weights the very objects that the model holds."""
        options, link = self._options, self.link
        anchors, fates = {}, {}
        for index, reason in self.conversion.reasons.items():
            argument, choice = self._arguments[index], self._choices[index]
            anchors[index] = argument.anchor
            fates[index] = Fate(layer_name(argument.names[0]), "" if choice.objection else reason)
            if argument.source is not None:
                guard_choice(argument, choice, options.layers, self._in_model)
        others = {i: Fate("", reason, False) for i, reason in self.conversion.other_uses.items()}

        def run(*args: Any) -> Any:
            given = (*args, *self._held)
            weights = {i: anchor or weight_of(given[i]) for i, anchor in anchors.items()}
            call = _coverage.current_call(options)
            call.ran_graph = True
            if call.is_watched or any(map(call.is_new, weights.values())):
                call.account_for({weight_of(given[i]): fate for i, fate in others.items()}, options)
                call.account_for({weight: fates[i] for i, weight in weights.items()}, options)
            if link is None:
                return compiled(*args)
            with link.calling(weights):
                return compiled(*args)

        return run
