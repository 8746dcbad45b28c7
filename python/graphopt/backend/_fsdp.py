"""Lets FSDP2 gather weights in FP8, by its fsdp_pre_all_gather and fsdp_post_all_gather.

Each rank casts its shard by the scale of the whole weight, and widens what it has gathered. A
graph's own cast then gives back the very bytes that travelled. So the parameters stay plain
tensors, sharded or not, and the graphs are those of gathering in bf16.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import graphopt
from graphopt import InvalidError

from ._choices import choice_of
from ._options import options_by_weight
from ._weights import layer_name, weights_of

_FP8 = torch.float8_e4m3fn
_LIMIT = torch.finfo(_FP8).max
_LEAST_AMAX = 1e-12
_EXPONENT_BITS = 0x7F800000
_RECIPES = {"current": "current", "tensorwise": "current", "delayed": "delayed"}
_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

_NARROWING = """graph(shard: {stored}[{size}], scale: f32[]) {{
  scaled = mul(cast(cast(shard, {computed}), f32), scale)
  return cast(clamp(scaled, -448, 448), e4m3fn)
}}"""
_WIDENING = """graph(weight: {computed}[{size}], data: e4m3fn[{size}], scale: f32[]) {{
  widened = cast(div(cast(data, f32), scale), {computed})
  write weight = widened
  return None
}}"""


@functools.cache
def _kernel(text: str, device: torch.device) -> graphopt.Executable:
    draft = graphopt._core.Draft(graphopt._core.parse(text))
    draft.set_metadata("torch.device", str(device))
    return graphopt.Executable(graphopt.Graph(draft.graph()))


class _Scales:
    """Of the weights that one all-gather carries. They take one all-reduce together."""

    def __init__(self) -> None:
        self.shards: list[_Shard] = []

    def agree(self, group: dist.ProcessGroup) -> None:
        device = self.shards[0].device
        amaxes = torch._foreach_norm([shard.data() for shard in self.shards], float("inf"))
        rounded = [a.to(shard.dtype()) for a, shard in zip(amaxes, self.shards, strict=True)]
        # On their bits, since a max of floats may drop a NaN.
        bits = torch.stack(rounded).to(device, torch.float32).abs().view(torch.int32)
        dist.all_reduce(bits, dist.ReduceOp.MAX, group)
        amax = bits.view(torch.float32).clamp(min=_LEAST_AMAX)
        scales = torch.full_like(amax, _LIMIT) / amax
        powers = (scales.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        for i, shard in enumerate(self.shards):
            shard.scale = (powers if shard.recipe == "delayed" else scales)[i]


class _Shard:
    """What FSDP finds where it looks for the extensions of a parameter's local tensor."""

    def __init__(self, held: Any, recipe: str, scales: _Scales) -> None:
        self._held, self._scales = held, scales
        self.recipe, self.device = recipe, held.device
        self.scale: torch.Tensor | None = None
        self._whole: torch.Tensor | None = None
        scales.shards.append(self)

    def data(self) -> torch.Tensor:
        """Flat, and with FSDP's padding."""
        return self._held._sharded_param_data.detach()

    def dtype(self) -> torch.dtype:
        return self._held.param_dtype or self._held.orig_dtype

    def to(self, *_: Any, **__: Any) -> "_Shard":
        """FSDP asks for this if the shard is offloaded, and fsdp_pre_all_gather does it."""
        return self

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[torch.Tensor], torch.Tensor | None]:
        # A backward pass gathers the weights of its forward pass.
        is_known = self.scale is not None and torch._C._current_graph_task_id() != -1
        if self is self._scales.shards[0] and not is_known:
            self._scales.agree(mesh.get_group())
        shard = self.data().to(self.device, non_blocking=True)
        types = {"stored": _NAMES[shard.dtype], "computed": _NAMES[self.dtype()]}
        narrow = _kernel(_NARROWING.format(size=shard.numel(), **types), self.device)
        # gloo has no FP8 types.
        return (narrow(shard, self.scale).view(torch.uint8),), self.scale

    def fsdp_post_all_gather(
        self,
        gathered: tuple[torch.Tensor],
        scale: torch.Tensor,
        dtype: torch.dtype,
        *,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor]] | None:
        (data,) = gathered
        if out is None or self._whole is None:
            self._whole = data.new_empty(data.shape, dtype=dtype)
        widen = _kernel(_WIDENING.format(size=data.numel(), computed=_NAMES[dtype]), self.device)
        # Autograd has saved this tensor, and must not take the same values for a change.
        widen(self._whole.data, data.view(_FP8), scale)
        # FSDP allocates it again for the next gather.
        data.untyped_storage().resize_(0)
        return (self._whole, [self._whole]) if out is None else None


@functools.cache
def _with_extensions(kind: type) -> type:
    """FSDP replaces the local tensor itself, as in `to_empty`, so that cannot carry them."""
    local = property(lambda held: held.graphopt_shard)
    return type(kind.__name__, (kind,), {"_sharded_local_tensor": local})


def _groups_in(model: nn.Module) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule

    groups: dict[Any, None] = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            found = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            groups.update(dict.fromkeys(filter(None, found)))
    return list(groups)


def _check(held: Any, name: str) -> None:
    resharded = held.post_forward_mesh_info
    if resharded is not None and resharded.shard_mesh_size != held.mesh_info.shard_mesh_size:
        raise InvalidError(
            f"{name}: FSDP cannot gather in FP8 if reshard_after_forward is a number"
        )
    if held.all_gather_outputs:
        raise InvalidError(f"{name} has been gathered; call gather_in_fp8 before the first step")
    if type(held._sharded_local_tensor) is not torch.Tensor:
        raise InvalidError(
            f"{name} is a {type(held._sharded_local_tensor).__name__}, and no plain tensor"
        )


def gather_in_fp8(model: nn.Module) -> list[str]:
    """Makes FSDP2 gather the weights of the model's FP8 layers in FP8, and gives their names.

    Every rank calls it, after `fully_shard` and compiling, and before the first step.
    """
    if not (groups := _groups_in(model)):
        raise InvalidError("the model has no part that fully_shard has sharded")
    options = options_by_weight(model)
    recipes = {}
    for weight, places in weights_of(model).items():
        if weight not in options or not all(
            p.may_be_linear and p.tensor.dim() == 2 for p in places
        ):
            continue
        given, own = options[weight]
        if given.fp8 and places[0].name.endswith("weight") and not choice_of(weight, own).objection:
            name = layer_name(places[0].name)
            if (recipe := given.fp8["fp8"]) not in _RECIPES:
                raise InvalidError(
                    f"expected the recipe 'current' or 'delayed' for {name}, which has one scale "
                    f"for a weight, found '{recipe}'"
                )
            recipes[id(places[0].tensor)] = weight, name, _RECIPES[recipe]
    if not recipes:
        raise InvalidError("no layer of the model is compiled with the option 'fp8'")

    chosen = []
    for group in groups:
        for held in group.fsdp_params:
            is_sharded = getattr(held.mesh_info, "shard_mesh_size", 1) > 1
            found = recipes.get(id(held.sharded_param))
            if found and is_sharded and held.sharded_param.dtype in _NAMES:
                if not found[0].travels:
                    _check(held, found[1])
                chosen.append((group, held, *found))
    scales = defaultdict[Any, _Scales](_Scales)
    for group, held, weight, _, recipe in chosen:
        if not weight.travels:
            weight.travels = recipe
            held.graphopt_shard = _Shard(held, recipe, scales[group])
            held.__class__ = _with_extensions(held.__class__)
            held._init_extensions()
    return [name for *_, name, _ in chosen]
