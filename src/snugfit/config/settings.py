"""The kinds of setting. Flags, config files and docs/reference/settings.md all come from these fields."""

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
    """The settings that change the result. `None` leaves the choice to snugfit, and the run records what it chose.

    Pass them to `train`, `plan`, `check` and `sweep` as keywords. The class checks values and shows the defaults.

    Example:
        ```python
        import snugfit

        recipe = snugfit.Recipe(epochs=2, lora=True)
        print(recipe.epochs, recipe.lora_rank, recipe.optimizer)
        ```
    """

    model: str | None = _setting(
        None,
        values.model,
        "NAME",
        "The pretrained model: a Hugging Face Hub name or a local folder. Default: chosen by task and device.",
    )
    task: str | None = _setting(
        None,
        lambda given: values.one_of(*task_names())(given),
        "TASK",
        f"One of {', '.join(task_names())}. For NER use tagging; for SFT of an LLM use chat. Default: inferred from "
        "the data.",
    )
    text: tuple[str, ...] | None = _setting(
        None,
        values.columns,
        "COL",
        "Input column of text, images or audio, by name or by position from 1; repeat for several. Default: inferred.",
    )
    label: tuple[str, ...] | None = _setting(
        None,
        values.columns,
        "COL",
        "Label or target column, or a file with one label per line; repeat for several columns. Default: inferred.",
    )
    label_names: tuple[str, ...] | None = _setting(
        None, values.label_names, "FILE", "A file of names for numbered labels, one per line."
    )
    keep_labels: bool = _switch(
        False, "Keep the labels of a --model that is a trained classifier, also those that the data has no rows for."
    )
    weight: str | None = _setting(
        None, values.column, "COLUMN", "Sample weights: a column of numbers that multiply the training rows' losses."
    )
    prompt: str | None = _setting(
        None,
        values.text,
        "TEMPLATE",
        "Prompt template for a generative model, with column names in braces, such as 'summarize: {dialogue}'.",
    )
    header: bool | None = _switch(
        None, "Whether the first row of a CSV or other delimited file holds the column names. Default: inferred."
    )
    encoding: str | None = _setting(
        None,
        values.encoding,
        "NAME",
        "Character encoding of text files that are not Unicode, such as cp1251. Default: inferred.",
    )
    skip_bad_rows: bool = _switch(
        False, "Leave out rows that cannot be used, such as those with no label, and list them."
    )
    sample: int | None = _setting(None, values.whole(2), "N", "Use only a random sample of N rows of DATA.")
    shuffle_buffer: int = _setting(
        10_000,
        values.whole(1),
        "N",
        "Size in rows of the shuffle buffer for a streaming dataset or other endless iterable.",
    )
    eval_size: float | None = _setting(
        None,
        values.number(0, 1),
        "SHARE",
        "Fraction of rows held out for validation when there is no --eval. Default: a quarter, up to 300 rows; a tenth "
        "from 3,000 rows on, and in embedding and reranking.",
    )
    few_shot: bool | None = _switch(
        None,
        "Few-shot classification: train on every row, score by cross-validation, and fine-tune only if that helps. "
        "Default: on for a sentence embedding model and up to 40 rows a class.",
    )
    split_by: str | None = _setting(
        None,
        values.column,
        "COLUMN",
        "Group split: rows with the same value in this column stay in the same split. If it holds dates, the "
        "latest rows are held out for validation.",
    )
    fold: str | None = _setting(
        None, values.fold, "N/K", "Cross-validation: validate on fold N of K, in place of --eval-size."
    )
    split_seed: int | None = _setting(
        None, values.whole(0), "N", "Random seed for the validation split and for --sample. Default: --seed."
    )
    preset: str = _setting(
        "balanced",
        values.one_of("fast", "balanced", "best"),
        "NAME",
        "Speed against quality, for the settings that you leave out: fast, balanced or best.",
    )
    time: float | None = _setting(
        None, values.duration, "TIME", "Time budget, such as 10m: train for fewer steps if needed to finish within it."
    )
    epochs: float | None = _setting(
        None,
        values.number(0, above=True),
        "N",
        "Passes over the training data. Default: 3; up to 20 on a small dataset if the task adds a new head; 1 in "
        "preference, reward and grpo.",
    )
    max_steps: int | None = _setting(
        None, values.whole(1), "N", "Train for this many optimizer steps. Overrides --epochs."
    )
    batch_size: int | None = _setting(
        None,
        values.whole(1),
        "N",
        "Effective batch size: rows per optimizer step, across all devices. Gradient accumulation is automatic. "
        "Default: 16; 32 for classification, multi-label, regression and embedding on 1,000 rows or more.",
    )
    lr: float | None = _setting(
        None,
        values.number(0, above=True),
        "X",
        "Peak learning rate. Default: chosen by model size and task; with LoRA 3e-4 (5e-4 for T5; 1e-4 in preference "
        "and grpo).",
    )
    head_factor: float | None = _setting(
        None,
        values.number(0, above=True),
        "X",
        "Learning rate of the output layer, as a multiple of --lr. Default: 1; 10 for 10 labels or more and for "
        "a small classifier or tagger, with adamw and none of --lr, --lora and a fitted head.",
    )
    fit_head: bool | None = _switch(
        None,
        "Linear probing before fine-tuning: start a classifier from an output layer fitted on frozen embeddings. "
        "Default: on for a sentence embedding model and up to 100 rows a class, with neither --lr nor --lora.",
    )
    max_length: int | None = _setting(
        None,
        values.whole(4),
        "N",
        "Maximum sequence length in tokens; longer texts are truncated or split, depending on the task. Default: the "
        "model's limit, at most 512; 384 in extractive-qa; 1,024 in chat. In audio-classification a second has 50.",
    )
    keep: str = _setting(
        "head",
        values.one_of("head", "tail", "head-tail", "all"),
        "PART",
        "Truncation: which part of a text that is too long to keep: head, tail or head-tail. With all, a "
        "classifier or regressor averages over windows that cover the whole text.",
    )
    stride: int | None = _setting(
        None,
        values.whole(0),
        "N",
        "Overlap in tokens between the sliding windows of a long text. Default: a third of a window.",
    )
    max_target_length: int | None = _setting(
        None,
        values.whole(2),
        "N",
        "Maximum length in tokens of a seq2seq target, or of an answer that grpo samples. Default: 256.",
    )
    source_language: str | None = _setting(
        None,
        values.name,
        "CODE",
        "Language that M2M100, mBART or NLLB translates from, or that is spoken in speech-recognition, such as en. "
        "Default: from the column's name, or from the transcripts.",
    )
    target_language: str | None = _setting(
        None,
        values.name,
        "CODE",
        "Language that M2M100, mBART or NLLB translates to, such as de or deu_Latn. Default: from the column's name.",
    )
    special_tokens: bool | None = _switch(
        None, "Read a special token in a text, such as </s>, as that token. Default: treat it as plain text."
    )
    augment: str | None = _setting(
        None,
        values.one_of("none", "crop", "crop-flip"),
        "KIND",
        "Augmentation of training images: none, crop for random crops, or crop-flip to mirror half of them too. "
        "Default: crop in image-classification, unless only the output layer trains.",
    )
    image_size: int | None = _setting(
        None,
        values.whole(1),
        "PIXELS",
        "In image-chat, the longest side that images are scaled to. Default: enough for the data's images, up to the "
        "model's own.",
    )
    mask_share: float = _setting(
        0.15, values.number(0, 1, above=True), "X", "Masking probability: the fraction of tokens that masked-lm masks."
    )
    seed: int = _setting(
        42, values.whole(0), "N", "Random seed for the validation split, shuffling, dropout and the new head's weights."
    )
    precision: str | None = _setting(
        None,
        values.one_of("fp32", "bf16", "fp16"),
        "P",
        "Mixed precision: bf16 or fp16, or fp32 for none. Default: bf16 or fp16 on a GPU that is faster with it, "
        "bf16 on AMD CPUs from Zen 5 on, and otherwise fp32.",
    )
    lora: bool = _switch(
        False, "LoRA (PEFT): train low-rank adapters and any new head, and freeze the other parameters."
    )
    lora_rank: int = _setting(16, values.whole(1), "N", "Rank (r) of the LoRA adapters.")
    lora_alpha: float | None = _setting(
        None,
        values.number(0, above=True),
        "X",
        "LoRA alpha: adapters are scaled by alpha / rank. Default: twice the rank.",
    )
    lora_targets: tuple[str, ...] | None = _setting(
        None, values.names, "NAMES", "LoRA target modules, such as 'q_proj,v_proj'. Default: every linear layer."
    )
    lora_variant: str | None = _setting(
        None,
        values.one_of("dora", "rslora"),
        "NAME",
        "dora also trains each weight's magnitude (DoRA). rslora scales adapters by alpha / sqrt(rank) "
        "(rank-stabilised LoRA). Default: plain LoRA.",
    )
    base_precision: str | None = _setting(
        None,
        values.one_of("fp32", "bf16", "fp16", "4bit"),
        "P",
        "Precision of the base weights that LoRA freezes: fp32, bf16, fp16, or 4bit for quantization (QLoRA). "
        "Default: half precision on a GPU, otherwise fp32.",
    )
    freeze: int | None = _setting(None, values.whole(0), "N", "Freeze the embeddings and the lowest N layers.")
    optimizer: str = _setting("adamw", values.one_of(*OPTIMIZERS), "NAME", f"One of {', '.join(OPTIMIZERS)}.")
    galore_rank: int | None = _setting(
        None, values.whole(1), "N", "Rank of GaLore's projection. Default: a quarter of the hidden size, at most 128."
    )
    galore_every: int = _setting(200, values.whole(1), "STEPS", "Steps between updates of GaLore's projection.")
    schedule: str = _setting(
        "linear",
        values.one_of("linear", "cosine", "constant"),
        "NAME",
        "Learning rate schedule after warmup: linear, cosine or constant.",
    )
    warmup: float = _setting(
        0.1,
        values.number(0),
        "X",
        "Learning rate warmup: a fraction of all steps if under 1, otherwise a number of steps.",
    )
    weight_decay: float = _setting(
        0.01, values.number(0), "X", "Weight decay, for all parameters except biases and normalization layers."
    )
    clip_norm: float = _setting(
        1.0, values.number(0), "X", "Gradient clipping: the maximum gradient norm; 0 turns clipping off."
    )
    label_smoothing: float = _setting(
        0.0, values.number(0, 1), "X", "Label smoothing: the fraction of each target that is spread over all labels."
    )
    loss: str | None = _setting(
        None,
        values.name,
        "NAME",
        "Training loss. For a classifier or regressor: focal, or FILE.py:FUNCTION that gives each row's loss. For a "
        "reranker: pointwise or listwise. Default: cross-entropy; squared error for a regressor; listwise for a "
        "reranker.",
    )
    hard_negatives: int | None = _setting(
        None,
        values.whole(0),
        "N",
        "Hard negative mining: add to each query the N wrong documents that rank highest. Default: 0; for a reranker, "
        "4 where a query has no negatives.",
    )
    matryoshka: tuple[int, ...] | None = _setting(
        None,
        values.sizes,
        "SIZES",
        "Matryoshka embeddings: also train the first so many dimensions to work alone, such as 256,128,64.",
    )
    query_prompt: str | None = _setting(
        None, values.prefix, "TEXT", "Text that an embedding model reads before each query. Default: the model's own."
    )
    document_prompt: str | None = _setting(
        None,
        values.prefix,
        "TEXT",
        "Text that an embedding model reads before each document. Default: the model's own.",
    )
    teacher: str | None = _setting(
        None,
        values.name,
        "RUN",
        "Knowledge distillation: a trained classifier, regressor or decoder whose outputs the model also learns.",
    )
    unlabelled: str | None = _setting(
        None, values.name, "FILE", "A file of further texts, with no labels, on which to learn from the --teacher."
    )
    method: str | None = _setting(
        None,
        values.one_of("dpo", "ipo", "simpo", "orpo", "kto"),
        "NAME",
        "Preference tuning method: dpo, ipo, simpo, orpo or kto. Default: dpo for pairs, kto for labelled answers.",
    )
    beta: float | None = _setting(
        None,
        values.number(0),
        "X",
        "How closely the model is held to the one that it starts from. Default: 0.1; 2 for simpo; in grpo, where it "
        "weighs the KL penalty, 0.",
    )
    reward: tuple[str, ...] | None = _setting(
        None,
        values.rewards,
        "REWARD",
        "A reward for grpo: FILE.py:FUNCTION, exact, regex=PATTERN, json, or a reward model's run; repeat for several.",
    )
    reward_weights: tuple[float, ...] | None = _setting(
        None, values.numbers, "WEIGHTS", "A weight for each --reward, such as 1,0.5. Default: 1 for each."
    )
    group_size: int = _setting(8, values.whole(2), "N", "Number of answers that grpo samples for each prompt.")
    sample_temperature: float = _setting(1.0, values.number(0, above=True), "X", "Temperature of grpo's samples.")
    class_weights: str | dict[str, float] | None = _setting(
        None,
        values.class_weights,
        "WEIGHTS",
        "Loss weights for imbalanced classes: 'balanced', or weights such as 'spam=5,ham=1'.",
    )
    eval_every: int | None = _setting(
        None, values.whole(1), "STEPS", "Steps between evaluations on the validation data. Default: once per epoch."
    )
    eval_cap: int = _setting(
        2000,
        values.whole(0),
        "N",
        "Maximum number of validation rows scored during training; 0 for all. The final evaluation scores all.",
    )
    metric: str | None = _setting(
        None,
        values.name,
        "NAME",
        "Validation metric for choosing the best weights and for early stopping: one of the task's metrics, auc, "
        "kappa or FILE.py:FUNCTION. Default: the task's first metric.",
    )
    keep_best: bool = _switch(True, "Save the weights with the best validation score, not those of the last step.")
    calibrate: bool = _switch(
        True,
        "Calibrate a classifier's probabilities on the validation data, if it has 100 rows or more and "
        "cross-validation on them shows a gain.",
    )
    out_of_scope: bool = _switch(
        False, "Out-of-distribution detection: give each of a classifier's predictions an out_of_scope score."
    )
    patience: int | None = _setting(
        None, values.whole(1), "N", "Early stopping: stop after this many evaluations with no improvement."
    )
    # No flag sets this. A run stored before format 6 has 1, and resumes with the rows and tokens that it started with.
    # One of format 6 has 2. Both calibrate without cross-validation. One of format 7 has 3, and the defaults of then.
    # One of format 8 has 4, with which no table is inferred to be for an embedding model or for KTO.
    data_version: int = _setting(5, values.whole(1), "N", "")

    @property
    def data_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed


