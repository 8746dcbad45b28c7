"""graphopt.gemm as an op of PyTorch, so that a product stays whole until a plan takes it."""

import torch

_library = torch.library.Library("graphopt", "FRAGMENT")
_library.define(
    "gemm(Tensor a, Tensor b, ScalarType out_dtype, Tensor? scale_a=None, Tensor? scale_b=None, "
    "bool fast_accum=False, Scalar alpha=1, Tensor? bias=None, Tensor? addend=None, "
    'str activation="none") -> Tensor'
)


def _dequantized(data: torch.Tensor, scale: torch.Tensor | None, summed_dim: int) -> torch.Tensor:
    if scale is None:
        return data.float()
    if scale.dtype == torch.float8_e8m0fnu:
        return data.float() * scale.float().repeat_interleave(32, summed_dim)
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
    result = alpha * (_dequantized(a, scale_a, -1) @ _dequantized(b, scale_b, -2))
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


torch.library.register_fake("graphopt::gemm", _gemm_type, lib=_library)
gemm = torch.ops.graphopt.gemm.default
