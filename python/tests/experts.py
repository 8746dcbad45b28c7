"""Small mixtures of experts, and grouped products in each of their forms."""

import torch
from torch import nn

# The shapes of the operands, and the offsets. Groups are empty or unaligned, and leave a rest.
FORMS = {
    "rows": ((150, 160), (4, 160, 136), [37, 37, 140, 147]),
    "sum": ((24, 300), (300, 40), [5, 5, 190, 291]),
    "columns": ((4, 40, 160), (160, 152), [40, 40, 136, 144]),
    "batch": ((3, 24, 160), (3, 160, 136), None),
}


def by_definition(a, b, ends):
    """What lies beyond the last group is zero."""
    if ends is None:
        return a @ b
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for i, span in enumerate(spans):
        if a.dim() == 2:
            result[span] = a[span] @ b[i]
        else:
            result[:, span] = a[i] @ b[:, span]
    return result


class Experts(nn.Module):
    """Two of them for each token, as transformers routes."""

    def __init__(self, count=4, width=128):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(torch.randn(count, 2 * width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(count, width, width) * width**-0.5)

    def forward(self, x):
        count = len(self.up)
        weights, chosen = self.router(x).float().softmax(-1).topk(2)
        experts, order = chosen.flatten().sort()
        sizes = torch.histc(experts.int() if x.is_cuda else experts.float(), count, 0, count - 1)
        ends = sizes.cumsum(0, dtype=torch.int32)
        gate, up = torch._grouped_mm(x[order // 2], self.up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(nn.functional.silu(gate) * up, self.down.mT, ends)
        y = y * weights.flatten()[order, None]
        return y[order.argsort()].view(x.shape[0], 2, -1).sum(1).to(x.dtype)
