"""A model's sizes and weights, as llama.cpp names and lays them out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from snugfit.errors import ModelError, listing
from snugfit.metrics import Array
from snugfit.models.source import Model, ModelSource

# llama.cpp's name for each model type.
_NAMES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_NAMES |= {"gemma": "gemma", "gemma2": "gemma2", "gemma3_text": "gemma3"}
# In these, every so many layers attend to the whole text, and the others to a window.
_PERIODS = {"gemma2": 2, "gemma3": 6}
# llama.cpp scales these models' attention by their width, and not by that of a head.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def name_of(source: ModelSource) -> str:
    config = source.config
    if config.model_type not in _NAMES or source.was_saved_as("Classification"):
        kind = "classifier" if config.model_type in _NAMES else f"{config.model_type} model"
        raise ModelError(
            f"{source.name} is a {kind}, and snugfit writes GGUF only for generative models of the types "
            f"{listing(_NAMES)}. Leave out --gguf for another export, or try llama.cpp's own converter."
        )
    if differences := [*_differences(config, name := _NAMES[config.model_type])]:
        raise ModelError(
            f"{source.name} has {' and '.join(differences)}, which its GGUF file cannot express. Leave out --gguf for "
            "another export, or try llama.cpp's own converter."
        )
    return name


def _differences(config: Any, name: str) -> Iterator[str]:
    """From what llama.cpp takes for granted."""
    if (scaling := _rope(config)["rope_type"]) not in ("default", "linear", *["llama3"] * (name == "llama")):
        yield f"{scaling} rotary scaling"
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in (("gelu_pytorch_tanh", "gelu") if name.startswith("gemma") else ("silu",)):
        yield f"the activation {activation}"
    if name != "llama" and getattr(config, "attention_bias", False):
        yield "attention biases"
    if name not in _PERIODS:
        return
    is_whole = [kind == "full_attention" for kind in config.layer_types]
    if is_whole != [(layer + 1) % _PERIODS[name] == 0 for layer in range(len(is_whole))]:
        yield "an unusual order of windowed layers"
    usual = (
        config.hidden_size // config.num_attention_heads if len(is_whole) == _LAYERS_OF_27B[name] else config.head_dim
    )
    if config.query_pre_attn_scalar != usual:
        yield "an unusual attention scale"
    if getattr(config, "use_bidirectional_attention", False):
        yield "bidirectional attention"


def _rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def describe(writer: Any, config: Any) -> None:
    import gguf

    rope, window = _rope(config), getattr(config, "sliding_window", None)
    # Outside Gemma, llama.cpp has no window, so its answers would differ past one.
    limit = window if window and writer.arch not in _PERIODS else config.max_position_embeddings
    writer.add_context_length(min(limit, config.max_position_embeddings))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if writer.arch in _PERIODS:
        writer.add_sliding_window(window)
        writer.add_rope_freq_base_swa(config.rope_parameters.get("sliding_attention", rope)["rope_theta"])
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if cap := getattr(config, name, None):
            getattr(writer, f"add_{name}")(cap)


def write_tensors(writer: Any, model: Model, kind: str) -> None:
    """After the header. Only one converted tensor is in memory at a time."""
    import gguf

    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names, tensors = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers), {}
    for name, weight in model.named_parameters():  # An output layer that is tied to the embeddings is not among them.
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight.detach()
    if writer.arch.startswith("gemma") and "output.weight" in tensors:
        raise ModelError("This Gemma model has an output layer of its own, which llama.cpp would not use.")
    if (rope := _rope(model.config))["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _rope_factors(model, rope["rope_theta"])
    types = {name: gguf.GGMLQuantizationType[_type_of(tensor, kind)] for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.numel() // block * size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        writer.write_tensor_data(gguf.quantize(_converted(name, tensor, writer.arch, model.config), types[name]))


def _type_of(tensor: Tensor, kind: str) -> str:
    """Q8_0 takes a row in blocks of 32."""
    return "F32" if tensor.dim() == 1 else "Q8_0" if kind == "q8_0" and not tensor.shape[-1] % 32 else "F16"


def _rope_factors(model: Model, base: float) -> Tensor:
    """What Llama 3 divides each rotary frequency by."""
    scaled = model.base_model.rotary_emb.inv_freq.float()
    return scaled.new_tensor(base ** -(np.arange(len(scaled)) / len(scaled))) / scaled


def _converted(name: str, tensor: Tensor, arch: str, config: Any) -> Array:
    values = tensor.float()
    if arch.startswith("gemma") and name.endswith("norm.weight"):  # Its norms multiply by one more than their weight.
        values = values + 1
    if arch == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
        # transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
        values = values.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)
    return values.numpy()
