"""transformers' TrainingArguments, with the names that its releases have dropped, and with snugfit's devices."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, make_dataclass
from typing import Any

import torch
import transformers
from transformers.training_args import ParallelMode

from snugfit.compat import deepspeed
from snugfit.config import Execution
from snugfit.config.trainer_arguments import ACCELERATOR_FIELDS, FATES, RENAMED, devices_of, notes_on
from snugfit.config.trainer_config import document
from snugfit.distributed import spawned
from snugfit.distributed.startup import joined
from snugfit.errors import SettingsError, did_you_mean
from snugfit.runtime.devices import choose_device
from snugfit.utils import launchers

_KINDS = {
    int: """per_gpu_train_batch_size per_gpu_eval_batch_size tpu_num_cores num_cores past_index tp_size
        fsdp_min_num_params""",
    float: "warmup_ratio label_smoothing",
    str: """evaluation_strategy logging_dir push_to_hub_token push_to_hub_model_id push_to_hub_organization memory
        fsdp_transformer_layer_cls_to_wrap sharded_ddp torchdynamo fp16_opt_level fp16_backend half_precision_backend
        xpu_backend training_script ray_scope mp_parameters""",
}
_TYPES = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_OWN = {field.name for field in fields(transformers.Seq2SeqTrainingArguments)}
_ONLY_NESTED = set(ACCELERATOR_FIELDS) - {"split_batches", "dispatch_batches"}
_ADDED = [name for name in FATES if name not in _OWN | _ONLY_NESTED]
# The peer would check these against this machine, or import a library for them.
_HIDDEN: dict[str, Any] = {
    "fp16": False,
    "bf16": False,
    "tf32": None,
    "deepspeed": None,
    "fsdp": None,
    "fsdp_config": None,
}
_HIDDEN |= {"accelerator_config": None, "debug": "", "torch_compile": False, "torch_compile_backend": None}
_HIDDEN |= {"torch_compile_mode": None, "fp16_full_eval": False, "bf16_full_eval": False}
_OLD_OPTIMIZERS = ("adamw_hf", "adamw_apex_fused", "adamw_torch_xla", "adamw_torch_npu_fused")
_FIELDS: Any = [(name, _TYPES[name] | None, None) if name in _TYPES else (name, bool, False) for name in _ADDED]
_Older: Any = make_dataclass("_Older", _FIELDS, bases=(transformers.TrainingArguments,))


def _place() -> launchers.Place | None:
    return launchers.place() or spawned.core()


def device_name(args: Any) -> str | None:
    """None leaves the choice open."""
    return "cpu" if args.use_cpu else "xla" if spawned.is_spawned() else None


@dataclass(repr=False)
class TrainingArguments(_Older):  # type: ignore[misc]
    """docs/reference/trainer-arguments.md says what becomes of each."""

    optim: str = "adamw_torch_fused"  # Not the peer's list of choices, which lacks the older names.

    def __post_init__(self) -> None:
        self.accelerator_fields = document(self.accelerator_config, "accelerator_config")
        for name in self.accelerator_fields.keys() - set(ACCELERATOR_FIELDS):
            raise SettingsError(f"accelerator_config has no {name!r}.{did_you_mean(name, ACCELERATOR_FIELDS)}")
        given = {name: value for name, value in self.accelerator_fields.items() if value}
        self.notes = notes_on(self._given() | given)
        self._rename()
        Execution(memory=self.memory)
        deepspeed.apply(self)
        hidden = {name: self.__dict__[name] for name in _HIDDEN}
        self.__dict__.update(_HIDDEN)
        super().__post_init__()
        self.__dict__.update(hidden, accelerator_config=self.accelerator_fields or None, distributed_state=None)
        place = _place()
        self.local_rank = place.local_rank if place else -1

    def _given(self) -> dict[str, Any]:
        known = [field for field in fields(transformers.Seq2SeqTrainingArguments) + fields(_Older) if field.init]
        values = {field.name: (self.__dict__.get(field.name), field.default) for field in known}
        return {
            name: value
            for name, (value, default) in values.items()
            if value not in (default, None, False, "", -1, [], {}) and default is not MISSING
        }

    def _rename(self) -> None:
        values = self.__dict__
        for old, new in RENAMED.items():
            if values[old]:
                values[new] = values[old]
        values["activation_checkpointing"] = values["gradient_checkpointing"]
        if self.evaluate_during_training:
            self.eval_strategy = "steps"
        if self.include_inputs_for_metrics:
            self.include_for_metrics = [*values["include_for_metrics"], "inputs"]
        if self.push_to_hub_organization and values["hub_model_id"] and "/" not in values["hub_model_id"]:
            self.hub_model_id = f"{self.push_to_hub_organization}/{values['hub_model_id']}"
        if self.adafactor or values["optim"] in _OLD_OPTIMIZERS:
            self.optim = "adafactor" if self.adafactor else "adamw_torch"
        if not 0 <= (self.warmup_ratio or 0) <= 1:
            raise SettingsError(f"warmup_ratio cannot be {self.warmup_ratio}. Give a fraction from 0 to 1.")

    def get_warmup_steps(self, num_training_steps: int) -> int:
        if self.warmup_ratio and not self.warmup_steps:
            return math.ceil(num_training_steps * self.warmup_ratio)
        return int(super().get_warmup_steps(num_training_steps))

    @property
    def batches_a_step(self) -> int:
        """Those of `per_device_train_batch_size` rows, on the devices that the arguments name."""
        split = self.split_batches or self.accelerator_fields.get("split_batches")
        present = self.world_size if self.world_size > 1 else max(1, self.n_gpu)
        return self.gradient_accumulation_steps * devices_of(self.tpu_num_cores, split, present)

    @property
    def device(self) -> torch.device:
        chosen = choose_device(device_name(self))
        return torch.device(chosen.kind, self.local_process_index) if chosen.kind in ("cuda", "xpu") else chosen.torch

    @property
    def n_gpu(self) -> int:
        if self.device.type in ("cpu", "xla"):
            return 0
        return torch.cuda.device_count() if self.device.type == "cuda" and self.world_size == 1 else 1

    @property
    def world_size(self) -> int:
        return place.size if (place := _place()) else 1

    @property
    def process_index(self) -> int:
        return place.rank if (place := _place()) else 0

    @property
    def local_process_index(self) -> int:
        return place.local_rank if (place := _place()) else 0

    @property
    def parallel_mode(self) -> Any:
        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        process_group = joined()
        is_first = (process_group.local_rank if local else process_group.rank) == 0
        if not is_first:
            process_group.gather(desc)
        try:
            yield
        finally:
            if is_first:
                process_group.gather(desc)


@dataclass(repr=False)
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):  # type: ignore[misc]
    """Those, and how to generate."""


def adopted(args: Any) -> TrainingArguments:
    """Ours, from those of a script that still takes its arguments from transformers."""
    if isinstance(args, TrainingArguments):
        return args
    known = {field.name for field in fields(Seq2SeqTrainingArguments)}
    given: dict[str, Any] = (
        {field.name: getattr(args, field.name) for field in fields(args)} if args else {"output_dir": "tmp_trainer"}
    )
    given.pop("accelerator_config", None)
    given["split_batches"] = getattr(getattr(args, "accelerator_config", None), "split_batches", False)
    ours = Seq2SeqTrainingArguments(**{name: value for name, value in given.items() if name in known})
    ours.__dict__.update({name: value for name, value in given.items() if name not in known})
    return ours
