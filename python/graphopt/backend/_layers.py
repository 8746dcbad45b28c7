"""The linear layers of one captured graph, from choosing them to finding them in each call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from graphopt._optimize import fp8_options

from . import _coverage, _fp8
from ._choices import choice_of, guard_choice
from ._options import Options
from ._training import DelayedLink
from ._weights import compiled_model, describe_arguments, layer_name, weight_of, weights_of


class Layers:
    """Make it while Dynamo compiles."""

    def __init__(self, captured: GraphModule, options: Options) -> None:
        self._options = options
        model = compiled_model()
        self._in_model = model is not None
        weights = {} if model is None else weights_of(model)
        if self._in_model:
            options.layers.check(weights)
            options.layers.apply(weights)
        described = describe_arguments(captured, weights)
        self._arguments = [argument for argument, _ in described]
        self._choices = [
            choice_of(weight, options.layers.choice(argument.names))
            for argument, weight in described
        ]
        self.conversion = _fp8.Conversion()
        self.link: DelayedLink | None = None

    def convert(self, module: GraphModule, hinted: bool) -> None:
        options = fp8_options(self._options.fp8)
        self.conversion = _fp8.convert(
            module.graph, self._arguments, options, self._choices, hinted
        )
        if self._options.delayed and self.conversion.casts:
            self.link = DelayedLink(self.conversion, self._options.delayed)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Only here, outside AOTAutograd, are the weights the very objects that the model holds."""
        options, link = self._options, self.link
        anchors, fates = {}, {}
        for index, reason in self.conversion.reasons.items():
            argument, choice = self._arguments[index], self._choices[index]
            anchors[index] = argument.anchor
            fates[index] = layer_name(argument.names[0]), "" if choice.objection else reason
            if argument.anchor is None:
                guard_choice(argument, choice, options.layers, self._in_model)
        _coverage.account_for({}, options)

        def run(*args: Any) -> Any:
            weights = {i: anchor or weight_of(args[i]) for i, anchor in anchors.items()}
            training = torch.is_grad_enabled()
            if _coverage.is_watching() or any(
                training not in w.accounted for w in weights.values()
            ):
                _coverage.account_for({w: fates[i] for i, w in weights.items()}, options)
            if link is None:
                return compiled(*args)
            with link.calling(weights):
                return compiled(*args)

        return run if anchors else compiled
