"""Which library an array belongs to, and on which device it is."""

import sys
from typing import Any

from graphopt._errors import InvalidError

Sizes = tuple[int, ...]


def place_of(array: Any) -> str | None:
    """A torch tensor's device, "numpy" for an array, and None for anything else."""
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return "cpu" if array.is_cpu else str(array.device)
    numpy: Any = sys.modules.get("numpy")
    return "numpy" if numpy and isinstance(array, numpy.ndarray | numpy.generic) else None


def check_place(name: str, array: Any, expected: str | None = None) -> str:
    """Gives the place of the input of this name."""
    place = place_of(array)
    if place is None:
        raise TypeError(
            f"input '{name}': expected a torch tensor or a NumPy array, "
            f"found {type(array).__name__}"
        )
    if expected not in (None, place):
        raise InvalidError(f"input '{name}' is in {place}, but others are in {expected}")
    return place
