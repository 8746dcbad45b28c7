"""The layers that the user wants in FP8."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.guards import install_guard

from graphopt import InvalidError, _core

from ._weights import (
    Argument,
    Place,
    Weight,
    compiled_model,
    layer_name,
    set_chosen,
    weight_of,
    weights_of,
)


class Choice(NamedTuple):
    objection: str = ""  # why it is left out
    named: bool = False


def _matches(glob: str, names: Sequence[str]) -> bool:
    spellings = [spelling for name in names for spelling in (name, layer_name(name))]
    return glob in spellings or any(fnmatchcase(spelling, glob) for spelling in spellings)


def globs(given: object, option: str) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    if not isinstance(given, list | tuple) or not all(isinstance(glob, str) for glob in given):
        raise InvalidError(f"expected a list of strings for the option '{option}', found {given!r}")
    return tuple(given)


class Filter(NamedTuple):
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def choice(self, names: Sequence[str]) -> Choice:
        for glob in self.skip:
            if _matches(glob, names):
                return Choice(f"it matches '{glob}', which is to be skipped")
        chosen_by = [glob for glob in self.only if _matches(glob, names)]
        if self.only and not chosen_by:
            return Choice("it is not among the chosen layers")
        return Choice("", any(map(_core.spells_a_layer, chosen_by)))

    def check(self, weights: Mapping[Weight, Sequence[Place]]) -> None:
        known = [p.name for places in weights.values() for p in places if p.tensor.dim() > 1]
        for glob in (*self.only, *self.skip):
            if not _matches(glob, known):
                listed = ", ".join(map(layer_name, known)) or "none"
                raise InvalidError(
                    f"no layer matches '{glob}'; the module has {listed}. For names in a model "
                    "that is compiled block by block, call graphopt.backend.choose_fp8_layers"
                )

    def apply(self, weights: Mapping[Weight, Sequence[Place]]) -> None:
        for weight, places in weights.items():
            weight.choices[self] = self.choice([place.name for place in places])
            weight.name = places[0].name


def _takes(function: Callable[[nn.Module, str], bool], place: Place) -> bool:
    name = place.name.rpartition(".")[0]
    try:
        return function(place.module, name)
    except AttributeError:
        if isinstance(place.module, nn.Linear):
            raise
    # torchao's filters expect an nn.Linear, so they get one with a weight of this shape.
    rows, columns = place.tensor.shape[-2:]
    return function(nn.Linear(columns, rows, device="meta", dtype=place.tensor.dtype), name)


def choose_fp8_layers(
    model: nn.Module,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
    *,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> None:
    """Chooses the layers to convert by their names in `model`, however its parts are compiled.

    The function gets each module that holds a matrix, and its name. A later call replaces this one.
    """
    layers = Filter(globs(only, "only"), globs(skip, "skip"))
    weights = weights_of(model)
    layers.check(weights)
    choices = {}
    for weight, places in weights.items():
        choices[weight] = layers.choice([place.name for place in places])
        asked = [place for place in places if place.may_be_linear]
        if module_filter_fn and not all(_takes(module_filter_fn, place) for place in asked):
            choices[weight] = Choice("the filter function leaves it out")
    for weight, choice in choices.items():
        set_chosen(weight, weights[weight], (choice.objection, choice.named))


def choice_of(weight: Weight, own: Choice) -> Choice:
    """Joins what a compile's own options say with what was said of the whole model."""
    whole = Choice(*weight.chosen or ())
    return Choice(own.objection or whole.objection, own.named or whole.named)


def guard_choice(argument: Argument, choice: Choice, layers: Filter, in_model: bool) -> None:
    """Keeps Dynamo from reusing this graph for a layer that is chosen otherwise."""
    by_path = layers.choice(argument.names)

    def holds(tensor: object) -> bool:
        if not isinstance(tensor, torch.Tensor):
            return False
        weight = weight_of(tensor)
        if in_model and layers not in weight.choices:
            if (model := compiled_model()) is not None:
                layers.apply(weights_of(model))
            weight.choices.setdefault(layers, by_path)
        other = choice_of(weight, weight.choices[layers] if in_model else by_path)
        return bool(other.objection) == bool(choice.objection) and other.named == choice.named

    def fp8_filter(builder: Any, guard: Any) -> None:
        verb = "skip" if choice.objection else "take"
        text = f"graphopt's FP8 filters {verb} {argument.source.name}"
        builder.get_guard_manager(guard).add_lambda_guard(holds, [text], None)

    install_guard(argument.source.make_guard(fp8_filter))
