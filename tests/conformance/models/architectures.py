"""Architectures at toy sizes, each with a way to make inputs of any batch and length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

Inputs = dict[str, Tensor]
# From a batch size and a length. Images and sounds scale the length to what their strides need.
MakeInputs = Callable[[int, int], Inputs]

WIDTH, HIDDEN, HEADS, VOCABULARY = 32, 48, 4, 40


def padding_mask(batch: int, length: int) -> Tensor:
    return (torch.arange(length) < length - torch.arange(batch)[:, None]).long()


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(3, VOCABULARY, (batch, length))


def text(batch: int, length: int) -> Inputs:
    return {"input_ids": tokens(batch, length), "attention_mask": padding_mask(batch, length)}


def text_pair(batch: int, length: int) -> Inputs:
    return text(batch, length) | {"decoder_input_ids": tokens(batch, length - 2)}


def image(batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 8 * (length - 3), 8 * (length - 2))}


def fixed_image(batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def text_and_image(batch: int, length: int) -> Inputs:
    return text(batch, length) | fixed_image(batch, length)


def waveform(batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, 20 * length)}


def spectrogram(batch: int, length: int) -> Inputs:
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": tokens(batch, length)}


def sequence(batch: int, length: int) -> Inputs:
    return {"x": torch.randn(batch, length, WIDTH)}


def volume(batch: int, length: int) -> Inputs:
    return {"x": torch.randn(batch, 2, length, 8, 8)}


class FirstResult(nn.Module):
    """A model of transformers that gives one plain tensor."""

    def __init__(self, name: str, config: dict[str, Any], eager: bool = False) -> None:
        super().__init__()
        kind = getattr(transformers, name)
        if eager:
            config = config | {"attn_implementation": "eager"}
        self.model = kind(kind.config_class(**config))

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs)[0]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.inner = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(4, 8, 3, padding=2, dilation=2, bias=False),
            nn.BatchNorm2d(8),
            nn.LeakyReLU(0.1, inplace=True),
            nn.AvgPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(8, 4, 3, stride=2, padding=1, output_padding=1),
        )
        self.leave = nn.Conv2d(8, 2, 3, padding="same")

    def forward(self, pixel_values: Tensor) -> Tensor:
        skip = self.enter(pixel_values)
        return self.leave(torch.cat([skip, self.inner(skip)], dim=1))


class Generator(nn.Module):
    """The layers of style transfer and super-resolution networks."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, padding=1, padding_mode="reflect"),
            nn.InstanceNorm2d(8, affine=True),
            nn.PReLU(8),
            nn.ReplicationPad2d(1),
            nn.Conv2d(8, 8, 3, stride=2, groups=2),
            nn.PixelShuffle(2),
            nn.Mish(),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(2, 3, 1),
            nn.Hardswish(),
        )

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.layers(pixel_values)


class VideoNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv3d(2, 4, 3, padding=1),
            nn.BatchNorm3d(4),
            nn.ELU(),
            nn.MaxPool3d((1, 2, 2)),
            nn.AdaptiveAvgPool3d((1, 2, 2)),
            nn.Flatten(),
            nn.Linear(16, 5),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Transformer(WIDTH, HEADS, 1, 1, HIDDEN, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
        return self.model(x, x.flip(1), tgt_mask=mask, tgt_is_causal=True)


class Recurrent(nn.Module):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.model = kind(WIDTH, 8, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.EmbeddingBag(VOCABULARY, WIDTH, mode="mean")
        self.items = nn.Embedding(VOCABULARY, WIDTH)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        user = F.normalize(self.bags(input_ids * attention_mask), dim=-1)
        return F.softplus(torch.einsum("bd,bld->bl", user, self.items(input_ids)))


# Most configurations take these names, or map them to their own.
ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
}
TEXT = ENCODER | {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = ENCODER | {"image_size": 16, "patch_size": 4}
TWO_STACKS = {
    "d_model": WIDTH,
    "vocab_size": VOCABULARY,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    **{
        f"{stack}_{key}": value
        for stack in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": HEADS, "ffn_dim": HIDDEN}.items()
    },
}


def hf(name: str, common: dict[str, Any] | None = None, **own: Any) -> Callable[[], nn.Module]:
    return partial(FirstResult, name, (common or {}) | own)


def is_hf(make_model: Callable[..., nn.Module]) -> bool:
    return getattr(make_model, "func", None) is FirstResult


ARCHITECTURES: dict[str, tuple[Callable[..., nn.Module], MakeInputs]] = {
    "mistral": (hf("MistralForCausalLM", GROUPED, sliding_window=4), text),
    "qwen3": (hf("Qwen3ForCausalLM", GROUPED), text),
    "gemma2": (hf("Gemma2ForCausalLM", GROUPED, sliding_window=4), text),
    "mixtral": (
        hf("MixtralForCausalLM", GROUPED, num_local_experts=4, experts_implementation="batched_mm"),
        text,
    ),
    "phi": (hf("PhiForCausalLM", TEXT), text),
    "falcon": (hf("FalconForCausalLM", TEXT), text),
    "bloom": (hf("BloomForCausalLM", TEXT), text),
    "opt": (hf("OPTForCausalLM", TEXT, ffn_dim=HIDDEN), text),
    "gpt_neox": (hf("GPTNeoXForCausalLM", TEXT, attn_implementation="eager"), text),
    "gptj": (hf("GPTJForCausalLM", TEXT, rotary_dim=4), text),
    "mamba": (hf("MambaForCausalLM", TEXT, state_size=4), text),
    "mamba2": (
        hf(
            "Mamba2ForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            num_hidden_layers=1,
            num_heads=8,
            head_dim=8,
            state_size=4,
            n_groups=1,
            chunk_size=4,
            use_cache=False,
        ),
        text,
    ),
    "rwkv": (hf("RwkvForCausalLM", TEXT, num_hidden_layers=2), text),
    "convbert": (hf("ConvBertModel", TEXT, embedding_size=WIDTH, conv_kernel_size=3), text),
    "roberta": (hf("RobertaForMaskedLM", TEXT), text),
    "deberta": (
        hf(
            "DebertaV2Model",
            TEXT,
            relative_attention=True,
            position_buckets=8,
            pos_att_type=["p2c", "c2p"],
        ),
        text,
    ),
    "t5": (
        hf(
            "T5ForConditionalGeneration",
            TWO_STACKS,
            num_layers=1,
            num_heads=HEADS,
            d_kv=8,
            d_ff=HIDDEN,
        ),
        text_pair,
    ),
    "bart": (hf("BartForConditionalGeneration", TWO_STACKS, max_position_embeddings=32), text_pair),
    "whisper": (
        hf(
            "WhisperForConditionalGeneration",
            TWO_STACKS,
            num_mel_bins=8,
            max_source_positions=10,
            max_target_positions=32,
        ),
        spectrogram,
    ),
    "wav2vec2": (
        hf(
            "Wav2Vec2Model",
            ENCODER,
            conv_dim=(8, 8),
            conv_stride=(5, 2),
            conv_kernel=(10, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
        ),
        waveform,
    ),
    "clip": (
        hf("CLIPModel", text_config=TEXT, vision_config=PATCHES, projection_dim=8),
        text_and_image,
    ),
    "dinov2": (hf("Dinov2Model", PATCHES, patch_size=8), image),
    "swin": (
        hf(
            "SwinModel",
            image_size=16,
            patch_size=2,
            embed_dim=8,
            depths=[2, 1],
            num_heads=[2, 2],
            window_size=4,
        ),
        fixed_image,
    ),
    "sam": (
        hf(
            "SamVisionModel",
            PATCHES,
            num_hidden_layers=2,
            output_channels=8,
            window_size=3,
            global_attn_indexes=[1],
            mlp_dim=HIDDEN,
        ),
        fixed_image,
    ),
    "convnext": (hf("ConvNextModel", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), image),
    "mobilenet": (hf("MobileNetV1Model", depth_multiplier=0.03), image),
    "efficientnet": (
        hf(
            "EfficientNetModel",
            width_coefficient=1.0,
            depth_coefficient=1.0,
            kernel_sizes=[3, 5],
            in_channels=[32, 8],
            out_channels=[8, 16],
            strides=[1, 2],
            num_block_repeats=[1, 1],
            expand_ratios=[1, 2],
            hidden_dim=1280,
        ),
        image,
    ),
    "segformer": (
        hf(
            "SegformerForSemanticSegmentation",
            num_encoder_blocks=2,
            depths=[1, 1],
            sr_ratios=[2, 1],
            hidden_sizes=[8, 16],
            patch_sizes=[7, 3],
            strides=[4, 2],
            num_attention_heads=[1, 2],
            mlp_ratios=[2, 2],
            decoder_hidden_size=8,
        ),
        image,
    ),
    "unet": (UNet, image),
    "generator": (Generator, image),
    "video": (VideoNet, volume),
    "transformer": (Transformer, sequence),
    "lstm": (partial(Recurrent, nn.LSTM), sequence),
    "gru": (partial(Recurrent, nn.GRU), sequence),
    "recommender": (Recommender, text),
}
