"""Where a model's repeated layers and their matrices are, whatever its architecture."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from transformers.pytorch_utils import Conv1D


def stacks(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of layers: one, or an encoder's and a decoder's."""
    if isinstance(module, nn.ModuleList):
        return [module] if len(module) and not isinstance(module, ParametrizationList) else []
    return [stack for child in module.children() for stack in stacks(child)]


def main_stack(model: Any) -> nn.ModuleList:
    """Of a model for images or audio: an encoder's, before a decoder's; otherwise the one with the most weights."""
    found = stacks(model)
    if model.config.is_encoder_decoder:
        return found[0]
    return max(found, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def language_part(model: Any) -> nn.Module:
    """Of a vision-language model: the module that holds its token embedding and the layers that read it."""
    table = model.get_input_embeddings()
    return [part for part in model.modules() if stacks(part) and table in part.modules()][-1]


def matrices(model: nn.Module) -> dict[str, Any]:
    """The linear modules inside the layers, by name, without LoRA's own."""
    inside = {part for stack in stacks(model) for part in stack.modules()}
    return {
        name: part
        for name, part in model.named_modules()
        if part in inside and isinstance(part, nn.Linear | Conv1D) and ".lora_" not in name
    }


def sides(linear: Any) -> tuple[int, int]:
    """Its inputs and outputs. GPT-2's Conv1D is a linear module with its weight transposed."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def is_plain(linear: Any) -> bool:
    """Whether its weight is all there is to it: no adapter, no hook that gathers it, and full precision."""
    return type(linear) is nn.Linear and not linear._forward_pre_hooks and linear.weight.element_size() >= 4


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Those of every stack, in order."""
    members = (member for stack in stacks(module) for member in stack)
    return [layer for one in members for layer in (layers_of(one) if isinstance(one, nn.ModuleList) else [one])]


def large_weights(layer: nn.Module) -> list[nn.Parameter]:
    """Its matrices: not norms, biases, position tables or LoRA's own, some of which other layers read too."""
    parts = (part for name, part in layer.named_modules() if not ("lora_" in name or isinstance(part, nn.Embedding)))
    return [weight for part in parts for weight in part.parameters(recurse=False) if weight.dim() > 1]


def own_weights(model: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """Each layer that has any, with the large weights that are tied to no other."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    found = {layer: [weight for weight in large_weights(layer) if uses[weight] == 1] for layer in layers_of(model)}
    return {layer: weights for layer, weights in found.items() if weights}


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module's attribute that has a rate of dropout or of router noise above 0."""
    return [
        (part, name)
        for part in model.modules()
        for name, rate in vars(part).items()
        if "drop" in name or "jitter" in name or (name == "p" and isinstance(part, nn.Dropout))
        if isinstance(rate, float) and rate
    ]


def disable_dropout(model: nn.Module) -> None:
    """The config keeps its rates."""
    for part, name in dropout_rates(model):
        setattr(part, name, 0.0)


def through_hooks(module: nn.Module, run: Callable[..., Any], *inputs: Tensor) -> Any:
    """`run` in place of the module's `forward`. A sharded layer gathers its weights in hooks around that."""
    if not module._forward_pre_hooks:
        return run(*inputs)
    vars(module)["forward"] = run
    try:
        return nn.Module.__call__(module, *inputs)
    finally:
        del module.forward


def checkpointing_name(model: Any) -> str:
    """transformers renamed these methods during 5.x."""
    return "activation_checkpointing" if hasattr(model, "is_activation_checkpointing") else "gradient_checkpointing"


def checkpoint_layers(model: Any, options: dict[str, Any] | None) -> None:
    """With these options for torch's `checkpoint`. None turns it off."""
    name = checkpointing_name(model)
    if options is not None and model.supports_gradient_checkpointing:
        getattr(model, f"{name}_enable")({"use_reentrant": False, **options})
        model.disable_input_require_grads()
    elif getattr(model, f"is_{name}"):
        getattr(model, f"{name}_disable")()
