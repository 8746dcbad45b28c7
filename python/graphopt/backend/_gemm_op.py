"""graphopt's gemms as ops of PyTorch, so that a product stays whole until a plan takes it."""

import itertools

import torch

_library = torch.library.Library("graphopt", "FRAGMENT")
_library.define(
    "gemm(Tensor a, Tensor b, ScalarType out_dtype, Tensor? scale_a=None, Tensor? scale_b=None, "
    "bool fast_accum=False, Scalar alpha=1, Tensor? bias=None, Tensor? addend=None, "
    'str activation="none") -> Tensor'
)
_library.define(
    "grouped_gemm(Tensor a, Tensor b, ScalarType out_dtype, Tensor? scale_a=None, "
    "Tensor? scale_b=None, bool fast_accum=False, Tensor? offs=None) -> Tensor"
)


def block_side(scale: torch.Tensor) -> int:
    return 32 if scale.dtype == torch.float8_e8m0fnu else 128


def _dequantized(data: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return data if data.dtype == torch.float64 else data.float()
    side, scale = block_side(scale), scale.float()
    for dim in range(-min(scale.dim(), 2), 0):
        if scale.shape[dim] not in (1, data.shape[dim]):
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, data.shape[dim])
    return data.float() * scale


@torch.library.impl(_library, "gemm", "CompositeExplicitAutograd")  # type: ignore[untyped-decorator]
def _gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    fast_accum: bool = False,
    alpha: float = 1,
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    activation: str = "none",
) -> torch.Tensor:
    """By its definition, for where the product has to stay in PyTorch."""
    result = alpha * (_dequantized(a, scale_a) @ _dequantized(b, scale_b))
    for term in (bias, addend):
        if term is not None:
            result += term
    if activation == "relu":
        result = result.relu()
    elif activation == "gelu_tanh":
        result = torch.nn.functional.gelu(result, approximate="tanh")
    return result.to(out_dtype)


def _gemm_type(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, *_: object, **__: object
) -> torch.Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=out_dtype)


def _by_groups(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None) -> torch.Tensor:
    """Unlike torch._grouped_mm, it takes any sizes, and gives zeros beyond the last group."""
    if offs is None:
        return a @ b
    spans = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for i, span in enumerate(spans):
        if a.dim() == 2:
            result[span] = a[span] @ b[i]
        else:
            result[:, span] = a[i] @ b[:, span]
    return result


@torch.library.impl(_library, "grouped_gemm", "CompositeExplicitAutograd")  # type: ignore[untyped-decorator]
def _grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    fast_accum: bool = False,
    offs: torch.Tensor | None = None,
) -> torch.Tensor:
    if scale_a is not None and scale_b is not None and scale_a.dim() > a.dim():
        product = _grouped_gemm(a, b, torch.float32, offs=offs) * scale_a * scale_b
    else:
        product = _by_groups(_dequantized(a, scale_a), _dequantized(b, scale_b), offs)
    return product.to(out_dtype).contiguous()


def _grouped_gemm_type(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    fast_accum: bool = False,
    offs: torch.Tensor | None = None,
) -> torch.Tensor:
    groups = (a if offs is None else offs).shape[:1] if a.dim() == b.dim() else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


torch.library.register_fake("graphopt::gemm", _gemm_type, lib=_library)
torch.library.register_fake("graphopt::grouped_gemm", _grouped_gemm_type, lib=_library)
gemm = torch.ops.graphopt.gemm.default
grouped_gemm = torch.ops.graphopt.grouped_gemm.default
