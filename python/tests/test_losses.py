"""Cross entropy under torch.compile: what is saved for the backward pass, and the results."""

import pytest
import torch
from compiling import assert_like_eager, compiled, computed_by_pytorch, fresh_compiler  # noqa: F401
from torch.nn import functional

ROWS, WIDTH, CLASSES = 12, 8, 200


@pytest.mark.parametrize(("smoothing", "dynamic"), [(0.0, False), (0.1, True)])
def test_saves_the_16_bit_logits_and_row_statistics(smoothing, dynamic):
    def head(x, weight, labels):
        logits = functional.linear(x, weight).float().view(-1, weight.shape[0])
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    x = torch.randn(2, ROWS // 2, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(CLASSES, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(CLASSES, (ROWS,))
    labels[3] = -100
    optimized = compiled(head, dynamic)
    saved = optimized(x, weight, labels).grad_fn.saved_tensors
    assert [t.dtype for t in saved if t.numel() >= ROWS * CLASSES] == [torch.bfloat16]
    assert_like_eager(head, optimized, x, weight, labels)
    assert not computed_by_pytorch()


def test_other_forms_match_eager():
    def losses(images, labels, weights, row):
        return (
            functional.cross_entropy(images, labels, weights, ignore_index=1, reduction="none"),
            functional.cross_entropy(row, labels[0, 0, 0]),
            functional.log_softmax(images.transpose(0, 3), 1),
            functional.log_softmax(row[:0], 0),
            functional.log_softmax(row[0], 0),
        )

    images = torch.randn(2, 5, 3, 4, dtype=torch.float64, requires_grad=True)
    row = torch.randn(5, requires_grad=True)
    inputs = images, torch.randint(5, (2, 3, 4)), torch.rand(5, dtype=torch.float64), row
    assert_like_eager(losses, compiled(losses), *inputs)
    assert not computed_by_pytorch()