@dataclass(frozen=True, kw_only=True)
class Execution(_Settings):
    """The settings that change how the work is done, and not its result. `None` leaves the choice to the planner.

    Pass them to `train`, `plan` and `sweep` as keywords. The class checks values and shows the defaults.

    Example:
        ```python
        import snugfit

        execution = snugfit.Execution(device="cpu", memory="2GiB")
        print(execution.memory, execution.checkpoint_every)
        ```
    """

    device: str | None = _setting(
        None,
        values.device,
        "NAME",
        "cpu, cuda, cuda:N, mps (Apple silicon), xla (TPU) or xpu (Intel GPU). Default: the fastest available.",
    )
    memory: int | None = _setting(
        None,
        values.size,
        "SIZE",
        "Memory budget of each process, such as 2GiB: GPU memory, or RAM on a CPU. Work is sized to fit it, to avoid "
        "out of memory (OOM) errors. Default: most of the free memory.",
    )
    processes: int | None = _setting(
        None,
        values.whole(1),
        "N",
        "Multi-GPU data parallelism, as in DDP: split each batch among N processes, one per device. Default: the "
        "number that a launcher such as torchrun started, or 1.",
    )
    shard: str | None = _setting(
        None,
        values.shard,
        "WAY",
        "Shard the model across the processes: fsdp, zero1 to zero3 (DeepSpeed ZeRO), tensor (tensor parallelism) or "
        "none. Default: fsdp if the model does not fit otherwise.",
    )
    micro_tokens: int | None = _setting(
        None,
        values.whole(1),
        "N",
        "Gradient accumulation: the size of each micro-batch, in tokens. Default: chosen to fit the memory budget.",
    )
    recompute: bool | None = _switch(
        None,
        "Gradient checkpointing: recompute activations in the backward pass to save memory. Default: on if memory is "
        "short.",
    )
    offload: bool | None = _switch(
        None,
        "Offload the optimizer state to CPU memory, or to disk when training on a CPU. Default: on if memory is short.",
    )
    speedups: bool = _switch(
        True, "Use padding-free batches, fused GPU kernels and other speed-ups where the model supports them."
    )
    fixed_shapes: bool | None = _switch(
        None,
        "Pad micro-batches to a few static shapes, for XLA or CUDA graphs. Default: on for XLA, and for CUDA if "
        "faster.",
    )
    checkpoint_every: int | str = _setting(
        "10m", values.steps_or_duration, "STEPS|TIME", "How often to save a checkpoint: a number of steps, or a time."
    )
    keep_checkpoints: int = _setting(2, values.whole(1), "N", "Number of recent checkpoints to keep during training.")
    stop_after: float | None = _setting(
        None,
        values.duration,
        "TIME",
        "Save a checkpoint and exit after this long, such as 11h. Continue with --resume.",
    )
    track: tuple[str, ...] | None = _setting(
        None,
        values.some_of(*TRACKERS),
        "NAMES",
        f"Experiment trackers to log to, separated by commas: {', '.join(TRACKERS)}.",
    )


