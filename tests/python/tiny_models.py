"""Tiny random versions of transformers' architectures, each with batches that it can train on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

WORDS, LENGTH = 67, 9  # Neither divides among two ranks.
IMAGE, START, END, VIDEO = range(63, 67)
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = TOKENS | LAYERS | {"max_position_embeddings": 64}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
ROUTED = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "decoder_start_token_id": 0}
BART = TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
WAVES = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "mask_time_length": 2}
WAVES |= TOKENS | LAYERS | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
MAMBA = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}


def words(length=LENGTH):
    return torch.randint(3, IMAGE, (2, length))


def text():
    tokens = words()
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def translation():
    return text() | {"labels": words(5)}


def scored_text():
    return text() | {"labels": torch.randn(2)}


def pictures():
    return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.randint(2, (2,))}


def captions():
    return {"input_ids": words(), "pixel_values": torch.randn(2, 3, 8, 8), "return_loss": True}


def illustrated_text():
    batch = text() | {"pixel_values": torch.randn(2, 3, 8, 8)}
    batch["input_ids"][:, 1:5] = IMAGE
    return batch


def text_with_patches():
    batch = illustrated_text()
    batch["input_ids"][:, 0], batch["input_ids"][:, 5] = START, END
    return batch | {
        "pixel_values": torch.randn(32, 3 * 2 * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE).int(),
    }


def spectrograms():
    return {"input_features": torch.randn(2, 8, 24), "labels": words(5)}


def waves():
    return {"input_values": torch.randn(2, 200), "labels": words(4)}


@dataclass(frozen=True)
class Architecture:
    family: str
    model_type: str
    settings: dict
    head: str = "CausalLM"
    make_batch: Callable = text

    @property
    def loader(self):
        return getattr(transformers, f"AutoModelFor{self.head}" if self.head else "AutoModel")

    def config(self):
        return transformers.AutoConfig.for_model(self.model_type, **self.settings)

    def save(self, folder):
        """Every weight is disturbed, so that one that was not loaded differs from its default."""
        torch.manual_seed(0)
        model = self.loader.from_config(self.config())
        with torch.no_grad():
            for param in model.parameters():
                param.add_(torch.randn_like(param), alpha=0.05)
        model.save_pretrained(folder)

    def batch(self, seed):
        torch.manual_seed(seed)
        return self.make_batch()


def dense(name, settings=DECODER, *others):
    return Architecture("dense", name, settings, *others)


def experts(name, **settings):
    return Architecture("mixture of experts", name, ROUTED | settings)


def encoder_decoder(name, settings):
    return Architecture("encoder-decoder", name, settings, "Seq2SeqLM", translation)


def vision_language(name, make_batch, **settings):
    return Architecture("vision-language", name, settings, "ImageTextToText", make_batch)


def state_space(name, settings):
    return Architecture("state-space", name, settings)


_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_ALL = [
    dense("llama"),
    dense("mistral", DECODER | {"sliding_window": 4}),
    dense("qwen2"),
    dense("qwen3", DECODER | {"tie_word_embeddings": True}),
    dense("gemma2"),
    dense("gemma3_text"),
    dense("phi3"),
    dense("olmo2"),
    dense("gpt2", TEXT),
    dense("gpt_neox", TEXT),
    dense("opt", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 16, "layerdrop": 0.3}),
    dense("falcon", TEXT),
    dense("bloom", TEXT),
    dense("bert", TEXT, "MaskedLM"),
    dense("modernbert", TEXT | {"cls_token_id": 1, "sep_token_id": 2}, "MaskedLM"),
    dense(
        "deberta-v2",
        TEXT | {"num_labels": 1, "pooler_hidden_size": 32, "relative_attention": True},
        "SequenceClassification",
        scored_text,
    ),
    experts("mixtral", num_local_experts=5, output_router_logits=True),
    experts("qwen2_moe", num_experts=5, shared_expert_intermediate_size=16),
    experts("qwen3_moe", num_experts=5),
    experts("olmoe", num_experts=5),
    experts("gpt_oss", num_local_experts=5),
    experts("granitemoe", num_local_experts=5),
    experts(
        "deepseek_v3",
        n_routed_experts=4,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
    encoder_decoder("t5", T5 | {"num_layers": 2}),
    encoder_decoder("bart", BART | {"max_position_embeddings": 64}),
    encoder_decoder("marian", BART | {"max_position_embeddings": 64}),
    encoder_decoder("m2m_100", BART | {"encoder_layerdrop": 0.3, "decoder_layerdrop": 0.3}),
    encoder_decoder(
        "switch_transformers",
        T5
        | {
            "num_layers": 2,
            "num_decoder_layers": 2,
            "num_experts": 16,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    ),
    vision_language(
        "llava",
        illustrated_text,
        text_config=DECODER | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=IMAGE,
    ),
    vision_language(
        "gemma3",
        illustrated_text,
        text_config=DECODER,
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    ),
    vision_language(
        "qwen2_vl",
        text_with_patches,
        text_config=TEXT | {"num_key_value_heads": 2, "rope_parameters": _QWEN_ROPE},
        vision_config={
            "depth": 2,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    ),
    Architecture(
        "vision-language",
        "clip",
        {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16},
        "",
        captions,
    ),
    Architecture("vision", "vit", VISION, "ImageClassification", pictures),
    Architecture(
        "audio",
        "whisper",
        BART
        | {
            "num_mel_bins": 8,
            "max_source_positions": 12,
            "max_target_positions": 32,
            "begin_suppress_tokens": None,
        },
        "SpeechSeq2Seq",
        spectrograms,
    ),
    Architecture("audio", "wav2vec2", WAVES, "CTC", waves),
    Architecture("audio", "wavlm", WAVES, "CTC", waves),
    state_space("mamba", MAMBA),
    state_space("mamba2", MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4}),
    state_space(
        "jamba",
        DECODER
        | {
            "num_experts": 3,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
    ),
]
ARCHITECTURES = {each.model_type: each for each in _ALL}
