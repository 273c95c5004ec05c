"""The kinds of setting. Flags, config files and docs/settings.md all come from these fields."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any

from snugfit.config import values
from snugfit.errors import SettingsError
from snugfit.tasks.registry import task_names

OPTIMIZERS = ("adamw", "adafactor", "sgd", "adamw-8bit", "galore")
TRACKERS = ("tensorboard", "mlflow", "wandb")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parsed(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    """`parse` is one of those in `values`. None stays None."""
    try:
        return None if value is None else parse(value)
    except ValueError as expected:
        raise SettingsError(f"{flag(name)} cannot be {value!r}. Give {expected}.") from None


def help_text(setting: Field[Any]) -> str:
    default = "on" if setting.default is True else setting.default
    return setting.metadata["help"] + ("" if default is None or default is False else f" Default: {default}.")


def _setting(default: Any, parse: Callable[[Any], Any], metavar: str, text: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": text})


def _switch(default: bool | None, text: str) -> Any:
    return _setting(default, values.switch, "", text)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            checked = setting.default if value is None else parsed(setting.name, setting.metadata["parse"], value)
            object.__setattr__(self, setting.name, checked)


@dataclass(frozen=True, kw_only=True)
class Recipe(_Settings):
    """Whatever changes the result. `None` leaves the choice to snugfit, and the run records what it chose."""

    model: str | None = _setting(None, values.model, "NAME", "Hub name or folder. Default: by task and device.")
    task: str | None = _setting(
        None,
        lambda given: values.one_of(*task_names())(given),
        "TASK",
        f"{', '.join(task_names())}. Default: inferred.",
    )
    text: tuple[str, ...] | None = _setting(
        None, values.columns, "COL", "Text column, by name or number from 1; repeat for several. Default: inferred."
    )
    label: tuple[str, ...] | None = _setting(
        None,
        values.columns,
        "COL",
        "Label or target column, or a file with a label a line; repeat for several columns. Default: inferred.",
    )
    label_names: tuple[str, ...] | None = _setting(
        None, values.label_names, "FILE", "Names for numbered labels, one a line."
    )
    prompt: str | None = _setting(
        None, values.text, "TEMPLATE", "What a generative model is given, such as 'summarize: {dialogue}'."
    )
    header: bool | None = _switch(None, "Whether a delimited file's first row names its columns. Default: inferred.")
    encoding: str | None = _setting(
        None, values.encoding, "NAME", "Of text files that are not Unicode, such as cp1251. Default: inferred."
    )
    skip_bad_rows: bool = _switch(
        False, "Leave out rows that cannot be used, such as those with no label, and list them."
    )
    sample: int | None = _setting(None, values.whole(2), "N", "Use only so many rows of DATA, picked by the seed.")
    shuffle_buffer: int = _setting(
        10_000, values.whole(1), "N", "Rows that an endless iterable is read ahead, to shuffle it."
    )
    eval_size: float = _setting(0.25, values.number(0, 1), "SHARE", "Share of rows held out when there is no --eval.")
    split_by: str | None = _setting(
        None, values.column, "COLUMN", "Keep rows with one value here on one side; if dates, hold out the latest."
    )
    fold: str | None = _setting(None, values.fold, "N/K", "Hold out fold N of K, in place of --eval-size.")
    split_seed: int | None = _setting(None, values.whole(0), "N", "Decides the split and any sample. Default: --seed.")
    preset: str = _setting(
        "balanced", values.one_of("fast", "balanced", "best"), "NAME", "For what is not given: fast, balanced or best."
    )
    time: float | None = _setting(None, values.duration, "TIME", "Take fewer steps if need be, to end in this time.")
    epochs: float | None = _setting(
        None, values.number(0, above=True), "N", "Passes over the data. Default: 3; up to 20 for few labels."
    )
    max_steps: int | None = _setting(None, values.whole(1), "N", "Train for this many steps, whatever --epochs says.")
    batch_size: int | None = _setting(
        None, values.whole(1), "N", "Rows a step, whatever the memory. Default: 16; 32 to label 1,000 rows or more."
    )
    lr: float | None = _setting(None, values.number(0, above=True), "X", "Peak learning rate. Default: by model size.")
    head_factor: float | None = _setting(
        None,
        values.number(0, above=True),
        "X",
        "The output layer's rate, as a multiple of --lr. Default: 1; with no --lr, 10 for 10 labels or more.",
    )
    max_length: int | None = _setting(
        None,
        values.whole(4),
        "N",
        "Tokens in a row or a window. Default: the model's limit, at most 512; 384 in extractive-qa; 1,024 in chat.",
    )
    keep: str = _setting(
        "head",
        values.one_of("head", "tail", "head-tail"),
        "PART",
        "Of a text that is too long: head, tail or head-tail.",
    )
    stride: int | None = _setting(
        None, values.whole(0), "N", "Tokens that two windows of a long text share. Default: a third of a window."
    )
    max_target_length: int | None = _setting(
        None, values.whole(2), "N", "Tokens kept of a seq2seq target. Default: 256."
    )
    source_language: str | None = _setting(
        None, values.name, "CODE", "What M2M100, mBART or NLLB reads, such as en. Default: from the column's name."
    )
    target_language: str | None = _setting(
        None, values.name, "CODE", "What it writes, such as de or deu_Latn. Default: from the column's name."
    )
    special_tokens: bool | None = _switch(
        None, "Read a special token in a text, such as </s>, as that token. Default: it stays text."
    )
    mask_share: float = _setting(0.15, values.number(0, 1, above=True), "X", "Share of tokens that masked-lm hides.")
    seed: int = _setting(42, values.whole(0), "N", "Decides the split, the order of rows, dropout and the new head.")
    precision: str | None = _setting(
        None, values.one_of("fp32", "bf16", "fp16"), "P", "fp32, bf16 or fp16. Default: by device."
    )
    lora: bool = _switch(False, "Train low-rank adapters and any new head, and freeze the rest.")
    lora_rank: int = _setting(16, values.whole(1), "N", "The adapters' rank.")
    lora_alpha: float | None = _setting(
        None, values.number(0, above=True), "X", "Adapters are scaled by this over the rank. Default: twice the rank."
    )
    lora_targets: tuple[str, ...] | None = _setting(
        None, values.names, "NAMES", "Layers to adapt, such as 'q_proj,v_proj'. Default: every linear layer."
    )
    base_precision: str | None = _setting(
        None,
        values.one_of("fp32", "bf16", "fp16", "4bit"),
        "P",
        "Of weights frozen by LoRA: fp32, bf16, fp16 or 4bit. Default: half precision on a GPU.",
    )
    freeze: int | None = _setting(None, values.whole(0), "N", "Freeze the embeddings and the lowest N layers.")
    optimizer: str = _setting("adamw", values.one_of(*OPTIMIZERS), "NAME", f"{', '.join(OPTIMIZERS)}.")
    galore_rank: int | None = _setting(
        None, values.whole(1), "N", "Rank of GaLore's projection. Default: a quarter of the width, at most 128."
    )
    galore_every: int = _setting(200, values.whole(1), "STEPS", "Steps between GaLore's new projections.")
    schedule: str = _setting(
        "linear", values.one_of("linear", "cosine", "constant"), "NAME", "linear, cosine or constant, after warm-up."
    )
    warmup: float = _setting(0.1, values.number(0), "X", "Warm-up: a share of the steps if under 1, else a count.")
    weight_decay: float = _setting(0.01, values.number(0), "X", "Decay of all weights but biases and norms.")
    clip_norm: float = _setting(1.0, values.number(0), "X", "Largest gradient norm; 0 turns clipping off.")
    label_smoothing: float = _setting(0.0, values.number(0, 1), "X", "Share of each label spread over all labels.")
    class_weights: str | dict[str, float] | None = _setting(
        None, values.class_weights, "WEIGHTS", "'balanced', or weights such as 'spam=5,ham=1'."
    )
    eval_every: int | None = _setting(None, values.whole(1), "STEPS", "Steps between evaluations. Default: an epoch.")
    eval_cap: int = _setting(
        2000, values.whole(0), "N", "Most rows in an evaluation during training; 0 for all. The final one has all."
    )
    metric: str | None = _setting(
        None,
        values.name,
        "NAME",
        "The score that picks the best weights: one of the task's, auc, kappa or FILE.py:FUNCTION. Default: its first.",
    )
    keep_best: bool = _switch(True, "Keep the weights of the best evaluation, not the last ones.")
    calibrate: bool = _switch(True, "Rescale a classifier's probabilities to fit 100 or more validation rows.")
    patience: int | None = _setting(None, values.whole(1), "N", "Stop after this many evaluations with no gain.")
    # No flag sets this. A run stored before format 6 has 1, and resumes with the rows and tokens that it started with.
    data_version: int = _setting(2, values.whole(1), "N", "")

    @property
    def data_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed


@dataclass(frozen=True, kw_only=True)
class Execution(_Settings):
    """Whatever must not change the result. `None` leaves the choice to the planner."""

    device: str | None = _setting(
        None, values.device, "NAME", "cpu, cuda, cuda:N, mps, xla or xpu. Default: the fastest."
    )
    memory: int | None = _setting(
        None, values.size, "SIZE", "Ceiling on each process, such as 2GiB. Default: most of what is free."
    )
    processes: int | None = _setting(
        None, values.whole(1), "N", "Share each step among so many, one for each device. Default: a launcher's, or 1."
    )
    shard: str | None = _setting(
        None, values.shard, "WAY", "Cut the model among them: fsdp, zero1 to zero3, tensor or none. Default: planned."
    )
    micro_tokens: int | None = _setting(None, values.whole(1), "N", "Tokens in a micro-batch. Default: planned.")
    recompute: bool | None = _switch(None, "Gradient checkpointing. Default: planned.")
    offload: bool | None = _switch(None, "Keep optimizer state on the host, or on disk on a CPU. Default: planned.")
    speedups: bool = _switch(True, "Use the tuned path where the model has one.")
    fixed_shapes: bool | None = _switch(
        None, "Use a few shapes; on CUDA, as graphs. Default: on XLA, and on CUDA if faster."
    )
    checkpoint_every: int | str = _setting(
        "10m", values.steps_or_duration, "STEPS|TIME", "Steps or time between checkpoints."
    )
    keep_checkpoints: int = _setting(2, values.whole(1), "N", "Checkpoints kept while a run goes on.")
    stop_after: float | None = _setting(None, values.duration, "TIME", "Save and exit after this long, such as 11h.")
    track: tuple[str, ...] | None = _setting(
        None, values.some_of(*TRACKERS), "NAMES", f"Also log to these, with commas between: {', '.join(TRACKERS)}."
    )


@dataclass(frozen=True, kw_only=True)
class Generation(_Settings):
    """How a model writes. With none of these set, it takes the likeliest token each time."""

    max_new_tokens: int | None = _setting(
        None, values.whole(1), "N", "Most tokens to write. Default: half as many again as the longest trained target."
    )
    beams: int = _setting(1, values.whole(1), "N", "Width of the beam search.")
    temperature: float = _setting(0.0, values.number(0), "X", "Above 0, sample at this temperature.")
    top_p: float = _setting(1.0, values.share, "X", "Sample from the likeliest tokens that add up to this.")
    top_k: int | None = _setting(None, values.whole(1), "N", "Sample from this many of the likeliest tokens.")
    seed: int = _setting(42, values.whole(0), "N", "With a row's number, decides its sample.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beams > 1 and self.temperature:
            raise SettingsError("--beams searches and --temperature samples. Give one of the two.")
        if (self.top_p < 1 or self.top_k) and not self.temperature:
            raise SettingsError("--top-p and --top-k apply to sampling. Add a --temperature, such as 0.8.")
