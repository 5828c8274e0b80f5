"""The demo model before training: Stable Diffusion 3's architecture, small, with tokenizers for its few words."""

from __future__ import annotations

import string

from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn
from transformers import (
    CLIPTextConfig,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

from demo.shapes import SCENES

WORDS = sorted({word for prompt in SCENES for word in prompt.split()})
CLIP_LENGTH = 16
CLIP_L_WIDTH, CLIP_G_WIDTH, T5_WIDTH = 64, 96, 192


def untrained_pipeline() -> StableDiffusion3Pipeline:
    clip_l, clip_g, t5 = _clip_tokenizer("<|endoftext|>"), _clip_tokenizer("!"), _t5_tokenizer()
    return StableDiffusion3Pipeline(
        tokenizer=clip_l,
        tokenizer_2=clip_g,
        tokenizer_3=t5,
        text_encoder=_clip(clip_l, CLIP_L_WIDTH, "quick_gelu"),
        text_encoder_2=_clip(clip_g, CLIP_G_WIDTH, "gelu"),
        text_encoder_3=_t5(t5),
        transformer=_transformer(),
        vae=_vae(),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _clip_tokenizer(pad_token: str) -> CLIPTokenizer:
    """Byte-level BPE with just the merges that make each of the prompts' words one token."""
    merges: list[tuple[str, str]] = []
    for word in WORDS:
        pieces = [*word[:-1], word[-1] + "</w>"]
        for pair in merges:
            pieces = _merge(pieces, pair)
        while len(pieces) > 1:
            merges.append((pieces[0], pieces[1]))
            pieces = _merge(pieces, merges[-1])
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(byte + "</w>" for byte in alphabet), *(a + b for a, b in merges)]
    # The end token goes last, because CLIP pools at the highest id.
    vocab = {token: i for i, token in enumerate([*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad_token, model_max_length=CLIP_LENGTH)


def _merge(pieces: list[str], pair: tuple[str, str]) -> list[str]:
    merged: list[str] = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged


def _t5_tokenizer() -> T5Tokenizer:
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
    vocab += [("▁" + word, -3.0) for word in WORDS]
    vocab += [(character, -8.0) for character in "▁" + string.ascii_letters + string.digits + string.punctuation]
    return T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=512)


def _clip(tokenizer: CLIPTokenizer, width: int, activation: str) -> CLIPTextModelWithProjection:
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        projection_dim=width,
        num_hidden_layers=3,
        num_attention_heads=width // 32,
        max_position_embeddings=CLIP_LENGTH,
        hidden_act=activation,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return CLIPTextModelWithProjection(config)


def _t5(tokenizer: T5Tokenizer) -> T5EncoderModel:
    config = T5Config(
        vocab_size=len(tokenizer),
        d_model=T5_WIDTH,  # Wider than the two CLIPs together, so that their states are padded as in SD3.
        d_kv=32,
        d_ff=192,
        num_layers=2,
        num_heads=3,
        feed_forward_proj="gated-gelu",
        dropout_rate=0.0,
    )
    encoder = T5EncoderModel(config)
    # This bias is all T5 knows of word order, and from its usual small start it takes too long to grow.
    for name, parameter in encoder.named_parameters():
        if "relative_attention_bias" in name:
            nn.init.normal_(parameter, std=2.0)
    return encoder


def _transformer() -> SD3Transformer2DModel:
    transformer = SD3Transformer2DModel(
        sample_size=16,
        num_layers=6,
        attention_head_dim=32,
        num_attention_heads=4,
        joint_attention_dim=T5_WIDTH,
        caption_projection_dim=128,
        pooled_projection_dim=CLIP_L_WIDTH + CLIP_G_WIDTH,
        pos_embed_max_size=16,
    )
    # adaLN-Zero (Peebles and Xie, "Scalable Diffusion Models with Transformers"): each block starts as the identity.
    for name, parameter in transformer.named_parameters():
        if ".linear." in name or name.startswith("proj_out"):
            nn.init.zeros_(parameter)
    return transformer


def _vae() -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 32, 64),
        layers_per_block=1,
        latent_channels=16,
        norm_num_groups=8,
        sample_size=64,
        scaling_factor=1.0,  # Both factors are measured once the VAE is trained.
        shift_factor=0.0,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
