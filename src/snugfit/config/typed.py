"""The settings as keywords, for editors and type checkers. Each has the types that its parser in `values` accepts.

None stands for the default. tests/api/test_typed_keywords.py holds these to the fields in `settings`.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Columns = str | int | list[str] | list[int] | list[str | int] | tuple[str | int, ...]
Reward = str | PathLike[str] | Callable[..., Any]
Names = str | list[str] | tuple[str, ...]


class FitSettings(TypedDict, total=False):
    """Those that apply to any torch module."""

    shuffle_buffer: int | None
    epochs: float | None
    max_steps: int | None
    batch_size: int | None
    lr: float | None
    seed: int | None
    precision: Literal["fp32", "bf16", "fp16"] | None
    optimizer: Literal["adamw", "adafactor", "sgd", "adamw-8bit", "galore"] | None
    galore_rank: int | None
    galore_every: int | None
    schedule: Literal["linear", "cosine", "constant"] | None
    warmup: float | None
    weight_decay: float | None
    clip_norm: float | None
    eval_every: int | None
    keep_best: bool | None
    patience: int | None
    device: str | None
    memory: int | str | None
    micro_tokens: int | None
    offload: bool | None
    checkpoint_every: int | str | None
    keep_checkpoints: int | None
    stop_after: float | str | None
    track: Names | None


class SweepSettings(FitSettings, total=False):
    """All but `time`, which is a sweep's own argument."""

    model: str | PathLike[str] | None
    task: str | None
    text: Columns | None
    label: Columns | None
    label_names: Names | PathLike[str] | None
    keep_labels: bool | None
    weight: str | int | None
    prompt: str | None
    header: bool | None
    encoding: str | None
    skip_bad_rows: bool | None
    sample: int | None
    eval_size: float | None
    few_shot: bool | None
    split_by: str | int | None
    fold: str | None
    split_seed: int | None
    preset: Literal["fast", "balanced", "best"] | None
    head_factor: float | None
    fit_head: bool | None
    teacher: str | PathLike[str] | None
    unlabelled: str | PathLike[str] | None
    max_length: int | None
    keep: Literal["head", "tail", "head-tail", "all"] | None
    stride: int | None
    max_target_length: int | None
    source_language: str | None
    target_language: str | None
    special_tokens: bool | None
    augment: Literal["none", "crop", "crop-flip"] | None
    image_size: int | None
    mask_share: float | None
    lora: bool | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: Names | None
    lora_variant: Literal["dora", "rslora"] | None
    base_precision: Literal["fp32", "bf16", "fp16", "4bit"] | None
    freeze: int | None
    label_smoothing: float | None
    loss: str | Callable[..., Any] | None
    hard_negatives: int | None
    matryoshka: str | int | list[int] | tuple[int, ...] | None
    query_prompt: str | None
    document_prompt: str | None
    method: Literal["dpo", "ipo", "simpo", "orpo", "kto"] | None
    beta: float | None
    reward: Reward | Sequence[Reward] | None
    reward_weights: str | Sequence[float] | None
    group_size: int | None
    sample_temperature: float | None
    class_weights: str | Mapping[Any, float] | None
    eval_cap: int | None
    metric: str | Callable[..., float] | None
    calibrate: bool | None
    out_of_scope: bool | None
    processes: int | None
    shard: Literal["fsdp", "zero1", "zero2", "zero3", "tensor", "none"] | None
    recompute: bool | None
    speedups: bool | None
    fixed_shapes: bool | None


class TrainSettings(SweepSettings, total=False):
    """The fields of `Recipe` and `Execution`."""

    time: float | str | None


class PreviewSettings(TrainSettings, total=False):
    """`plan` and `check` accept `out` and ignore it, so that they take the same call as `train`."""

    out: str | PathLike[str] | None


class GenerationSettings(TypedDict, total=False):
    """The fields of `Generation`."""

    max_new_tokens: int | None
    beams: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
