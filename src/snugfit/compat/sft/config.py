"""TRL's SFTConfig, with the names that its releases have dropped."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from snugfit.compat.arguments import TrainingArguments, adopted
from snugfit.errors import SettingsError, listing

_CHOICES = {
    "truncation_mode": ("keep_start", "keep_end"),
    "packing_strategy": ("bfd", "bfd_split", "wrapped"),
    "loss_type": ("nll", "dft"),
}
_OLD_CHOICES = {"ffd": "bfd", "bfd-requeue": "bfd_split", "chunked_nll": "nll"}


@dataclass(repr=False)
class SFTConfig(TrainingArguments):
    """docs/how-to/sft-trainer.md says what becomes of each."""

    _VALID_DICT_FIELDS: ClassVar[Any] = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs", "dataset_kwargs"]

    learning_rate: float = 2e-5
    logging_steps: float = 10
    gradient_checkpointing: bool | None = None
    bf16: bool | None = None
    include_num_input_tokens_seen: str = "non_padding"

    # The command-line parser needs `dict` bare.
    model_init_kwargs: dict | str | None = None  # type: ignore[type-arg]
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None

    dataset_text_field: str = "text"
    dataset_kwargs: dict | str | None = None  # type: ignore[type-arg]
    dataset_num_proc: int | None = None
    max_length: int | None = 1024
    max_seq_length: int | None = None
    truncation_mode: str = "keep_start"
    shuffle_dataset: bool = False
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    padding_free: bool = False
    pad_to_multiple_of: int | None = None

    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    loss_type: str = "nll"
    activation_offloading: bool = False

    def __post_init__(self) -> None:
        if self.bf16 is None:
            self.bf16 = not self.fp16
        if self.gradient_checkpointing is None:
            self.gradient_checkpointing = self.__dict__.get("activation_checkpointing") is not False
        if self.max_seq_length is not None:
            self.max_length, self.max_seq_length = self.max_seq_length, None
        if self.__dict__["pad_to_multiple_of"] == "auto":
            self.pad_to_multiple_of = None
        for name, choices in _CHOICES.items():
            setattr(self, name, value := _OLD_CHOICES.get(getattr(self, name), getattr(self, name)))
            if value not in choices:
                raise SettingsError(f"{name} cannot be {value!r}. Give one of {listing(choices)}.")
        super().__post_init__()
        self._check()

    def _check(self) -> None:
        if self.max_length is not None and self.max_length < 2:
            raise SettingsError(f"max_length={self.max_length} leaves no target. Give at least 2, or None.")
        if self.max_length is None and (self.packing or self.eval_packing):
            raise SettingsError("packing fills rows of max_length tokens, which is None. Give max_length.")
        if self.truncation_mode == "keep_end" and (self.packing or self.eval_packing):
            raise SettingsError("packing keeps the start of a long row. Leave out truncation_mode='keep_end'.")
        if unknown := set(self.dataset_kwargs or ()) - {"skip_prepare_dataset"}:
            raise SettingsError(
                f"dataset_kwargs takes only 'skip_prepare_dataset', not {listing(sorted(unknown))}. "
                "To choose the special tokens yourself, give rows of input_ids."
            )
        if self.loss_type == "dft" and self.label_smoothing_factor:
            raise SettingsError("loss_type='dft' has no label smoothing. Leave out label_smoothing_factor.")
        if self.activation_offloading:
            raise SettingsError(
                "activation_offloading is not supported. Leave it out: snugfit splits each step to fit the memory."
            )

    @property
    def prepares(self) -> bool:
        return not (isinstance(self.dataset_kwargs, dict) and self.dataset_kwargs.get("skip_prepare_dataset"))


def sft_config(args: Any, model_name: str, older: dict[str, Any]) -> SFTConfig:
    """From any kind of arguments, or none. `older` are those that TRL's trainer took before it had a config."""
    known = {field.name for field in fields(SFTConfig) if field.init}
    if unknown := older.keys() - known:
        raise SettingsError(f"SFTTrainer does not support {listing(sorted(unknown))}. Leave that out.")
    if isinstance(args, SFTConfig) and not older:
        return args
    if args is None:
        usual: dict[str, Any] = {"output_dir": f"{model_name.rstrip('/').rpartition('/')[2]}-SFT"}
        return SFTConfig(**usual | older)
    given = vars(adopted(args))
    config = SFTConfig(**{name: value for name, value in given.items() if name in known} | older)
    config.__dict__.update({name: value for name, value in given.items() if name not in vars(config)})
    return config
