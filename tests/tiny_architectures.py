"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import copy
import dataclasses

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from snugfit.models.source import Head
from tests import tiny_language

LISTED = {
    Head.LABELS: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    Head.TAGS: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    Head.ANSWERS: modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    Head.CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    Head.SEQ2SEQ: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Head.MASKED: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
MOST_WEIGHTS = 5_000_000
POSITIONS = 64
VOCABULARY = len(tiny_language.SPECIAL + tiny_language.LETTERS)
_NAMES_BY_SIZE = {
    32: """hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size pooler_hidden_size projection_dim out_hidden_size d_latents
        intra_bottleneck_size true_hidden_size entity_emb_size attention_hidden_size lru_width output_dim
        cross_attention_hidden_size vision_output_dim mamba_d_ssm""",
    48: """intermediate_size d_ff dff ffn_dim n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dim_ff
        ffn_hidden_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size
        feed_forward_size mlp_dim prefix_dense_intermediate_size""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers depth
        num_decoder_layers num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads
        num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads swa_num_key_value_heads""",
    16: """head_dim d_kv d_head dim_head kv_channels attention_head_size attention_head_dim v_head_dim kv_lora_rank
        q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim
        global_head_dim swa_head_dim qk_head_dim mamba_d_head mamba_head_dim chunk_size mamba_chunk_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size entity_vocab_size
        hidden_size_per_layer_input index_topk""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads
        zero_expert_num""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    POSITIONS: """max_position_embeddings n_positions max_seq_len max_target_positions max_encoder_position_embeddings
        max_decoder_position_embeddings""",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "sep_token_id": 2, "decoder_start_token_id": 2}
# What the names above do not settle. A dict for a part of a config is merged into that part.
_DOTS = {"per_layer_config": {}, "shared_experts_intermediate_size": 48}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_LAYOUT = {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_SOUND = {"num_filters": 2, "downsampling_ratios": [2], "depths": [1, 1]}
_SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 64}
    | {f"{side}_config": {"hidden_size_global": 32} for side in ("encoder", "decoder")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config": _DOTS,
        "vision_config": {"per_layer_config": {}, "adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32, "downsample_hidden_size": 8},
    },
    "dots3_note_text": _DOTS,
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 4},
    "falcon_h1": {"mamba_d_head": 8},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"unpadded_vocab_size": VOCABULARY} for kind in ("inkling2_text", "inkling2_loop_text")},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "mlp_only_layers": [0]},
    "layoutlmv3": _LAYOUT,
    "led": {"attention_window": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": 8},
    "longformer": {"attention_window": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "nemo_speechlm": {"audio_config": {"diarization_config": {"head_config": {"audio_hidden_size": 32}}}},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"num_latents": 8, "num_self_attends_per_block": 2},
    "phi4_multimodal": {"audio_config": {"nemo_conv_channels": 8, "num_blocks": 1}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_shape": [8, 8], "axial_pos_embds_dim": [16, 16]},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "t5": {"decoder_start_token_id": 1},
    "vibevoice_asr": {f"{part}_tokenizer_encoder_config": _SOUND for part in ("acoustic", "semantic")},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def config(kind, **changes):
    if kind == "encoder-decoder":
        return CONFIG_MAPPING[kind].from_encoder_decoder_configs(config("bert"), config("bert"), **_IDS)
    return _shrunk(CONFIG_MAPPING[kind], CONFIG_MAPPING[kind](), _SPECIAL.get(kind, {}) | changes)


def _shrunk(config_class, usual, special):
    """Only what changes is passed, so that the class works out whatever follows from it."""
    given, own = {}, {field.name for field in dataclasses.fields(config_class)}
    for name, value in vars(usual).items():
        if isinstance(value, PreTrainedConfig):
            given[name] = _shrunk(type(value), value, special.get(name, {}))
        elif name not in own:
            continue
        elif name in _IDS:
            given[name] = _IDS[name]
        elif name in _SIZES and (type(value) is int or (value is None and "expert" in name)):
            given[name] = _SIZES[name] if value != 0 else 0
        elif isinstance(value, list | tuple) and len(value) == getattr(usual, "num_hidden_layers", 0) > 2:
            given[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
    given |= {name: value for name, value in special.items() if not isinstance(given.get(name), PreTrainedConfig)}
    return config_class(**copy.deepcopy(given))


def save_model(folder, head, kind, **changes):
    """An encoder that is listed as a causal LM is one only with `is_decoder`."""
    if head is Head.CAUSAL and hasattr(usual := config(kind), "is_decoder") and not usual.is_encoder_decoder:
        changes["is_decoder"] = True
    with torch.device("meta"):
        weights = head.loader.from_config(config(kind, **changes)).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    head.loader.from_config(config(kind, **changes)).save_pretrained(folder)
    tiny_language.tokenizer("$A" if head is Head.CAUSAL else "<s> $A </s>").save_pretrained(folder)
    return str(folder)
