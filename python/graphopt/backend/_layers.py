"""The linear layers of one captured graph, from choosing them to finding them in each call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from graphopt._optimize import fp8_options

from . import _coverage, _fp8
from ._choices import choice_of, guard_choice
from ._coverage import Fate
from ._options import Options
from ._surroundings import picks_later
from ._training import DelayedLink
from ._weights import (
    Weight,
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
        self.arguments = [argument for argument, _ in described]
        self._choices = [
            choice_of(weight, options.layers.choice(argument.names))
            for argument, weight in described
        ]
        autocast = _coverage.autocast_devices()
        if options.fp8:
            call = _coverage.current_call(options)
            call.account_for({}, options)
            autocast = call.autocast = call.autocast | autocast
        dtypes = {p.tensor.dtype for places in weights.values() for p in places if p.may_be_linear}
        devices = {x.device.type for x in examples if isinstance(x, torch.Tensor)}
        self._is_16_bit = bool(dtypes & {torch.bfloat16, torch.float16} or devices & autocast)
        self._picks_later = picks_later()
        self.conversion = _fp8.Conversion()
        self.link: DelayedLink | None = None

    def host(self, hinted: bool) -> _fp8.Host:
        return _fp8.Host(self._choices, hinted, self._is_16_bit, self._picks_later)

    def record(self, graph: Graph) -> _fp8.Recorded:
        return _fp8.record(graph, self.arguments, self.host(True))

    def weights_in(self, args: Sequence[Any], indices: Iterable[int]) -> dict[int, Weight]:
        """Call it while the model runs."""
        given = (*args, *self._held)
        return {i: self.arguments[i].anchor or weight_of(given[i]) for i in indices}

    def _check_travelling(self, weights: Mapping[int, Weight]) -> None:
        """What FSDP gathers in FP8 is right only for a cast by the same recipe."""
        recipe = self._options.fp8["fp8"].replace("tensorwise", "current")
        for index, weight in weights.items():
            if weight.travels and (
                index in self.conversion.read_otherwise or weight.travels != recipe
            ):
                reason = (
                    self.conversion.reasons.get(index) or "the graph reads it in another way too"
                )
                name = layer_name(weight.name or self.arguments[index].names[0])
                raise _coverage.cannot_travel(name, reason)

    def convert(self, module: GraphModule, hinted: bool) -> None:
        options = fp8_options(self._options.fp8)
        self.conversion = _fp8.convert(module.graph, self.arguments, options, self.host(hinted))
        if self._options.delayed and self.conversion.casts:
            self.link = DelayedLink(self.conversion, self._options.delayed)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Only here, outside AOTAutograd, are the weights the very objects that the model holds."""
        options, link = self._options, self.link
        fates = {index: Fate("", "", is_settled=False) for index in self.conversion.idle}
        for index, reason in self.conversion.reasons.items():
            argument, choice = self.arguments[index], self._choices[index]
            fates[index] = Fate(layer_name(argument.names[0]), "" if choice.objection else reason)
            if argument.source is not None:
                guard_choice(argument, choice, options.layers, self._in_model)
        others = {i: Fate("", reason, False) for i, reason in self.conversion.other_uses.items()}

        is_checked = False

        def run(*args: Any) -> Any:
            nonlocal is_checked
            weights = self.weights_in(args, fates)
            call = _coverage.current_call(options)
            call.ran_graph = True
            is_new = call.is_watched or any(map(call.is_new, weights.values()))
            if is_new or not is_checked:
                self._check_travelling(weights | self.weights_in(args, others))
                is_checked = True
            if is_new:
                call.account_for(
                    {w: others[i] for i, w in self.weights_in(args, others).items()}, options
                )
                call.account_for({weight: fates[i] for i, weight in weights.items()}, options)
            if link is None:
                return compiled(*args)
            with link.calling(weights):
                return compiled(*args)

        return run
