"""TRL's DPOConfig and GRPOConfig, with the arguments that are commonly set. Any other is refused by name."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, TypeVar

from snugfit.compat.arguments import TrainingArguments, adopted
from snugfit.errors import SettingsError, listing

Config = TypeVar("Config", bound="AlignmentConfig")


@dataclass(repr=False)
class AlignmentConfig(TrainingArguments):
    _VALID_DICT_FIELDS: ClassVar[Any] = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]
    _CHOICES: ClassVar[dict[str, tuple[object, ...]]] = {}

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = None
    remove_unused_columns: bool = False
    # The command-line parser needs `dict` bare.
    model_init_kwargs: dict | str | None = None  # type: ignore[type-arg]
    trust_remote_code: bool = False

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if unknown := sorted(keywords.keys() - {field.name for field in fields(cls)}):
            raise SettingsError(f"{cls.__name__} does not support {listing(unknown)}. Leave that out.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        self.remove_unused_columns = False
        for name, choices in (self._CHOICES | {"label_smoothing_factor": (0,)}).items():
            if (value := getattr(self, name)) not in choices:
                raise SettingsError(f"{name}={value!r} is not supported. Give {' or '.join(map(repr, choices))}.")
        super().__post_init__()


def config_of(kind: type[Config], args: Any, model_name: str) -> Config:
    """From any kind of arguments, or none. TRL's own config may differ from its defaults only where this one can."""
    if isinstance(args, kind):
        return args
    if args is None:
        name = f"{model_name.rstrip('/').rpartition('/')[2]}-{kind.__name__.removesuffix('Config')}"
        return kind(output_dir=name)
    known, given = {field.name for field in fields(kind) if field.init}, vars(adopted(args))
    named = {field.name for field in fields(args) if field.init}
    kept = {name: value for name, value in given.items() if name in known}
    if own := sorted(named - known):
        usual = type(args)(**{name: getattr(args, name) for name in named & known})
        if changed := [name for name in own if getattr(args, name) != getattr(usual, name)]:
            raise SettingsError(f"{kind.__name__} does not support {listing(changed)}. Leave that out.")
    return kind(**kept)


@dataclass(repr=False)
class DPOConfig(AlignmentConfig):
    """docs/how-to/trl-trainers.md says what becomes of each."""

    _CHOICES: ClassVar[dict[str, tuple[object, ...]]] = {
        "loss_type": ("sigmoid", "ipo"),
        "truncation_mode": ("keep_start", "keep_end"),
        "label_smoothing": (0,),
        "disable_dropout": (True,),
    }

    beta: float = 0.1
    loss_type: Any = "sigmoid"
    label_smoothing: float = 0.0
    max_length: int | None = 1024
    max_prompt_length: int | None = None
    truncation_mode: str = "keep_start"
    disable_dropout: bool = True
    dataset_num_proc: int | None = None
    precompute_ref_log_probs: bool = False
    padding_free: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.loss_type, list) and len(self.loss_type) == 1:
            [self.loss_type] = self.loss_type
        if self.beta <= 0:
            raise SettingsError(f"beta={self.beta} would teach no preference. Give a number above 0, such as 0.1.")
        super().__post_init__()


@dataclass(repr=False)
class GRPOConfig(AlignmentConfig):
    """docs/how-to/trl-trainers.md says what becomes of each."""

    _CHOICES: ClassVar[dict[str, tuple[object, ...]]] = {
        "loss_type": ("dapo", "grpo", "dr_grpo"),
        "scale_rewards": ("group", "batch", "none"),
        "num_iterations": (1,),
        "use_vllm": (False,),
        "repetition_penalty": (1,),
    }

    num_generations: int = 8
    max_completion_length: int = 512
    max_prompt_length: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    repetition_penalty: float = 1.0
    beta: float = 0.0
    reward_weights: list[float] | None = None
    loss_type: str = "dapo"
    scale_rewards: Any = "group"
    mask_truncated_completions: bool = False
    shuffle_dataset: bool = True
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    disable_dropout: bool = False
    use_vllm: bool = False
    log_completions: bool = False

    def __post_init__(self) -> None:
        self.scale_rewards = {True: "group", False: "none"}.get(self.scale_rewards, self.scale_rewards)
        super().__post_init__()
        answers = self.per_device_train_batch_size * self.batches_a_step
        if self.num_generations < 2 or answers % self.num_generations:
            raise SettingsError(
                f"A step has {answers} answers, which do not make groups of num_generations={self.num_generations}. "
                "Give at least 2, and a batch size that is a multiple of it."
            )
        if self.temperature <= 0:
            raise SettingsError("With temperature=0, a prompt's answers would all be equal. Give a higher one.")
