"""Notices when PyTorch writes a weight after graphopt has read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Borrowed:
    """Torch tensors by their names in the module, and the versions of those that were read."""

    tensors: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(weights: Mapping[str, Any]) -> "Borrowed":
        # A tensor from inference mode counts no writes.
        tensors = {name: weight for name, weight in weights.items() if not weight.is_inference()}
        copied = {
            name: tensor._version
            for name, tensor in tensors.items()
            if not (tensor.is_cpu and tensor.is_contiguous())
        }
        return Borrowed(tensors, copied)

    def read(self) -> "Borrowed":
        """With all of them read now, if not before."""
        now = {name: tensor._version for name, tensor in self.tensors.items()}
        return Borrowed(self.tensors, {**now, **self.versions})

    def changed(self) -> list[str]:
        return [name for name, read in self.versions.items() if self.tensors[name]._version != read]

    def without(self, names: list[str]) -> "Borrowed":
        kept = {name: version for name, version in self.versions.items() if name not in names}
        return Borrowed({name: self.tensors[name] for name in kept}, kept)
