"""The audits of this process, and what they say. See docs/audit.md."""

import json
import os
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphopt import InvalidError, _core
from graphopt._optimize import fp8_options, settings_under
from graphopt._registry import registry

from ._options import Options
from ._weights import Place, Weight, layer_name, weights_of

_UNSEEN = (
    "it ran in no audited graph, or only in products that no recipe converts, such as a bmm of "
    "experts or one whose size depends on data"
)
_ROUNDED = (
    "FSDP has gathered weights in FP8, so the figures lack the error of rounding those; audit "
    "without gather_in_fp8"
)


class Audit:
    """`str()` gives its tables, `data` what the command's --json does, and `options` its advice."""

    def __init__(self, core: _core.Audit, given: Mapping[str, Any], title: str) -> None:
        advice = json.loads(core.json())["advice"]
        self.options: dict[str, Any] = settings_under(advice["recipe"], given)
        if skip := [*given.get("fp8_skip", ()), *advice["skip"]]:
            self.options["fp8_skip"] = skip
        core.options = f"options={self.options}"
        self.data: dict[str, Any] = json.loads(core.json())
        self._core, self._title = core, title

    def __str__(self) -> str:
        return self._core.text()

    def inaccurate(self, recipe: str) -> list[str]:
        """The layers whose error under that recipe is over the tolerance."""
        if recipe not in (known := self.data["recipes"]):
            raise InvalidError(f"expected a recipe of {', '.join(known)}, found {recipe!r}")
        tolerance = self.data["tolerance"]
        return [
            layer["name"]
            for layer in self.data["layers"]
            if any(p["recipes"][recipe].get("error", 0) > tolerance for p in layer["products"])
        ]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self._core.page(self._title), encoding="utf-8")


@dataclass(eq=False)
class Ledger:
    """Of the graphs that were compiled with the same FP8 options, for one device."""

    auditor: _core.Auditor
    given: Mapping[str, Any]
    # By instance, and by layer as its graph names it: the weight, and that one's own name.
    layers: dict[int, dict[str, tuple[Weight, str]]] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    # By Dynamo's number of a function, and by its weights. Recompiling changes neither.
    calls: Counter[tuple[int | None, frozenset[Weight]]] = field(default_factory=Counter)


lock = threading.RLock()
_ledgers: dict[str, Ledger] = {}  # the one that was last used is last


def ledger_for(options: Options, device: torch.device) -> Ledger:
    filters = {"fp8_only": [*options.layers.only], "fp8_skip": [*options.layers.skip]}
    given = {**options.audit, **{name: globs for name, globs in filters.items() if globs}}
    runs_on = options.device or device.type
    key = repr((given, runs_on))
    if (ledger := _ledgers.pop(key, None)) is None:
        tf32 = torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
        ledger = Ledger(_core.Auditor(registry(), fp8_options(options.audit), runs_on, tf32), given)
    _ledgers[key] = ledger
    return ledger


def _name_among(places: list[Place]) -> str:
    """A head that is tied to an embedding goes by its own name."""
    return layer_name(max(places, key=lambda place: place.may_be_linear).name)


def _names(ledger: Ledger, model: nn.Module | None) -> dict[int, dict[str, str]]:
    """Of the instances that are the model's, and of those that have no layer to tell by."""
    places = {} if model is None else weights_of(model)
    names = {}
    for instance, layers in ledger.layers.items():
        if model is None or not layers or any(weight in places for weight, _ in layers.values()):
            names[instance] = {
                layer: _name_among(places[weight]) if weight in places else own
                for layer, (weight, own) in layers.items()
            }
    return names


def _unseen(model: nn.Module, seen: set[Weight]) -> list[str]:
    def is_layer(place: Place) -> bool:
        return place.may_be_experts or (place.may_be_linear and place.name.endswith("weight"))

    others = (places for weight, places in weights_of(model).items() if weight not in seen)
    return [_name_among(places) for places in others if any(map(is_layer, places))]


def audit(
    model: nn.Module | None = None, *, tolerance: float = _core.usual_audit_tolerance
) -> Audit:
    """Of the calls since `clear_audit` that were compiled with the option `fp8_audit`.

    With a model, only its layers count, under its names, however its parts were compiled.
    """
    if not isinstance(model, nn.Module | None):
        raise InvalidError(f"expected a module or None, found {type(model).__name__}")
    if not isinstance(tolerance, int | float) or not 0 <= tolerance <= 1:
        raise InvalidError(f"expected a tolerance from 0 to 1, found {tolerance!r}")
    with lock:
        found = [(ledger, _names(ledger, model)) for ledger in _ledgers.values()]
        found = [(ledger, names) for ledger, names in found if names or ledger.notes]
        if not found:
            raise InvalidError(
                "nothing has been audited; compile with the option 'fp8_audit', and run a batch"
            )
        ledger, names = max(reversed(found), key=lambda one: any(one[1].values()))
        core = ledger.auditor.finish(names, tolerance)
        core.notes = [*core.notes, *sorted(ledger.notes)]
        seen = [weight for instance in names for weight, _ in ledger.layers[instance].values()]
    if any(weight.travels for weight in seen):
        core.notes = [*core.notes, _ROUNDED]
    if model is not None:
        core.left_out |= dict.fromkeys(_unseen(model, set(seen)), _UNSEEN)
    title = type(getattr(model, "_orig_mod", model)).__name__ if model is not None else "Audit"
    return Audit(core, ledger.given, title)


def clear_audit() -> None:
    with lock:
        _ledgers.clear()
