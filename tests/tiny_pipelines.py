"""Each family's pipeline with tiny random weights, saved in the published folder layout."""

import inspect

import diffusers as D
import torch
import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHAT = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{{ c.text[-40:] }}{% endfor %}{% endif %}{% endfor %}"
)
SMALL = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LLM = SMALL | {"num_key_value_heads": 2, "num_hidden_layers": 2, "head_dim": 8}
BLOCKS = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
}
VAE = BLOCKS | {"block_out_channels": [8, 8], "norm_num_groups": 2, "layers_per_block": 1}


def tokenizer(length=512, ends=True):
    """Of bytes. The end token has the highest id, which is where CLIP pools."""
    vocabulary = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    own = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    if ends:
        own.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 257)])
    names = {"pad_token": "<pad>", "eos_token": "</s>"}
    return T.PreTrainedTokenizerFast(
        tokenizer_object=own, model_max_length=length, chat_template=CHAT, **names
    )


def clip(kind=T.CLIPTextModel):
    sizes = {"num_hidden_layers": 2, "projection_dim": 16, "bos_token_id": 0, "eos_token_id": 257}
    return kind(T.CLIPTextConfig(**SMALL, **sizes))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return T.T5EncoderModel(T.T5Config(vocab_size=260, **sizes))


def qwen3(layers):
    return T.Qwen3ForCausalLM(T.Qwen3Config(**LLM | {"num_hidden_layers": layers}))


IMAGE_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


def seeing(processor_name):
    """The text parts of a family whose text encoder is shown the references."""
    own = tokenizer(4096, ends=False)
    own.add_special_tokens({"additional_special_tokens": IMAGE_TOKENS})
    start, image, end, video = own.convert_tokens_to_ids(IMAGE_TOKENS)
    model = qwen_vl(
        264,
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
        video_token_id=video,
    )
    processor = T.Qwen2VLProcessor(T.Qwen2VLImageProcessor(), own, T.Qwen2VLVideoProcessor())
    return {"text_encoder": model, "tokenizer": own, processor_name: processor}


def qwen_vl(vocab_size=260, vision_start_token_id=259, **tokens):
    rope = {"type": "mrope", "rope_type": "default", "mrope_section": [1, 1, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = T.Qwen2_5_VLConfig(
        text_config={k: v for k, v in LLM.items() if k != "head_dim"}
        | {"rope_scaling": rope, "vocab_size": vocab_size},
        vision_config=vision | {"out_hidden_size": 16},
        vision_start_token_id=vision_start_token_id,
        **tokens,
    )
    return T.Qwen2_5_VLForConditionalGeneration(config)


def mistral():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = T.Mistral3Config(
        text_config=LLM | {"model_type": "mistral", "num_hidden_layers": 31},
        vision_config=vision | {"model_type": "pixtral", "num_attention_heads": 2},
    )
    own = tokenizer()
    processor = T.PixtralProcessor(T.PixtralImageProcessor(), own, chat_template=CHAT)
    return {"text_encoder": T.Mistral3ForConditionalGeneration(config), "tokenizer": processor}


def kl(**config):
    return D.AutoencoderKL(**VAE, **{"scaling_factor": 0.7} | config)


def shifted():
    return kl(shift_factor=0.2, use_quant_conv=False, use_post_quant_conv=False)


def flux2_vae():
    vae = D.AutoencoderKLFlux2(**VAE, latent_channels=2)
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    return vae


def dc_vae():
    halves = {"block_types": "ResBlock", "block_out_channels": (8, 8), "layers_per_block": (1, 1)}
    halves["qkv_multiscales"] = ((), ())
    both = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in halves.items()}
    return D.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **both)


def qwen_vae():
    by_channel = {"latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [1.5, 2, 0.5, 3]}
    return D.AutoencoderKLQwenImage(8, 4, [1, 1], 1, temperal_downsample=[False], **by_channel)


def flux_transformer():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8]}
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 16}
    return D.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, guidance_embeds=True, **sizes, **text
    )


def unet(cross_attention_dim=16, **more):
    return D.UNet2DConditionModel(
        block_out_channels=(16, 16),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=cross_attention_dim,
        sample_size=8,
        **more,
    )


def sdxl_unet():
    times = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    return unet(32, projection_class_embeddings_input_dim=6 * 4 + 16, **times)


def text(*models_and_lengths):
    parts = {}
    for suffix, (model, length) in zip(("", "_2", "_3"), models_and_lengths, strict=False):
        parts |= {f"text_encoder{suffix}": model, f"tokenizer{suffix}": tokenizer(length)}
    return parts


def projected():
    return clip(T.CLIPTextModelWithProjection), 24


FAMILIES = {
    "StableDiffusion": lambda: (
        text((clip(), 24))
        | {
            "vae": kl(),
            "unet": unet(),
            "scheduler": D.DDIMScheduler(steps_offset=1, clip_sample=False),
        }
    ),
    "StableDiffusionXL": lambda: (
        text((clip(), 24), projected())
        | {"vae": kl(latents_mean=[0.1, -0.2, 0.3, 0], latents_std=[0.2, 0.3, 0.1, 0.2])}
        | {"unet": sdxl_unet(), "scheduler": D.EulerDiscreteScheduler(steps_offset=1)}
    ),
    "StableDiffusion3": lambda: text(projected(), projected(), (t5(), 512)) | {"vae": shifted()},
    "Flux": lambda: (
        text((clip(), 24), (t5(), 512)) | {"vae": shifted(), "transformer": flux_transformer()}
    ),
    "Flux2": lambda: mistral() | {"vae": flux2_vae()},
    "Flux2Klein": lambda: text((qwen3(28), 512)) | {"vae": flux2_vae()},
    "PixArtAlpha": lambda: text((t5(), 512)) | {"vae": kl()},
    "PixArtSigma": lambda: text((t5(), 512)) | {"vae": kl()},
    "Sana": lambda: text((T.Gemma2Model(T.Gemma2Config(**LLM)), 2048)) | {"vae": dc_vae()},
    "QwenImage": lambda: text((qwen_vl(), 2048)) | {"vae": qwen_vae()},
    "ZImage": lambda: text((qwen3(2), 512)) | {"vae": shifted()},
    "LongCatImage": lambda: text((qwen_vl(), 2048)) | {"vae": shifted()},
}


EDIT_FAMILIES = {
    "FluxKontext": FAMILIES["Flux"],
    "QwenImageEdit": lambda: seeing("processor") | {"vae": qwen_vae()},
    "QwenImageEditPlus": lambda: seeing("processor") | {"vae": qwen_vae()},
    "LongCatImageEdit": lambda: seeing("text_processor") | {"vae": shifted()},
}


def build(family):
    torch.manual_seed(0)
    kind = getattr(D, f"{family}Pipeline")
    parts = {"scheduler": D.FlowMatchEulerDiscreteScheduler()} | (FAMILIES | EDIT_FAMILIES)[
        family
    ]()
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    needed = (n for n, p in inspect.signature(kind).parameters.items() if p.default is p.empty)
    return kind(**dict.fromkeys(needed) | parts)
