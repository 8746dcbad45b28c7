"""Runs a function on fake tensors, and makes an FX node of each op.

It takes a fraction of make_fx's time, which counts when there are hundreds of rules.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from graphopt._errors import UnsupportedError
from graphopt._fx.fakes import device_of, static_tensor
from graphopt._fx.memory import is_op, owner_of, reads_only_shape

aten = torch.ops.aten
# Takes a target, its arguments and keywords, and its value. A SymInt may be among the arguments.
Add = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Node]
_results: dict[object, Any] = {}
_MOST_RESULTS = 4096
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def as_full(constant: torch.Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of aten.full for a real tensor that a function makes or holds."""
    if constant.numel() != 1 or isinstance(constant, FakeTensor):
        raise UnsupportedError("it uses a tensor of several elements that is not an argument")
    with torch.utils._python_dispatch._disable_current_modes():
        number = constant.item()
    return (list(constant.shape), number), {"dtype": constant.dtype, "device": constant.device}


@functools.cache
def _gives_a_new_tensor(op: Any) -> bool:
    if not is_op(op) or op.namespace not in ("aten", "prims") or "unsafe_view" in op.name():
        return False
    return not any(param.alias_info for param in op._schema.arguments)


def fake_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A fake mode's own cache takes several times as long to find what an op gives."""
    first = args[0] if args else None
    if not (_gives_a_new_tensor(op) and isinstance(first, FakeTensor)) or first.fake_mode.shape_env:
        return op(*args, **kwargs)

    def shown(x: Any) -> Any:
        return (x.dtype, x.shape, x.stride(), device_of(x)) if isinstance(x, torch.Tensor) else x

    key = op, torch.get_default_dtype(), repr(map_aggregate((args, kwargs), shown))
    if known := _results.get(key):
        return static_tensor(first.fake_mode, *known)
    value = op(*args, **kwargs)
    if (
        isinstance(value, FakeTensor)
        and value.layout == torch.strided
        and not value.storage_offset()
    ):
        if len(_results) == _MOST_RESULTS:
            _results.clear()
        _results[key] = shown(value)
    return value


def _is_factory(node: Node) -> bool:
    tensors = [n for n in node.all_input_nodes if not isinstance(n.meta["val"], torch.SymInt)]
    return is_op(node.target) and (reads_only_shape(node.target) or not tensors)


class Tracer(TorchDispatchMode):
    """It goes inside a fake mode. `decomposed` has the ops that `decompositions` took apart."""

    supports_higher_order_operators = True

    def __init__(self, add: Add, decompositions: Mapping[Any, Any]) -> None:
        super().__init__()
        self.decomposed: set[Any] = set()
        self._add, self._decompositions = add, decompositions
        # By id. Each holds its tensor, so that no id is used twice.
        self._nodes: dict[int, tuple[Node, torch.Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def bind(self, node: Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node, value
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, torch.Tensor | list | tuple):
                    self.bind(self._add(operator.getitem, (node, index), {}, item), item)

    def node_of(self, arg: Any) -> Any:
        """Any other argument than a tensor is left as it is."""
        if not isinstance(arg, torch.Tensor):
            return arg
        if id(arg) not in self._nodes:
            self._nodes[id(arg)] = self._full(arg), arg
        return self._nodes[id(arg)][0]

    def _full(self, constant: torch.Tensor) -> Node:
        args, kwargs = as_full(constant)
        return self._add(aten.full.default, args, kwargs, aten.full.default(*args, **kwargs))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return device_of(args[0])
        if op is aten._local_scalar_dense.default:
            raise UnsupportedError("it makes a Python number of a tensor")
        if op is aten.lift_fresh.default:
            node = self._full(args[0])
            self.bind(node, node.meta["val"])
            return node.meta["val"]
        if op is aten.detach.default and _is_factory(owner_of(node := self.node_of(args[0]))):
            # PyTorch detaches what a factory gives, if anyone else holds that.
            self.bind(node, value := op(*args))
            return value
        if (result := self._decompose(op, args, kwargs)) is not NotImplemented:
            return result
        value = fake_call(op, args, kwargs)
        if isinstance(value, torch.Tensor | list | tuple | None):
            given = map_aggregate((args, kwargs), self.node_of)
            self.bind(self._add(op, given[0], dict(given[1]), value), value)
        return value

    def _decompose(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = NotImplemented
        if (
            op in self._decompositions
            and op is not aten.detach.default
            and not op._schema.is_mutable
        ):
            with self:
                result = self._decompositions[op](*args, **kwargs)
        if result is not NotImplemented:
            self.decomposed.add(op)
        elif is_op(op) and op.has_kernel_for_dispatch_key(_COMPOSITE) and "sym_" not in op.name():
            with self:
                result = op.decompose(*args, **kwargs)
        return result
