"""The sizes of published models, and tiny sizes with the same structure."""

from typing import Any, NamedTuple


class Component(NamedTuple):
    library: str
    class_name: str
    config: dict[str, Any]
    tiny: dict[str, Any]

    def changed(self, tiny: dict[str, Any] | None = None, **config: Any) -> "Component":
        return self._replace(config=self.config | config, tiny=self.tiny | (tiny or {}))


CLIP_L = Component(
    "transformers",
    "CLIPTextModelWithProjection",
    {
        "hidden_size": 768,
        "projection_dim": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "hidden_act": "quick_gelu",
        "bos_token_id": 0,
        "eos_token_id": 2,
    },
    {
        "hidden_size": 32,
        "projection_dim": 32,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 3,
        "vocab_size": 544,
    },
)
CLIP_G = CLIP_L.changed(
    hidden_size=1280,
    projection_dim=1280,
    intermediate_size=5120,
    num_attention_heads=20,
    num_hidden_layers=32,
    hidden_act="gelu",
)
T5_XXL = Component(
    "transformers",
    "T5EncoderModel",
    {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"},
    {"d_model": 96, "d_ff": 128, "d_kv": 32, "num_heads": 2, "num_layers": 2, "vocab_size": 128},
)
CLIP_TOKENIZER = Component("transformers", "CLIPTokenizer", {"model_max_length": 77}, {})
T5_TOKENIZER = Component("transformers", "T5Tokenizer", {"model_max_length": 512}, {})
VAE = Component(
    "diffusers",
    "AutoencoderKL",
    {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "sample_size": 1024,
    },
    {"block_out_channels": [16, 16, 32, 32], "layers_per_block": 1, "norm_num_groups": 8, "sample_size": 64},
)
MMDIT = Component(
    "diffusers",
    "SD3Transformer2DModel",
    {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192},
    {
        "num_layers": 3,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "caption_projection_dim": 64,
        "joint_attention_dim": 96,
        "pooled_projection_dim": 64,
        "pos_embed_max_size": 24,
        "sample_size": 8,
    },
)

SD3 = {
    "scheduler": Component("diffusers", "FlowMatchEulerDiscreteScheduler", {"shift": 3.0}, {}),
    "text_encoder": CLIP_L,
    "text_encoder_2": CLIP_G,
    "text_encoder_3": T5_XXL,
    "tokenizer": CLIP_TOKENIZER,
    "tokenizer_2": CLIP_TOKENIZER.changed(pad_token="!"),
    "tokenizer_3": T5_TOKENIZER,
    "transformer": MMDIT,
    "vae": VAE.changed(
        latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609, use_quant_conv=False, use_post_quant_conv=False
    ),
}
SD35_MEDIUM = MMDIT.changed(
    {"dual_attention_layers": [0]}, qk_norm="rms_norm", pos_embed_max_size=384, dual_attention_layers=list(range(13))
)
SD35_LARGE = MMDIT.changed(qk_norm="rms_norm", num_layers=38, num_attention_heads=38, caption_projection_dim=2432)

SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
LCM_SCHEDULER = Component("diffusers", "LCMScheduler", SD_BETAS, {})
PLAIN_CLIP_L = CLIP_L._replace(class_name="CLIPTextModel")
UNET = Component(
    "diffusers",
    "UNet2DConditionModel",
    {"sample_size": 64, "cross_attention_dim": 768},
    {
        "sample_size": 8,
        "block_out_channels": [32, 64, 64],
        "down_block_types": ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"],
        "layers_per_block": 1,
        "attention_head_dim": 1,
        "cross_attention_dim": 32,
        "norm_num_groups": 8,
    },
)
XL_BLOCKS = {
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
}
XL_UNET = UNET.changed(
    {
        **XL_BLOCKS,
        "block_out_channels": [32, 32, 64],
        "attention_head_dim": [1, 1, 2],
        "transformer_layers_per_block": [1, 1, 2],
        "cross_attention_dim": 64,
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    },
    sample_size=128,
    block_out_channels=[320, 640, 1280],
    **XL_BLOCKS,
    attention_head_dim=[5, 10, 20],
    transformer_layers_per_block=[1, 2, 10],
    cross_attention_dim=2048,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=2816,
)
SD15 = {
    "scheduler": Component("diffusers", "PNDMScheduler", SD_BETAS | {"skip_prk_steps": True}, {}),
    "text_encoder": PLAIN_CLIP_L,
    "tokenizer": CLIP_TOKENIZER,
    "unet": UNET,
    "vae": VAE.changed(sample_size=512),
}
SDXL = SD15 | {
    "scheduler": Component("diffusers", "EulerDiscreteScheduler", SD_BETAS | {"timestep_spacing": "leading"}, {}),
    "text_encoder_2": CLIP_G,
    "tokenizer_2": SD3["tokenizer_2"],
    "unet": XL_UNET,
    "vae": VAE.changed(scaling_factor=0.13025),
}
FLUX_TRANSFORMER = Component(
    "diffusers",
    "FluxTransformer2DModel",
    {},
    {
        "num_layers": 1,
        "num_single_layers": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "axes_dims_rope": [8, 12, 12],
        "joint_attention_dim": 96,
        "pooled_projection_dim": 32,
    },
)
FLUX_SCHNELL = {
    "scheduler": SD3["scheduler"].changed(shift=1.0),
    "text_encoder": PLAIN_CLIP_L,
    "text_encoder_2": T5_XXL,
    "tokenizer": CLIP_TOKENIZER,
    "tokenizer_2": T5_TOKENIZER,
    "transformer": FLUX_TRANSFORMER,
    "vae": SD3["vae"].changed(scaling_factor=0.3611, shift_factor=0.1159),
}
FLUX_DEV = FLUX_SCHNELL | {
    "scheduler": SD3["scheduler"].changed(use_dynamic_shifting=True),
    "transformer": FLUX_TRANSFORMER.changed(guidance_embeds=True),
}
QWEN3_4B = Component(
    "transformers",
    "Qwen3Model",
    {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
    },
    {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 272,
    },
)
QWEN_TOKENIZER = Component("transformers", "Qwen2Tokenizer", {"model_max_length": 131_072}, {})
FLUX2_KLEIN = {
    "scheduler": FLUX_DEV["scheduler"],
    "text_encoder": QWEN3_4B.changed({"num_hidden_layers": 28}, tie_word_embeddings=True)._replace(
        class_name="Qwen3ForCausalLM"
    ),
    "tokenizer": QWEN_TOKENIZER,
    "transformer": Component(
        "diffusers",
        "Flux2Transformer2DModel",
        {
            "num_layers": 5,
            "num_single_layers": 20,
            "num_attention_heads": 24,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
        {
            "num_layers": 1,
            "num_single_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": [8, 8, 8, 8],
            "joint_attention_dim": 96,
        },
    ),
    "vae": VAE.changed(latent_channels=32)._replace(class_name="AutoencoderKLFlux2"),
}
Z_IMAGE_TURBO = {
    "scheduler": SD3["scheduler"],
    "text_encoder": QWEN3_4B,
    "tokenizer": QWEN_TOKENIZER,
    "transformer": Component(
        "diffusers",
        "ZImageTransformer2DModel",
        {"axes_lens": [1536, 512, 512]},
        {
            "dim": 96,
            "n_layers": 2,
            "n_refiner_layers": 1,
            "n_heads": 3,
            "n_kv_heads": 3,
            "axes_dims": [8, 12, 12],
            "cap_feat_dim": 32,
        },
    ),
    "vae": FLUX_SCHNELL["vae"],
}
DDPM = {
    "scheduler": Component("diffusers", "DDPMScheduler", {"variance_type": "fixed_large"}, {}),
    "unet": Component(
        "diffusers",
        "UNet2DModel",
        {
            "sample_size": 32,
            "block_out_channels": [128, 256, 256, 256],
            "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
            "attention_head_dim": None,
            "downsample_padding": 0,
            "flip_sin_to_cos": False,
            "freq_shift": 1,
            "norm_eps": 1e-6,
        },
        {"sample_size": 16, "block_out_channels": [32] * 4, "layers_per_block": 1, "norm_num_groups": 8},
    ),
}
CONSISTENCY = {
    "scheduler": Component("diffusers", "CMStochasticIterativeScheduler", {}, {}),
    "unet": Component(
        "diffusers",
        "UNet2DModel",
        {
            "sample_size": 64,
            "block_out_channels": [192, 384, 576, 768],
            "down_block_types": ["ResnetDownsampleBlock2D"] + ["AttnDownBlock2D"] * 3,
            "up_block_types": ["AttnUpBlock2D"] * 3 + ["ResnetUpsampleBlock2D"],
            "layers_per_block": 3,
            "attention_head_dim": 64,
            "attn_norm_num_groups": 32,
            "num_class_embeds": 1000,
            "resnet_time_scale_shift": "scale_shift",
            "downsample_type": "resnet",
            "upsample_type": "resnet",
        },
        {
            "sample_size": 16,
            "block_out_channels": [32, 32, 64, 64],
            "layers_per_block": 1,
            "attention_head_dim": 32,
            "norm_num_groups": 8,
            "attn_norm_num_groups": 4,
            "num_class_embeds": 10,
        },
    ),
}


def _distilled(base: dict[str, Component]) -> dict[str, Component]:
    return base | {"scheduler": LCM_SCHEDULER, "unet": base["unet"].changed(time_cond_proj_dim=256)}


# By name: the pipeline's class, and its components.
MODELS: dict[str, tuple[str, dict[str, Component]]] = {
    "sd3-medium": ("StableDiffusion3Pipeline", SD3),
    "sd35-medium": ("StableDiffusion3Pipeline", SD3 | {"transformer": SD35_MEDIUM}),
    "sd35-large": ("StableDiffusion3Pipeline", SD3 | {"transformer": SD35_LARGE}),
    "sd15": ("StableDiffusionPipeline", SD15),
    "lcm-sd15": ("LatentConsistencyModelPipeline", _distilled(SD15)),
    "sdxl": ("StableDiffusionXLPipeline", SDXL),
    "lcm-sdxl": ("StableDiffusionXLPipeline", _distilled(SDXL)),
    "flux-schnell": ("FluxPipeline", FLUX_SCHNELL),
    "flux-dev": ("FluxPipeline", FLUX_DEV),
    "flux-kontext": ("FluxKontextPipeline", FLUX_DEV),
    "flux2-klein": ("Flux2KleinPipeline", FLUX2_KLEIN),
    "z-image-turbo": ("ZImagePipeline", Z_IMAGE_TURBO),
    "ddpm-cifar10": ("DDPMPipeline", DDPM),
    "consistency-imagenet64": ("ConsistencyModelPipeline", CONSISTENCY),
}
