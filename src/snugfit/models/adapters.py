"""Training part of a model: frozen layers, and LoRA through peft."""

import warnings
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from snugfit.config import Recipe
from snugfit.errors import FolderError, SettingsError, did_you_mean, listing, plural
from snugfit.models import tokens
from snugfit.models.hub import quietly
from snugfit.models.layers import language_part, main_stack, matrices, stacks
from snugfit.models.quantized import rounded_without_bias
from snugfit.models.saving import writing
from snugfit.models.source import Head, Model, output_layer

_PEFT_TASKS = {Head.LABELS: "SEQ_CLS", Head.SEQ2SEQ: "SEQ_2_SEQ_LM", Head.CAUSAL: "CAUSAL_LM", Head.MASKED: None}
_PEFT_TASKS |= {Head.TAGS: "TOKEN_CLS", Head.ANSWERS: "QUESTION_ANS", Head.STATES: "FEATURE_EXTRACTION"}
_EMBEDDING_NORMS = (".embeddings.", "layernorm_embedding.", "encoder.LayerNorm.")


@dataclass(frozen=True)
class Adapter:
    """peft puts its modules inside the stock model, so the rest of snugfit goes on using that.

    `aliases` are the further names of the input embedding at which peft put no adapter for added tokens, as in Flan-T5.
    """

    wrapper: Any
    aliases: Sequence[str] = ()

    def share_embedding(self, *, is_adapted: bool) -> None:
        """Training needs the adapter under every name. peft saves and merges only what it made itself."""
        model = self.wrapper.get_base_model()
        for name in self.aliases:
            table = model.get_input_embeddings()
            model.set_submodule(name, table if is_adapted else table.token_adapter.get_base_layer())

    def load(self, folder: Path) -> None:
        from peft import set_peft_model_state_dict

        self.share_embedding(is_adapted=False)
        try:
            set_peft_model_state_dict(self.wrapper, load_file(folder / "adapter_model.safetensors"))
        except (OSError, SafetensorError) as error:
            raise FolderError(
                f"Cannot read the adapter in {folder}: {error}. Copy the whole run folder again."
            ) from None
        self.share_embedding(is_adapted=True)

    def save(self, folder: Path, commit: str | None = None) -> None:
        """`commit` is the base model's."""
        self.wrapper.peft_config["default"].revision = commit
        self.share_embedding(is_adapted=False)
        with writing():
            # Left to decide about the embeddings, peft would ask the Hub for the base model's config.
            self.wrapper.save_pretrained(folder, save_embedding_layers=False)
        self.share_embedding(is_adapted=True)
        (folder / "README.md").unlink(missing_ok=True)  # An empty form.

    def merge(self) -> None:
        """Leave the stock model, with the adapter added to its weights."""
        self.share_embedding(is_adapted=False)
        config = self.wrapper.get_base_model().config
        is_tied = getattr(config, "tie_word_embeddings", False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")  # Flan-T5's never were.
            warnings.filterwarnings("ignore", "All adapters are already merged")
            self._merge_into_half_precision()
            self.wrapper.merge_and_unload()
        if is_tied and not hasattr(config, "scale_decoder_outputs"):
            # peft compares only those two, and clears the flag that ties others too, as in T5Gemma and LUKE.
            config.tie_word_embeddings = True

    def _merge_into_half_precision(self) -> None:
        """Much of an adapter's change is under half a bf16 step, and peft's rounding to the nearest would drop it."""
        from peft.tuners.lora import LoraLayer

        generator = torch.Generator().manual_seed(0)
        for layer in self.wrapper.modules():
            if isinstance(layer, LoraLayer):
                weight = getattr(layer.get_base_layer(), "weight", None)
                if weight is not None and (dtype := weight.dtype).itemsize == 2:
                    weight.data = weight.data.float()
                    layer.merge()
                    weight.data = rounded_without_bias(weight.data, dtype, generator)


def adapt(
    model: Model, head: Head, recipe: Recipe, new: Collection[str] = (), added: Sequence[int] = ()
) -> Adapter | None:
    """Leave `requires_grad` only on what the recipe trains.

    `new` names the weights that the checkpoint lacks, and `added` the tokens. Both are always trained.
    """
    frozen = _frozen_layers(model, recipe.freeze)
    if head.reads_media:
        frozen = _frozen_in_media(model, head, recipe.freeze)
        for part in frozen:
            for weight in part.parameters(recurse=False):
                weight.requires_grad_(False)
        return _add_lora(model, head, recipe, frozen, new, added) if recipe.lora else None
    if head is Head.STATES and (pooler := getattr(model, "pooler", None)):  # No embedding reads it.
        pooler.requires_grad_(False)
    if recipe.lora:
        return _add_lora(model, head, recipe, frozen, new, added)
    if recipe.freeze is not None:
        in_layers = {part for stack in stacks(model) for part in stack.modules()}
        tables = {part for part in model.modules() if isinstance(part, nn.Embedding) and part not in in_layers}
        for name, part in model.named_modules():
            if part in frozen or part in tables or any(norm in f".{name}." for norm in _EMBEDDING_NORMS):
                part.requires_grad_(False)
        if added:
            model.get_input_embeddings().requires_grad_(True)
    return None


def rate_factors(model: Model, recipe: Recipe) -> dict[nn.Module, float]:
    """The modules that learn at a multiple of the recipe's rate."""
    return {output_layer(model): recipe.head_factor} if recipe.head_factor else {}


def _frozen_layers(model: Model, count: int | None) -> set[nn.Module]:
    most = max(map(len, stacks(model)), default=0)
    if count and count > most:
        raise SettingsError(f"--freeze is {count}, and the model has {plural(most, 'layer')}. Give {most} or fewer.")
    return {part for stack in stacks(model) for layer in stack[: count or 0] for part in layer.modules()}


def _frozen_in_media(model: Model, head: Head, count: int | None) -> set[nn.Module]:
    """Always a vision tower, and the convolutions that read a waveform. With every layer, all but the output layer."""
    parts, stack = [*model.modules()], main_stack(model)
    if head is Head.IMAGE_TEXT:
        return {*parts} - {*language_part(model).modules()} | _frozen_layers(language_part(model), count)
    convolutions = {*getattr(model.base_model, "feature_extractor", nn.Module()).modules()}
    if count is None:
        return convolutions
    if count > len(stack):
        raise SettingsError(
            f"--freeze is {count}, and the model has {plural(len(stack), 'layer')}. Give {len(stack)} or fewer."
        )
    if count == len(stack) and not head.has_vocabulary:
        return {*parts} - {output_layer(model)}
    return {*parts[: parts.index(stack)], *stack[:count].modules()}


def _add_lora(
    model: Model, head: Head, recipe: Recipe, frozen: set[nn.Module], new: Collection[str], added: Sequence[int]
) -> Adapter:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type=_PEFT_TASKS.get(head),
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_rank,
        use_dora=recipe.lora_variant == "dora",
        use_rslora=recipe.lora_variant == "rslora",
        target_modules=_targets(model, recipe.lora_targets, frozen),
        modules_to_save=_whole_modules(model, head, new) or None,
        trainable_token_indices={name: list(added) for name in tokens.tables(model)} if added else None,
    )
    table = model.get_input_embeddings() if added else None
    names = [name for name, part in model.named_modules(remove_duplicate=False) if part is table and added]
    with quietly(), tokens.tied_as_it_is(model) if added else nullcontext(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it rightly for GPT-2, and says so.
        wrapper = get_peft_model(model, config)
    adapter = Adapter(wrapper, [name for name in names if model.get_submodule(name) is table])
    adapter.share_embedding(is_adapted=True)
    return adapter


def _targets(model: Model, wanted: tuple[str, ...] | None, frozen: set[nn.Module]) -> list[str]:
    names = [name for name, linear in matrices(model).items() if linear not in frozen and _is_a_product(linear)]
    fused = [name for name in names if _is_fused(model, name)]
    names = [name for name in names if name not in fused]
    if not names:
        raise SettingsError("No linear layer is left for LoRA to adapt. Lower --freeze, or leave out --lora.")
    known = sorted({name.rpartition(".")[2] for name in names})
    for ending in wanted or ():
        if not any(name.endswith(f".{ending}") for name in names):
            if any(name.endswith(f".{ending}") for name in fused):
                raise SettingsError(
                    f"--lora-targets names the layer {ending!r}, whose weight a Mamba layer reads directly, so an "
                    f"adapter would have no effect. Give some of {listing(known, 20)}."
                )
            raise SettingsError(
                f"--lora-targets names the layer {ending!r}, which the model lacks.{did_you_mean(ending, known)} Its "
                f"linear layers are {listing(known, 20)}."
            )
    return [name for name in names if not wanted or name.endswith(tuple(f".{ending}" for ending in wanted))]


def _is_a_product(linear: nn.Module) -> bool:
    """Some subclasses of Linear choose experts, or multiply in groups. An adapter's output does not fit theirs."""
    return not type(linear).__name__.endswith(("Router", "GroupedLinear"))


def _is_fused(model: Model, name: str) -> bool:
    """A Mamba layer hands these weights to its scan, and does not call their modules."""
    parent, _, ending = name.rpartition(".")
    return ending in ("out_proj", "dt_proj") and hasattr(model.get_submodule(parent), "A_log")


def _whole_modules(model: Model, head: Head, new: Collection[str]) -> list[str]:
    """A classifier's head, and whatever starts at random, is trained whole and saved with the adapter."""
    names = {name.rpartition(".")[0] for name in new}
    if head is Head.STATES:
        return sorted(names)
    if head in (Head.IMAGE_LABELS, Head.AUDIO_LABELS, Head.CTC):
        heads = [name for name, part in model.named_children() if [*part.parameters()] and not stacks(part)]
        return [*heads, *sorted(name for name in names if name.partition(".")[0] not in heads)]
    if not head.has_vocabulary:
        heads = [name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]]
        others = sorted(name for name in names if name.partition(".")[0] not in heads)
        return [*(name for one in heads for name in _beside_outputs(model, one)), *others]
    output = model.get_output_embeddings()
    return sorted(name for name in names if output not in model.get_submodule(name).modules())


def _beside_outputs(model: Model, head: str) -> list[str]:
    """peft wraps `qa_outputs` itself, and cannot merge one wrapper inside another, as BigBird's head would have."""
    parts = dict(model.get_submodule(head).named_children())
    return [f"{head}.{name}" for name in parts if [*parts[name].parameters()]] if "qa_outputs" in parts else [head]
