"""The jobs for a CPU. The models are those of transformers, with random weights."""

import functools

import torch
from torch import Tensor, nn

from .accuracy import F32_TOLERANCE, after_roundings, through_relu
from .case import Call, Compile, Job, Outputs, Sizes, Step, gradients
from .runners import AUTOTUNED

_VOCABULARY = 8192


def _predict(compile: Compile, model: nn.Module, x: Tensor) -> Call:
    """Gives a transformers model's first output: its logits, or else its last hidden state."""
    compiled = compile(model.eval())

    def call() -> Outputs:
        with torch.no_grad():
            return (compiled(x)[0],)

    return call


def _train(compile: Compile, model: nn.Module, x: Tensor, labels: Tensor) -> Call:
    """Both passes, without an optimizer. Gives the loss and every gradient."""
    compiled, weights = compile(model), list(model.parameters())

    def call() -> Outputs:
        model.zero_grad()
        loss = compiled(x, labels=labels).loss
        loss.backward()
        return loss.detach(), *(weight.grad for weight in weights)

    return call


def _llama(sizes: Sizes, layers: int, hidden: int, inner: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    if sizes.small:
        layers, hidden, inner = 1, 64, 176
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=_VOCABULARY,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def _llama_inference(compile: Compile, model: nn.Module, length: int) -> Step:
    call = _predict(compile, model.to(torch.bfloat16), torch.randint(_VOCABULARY, (1, length)))
    # A layer rounds about 20 times, and what is around the layers 5 times, in each result.
    roundings = 2 * (20 * model.config.num_hidden_layers + 5)
    # Both operands of a layer's seven products, and of the last one, are rounded to FP8.
    casts = {torch.float8_e4m3fn: 2 * (7 * model.config.num_hidden_layers + 1)}
    in_bf16 = {torch.bfloat16: roundings}
    return Step(call, after_roundings(in_bf16), fp8_tolerance=after_roundings(in_bf16 | casts))


def llama_train(compile: Compile, sizes: Sizes) -> Step:
    text = torch.randint(_VOCABULARY, (2, 16 if sizes.small else 512))
    return Step(_train(compile, _llama(sizes, 2, 512, 1408), text, text), F32_TOLERANCE)


def llama_prefill_bf16(compile: Compile, sizes: Sizes) -> Step:
    return _llama_inference(compile, _llama(sizes, 2, 512, 1408), 16 if sizes.small else 512)


def llama_one_token_bf16(compile: Compile, sizes: Sizes) -> Step:
    return _llama_inference(compile, _llama(sizes, 4, 1024, 2816), 1)


def llama_one_token_large(compile: Compile, sizes: Sizes) -> Step:
    """Its 570 MB of bf16 weights fit no cache, and half as many in FP8 do not either."""
    return _llama_inference(compile, _llama(sizes, 6, 2048, 5632), 1)


def bert(compile: Compile, sizes: Sizes) -> Step:
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=1 if sizes.small else 3)
    text = torch.randint(config.vocab_size, (1, 8) if sizes.small else (4, 128))
    return Step(_predict(compile, BertModel(config), text), F32_TOLERANCE)


def resnet18_train(compile: Compile, sizes: Sizes) -> Step:
    """ResNet-18's widths, with one block in each stage."""
    from transformers import ResNetConfig, ResNetForImageClassification

    widths, side = ([16], 32) if sizes.small else ([64, 128, 256, 512], 128)
    config = ResNetConfig(
        hidden_sizes=widths, depths=[1] * len(widths), layer_type="basic", num_labels=10
    )
    images, labels = torch.randn(8, 3, side, side), torch.randint(config.num_labels, (8,))
    call = _train(compile, ResNetForImageClassification(config), images, labels)
    return Step(call, through_relu(F32_TOLERANCE))


def mobilenet_v2(compile: Compile, sizes: Sizes) -> Step:
    from transformers import MobileNetV2Config, MobileNetV2Model

    # With the default weights, the activations would fade to nothing.
    model = MobileNetV2Model(MobileNetV2Config(initializer_range=0.2))
    images = torch.randn((1, 3, 32, 32) if sizes.small else (4, 3, 224, 224))
    return Step(_predict(compile, model, images), F32_TOLERANCE)


def attention_2k_train(compile: Compile, sizes: Sizes) -> Step:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    shape = (1, 8, 32 if sizes.small else 2048, 64)
    operands = [torch.randn(shape).requires_grad_() for _ in "qkv"]
    run = functools.partial(compile(attend), *operands)
    return Step(gradients(run, operands, torch.randn(shape)), F32_TOLERANCE)


def cross_entropy_train(compile: Compile, sizes: Sizes) -> Step:
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float(), labels)

    rows, classes = (8, 500) if sizes.small else (512, 32000)
    logits = torch.randn(rows, classes, dtype=torch.bfloat16, requires_grad=True)
    run = functools.partial(compile(loss), logits, torch.randint(classes, (rows,)))
    # Only the gradient is rounded, once in each result.
    return Step(gradients(run, [logits]), after_roundings({torch.bfloat16: 2}))


def adamw_step(compile: Compile, sizes: Sizes) -> Step:
    count, side = (2, 16) if sizes.small else (24, 512)
    weights = tuple(nn.Parameter(torch.randn(side, side)) for _ in range(count))
    for weight in weights:
        weight.grad = torch.randn(side, side)
    optimizer = torch.optim.AdamW(weights, lr=1e-3)

    def update() -> Outputs:
        optimizer.step()
        return weights

    # A step moves a weight by a thousandth, so F32_TOLERANCE would pass a step that is 3% off.
    # Each result has had three steps, which round a weight up to four times each.
    return Step(compile(update), after_roundings({torch.float32: 2 * 3 * 4}))


def small_mlp(compile: Compile, sizes: Sizes) -> Step:
    """So little work that the cost of a call shows."""
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Linear(64, 64), nn.GELU()])
    return Step(_predict(compile, model, torch.randn(1, 8, 64)), F32_TOLERANCE)


_INFERENCE = (llama_prefill_bf16, llama_one_token_bf16, bert, mobilenet_v2, small_mlp)
_TRAINING = (llama_train, resnet18_train, attention_2k_train, cross_entropy_train, adamw_step)
CPU_JOBS = [
    *(
        Job(make.__name__, make, frozen=make in _INFERENCE, more_runners=(AUTOTUNED,))
        for make in _TRAINING + _INFERENCE
    ),
    Job(
        "llama_one_token_large",
        llama_one_token_large,
        frozen=True,
        more_runners=("graphopt-rowwise",),
        is_usual=False,
    ),
]
