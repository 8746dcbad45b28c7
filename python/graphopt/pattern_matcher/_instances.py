"""The types and the values on which a rule is checked."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphopt._fx.fakes import row_major
from graphopt.pattern_matcher._rule import Leaves
from graphopt.pattern_matcher._tracing import TensorType

_FLOATS = ("float32", "bfloat16", "float16", "float64")
_SIZES = (1, 2, 3, 7, 16, 33)
_RESIZINGS = 8
# Above this many elements, an example is only tried at smaller sizes.
_LARGEST = 1 << 22


def _each(leaves: Leaves, change: Any) -> Leaves:
    return tuple(
        dataclasses.replace(leaf, **change(leaf)) if isinstance(leaf, TensorType) else leaf
        for leaf in leaves
    )


def _pick(items: Any, generator: torch.Generator) -> Any:
    return items[int(torch.randint(len(items), (), generator=generator))]


def _other_types(example: Leaves, generator: torch.Generator) -> Iterator[Leaves]:
    tensors = [leaf for leaf in example if isinstance(leaf, TensorType)]
    sizes = sorted({size for tensor in tensors for size in tensor.shape} - {1})
    # Equal sizes stay equal. Each changes alone too, since the functions may name some.
    changes = [{size: new} for size in sizes for new in (1, size + 1, 2 * size)]
    changes += [{size: _pick(_SIZES, generator) for size in sizes} for _ in range(_RESIZINGS)]
    for new in changes:
        yield _each(
            example,
            lambda t, new=new: {"shape": tuple(new.get(n, n) for n in t.shape), "strides": None},
        )

    rank = max(len(tensor.shape) for tensor in tensors)
    for reshape in (lambda shape: (3, *shape)), (lambda shape: shape[1:]):
        yield _each(
            example,
            lambda t, f=reshape: (
                {"shape": f(t.shape), "strides": None} if len(t.shape) == rank else {}
            ),
        )

    own = next((tensor.dtype for tensor in tensors if tensor.dtype in _FLOATS), None)
    for dtype in _FLOATS:
        yield _each(example, lambda t, dtype=dtype: {"dtype": dtype} if t.dtype == own else {})

    for tensor in filter(lambda tensor: tensor.shape, tensors):
        column_major = row_major(tensor.shape[::-1])[::-1]
        padded = row_major((*tensor.shape[:-1], tensor.shape[-1] + 3))
        for strides in column_major, padded:
            yield _each(example, lambda t, of=tensor, s=strides: {"strides": s} if t is of else {})


def instances(
    example: Leaves, variables: Mapping[int, Any], generator: torch.Generator
) -> list[Leaves]:
    """The example, and then others that differ in sizes, rank, dtype, strides or one number."""
    found = [example, *_other_types(example, generator)]
    for position, number in variables.items():
        others = (
            ()
            if isinstance(number, str)
            else (number * 2, number * 100, number + 1, -number, number * 0)
        )
        found += [(*example[:position], other, *example[position + 1 :]) for other in others]

    def is_small(leaves: Leaves) -> bool:
        return all(math.prod(t.shape) <= _LARGEST for t in leaves if isinstance(t, TensorType))

    return list(filter(is_small, {repr(leaves): leaves for leaves in found}.values()))


def _values(type_: TensorType, magnitude: float, generator: torch.Generator) -> torch.Tensor:
    dtype, shape = getattr(torch, type_.dtype), type_.shape
    if dtype == torch.bool:
        return torch.randint(2, shape, generator=generator)
    if not dtype.is_floating_point:
        # The least are also valid as indices.
        info, most = torch.iinfo(dtype), 1 + int(min(magnitude, 99))
        extreme = math.isinf(magnitude)
        edges = torch.tensor([info.min, info.max, 0, 1] if extreme else [*range(most)], dtype=dtype)
        return edges[torch.randint(len(edges), shape, generator=generator)]
    normal = torch.randn(shape, generator=generator, dtype=torch.float64)
    if math.isfinite(magnitude):
        return normal * magnitude
    limits = torch.finfo(dtype)
    sizes = [0.0, 1.0, limits.tiny, limits.tiny * limits.eps, limits.max, math.inf, math.nan]
    edges = torch.tensor(sizes, dtype=torch.float64)
    return edges[torch.randint(len(edges), shape, generator=generator)].copysign(normal)


def draw(
    leaves: Leaves,
    magnitude: float,
    positive: bool,
    device: torch.device,
    generator: torch.Generator,
) -> list[Any]:
    """An infinite magnitude gives the extreme values of each dtype."""

    def tensor(type_: TensorType) -> torch.Tensor:
        values = _values(type_, magnitude, generator)
        strides = type_.strides or row_major(type_.shape)
        span = 1 + sum(size * stride for size, stride in zip(type_.shape, strides, strict=True))
        # What lies between the elements is not what they hold.
        memory = torch.full((span,), 7).to(device, getattr(torch, type_.dtype))
        view = memory.as_strided(type_.shape, strides)
        for dim in (dim for dim, stride in enumerate(strides) if stride == 0):
            view, values = view.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        view.copy_(values.abs() if positive and values.is_floating_point() else values)
        return memory.as_strided(type_.shape, strides)

    return [tensor(leaf) if isinstance(leaf, TensorType) else leaf for leaf in leaves]