@dataclass(frozen=True, kw_only=True)
class Generation(_Settings):
    """The settings for generating text. With none of them set, decoding is greedy.

    Pass them to `Run.predict`, `Run.predict_rows` and `Run.evaluate` as keywords.

    Example:
        ```python
        import snugfit

        chat = snugfit.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(chat.predict("Where is my order?", max_new_tokens=16, temperature=0.7, top_p=0.9))
        ```
    """

    max_new_tokens: int | None = _setting(
        None,
        values.whole(1),
        "N",
        "Maximum number of tokens to generate. Default: 1.5 times the longest training target, at least 32.",
    )
    beams: int = _setting(1, values.whole(1), "N", "Number of beams for beam search; 1 for none.")
    temperature: float = _setting(0.0, values.number(0), "X", "Sampling temperature; 0 turns sampling off.")
    top_p: float = _setting(
        1.0, values.share, "X", "Nucleus sampling: sample from the most likely tokens whose probabilities add up to X."
    )
    top_k: int | None = _setting(None, values.whole(1), "N", "Top-k sampling: sample from the N most likely tokens.")
    seed: int = _setting(
        42, values.whole(0), "N", "Random seed for sampling. Each row's output depends on it and on the row's position."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beams > 1 and self.temperature:
            raise SettingsError("Beam search and sampling cannot be combined. Give --beams or --temperature, not both.")
        if (self.top_p < 1 or self.top_k) and not self.temperature:
            raise SettingsError("--top-p and --top-k apply to sampling. Add a --temperature, such as 0.8.")
